"""The factor that gives Σ the right size: that for which the mean of ``rᵀΣ⁻¹r / n`` is 1."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The largest values are clipped to this rank, so that one gross outlier does not widen every row.
_CLIPPED_AT = 0.995
# Nor may a few more: no value counts for over _REACH times that of this rank, or of a right Σ.
_BULK, _REACH = 0.9, 100.0
# A Student-t takes the size of greatest likelihood, within this factor of that one.
_STUDENT_LEEWAY = 1.2
_STEPS = 30
# Residuals of exactly 0 must not shrink Σ to nothing.
_LEAST_SIZE = 1e-2


class Distances(NamedTuple):
    """For each row ``rᵀΣ⁻¹r``, the number of targets behind it, and a Student-t's df."""

    squared: Tensor
    targets: Tensor
    df: Tensor | None


def pool(parts: Sequence[Distances]) -> Distances:
    squared, targets, df = zip(*parts, strict=True)
    return Distances(
        torch.cat(squared), torch.cat(targets), None if df[0] is None else torch.cat(df)
    )


def right_size(parts: Sequence[Distances]) -> float:
    squared, targets, df = pool(parts)
    ratios = squared / targets
    ranks = [int(share * (len(ratios) - 1)) for share in (_BULK, _CLIPPED_AT)]
    bulk, largest = ratios.sort().values[ranks].tolist()
    size = float(ratios.clamp(max=min(largest, _REACH * max(bulk, 1.0))).mean())
    if not math.isfinite(size):
        raise ValueError(
            "The head must give a finite, positive definite Σ, but on some rows it does not. "
            "Build the layer with validate_args=True to find one."
        )
    size = max(size, _LEAST_SIZE)
    if df is None:
        return size
    likeliest = squared.new_full((), size)
    for _ in range(_STEPS):  # expectation maximisation
        weighted = likeliest * (df + targets) / ((df - 2) * likeliest / squared + 1)
        likeliest = (weighted.sum() / targets.sum()).clamp(min=_LEAST_SIZE)
    return min(max(float(likeliest), size / _STUDENT_LEEWAY), size * _STUDENT_LEEWAY)


def optimism(trained: Sequence[Distances], held_out: Sequence[Distances]) -> float:
    """How much larger Σ must be on new rows than on a head's own, from each fold's two.

    A few groups that differ measure it badly. So its log is shrunk toward 0 by its standard error
    over the folds, as James and Stein shrink a mean.
    """
    # Pooled, the folds' own rows would repeat an outlier more often than it is clipped.
    own = [right_size([part]) for part in trained]
    counts = [len(part.squared) for part in trained]
    gap = math.log(right_size(held_out) / statistics.fmean(own, counts))
    if len(held_out) == 1 or gap == 0:
        return math.exp(gap)
    each = [math.log(right_size([new]) / size) for size, new in zip(own, held_out, strict=True)]
    variance = statistics.variance(each) / len(each)
    return math.exp(gap * max(0.0, 1 - variance / gap**2))
