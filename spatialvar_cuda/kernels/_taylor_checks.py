"""The doctor's checks of the Gram, contraction and jet kernels: a shape for every tile."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from . import _tiles
from ._backend import Backend
from ._check import Check
from ._contraction.op import contraction
from ._gram import op as _gram_ops
from ._gram.function import gram, spatial_covariance
from ._jet.op import jet_activation

_BOTH: tuple[Backend, ...] = ("native", "triton")


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(s, generator=generator, dtype=dtype).to(device) for s in shapes]

    # Sizes fill no tile. Triton compiles other code for lengths that are multiples of 16.
    for n in [tile.rows - 9 for tile in _tiles.GRAM] + [_tiles.GRAM[-1].rows + 1]:
        backends = _BOTH if device.type == "cpu" or n <= _gram_ops.CUDA_ROWS else _BOTH[1:]
        for batch, m in ((5, 3), (1, 16)):
            tensors = draw((batch, n, m), (batch, n, m, m), (batch,), (batch,), (batch, n, n))
            run = partial(_assembly, tensors, draw((batch, n, n))[0])
            yield Check(f"assembly and its gradients, n={n}, m={m}", run, backends)
    yield Check("gram, in slices", partial(_gram, draw((2, 9, 2100))[0]), _BOTH)

    for n in (tile.rows - 3 for tile in _tiles.CONTRACTION):
        for m, batch, units in ((9, 2, 45), (3, 1, 1040)):
            lanes = (m, batch, units)
            tensors = draw((n, batch, units), (batch, units), lanes, lanes)
            yield Check(f"contraction, n={n}, N={units}", partial(_contraction, tensors), _BOTH)

    pairs = torch.triu_indices(5, 5, device=device)
    for size in (83, 1040):
        tensors = draw((size,), (size,), (5, size), (pairs.shape[1], size))
        yield Check(f"jet activation, R={size}", partial(_jet, tensors, pairs), _BOTH)


def _assembly(tensors: list[Tensor], grad: Tensor, backend: Backend) -> Sequence[Tensor]:
    jacobian, hessian, k1, k2, k3 = leaves = [t.detach().requires_grad_() for t in tensors]
    with torch.enable_grad():
        out = spatial_covariance(jacobian, hessian, k1, k2, k3, backend=backend)
    # With the result as part of the gradient, the sums for k1 and k2 do not cancel.
    return out.detach(), *torch.autograd.grad(out, leaves, grad + out.detach())


def _gram(rows: Tensor, backend: Backend) -> Sequence[Tensor]:
    return [gram(rows, backend=backend)]


def _contraction(tensors: list[Tensor], backend: Backend) -> Sequence[Tensor]:
    cotangents, weight, left, right = tensors
    weight = weight.clamp(max=0)
    return [contraction(cotangents, weight, left, side, backend=backend) for side in (None, right)]


def _jet(tensors: list[Tensor], pairs: Tensor, backend: Backend) -> Sequence[Tensor]:
    d1, d2, first, second = tensors
    return [
        out
        for old in (second, None)
        for out in jet_activation(d1, d2, first, old, pairs, backend=backend)
    ]
