"""The checks of the fused executor, on a small residual network with a gate."""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import jacrev, vmap

from .. import _card, _native
from .._backend import Backend
from .._check import Check, drawer
from .gpu_schedule import GpuSchedule, gpu_schedules
from .launch import launch
from .packing import StepList
from .schedule import Schedule, best_schedule
from .steps import Network
from .tensors import CPU


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    m, width, n = 5, 43, 7
    shapes = [(35, m), (width, m), (width,), (width, width), (n, width)]
    x, first, bias, second, last = (tensor / 3 for tensor in drawer(CPU, dtype)(*shapes))

    def model(sample: Tensor) -> Tensor:
        hidden = F.elu(first.double() @ sample + bias)
        hidden = hidden + F.gelu(second.double() @ hidden * bias)
        return last.double() @ (hidden * hidden.mean())

    net = Network(m, dtype)
    hidden = net.activate(net.linear(net.input, width, first, bias), "elu", 1, 1, 1)
    branch = net.activate(net.scale(net.linear(hidden, width, second), bias), "gelu")
    hidden = net.add(hidden, branch)
    net.finish(net.linear(net.multiply(hidden, net.sum(hidden, 1 / width)), n, last))

    @functools.cache
    def definition() -> Sequence[Tensor]:
        jacobian = vmap(jacrev(model))(x.double())
        hessian = vmap(jacrev(jacrev(model)))(x.double())
        rows = hessian.flatten(2)
        return jacobian @ jacobian.mT, rows @ rows.mT, torch.einsum("bipp->bi", hessian)

    def run(schedule: Schedule | GpuSchedule, batch: int, backend: Backend) -> Sequence[Tensor]:
        if backend == "torch":
            return [term[:batch] for term in definition()]
        operands = [operand.to(device) for operand in net.operands]
        terms = launch(schedule, x[:batch].to(device), operands, trace=True)
        return [term for term in terms if term is not None]

    for strategy in ("jets", "sweep"):
        for name, schedule, batch in _schedules(StepList(net, strategy, 2), len(x), device):
            yield Check(f"fused {strategy}, {name}", functools.partial(run, schedule, batch))


def _schedules(
    steps: StepList, most: int, device: torch.device
) -> Iterator[tuple[str, Schedule | GpuSchedule, int]]:
    if _native.why_unavailable("cpu"):  # Even the sizes come from the extension.
        return
    if (card := _card.card_of(device)) is None:
        for batch in (1, most):
            yield f"B={batch}", best_schedule(steps, batch, torch.get_num_threads()), batch
    else:
        *resident, stepwise = gpu_schedules(steps, 3, card)
        yield "resident", resident[:2][-1], 3
        yield "stepwise", stepwise, 3
