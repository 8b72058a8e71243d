"""The conditional mean absolute error."""

import math

from torch import Tensor

from .._common.arguments import Reduction, check_group_size, check_reduction
from .base import Predictive
from .gaussian import as_gaussian
from .mixture import Mixture
from .student import StudentT

_OPS = {"none": "cmae_rows", "sum": "cmae_sum", "mean": "cmae_mean"}


def cmae(
    mean: Tensor,
    covariance: Tensor | Predictive,
    target: Tensor,
    group_size: int = 1,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """How far each target lies from its mean given all the other observed targets, on average.

    It rewards correlations and ignores the overall scale of Σ. For a diagonal Σ it is the mean
    absolute error. One factorisation per row serves all targets.

    Args:
        mean: ``(B, n)``.
        covariance: ``(B, n, n)`` or ``(n, n)``, or a distribution, which is moved to ``mean`` and
            gives its own conditional means.
        target: ``(B, n)``, NaN where unobserved.
        group_size: Hide this many consecutive targets at once and take the Euclidean distance.
        mask: True where observed: one flag per target, or ``(B, K)`` for ``K`` equal groups.
        reduction: ``"none"`` gives each row's mean over its observed groups, ``(B,)``. A row with
            nothing observed is NaN there, and does not count in ``"mean"`` and ``"sum"``.
    """
    check_reduction(reduction)
    if isinstance(covariance, Mixture):
        return _of_mixture(mean, covariance, target, group_size, mask, reduction)
    # The conditional means of a Student-t are those of any Gaussian of its shape.
    dist = as_gaussian(mean, covariance._core if isinstance(covariance, StudentT) else covariance)
    check_group_size(group_size, dist.mean.shape[-1])
    moments, target, _ = dist._align("target", dist._targets("target", target, mask))
    return dist._evaluate(_OPS[reduction], moments, target, "target", group_size)[0]


def _of_mixture(
    mean: Tensor,
    dist: Mixture,
    target: Tensor,
    group_size: int,
    mask: Tensor | None,
    reduction: Reduction,
) -> Tensor:
    check_group_size(group_size, dist.event_shape[0])
    mean, target = dist._targets("mean", mean, None), dist._targets("target", target, mask)
    moved = dist._shifted(mean - dist.mean)
    errors, present = moved._errors_and_presence("target", target, group_size)
    counts = present.sum(-1)
    rows = errors.sum(-1) / counts.clamp(min=1)
    if reduction == "none":
        return rows.masked_fill(counts == 0, math.nan).to(mean.dtype)
    return (rows.sum() if reduction == "sum" else rows.sum() / (counts > 0).sum()).to(mean.dtype)
