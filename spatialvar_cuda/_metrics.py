"""The conditional mean absolute error."""

from torch import Tensor

from ._arguments import Reduction
from ._gaussian import Gaussian, as_gaussian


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
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    dist = as_gaussian(mean, covariance)
    target = dist._target("target", target, mask)
    errors = dist.conditional_errors(target, group_size)
    # Count by the targets, not by the errors: the NaN of a failed row must reach the result.
    seen = target == target
    if dist._known is not None:
        seen = seen & ~dist.known
    seen = seen.unflatten(-1, (errors.shape[-1], group_size)).any(-1)
    counts = seen.sum(-1)
    totals = errors.where(seen, 0.0).sum(-1)
    if reduction == "none":
        return totals / counts
    total = (totals / counts.clamp(min=1)).sum()
    return total if reduction == "sum" else total / counts.count_nonzero()
