"""The doctor's checks of the Gram kernels: a shape for every tile."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _tiles
from .._backend import Backend
from .._check import NATIVE_AND_TRITON, Check, drawer
from .function import gram, spatial_covariance
from .op import CUDA_ROWS


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    draw = drawer(device, dtype)
    # Sizes fill no tile. Triton compiles other code for lengths that are multiples of 16.
    for n in [tile.rows - 9 for tile in _tiles.GRAM] + [_tiles.GRAM[-1].rows + 1]:
        backends = NATIVE_AND_TRITON if device.type == "cpu" or n <= CUDA_ROWS else ("triton",)
        for batch, m in ((5, 3), (1, 16)):
            tensors = draw((batch, n, m), (batch, n, m, m), (batch,), (batch,), (batch, n, n))
            run = partial(_assembly, tensors, draw((batch, n, n))[0])
            yield Check(f"assembly and its gradients, n={n}, m={m}", run, backends)
    yield Check("gram, in slices", partial(_gram, draw((2, 9, 2100))[0]), NATIVE_AND_TRITON)


def _assembly(tensors: list[Tensor], grad: Tensor, backend: Backend) -> Sequence[Tensor]:
    jacobian, hessian, k1, k2, k3 = leaves = [t.detach().requires_grad_() for t in tensors]
    with torch.enable_grad():
        out = spatial_covariance(jacobian, hessian, k1, k2, k3, backend=backend)
    # With the result as part of the gradient, the sums for k1 and k2 do not cancel.
    return out.detach(), *torch.autograd.grad(out, leaves, grad + out.detach())


def _gram(rows: Tensor, backend: Backend) -> Sequence[Tensor]:
    return [gram(rows, backend=backend)]
