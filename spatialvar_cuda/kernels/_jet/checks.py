"""The doctor's checks of the jet activation: a shape for every tile."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._backend import Backend
from .._check import NATIVE_AND_TRITON, Check, drawer
from .op import jet_activation


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    draw = drawer(device, dtype)
    pairs = torch.triu_indices(5, 5, device=device)
    for size in (83, 1040):
        tensors = draw((size,), (size,), (5, size), (pairs.shape[1], size))
        yield Check(f"jet activation, R={size}", partial(_jet, tensors, pairs), NATIVE_AND_TRITON)


def _jet(tensors: list[Tensor], pairs: Tensor, backend: Backend) -> Sequence[Tensor]:
    d1, d2, first, second = tensors
    return [
        out
        for old in (second, None)
        for out in jet_activation(d1, d2, first, old, pairs, backend=backend)
    ]
