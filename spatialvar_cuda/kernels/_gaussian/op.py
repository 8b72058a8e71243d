"""The Gaussian ops: their choice of backend, their registration and their gradients."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._common.torch_private import is_traced
from .._ops import backward_needs_twin, define_op, needs_grad, needs_twin
from . import launch, twin
from .faults import first_row, raise_fault
from .twin import Parts


class _Settings(NamedTuple):
    """The arguments of a registered op that follow its tensors."""

    whole: bool
    group_size: int
    backend: str
    check: str | None


def evaluate(
    op: str,
    mean: Tensor,
    target: Tensor,
    parts: Parts,
    whole: bool,
    backend: str,
    check: str | None,
    group_size: int = 1,
) -> Sequence[Tensor]:
    """Run one of ``launch.OPS`` as ``twin.forward`` specifies, differentiably.

    Args:
        check: With None a failed sample comes out as NaN. Otherwise it raises, and this is what
            the error calls ``target``.
    """
    settings = _Settings(whole, group_size, backend, check)
    differentiated = needs_grad(mean, target, *parts)
    # A compiler fuses the assembly by itself, and can trace only the backward pass of log_prob.
    inlined = is_compiling() and (op == "assemble" or (differentiated and op != "log_prob"))
    if backend == "torch" or needs_twin() or inlined:
        return _run(op, mean, target, parts, settings._replace(backend="torch"))
    if differentiated:
        return _Evaluate.apply(op, settings, mean, target, *parts)
    return _FORWARD[op](mean, target, *parts, *settings)


def _run(op: str, mean: Tensor, target: Tensor, parts: Parts, settings: _Settings) -> list[Tensor]:
    whole, group_size, backend, check = settings
    if backend != "torch" and launch.is_chosen(backend, mean, parts):
        results = launch.forward(op, mean, target, parts, whole, group_size)
    else:
        results = _fresh(twin.forward(op, mean, target, parts, whole, group_size))
    if check and not is_traced() and results[0].isnan().any():
        # Some ops give NaN where nothing is observed. log_prob gives it only for a failure.
        with torch.no_grad():
            (density,) = _run("log_prob", mean, target, parts, settings._replace(check=None))
        if density.isnan().any():
            raise_fault(mean, target, parts, first_row(density.isnan()), check)
    return results


def _fresh(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _forward(op: str, mean: Tensor, target: Tensor, *rest: Any) -> list[Tensor]:
    *parts, whole, group_size, backend, check = rest
    return _run(op, mean, target, Parts(*parts), _Settings(whole, group_size, backend, check))


def _fake_forward(op: str, mean: Tensor, *rest: Any) -> list[Tensor]:
    *_, group_size, _backend, _check = rest
    return launch.empty_results(op, mean, group_size)


def _backward(upstream: Tensor, mean: Tensor, target: Tensor, *rest: Any) -> list[Tensor]:
    *terms, whole, wanted, backend = rest
    parts = Parts(*terms)
    if launch.is_chosen(backend, mean, parts):
        return launch.backward(upstream, mean, target, parts, whole, wanted)
    return _fresh(twin.backward(upstream, mean, target, parts, whole, wanted))


def _fake_backward(upstream: Tensor, *rest: Any) -> list[Tensor]:
    *inputs, _whole, wanted, _backend = rest
    return launch.empty_gradients(inputs, wanted)


_INPUTS = (
    "Tensor mean, Tensor target, Tensor? covariance, Tensor? k1, Tensor? jacobian_gram, "
    "Tensor? k2, Tensor? hessian_gram, Tensor? factor"
)
_FORWARD = {
    op: define_op(
        f"gaussian_{op}({_INPUTS}, bool whole, int group_size, str backend, str? check) "
        "-> Tensor[]",
        partial(_forward, op),
        partial(_fake_forward, op),
    )
    for op in launch.OPS
}
_BACKWARD = define_op(
    f"gaussian_log_prob_backward(Tensor upstream, {_INPUTS}, bool whole, bool[] wanted, "
    "str backend) -> Tensor[]",
    _backward,
    _fake_backward,
)


class _Evaluate(torch.autograd.Function):
    """Only ``log_prob`` has a backward kernel: the other ops are seldom differentiated."""

    @staticmethod
    def forward(ctx: Any, op: str, settings: _Settings, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.op, ctx.settings = op, settings
        ctx.save_for_backward(*inputs)
        return tuple(_FORWARD[op](*inputs, *settings))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        op, settings, inputs = ctx.op, ctx.settings, ctx.saved_tensors
        _, _, *wanted = ctx.needs_input_grad
        if op != "log_prob":
            grads = _differentiate_twin(op, settings, inputs, wanted, upstream)
        elif backward_needs_twin(upstream[0]):
            mean, target, *parts = inputs
            grads = twin.backward(upstream[0], mean, target, Parts(*parts), settings.whole, wanted)
        else:
            grads = _BACKWARD(upstream[0], *inputs, settings.whole, wanted, settings.backend)
        each = iter(grads)
        return None, None, *[next(each) if want else None for want in wanted]


def _differentiate_twin(
    op: str,
    settings: _Settings,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    upstream: Sequence[Tensor],
) -> Sequence[Tensor | None]:
    """The ``wanted`` gradients of any op, themselves differentiable while autograd is on."""
    with torch.enable_grad():
        # Views, so that an input computed from another is not differentiated through.
        inputs = [None if value is None else value.view_as(value) for value in inputs]
        mean, target, *parts = inputs
        results = twin.forward(op, mean, target, Parts(*parts), settings.whole, settings.group_size)
    sources = list(compress(inputs, wanted))
    live = [result.requires_grad for result in results]
    if not any(live):
        return [None] * len(sources)
    outputs, weights = list(compress(results, live)), list(compress(upstream, live))
    again = torch.is_grad_enabled()
    return torch.autograd.grad(outputs, sources, weights, create_graph=again, allow_unused=True)
