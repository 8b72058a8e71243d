"""The Gaussian ops: their choice of backend, their registration and their gradients."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._common.torch_private import exporting, is_traced, is_virtual
from .._ops import define_op, needs_grad, tracing, transforming
from . import launch as native
from . import twin
from .faults import first_row, raise_fault
from .launch import Inputs
from .twin import Parts

_INPUTS = (
    "Tensor mean, Tensor target, Tensor? covariance, Tensor? k1, Tensor? jacobian_gram, "
    "Tensor? k2, Tensor? hessian_gram, Tensor? factor"
)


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
    """Run one of ``OPS`` as ``_gaussian_twin.forward`` specifies, differentiably.

    Args:
        check: With None a failed sample comes out as NaN. Otherwise it raises, and this is what
            the error calls ``target``.
    """
    inputs = (mean, target, *parts)
    if backend == "torch" or transforming():
        return _run_twin(op, inputs, whole, group_size, backend, check)
    tensors = inputs[:3] if parts.factor is parts.k1 is parts.k2 is None else inputs
    differentiated = needs_grad(*tensors)
    settings = (whole, group_size, backend, check)
    if not tracing(*tensors):
        if not differentiated:
            return _run(op, inputs, *settings)
        if op == "log_prob" and native.is_chosen(backend, inputs):
            return (_apply_eager((inputs, settings), *tensors),)
    # An exported graph keeps to PyTorch's own ops, so that it runs without this package.
    if is_compiling() and (
        exporting() or op == "assemble" or (differentiated and op != "log_prob")
    ):
        return _run_twin(op, inputs, *settings)
    if not differentiated:
        return _FORWARD[op](*inputs, *settings)
    if op == "log_prob":
        return (_LogProb.apply(settings, *inputs),)
    return _TwinBackward.apply(op, settings, *inputs)


def _run_twin(
    op: str, inputs: Inputs, whole: bool, group_size: int, backend: str, check: str | None
) -> list[Tensor]:
    mean, target, *parts = inputs
    results = twin.forward(op, mean, target, Parts(*parts), whole, group_size)
    if check and not is_traced() and results[0].isnan().any():
        _raise_if_failed(inputs, whole, "torch", check)
    return results


def _run(
    op: str, inputs: Inputs, whole: bool, group_size: int, backend: str, check: str | None
) -> list[Tensor]:
    if not native.is_chosen(backend, inputs):
        return _fresh(_run_twin(op, inputs, whole, group_size, backend, check))
    return _launch(native.Call(inputs, whole), op, inputs, whole, group_size, backend, check)


def _launch(
    call: native.Call,
    op: str,
    inputs: Inputs,
    whole: bool,
    group_size: int,
    backend: str,
    check: str | None,
) -> list[Tensor]:
    results, failed = call.forward(op, inputs[0], group_size)
    if check and (failed or (not inputs[0].is_cpu and results[0].isnan().any())):
        _raise_if_failed(inputs, whole, backend, check)
    return results


def _raise_if_failed(inputs: Inputs, whole: bool, backend: str, name: str) -> None:
    # Some ops give NaN where nothing is observed. log_prob gives it only for a failure.
    with torch.no_grad():
        failed = _run("log_prob", inputs, whole, 1, backend, None)[0].isnan()
    if failed.any():
        raise_fault(inputs[0], inputs[1], Parts(*inputs[2:]), first_row(failed), name)


def _run_backward(upstream: Tensor, *args: Any) -> list[Tensor]:
    whole, wanted, backend = args[8:]
    if native.is_chosen(backend, args):
        call = native.Call(args[:8], whole)
        return list(compress(call.backward(upstream, args[:8], wanted), wanted))
    return _fresh(twin.backward(upstream, args[0], args[1], Parts(*args[2:8]), whole, wanted))


def _fresh(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


_FORWARD = {
    op: define_op(
        f"gaussian_{op}({_INPUTS}, bool whole, int group_size, str backend, str? check) "
        "-> Tensor[]",
        partial(lambda op, *args: _run(op, args[:8], *args[8:]), op),
        partial(lambda op, *args: native.empty_results(op, args[0], args[9]), op),
    )
    for op in native.OPS
}
_BACKWARD = define_op(
    f"gaussian_log_prob_backward(Tensor upstream, {_INPUTS}, bool whole, bool[] wanted, "
    "str backend) -> Tensor[]",
    _run_backward,
    lambda upstream, *args: native.empty_gradients(args[:8], args[9]),
)


def _scatter(grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    each = iter(grads)
    return [next(each) if want else None for want in wanted]


class _LogProb(torch.autograd.Function):
    """Both passes are fused. Higher derivatives come from the twin of the backward kernel."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Tensor | None) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(*inputs)
        return _FORWARD["log_prob"](*inputs, *settings)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        return None, *_gradients(upstream, ctx.saved_tensors, wanted, ctx.settings)


