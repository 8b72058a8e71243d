"""Split-conformal ellipsoids around predictions, and the coverage of uncalibrated ones."""

import math
import warnings
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from ._common.arguments import check_level
from ._distributions.base import Predictive, check_distribution
from ._distributions.ellipsoids import mass_within, radius_in_the_plane

__all__ = ["Conformal", "Ellipses", "Region", "coverage", "ellipses", "smallest_level"]

_NAMED_ROWS = 10


class Ellipses(NamedTuple):
    """``centre`` ``(B, 2)``, ``semi_axes`` ``(B, 2)`` with the longer first, and its ``angle``."""

    centre: Tensor
    semi_axes: Tensor
    angle: Tensor


class Conformal:
    """Calibrates the size of predicted ellipsoids on rows that training has not seen.

    A new row lies in ``region(dist, level)`` with probability at least ``level``, whatever the
    true distribution, if it is exchangeable with the calibration rows. That includes which of its
    targets are missing: a row is scored on its observed targets, by a Mahalanobis distance that is
    put on one scale for every number of them. The ellipsoids have the shape of the covariance,
    whatever the family.

    Args:
        dist: The predictions for the calibration rows.
        target: ``(B, n)``, NaN where unobserved. A row with nothing observed is left out.
        mask: As for ``Gaussian.log_prob``.
    """

    def __init__(self, dist: Predictive, target: Tensor, mask: Tensor | None = None) -> None:
        squared, count = _distances(dist, target, mask)
        if not count.any():
            raise ValueError("target must hold at least one observed value, got none.")
        self.scores = _score(squared, count)[count > 0].sort().values.cpu()
        self.out_features = dist.event_shape[0]
        if self.scores.isnan().any():
            raise ValueError("dist must be finite and positive definite in every calibration row.")

    @classmethod
    def from_scores(cls, scores: Tensor, out_features: int) -> "Conformal":
        """Restore one from its two attributes."""
        self = cls.__new__(cls)
        self.scores, self.out_features = scores.double().sort().values, out_features
        return self

    def region(self, dist: Predictive, level: float = 0.9) -> "Region":
        """The region of each row of ``dist``, which must come from the calibrated model."""
        check_distribution("dist", dist)
        if dist.event_shape[0] != self.out_features:
            raise ValueError(
                f"dist must have the {self.out_features} targets that were calibrated, got "
                f"{dist.event_shape[0]}. Calibrate a marginal on its own."
            )
        # In binary, 0.9 is a little more than 9/10, which would skip a rank.
        exact = Fraction(check_level(level)).limit_denominator(10**12)
        rank = math.ceil((len(self.scores) + 1) * exact)
        if rank > len(self.scores):
            raise ValueError(
                f"level {level} needs at least {math.ceil(exact / (1 - exact))} calibration "
                f"rows, got {len(self.scores)}."
            )
        return Region(dist, float(self.scores[rank - 1]), level)


