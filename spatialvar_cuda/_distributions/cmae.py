"""The conditional mean absolute error."""

from torch import Tensor

from .._common.arguments import Reduction, check_group_size, check_reduction
from .gaussian import Gaussian, as_gaussian

_OPS = {"none": "cmae_rows", "sum": "cmae_sum", "mean": "cmae_mean"}


def cmae(
    mean: Tensor,
    covariance: Tensor | Gaussian,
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
        covariance: ``(B, n, n)`` or ``(n, n)``, or a ``Gaussian`` whose Σ is used unrounded.
        target: ``(B, n)``, NaN where unobserved.
        group_size: Hide this many consecutive targets at once and take the Euclidean distance.
        mask: True where observed: one flag per target, or ``(B, K)`` for ``K`` equal groups.
        reduction: ``"none"`` gives each row's mean over its observed groups, ``(B,)``. A row with
            nothing observed is NaN there, and does not count in ``"mean"`` and ``"sum"``.
    """
    check_reduction(reduction)
    dist = as_gaussian(mean, covariance)
    check_group_size(group_size, dist.mean.shape[-1])
    moments, target, _ = dist._align("target", dist._targets("target", target, mask))
    return dist._evaluate(_OPS[reduction], moments, target, "target", group_size)[0]
