"""The checks of the contraction: a shape for every tile, and a miniature of any call."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _tiles
from .._backend import Backend
from .._check import NATIVE_AND_TRITON, Check, drawer, operands
from .op import contraction


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    draw = drawer(device, dtype)
    for n in (tile.rows - 3 for tile in _tiles.CONTRACTION):
        for m, batch, units in ((9, 2, 45), (3, 1, 1040)):
            lanes = (m, batch, units)
            tensors = draw((n, batch, units), (batch, units), lanes, lanes)
            run = partial(_contraction, tensors)
            yield Check(f"contraction, n={n}, N={units}", run, NATIVE_AND_TRITON)


def miniature(
    device: torch.device,
    dtype: torch.dtype,
    n: int = 7,
    units: int = 48,
    weighted: bool = True,
    two_sided: bool = False,
) -> Iterator[Check]:
    draw = drawer(device, dtype)
    for length in (units, units + 1024) if units > 1 else (units,):  # the longer one in slices
        lanes = (9, 2, length)
        run = partial(_one, draw((n, 2, length), (2, length), lanes, lanes), weighted, two_sided)
        yield Check(f"contraction, n={n}, N={length}", run, ("triton",))


def _one(
    tensors: list[Tensor], weighted: bool, two_sided: bool, backend: Backend
) -> Sequence[Tensor]:
    cotangents, weight, left, right = operands(tensors, backend)
    given = weight if weighted else None, left, right if two_sided else None
    return [contraction(cotangents, *given, backend=backend)]


def _contraction(tensors: list[Tensor], backend: Backend) -> Sequence[Tensor]:
    cotangents, weight, left, right = operands(tensors, backend)
    weight = weight.clamp(max=0)
    return [contraction(cotangents, weight, left, side, backend=backend) for side in (None, right)]