class Region:
    """One ellipsoid per row, ``{y: dist.mahalanobis(y) <= radius}``. Made by ``Conformal``."""

    def __init__(self, dist: Predictive, threshold: float, level: float) -> None:
        self.dist, self.level, self._threshold = dist, level, threshold

    def __repr__(self) -> str:
        return f"Region(level={self.level}, around {self.dist})"

    @property
    def radius(self) -> Tensor:
        """``(B,)``, the Mahalanobis distance of the boundary for a complete row."""
        count = self._free()
        centre, spread = _cube_root_moments(count)
        return (count * (centre + spread * self._threshold).clamp(min=0) ** 3).sqrt()

    def contains(self, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """``(B,)``: whether the observed targets lie inside. True for a row with none."""
        squared, count = _distances(self.dist, target, mask)
        return torch.where(count > 0, _score(squared, count) <= self._threshold, squared == 0)

    def log_volume(self) -> Tensor:
        """``(B,)``, over the targets that ``condition`` has not fixed."""
        half = self._free() / 2
        diagonal = self.dist.scale_tril_float64.diagonal(dim1=-2, dim2=-1)
        half_log_det = diagonal.masked_fill(self.dist.known, 1.0).log().sum(-1)
        ball = half * math.log(math.pi) - torch.lgamma(half + 1)
        return ball + torch.xlogy(2 * half, self.radius) + half_log_det

    def volume(self) -> Tensor:
        """``(B,)``. With many targets, prefer ``log_volume``."""
        return self.log_volume().exp()

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The smallest box around each ellipsoid: its lower and upper corner, ``(B, n)``."""
        deviation = self.dist.covariance_float64.diagonal(dim1=-2, dim2=-1).sqrt()
        reach = self.radius[..., None] * deviation
        return self.dist.mean - reach, self.dist.mean + reach

    def ellipses(self, i: int = 0, j: int = 1) -> Ellipses:
        """The region's shadow on targets ``i`` and ``j``. All pairs hold at once at ``level``."""
        return _ellipses(self.dist.marginal([i, j]), self.radius)

    def _free(self) -> Tensor:
        return (~self.dist.known).sum(-1, dtype=torch.float64)


def ellipses(dist: Predictive, i: int = 0, j: int = 1, level: float = 0.9) -> Ellipses:
    """The ellipses that hold ``level`` of the distribution's own mass on targets ``i``, ``j``."""
    check_distribution("dist", dist)
    pair = dist.marginal([i, j])
    return _ellipses(pair, radius_in_the_plane(pair, check_level(level)))


@torch.no_grad()
def smallest_level(dist: Predictive, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """``(B,)``, the distribution's own mass in the smallest of its ellipsoids that holds each row.

    It is uniform on [0, 1] if ``dist`` is right. It is NaN for a row with nothing observed, and
    for one whose prediction has failed. A mixture's is estimated from a fixed set of draws.
    """
    squared, count = _distances(dist, target, mask)
    levels = mass_within(dist, squared, _scored(dist, target, mask))
    return levels.masked_fill(count == 0, math.nan)


def scored_levels(dist: Predictive, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """``smallest_level`` of the rows that have an observed target. A failed one is infinite."""
    levels, scored = smallest_level(dist, target, mask), _scored(dist, target, mask).any(-1)
    if not scored.any():
        raise ValueError("target must hold at least one observed value, got none.")
    return levels[scored].nan_to_num(math.inf)


def coverage(
    dist: Predictive, target: Tensor, level: float = 0.9, mask: Tensor | None = None
) -> float:
    """The share of rows inside the distribution's own, uncalibrated, ellipsoid of mass ``level``.

    A row whose prediction is NaN is outside. One with nothing observed cannot be judged: it is
    left out, and named in a warning.
    """
    levels = scored_levels(dist, target, mask)
    empty = (~_scored(dist, target, mask).any(-1)).flatten().nonzero().flatten().tolist()
    if empty:
        rows = ", ".join(map(str, empty[:_NAMED_ROWS]))
        more = " and more" if len(empty) > _NAMED_ROWS else ""
        warnings.warn(
            f"coverage leaves out {len(empty)} of {len(empty) + len(levels)} rows, which have no "
            f"target to score: {rows}{more}.",
            stacklevel=2,
        )
    return float((levels <= check_level(level)).double().mean())


def _scored(dist: Predictive, target: Tensor, mask: Tensor | None) -> Tensor:
    """``(B, n)``, True for the targets that are observed and not known."""
    return ~dist._targets("target", target, mask).isnan() & ~dist.known


@torch.no_grad()
def _distances(dist: Predictive, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's squared Mahalanobis distance, and the number of targets behind it."""
    check_distribution("dist", dist)
    count = _scored(dist, target, mask).sum(-1, dtype=torch.float64)
    return dist.mahalanobis(target, mask).double().square(), count


def _cube_root_moments(count: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and deviation of ``(χ²/count)^⅓``, which is nearly normal (Wilson and Hilferty)."""
    variance = 2 / (9 * count.clamp(min=1))
    return 1 - variance, variance.sqrt()


def _score(squared: Tensor, count: Tensor) -> Tensor:
    # Unlike the χ² tail this neither underflows nor needs a root finder to invert.
    centre, spread = _cube_root_moments(count)
    return ((squared / count) ** (1 / 3) - centre) / spread


def _ellipses(pair: Predictive, radius: Tensor) -> Ellipses:
    a, b, _, c = pair.covariance_float64.flatten(-2).unbind(-1)
    major = (a + c) / 2 + torch.hypot((a - c) / 2, b)
    # From the determinant, which survives targets in very different units.
    minor = (a * c - b * b).clamp(min=0) / major.where(major > 0, 1.0)
    semi_axes = radius[..., None] * torch.stack((major, minor), -1).sqrt()
    return Ellipses(pair.mean, semi_axes, torch.atan2(2 * b, a - c) / 2)
