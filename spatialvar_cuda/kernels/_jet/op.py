"""The chain rule of an elementwise function over all lanes of a jet."""

import torch
from torch import Tensor

from .. import _native
from .._backend import Backend, check_backend, choose_backend
from .._operands import check_leading, check_like
from .._ops import define_op, needs_grad, needs_twin
from .._tiles import shrunk
from . import twin


def jet_activation(
    d1: Tensor,
    d2: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    pairs: Tensor,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """``(d1·first, d1·second + d2·first[pairs[0]]·first[pairs[1]])`` in one pass.

    When autograd records the call, the twin runs.

    Args:
        d1: ``(R,)``, the function's first derivative at each of ``R`` values.
        d2: ``(R,)``, its second derivative, or None for 0.
        first: ``(m, R)``, the first-order lanes.
        second: ``(P, R)``, the second-order lanes, or None for 0.
        pairs: ``(2, P)`` int64, the two rows of ``first`` behind each second-order lane. An index
            outside ``[0, m)`` raises on the CPU and gives NaN on a GPU.
    Returns:
        ``(m, R)`` and ``(P, R)``.
    """
    _check(d1, d2, first, second, pairs, backend)
    if needs_grad(d1, d2, first, second) or needs_twin():
        return twin.jet_activation(d1, d2, first, second, pairs)
    return _op(d1, d2, first, second, pairs, backend)


def _check(
    d1: Tensor, d2: Tensor | None, first: Tensor, second: Tensor | None, pairs: Tensor, backend: str
) -> None:
    check_backend(backend)
    check_leading("first", first, "mR")
    size = first.shape[1]
    check_like("d1", d1, (size,), first)
    check_like("pairs", pairs, None, first, torch.int64)
    if pairs.dim() != 2 or pairs.shape[0] != 2:
        raise ValueError(f"pairs must have shape (2, P), got {tuple(pairs.shape)}.")
    if d2 is not None:
        check_like("d2", d2, (size,), first)
    if second is not None:
        check_like("second", second, (pairs.shape[1], size), first)


def _empty(
    d1: Tensor, d2: Tensor | None, first: Tensor, second: Tensor | None, pairs: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return first.new_empty(*first.shape), first.new_empty(pairs.shape[1], first.shape[1])


def _run(
    d1: Tensor, d2: Tensor | None, first: Tensor, second: Tensor | None, pairs: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    dtype, device = first.dtype, first.device
    variant = shrunk(first.shape[1]), d2 is not None, second is not None
    chosen = choose_backend("jet_activation", backend, device, dtype, variant=variant).name
    d1, first, pairs = d1.contiguous(), first.contiguous(), pairs.contiguous()
    d2 = None if d2 is None else d2.contiguous()
    second = None if second is None else second.contiguous()
    if chosen == "torch" or not first.numel():
        return twin.jet_activation(d1, d2, first, second, pairs)
    (m, size), count = first.shape, pairs.shape[1]
    out_first, out_second = _empty(d1, d2, first, second, pairs)
    if chosen == "triton":
        from .triton_kernels import launch_jet

        launch_jet(d1, d2, first, second, pairs, out_first, out_second)
    else:
        _native.launch(
            "jet_activation_" + _native.SUFFIX[dtype],
            device,
            *[0 if t is None else _native.address(t) for t in (d1, d2, first, second, pairs)],
            *(out_first.data_ptr(), out_second.data_ptr(), m, count, size),
        )
    return out_first, out_second


_op = define_op(
    "jet_activation(Tensor d1, Tensor? d2, Tensor first, Tensor? second, Tensor pairs,"
    " str backend) -> (Tensor, Tensor)",
    _run,
    _empty,
    _check,
)
