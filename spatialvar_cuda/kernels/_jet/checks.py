"""The checks of the jet activation: a shape for every tile, and a miniature of any call."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._backend import Backend
from .._check import NATIVE_AND_TRITON, Check, drawer, operands
from .op import jet_activation


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    draw = drawer(device, dtype)
    pairs = torch.triu_indices(5, 5, device=device)
    for size in (83, 1040):
        tensors = draw((size,), (size,), (5, size), (pairs.shape[1], size))
        yield Check(f"jet activation, R={size}", partial(_jet, tensors, pairs), NATIVE_AND_TRITON)


def miniature(
    device: torch.device,
    dtype: torch.dtype,
    size: int = 48,
    curved: bool = True,
    has_second: bool = True,
) -> Iterator[Check]:
    size += 1024 if size > 1 else 0  # several strips of columns
    pairs = torch.triu_indices(5, 5, device=device)
    tensors = drawer(device, dtype)((size,), (size,), (5, size), (pairs.shape[1], size))
    run = partial(_one, tensors, pairs, curved, has_second)
    yield Check(f"jet activation, R={size}", run, ("triton",))


def _one(
    tensors: list[Tensor], pairs: Tensor, curved: bool, has_second: bool, backend: Backend
) -> Sequence[Tensor]:
    d1, d2, first, second = operands(tensors, backend)
    given = d2 if curved else None, first, second if has_second else None
    return jet_activation(d1, *given, pairs.to(first.device), backend=backend)


def _jet(tensors: list[Tensor], pairs: Tensor, backend: Backend) -> Sequence[Tensor]:
    return [out for both in (True, False) for out in _one(tensors, pairs, True, both, backend)]