def _needs_twin(upstream: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or transforming() or is_virtual(upstream)


def _gradients(
    upstream: Tensor, inputs: Inputs, wanted: Sequence[bool], settings: tuple[Any, ...]
) -> list[Tensor | None]:
    whole, _, backend, _ = settings
    if not is_compiling() and _needs_twin(upstream):
        grads = twin.backward(upstream, inputs[0], inputs[1], Parts(*inputs[2:]), whole, wanted)
    else:
        grads = _BACKWARD(upstream, *inputs, whole, wanted, backend)
    return _scatter(grads, wanted)


class _EagerLogProb(torch.autograd.Function):
    """``_LogProb`` with less Python, which is most of the time that a small batch takes.

    It is given no trailing None, and the backward pass reuses the forward pass's checked call.
    """

    @staticmethod
    def forward(ctx: Any, job: tuple[Inputs, tuple[Any, ...]], *tensors: Tensor | None) -> Tensor:
        inputs, settings = job
        call = native.Call(inputs, settings[0])
        ctx.state = settings, None if call.strided else call
        ctx.save_for_backward(*tensors)
        return _launch(call, "log_prob", inputs, *settings)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        settings, call = ctx.state
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if call and not (tracing(upstream) or _needs_twin(upstream)) and call.reads(tensors):
            return None, *call.backward(upstream, tensors, wanted)
        absent = 8 - len(tensors)
        inputs, wanted = (*tensors, *[None] * absent), (*wanted, *[False] * absent)
        return None, *_gradients(upstream, inputs, wanted, settings)[: len(tensors)]


# `Function.apply` adds only what `torch.func` needs, which never gets here, and costs 7 µs.
_apply_eager = super(torch.autograd.Function, _EagerLogProb).apply  # type: ignore[misc]


class _TwinBackward(torch.autograd.Function):
    """For the ops that are seldom differentiated: a fused forward, and autograd on the twin."""

    @staticmethod
    def forward(
        ctx: Any, op: str, settings: tuple[Any, ...], *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.op, ctx.settings = op, settings
        ctx.save_for_backward(*inputs)
        return tuple(_FORWARD[op](*inputs, *settings))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        whole, group_size, backend, _ = ctx.settings
        wanted, again = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that an input computed from another is not differentiated through.
            inputs = [
                None if value is None else value.view_as(value) for value in ctx.saved_tensors
            ]
            results = _run_twin(ctx.op, inputs, whole, group_size, backend, None)
        live = [pair for pair in zip(results, upstream, strict=True) if pair[0].requires_grad]
        if not live:
            return (None,) * len(ctx.needs_input_grad)
        outputs, weights = zip(*live, strict=True)
        sources: list[Any] = [value for value, want in zip(inputs, wanted, strict=True) if want]
        grads = torch.autograd.grad(
            outputs, sources, weights, create_graph=again, allow_unused=True
        )
        return None, None, *_scatter(grads, wanted)
