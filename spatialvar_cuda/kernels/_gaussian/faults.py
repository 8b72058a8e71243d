"""Say why a sample of a Gaussian op came out as NaN. Runs only once something has failed."""

from typing import NoReturn

import torch
from torch import Tensor

from . import twin


def first_row(flags: Tensor) -> int:
    """Index of the first sample with any flag set."""
    return int(flags.nonzero()[0, 0])


def refuse_values(name: str, tensor: Tensor, bad: Tensor, expected: str) -> None:
    """Raise if any of ``bad``, which has ``tensor``'s shape, is set."""
    if bad.any():
        raise ValueError(
            f"{name} must be {expected}, got {tensor[bad][0].item()} in row {first_row(bad)}."
        )


def refuse_infinite_targets(name: str, target: Tensor) -> None:
    refuse_values(name, target, target.isinf(), "finite, or NaN where unobserved")


def raise_fault(mean: Tensor, target: Tensor, parts: twin.Parts, row: int, name: str) -> NoReturn:
    """Raise the error that says what is wrong with ``row``, calling the target ``name``."""
    refuse_values("mean", mean, ~mean.isfinite(), "finite")
    refuse_infinite_targets(name, target)
    for field, part in zip(parts._fields, parts, strict=True):
        if part is not None:
            refuse_values(field, part, ~part.isfinite(), "finite")
    sample = twin.Parts(*(None if p is None else p.detach()[row : row + 1].cpu() for p in parts))
    covariance = twin.assemble(sample)
    if not covariance.isfinite().all():
        raise ValueError(f"covariance must be finite, but the terms of row {row} overflow float64.")
    if not twin.is_symmetric(covariance):
        raise ValueError(
            f"covariance must be symmetric, but row {row} differs from its transpose by "
            f"{(covariance - covariance.mT).abs().max():.3g}. If it is a factor L, pass L @ L.mT."
        )
    eigenvalues = torch.linalg.eigvalsh(covariance[0])
    raise ValueError(
        f"covariance must be positive definite, but row {row} has eigenvalues from "
        f"{eigenvalues[0]:.3g} to {eigenvalues[-1]:.3g}. Build it in float64, or add a floor to "
        "its diagonal."
    )
