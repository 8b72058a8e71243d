"""Split-conformal ellipsoids around predicted Gaussians, and the coverage of uncalibrated ones."""

import math
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from ._distributions.gaussian import Gaussian

__all__ = ["Conformal", "Ellipses", "Region", "coverage", "ellipses", "smallest_level"]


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
    put on one scale for every number of them.

    Args:
        dist: The predictions for the calibration rows.
        target: ``(B, n)``, NaN where unobserved. A row with nothing observed is left out.
        mask: As for ``Gaussian.log_prob``.
    """

    def __init__(self, dist: Gaussian, target: Tensor, mask: Tensor | None = None) -> None:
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

    def region(self, dist: Gaussian, level: float = 0.9) -> "Region":
        """The region of each row of ``dist``, which must come from the calibrated model."""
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

    def __init__(self, dist: Gaussian, threshold: float, level: float) -> None:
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
        return _ellipses(self.dist, i, j, self.radius[..., None])

    def _free(self) -> Tensor:
        return (~self.dist.known).sum(-1, dtype=torch.float64)


def ellipses(dist: Gaussian, i: int = 0, j: int = 1, level: float = 0.9) -> Ellipses:
    """The ellipses that hold ``level`` of the Gaussian's own mass on targets ``i`` and ``j``."""
    return _ellipses(dist, i, j, math.sqrt(-2 * math.log1p(-check_level(level))))


def smallest_level(dist: Gaussian, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """``(B,)``, the mass of the smallest Gaussian ellipsoid that holds each row.

    It is uniform on [0, 1] if ``dist`` is right, and NaN for a row with nothing observed.
    """
    squared, count = _distances(dist, target, mask)
    return torch.special.gammainc(count / 2, squared / 2).masked_fill(count == 0, math.nan)


def coverage(
    dist: Gaussian, target: Tensor, level: float = 0.9, mask: Tensor | None = None
) -> float:
    """The share of rows inside the Gaussian's own, uncalibrated, ellipsoid of mass ``level``."""
    levels = smallest_level(dist, target, mask)
    return float((levels[~levels.isnan()] <= check_level(level)).double().mean())


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, got {level!r}.")
    return float(level)


@torch.no_grad()
def _distances(dist: Gaussian, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's squared Mahalanobis distance, and the number of targets behind it."""
    target = dist._targets("target", target, mask)
    count = (~target.isnan() & ~dist.known).sum(-1, dtype=torch.float64)
    return dist.mahalanobis(target).double().square(), count


def _cube_root_moments(count: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and deviation of ``(χ²/count)^⅓``, which is nearly normal (Wilson and Hilferty)."""
    variance = 2 / (9 * count.clamp(min=1))
    return 1 - variance, variance.sqrt()


def _score(squared: Tensor, count: Tensor) -> Tensor:
    # Unlike the χ² tail this neither underflows nor needs a root finder to invert.
    centre, spread = _cube_root_moments(count)
    return ((squared / count) ** (1 / 3) - centre) / spread


def _ellipses(dist: Gaussian, i: int, j: int, radius: Tensor | float) -> Ellipses:
    pair = dist.marginal([i, j])
    a, b, _, c = pair.covariance_float64.flatten(-2).unbind(-1)
    major = (a + c) / 2 + torch.hypot((a - c) / 2, b)
    # From the determinant, which survives targets in very different units.
    minor = (a * c - b * b).clamp(min=0) / major.where(major > 0, 1.0)
    semi_axes = radius * torch.stack((major, minor), -1).sqrt()
    return Ellipses(pair.mean, semi_axes, torch.atan2(2 * b, a - c) / 2)
