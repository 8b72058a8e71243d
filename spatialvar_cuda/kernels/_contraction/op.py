"""Packed Hessians from tangents and cotangents."""

import math

import torch
from torch import Tensor

from .. import _native, _tiles
from .._backend import Backend, check_backend, choose_backend
from .._operands import check_leading, check_like
from .._ops import define_op, needs_grad, needs_twin
from . import twin

_CPU_SLICE_UNITS = 2048  # four chunks, so that adding up the slices costs next to nothing
_SEVERAL_TILES = _tiles.CONTRACTION[-1].rows + 1


def contraction(
    cotangents: Tensor,
    weight: Tensor | None,
    left: Tensor,
    right: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """``out[b, i, (a, c)] = Σ_u cotangents[i, b, u]·weight[b, u]·left[a, b, u]·right[c, b, u]``.

    The result is symmetrised in ``(a, c)``. All tensors may have any strides. The CPU kernel
    skips each unit whose weight is 0. When autograd records the call, the twin runs.

    Args:
        cotangents: ``(n, B, N)``.
        weight: ``(B, N)``, or None for 1.
        left: ``(m, B, N)``.
        right: ``(m, B, N)``, or None for ``left`` again.
    Returns:
        ``(B, n, m(m+1)/2)``, in the order of ``torch.triu_indices(m, m)``.
    """
    _check(cotangents, weight, left, right, backend)
    if needs_grad(cotangents, weight, left, right) or needs_twin():
        return twin.contraction(cotangents, weight, left, right)
    return _op(cotangents, weight, left, right, backend)


def _check(
    cotangents: Tensor, weight: Tensor | None, left: Tensor, right: Tensor | None, backend: str
) -> None:
    check_backend(backend)
    check_leading("cotangents", cotangents, "nBN")
    check_leading("left", left, "mBN")
    _, batch, units = cotangents.shape
    check_like("left", left, (left.shape[0], batch, units), cotangents)
    if weight is not None:
        check_like("weight", weight, (batch, units), cotangents)
    if right is not None:
        check_like("right", right, left.shape, cotangents)


def _empty(cotangents: Tensor, weight: Tensor | None, left: Tensor, *_: object) -> Tensor:
    m = left.shape[0]
    return cotangents.new_empty(cotangents.shape[1], cotangents.shape[0], m * (m + 1) // 2)


def _run(
    cotangents: Tensor, weight: Tensor | None, left: Tensor, right: Tensor | None, backend: str
) -> Tensor:
    dtype, device = cotangents.dtype, cotangents.device
    (n, batch, units), m = cotangents.shape, left.shape[0]
    variant = min(n, _SEVERAL_TILES), _tiles.shrunk(units), weight is not None, right is not None
    chosen = choose_backend("contraction", backend, device, dtype, variant=variant).name
    if chosen == "torch" or not (n and batch and units and m):
        return twin.contraction(cotangents, weight, left, right).contiguous()

    # With few samples the units are cut into slices, whose sums are added afterwards.
    if chosen == "native" and device.type == "cpu":
        threads = torch.get_num_threads()
        wanted = threads // math.gcd(threads, batch) if batch < 4 * threads else 1
        slices = wanted if units >= wanted * max(_CPU_SLICE_UNITS, m * m // 8) else 1
    else:
        slices = _tiles.contraction_slices(batch, n, m, units, device)
    shape = (batch, n, m * (m + 1) // 2)
    out = cotangents.new_empty(*shape) if slices == 1 else cotangents.new_empty(slices, *shape)

    if chosen == "triton":
        from .triton_kernels import launch_contraction

        launch_contraction(cotangents, weight, left, right, out, slices)
    else:
        _native.launch(
            "contraction_" + _native.SUFFIX[dtype],
            device,
            *(*_by_sample(cotangents), *_by_sample(weight), *_by_sample(left), *_by_sample(right)),
            *(out.data_ptr(), batch, n, m, units, slices),
        )
    return out if slices == 1 else out.sum(0)


def _by_sample(tensor: Tensor | None) -> tuple[int, int, int, int]:
    """The address, then the strides between samples, rows and units."""
    if tensor is None:
        return 0, 0, 0, 0
    strides = tensor.stride()
    return _native.address(tensor), strides[-2], strides[0], strides[-1]


_op = define_op(
    "contraction(Tensor cotangents, Tensor? weight, Tensor left, Tensor? right, str backend)"
    " -> Tensor",
    _run,
    _empty,
    _check,
)
