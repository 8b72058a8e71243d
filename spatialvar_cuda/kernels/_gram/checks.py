"""The checks of the Gram kernels: a shape for every tile, and a miniature of any call."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _tiles
from .._backend import Backend
from .._check import NATIVE_AND_TRITON, Check, drawer, operands
from . import op
from .function import gram, spatial_covariance


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    draw = drawer(device, dtype)
    # Sizes fill no tile. Triton compiles other code for lengths that are multiples of 16.
    for n in [tile.rows - 9 for tile in _tiles.GRAM] + [_tiles.GRAM[-1].rows + 1]:
        backends = NATIVE_AND_TRITON if device.type == "cpu" or n <= op.CUDA_ROWS else ("triton",)
        for batch, m in ((5, 3), (1, 16)):
            tensors = draw((batch, n, m), (batch, n, m, m), (batch,), (batch,), (batch, n, n))
            run = partial(_assembly, tensors, draw((batch, n, n))[0])
            yield Check(f"assembly and its gradients, n={n}, m={m}", run, backends)
    yield Check("gram, in slices", partial(_gram, draw((2, 9, 2100))[0]), NATIVE_AND_TRITON)


def miniature(
    device: torch.device,
    dtype: torch.dtype,
    n: int = 7,
    length: int = 48,
    form: str = "gram",
    *flags: Any,
) -> Iterator[Check]:
    draw = drawer(device, dtype)
    # Long rows are summed in slices, which for a float32 result is other code.
    for columns in (length, length + 2048) if length > 1 and form != "backward" else (length,):
        rows, square, k1, k2 = draw((3, n, columns), (3, n, n), (3,), (3,))
        if form == "gram":
            run = partial(_one_gram, [rows], any(flags))
        elif form == "assembly":
            run = partial(_one_assembly, [*draw((3, n, *flags)), rows, k1, k2, square])
        else:
            run = partial(_one_backward, [square, rows, k1], *flags)
        yield Check(f"{form}, n={n}, K={columns}", run, ("triton",))


def _one_gram(tensors: list[Tensor], wide: bool, backend: Backend) -> Sequence[Tensor]:
    return [op.gram(*operands(tensors, backend), wide, backend)]


def _one_assembly(tensors: list[Tensor], backend: Backend) -> Sequence[Tensor]:
    return [op.assembly(*operands(tensors, backend), backend)]


def _one_backward(
    tensors: list[Tensor], scaled: bool, for_rows: bool, for_scale: bool, backend: Backend
) -> Sequence[Tensor]:
    grad, rows, scale = operands(tensors, backend)
    return op.gram_backward(grad, rows, scale if scaled else None, for_rows, for_scale, backend)


def _assembly(tensors: list[Tensor], grad: Tensor, backend: Backend) -> Sequence[Tensor]:
    *tensors, grad = operands([*tensors, grad], backend)
    jacobian, hessian, k1, k2, k3 = leaves = [t.detach().requires_grad_() for t in tensors]
    with torch.enable_grad():
        out = spatial_covariance(jacobian, hessian, k1, k2, k3, backend=backend)
    # With the result as part of the gradient, the sums for k1 and k2 do not cancel.
    return out.detach(), *torch.autograd.grad(out, leaves, grad + out.detach())


def _gram(rows: Tensor, backend: Backend) -> Sequence[Tensor]:
    return [gram(*operands([rows], backend), backend=backend)]
