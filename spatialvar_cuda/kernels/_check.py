"""Compares kernels with their twins, for ``spatialvar doctor`` and the tests.

A kernel family joins with a ``checks.py`` in its folder, whose
``checks(device, dtype)`` yields :class:`Check` objects.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ._backend import Backend

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
NATIVE_AND_TRITON: tuple[Backend, ...] = ("native", "triton")


class Check(NamedTuple):
    """``run(backend)`` returns the tensors to compare with those of ``run("torch")``."""

    name: str
    run: Callable[[Backend], Sequence[Tensor]]
    backends: tuple[Backend, ...] = ("native",)


def drawer(device: torch.device, dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    """A seeded function that draws a normal tensor for each shape that it is given."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(s, generator=generator, dtype=dtype).to(device) for s in shapes]

    return draw


def all_checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        if module.name.endswith("checks"):
            family = importlib.import_module(module.name)
            yield from family.checks(device, dtype)


def relative_error(check: Check, backend: Backend) -> float:
    """The worst ``|got - want| / |want|`` over the check's tensors; NaN if any is NaN."""
    errors = [
        (got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-300)
        for got, want in zip(check.run(backend), check.run("torch"), strict=True)
    ]
    return torch.stack(errors).max().item()
