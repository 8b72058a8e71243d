"""Runs models on the fused executor, and compares them with nested reverse mode in float64."""

import functools
import itertools

import torch
from fused_models import random_network
from torch.func import jacrev, vmap

from spatialvar_cuda.kernels._check import TOLERANCE
from spatialvar_cuda.kernels._fused.launch import launch
from spatialvar_cuda.kernels._fused.schedule import best_schedule
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.capture.record import record
from spatialvar_cuda.taylor.run.lowering import lower

STRATEGIES = ("jets", "sweep")


def lowered(model, x, *context):
    with torch.no_grad():
        return lower(record(Problem.of(model, x, context, None)))


def run(fused, strategy, x, *context, order=2, scale=None, schedule=None, launch=launch):
    """Both Grams, the trace and the output, which is followed by a row that must stay NaN."""
    step_list = fused.step_list(strategy, order)
    schedule = schedule or best_schedule(step_list, max(len(x), 1), torch.get_num_threads())
    output = x.new_full((len(x) + 1, step_list.outputs), torch.nan)
    terms = launch(schedule, x, fused.tensors([x, *context]), scale, True, output[:-1])
    assert output[-1].isnan().all()
    return *terms, output[:-1].double()


def oracle(model, x, *context, scale=None):
    """What ``run`` returns, for a float64 model."""

    def function(*sample):
        return model(*(tensor[None] for tensor in sample))[0]

    batch = [tensor.double() for tensor in (x, *context)]
    seeds = torch.ones(x.shape[1]).double() if scale is None else scale.double()
    jacobian = vmap(jacrev(function))(*batch) * seeds
    hessian = vmap(jacrev(jacrev(function)))(*batch) * seeds * seeds[:, None]
    rows = hessian.flatten(2)
    return jacobian @ jacobian.mT, rows @ rows.mT, torch.einsum("bipp->bi", hessian), model(*batch)


def assert_close(got, want, dtype):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype is torch.float64 and ours.shape == theirs.shape
        assert (ours - theirs).norm() <= TOLERANCE[dtype] * theirs.norm()


class Case:
    """``model(dtype)``, lowered in both dtypes, and its exact results."""

    def __init__(self, model, x, *context, scale=None):
        self.arguments = {dtype: [t.to(dtype) for t in (x, *context)] for dtype in TOLERANCE}
        self.fused = {dtype: lowered(model(dtype), *self.arguments[dtype]) for dtype in TOLERANCE}
        self.scale, self.want = scale, oracle(model(torch.float64), x, *context, scale=scale)

    def check(
        self, offered=lambda step_list, batch: [None], launch=launch, dtypes=tuple(TOLERANCE)
    ):
        jacobian, hessian, trace, output = self.want
        wanted = {2: self.want, 1: (jacobian, 0 * hessian, 0 * trace, output)}
        for dtype, strategy, order in itertools.product(dtypes, STRATEGIES, wanted):
            fused, arguments = self.fused[dtype], self.arguments[dtype]
            scale = None if self.scale is None else self.scale.to(dtype)
            for schedule in offered(fused.step_list(strategy, order), len(output)):
                how = {"order": order, "scale": scale, "schedule": schedule, "launch": launch}
                got = run(fused, strategy, *arguments, **how)
                assert_close(got, wanted[order], dtype)


@functools.cache
def random_case(seed):
    builder = random_network(seed)
    m = builder.sizes[0]
    x = builder.normal(m, builder.random.choice([1, 2, 3, 7, 19, 33])).T
    return Case(builder.model, x, scale=builder.normal(2 * m)[::2] if seed % 2 else None)
