"""Compares kernels with their twins, for ``spatialvar doctor``, their first use and the tests.

A kernel family joins with a ``checks.py`` in the folder that has the first word of its name. There
``checks(device, dtype)`` yields :class:`Check` objects, which name their backends and draw from
generators of their own. Triton takes seconds to compile all that they run, so a family may add
``miniature(device, dtype, *variant)``, which yields checks of what one call needs.
"""

import importlib
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Sequence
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
        drawn = (torch.randn(s, generator=generator, dtype=dtype, device="cpu") for s in shapes)
        return [tensor.to(device) for tensor in drawn]

    return draw


def operands(tensors: Sequence[Tensor], backend: Backend) -> list[Tensor]:
    """The twin gets float64 on the CPU, so that neither the card nor TF32 can touch its result."""
    return [tensor.cpu().double() if backend == "torch" else tensor for tensor in tensors]


def all_checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        if module.name.endswith("checks"):
            family = importlib.import_module(module.name)
            yield from family.checks(device, dtype)


def first_use_checks(
    op: str, backend: str, device: torch.device, dtype: torch.dtype, variant: tuple[Hashable, ...]
) -> list[Check]:
    family = importlib.import_module(f"._{op.partition('_')[0]}.checks", __package__)
    if backend == "triton" and hasattr(family, "miniature"):
        return list(family.miniature(device, dtype, *variant))
    return [check for check in family.checks(device, dtype) if backend in check.backends]


def relative_error(check: Check, backend: Backend) -> float:
    """The worst ``|got - want| / |want|`` over the check's tensors; NaN if any is NaN."""
    errors = []
    for pair in zip(check.run(backend), check.run("torch"), strict=True):
        got, want = (tensor.cpu().double() for tensor in pair)
        errors.append((got - want).norm() / want.norm().clamp_min(1e-300))
    return torch.stack(errors).max().item()
