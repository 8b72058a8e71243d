"""The doctor's checks of the contraction: a shape for every tile."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _tiles
from .._backend import Backend
from .._check import NATIVE_AND_TRITON, Check, drawer
from .op import contraction


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    draw = drawer(device, dtype)
    for n in (tile.rows - 3 for tile in _tiles.CONTRACTION):
        for m, batch, units in ((9, 2, 45), (3, 1, 1040)):
            lanes = (m, batch, units)
            tensors = draw((n, batch, units), (batch, units), lanes, lanes)
            run = partial(_contraction, tensors)
            yield Check(f"contraction, n={n}, N={units}", run, NATIVE_AND_TRITON)


def _contraction(tensors: list[Tensor], backend: Backend) -> Sequence[Tensor]:
    cotangents, weight, left, right = tensors
    weight = weight.clamp(max=0)
    return [contraction(cotangents, weight, left, side, backend=backend) for side in (None, right)]
