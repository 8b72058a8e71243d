"""A batch of multivariate Student-t distributions, on the Gaussian's kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Gamma

from .._common.arguments import as_mean, per_row
from ..kernels._gaussian.faults import refuse_values
from ..kernels._gaussian.twin import LOG_2PI, poison
from .base import Predictive, Settings
from .gaussian import Gaussian
from .special import digamma_step, log_gamma_ratio, student_quantile

# An infinite df is computed as this one, which float64 cannot tell from a Gaussian.
GAUSSIAN_DF = 1e100
# Beyond it the gamma sampler's gradient is noise, and its draws are their mean to seven digits.
_LARGEST_SAMPLED_DF = 1e15


# A dataclass only so that DistributedDataParallel, which ignores pytrees, finds its tensors.
@dataclass(init=False, repr=False, eq=False)
class StudentT(Predictive):
    """A batch of multivariate Student-t distributions, with the members of ``Gaussian``.

    The covariance is ``Σ = scale·df / (df - 2)``. ``covariance_matrix``, ``scale_tril``,
    ``mahalanobis`` and the like all concern Σ, and so need ``df > 2``.

    Args:
        mean: ``(B, n)``, or any ``(..., n)``. With ``df <= 1`` it is only the centre.
        scale: The scale matrix, ``(B, n, n)`` or anything that broadcasts to it.
        df: The degrees of freedom, a number or ``(B,)``: positive, and infinite for a Gaussian.
        extras, backend, validate_args: As for ``Gaussian``.
    """

    _core: Gaussian  # whose covariance is the scale matrix
    _df: Tensor  # float64, with the batch's shape

    def __init__(
        self,
        mean: Tensor,
        scale: Tensor,
        df: Tensor | float,
        *,
        extras: tuple[Any, ...] = (),
        backend: str = "auto",
        validate_args: bool | None = None,
    ) -> None:
        mean = as_mean(mean)
        scale = per_row("scale", scale, mean, (mean.shape[-1],) * 2)
        core = Gaussian(mean, scale, extras=extras, backend=backend, validate_args=validate_args)
        if isinstance(df, Real):
            if not df > 0:
                raise ValueError(f"df must be positive, got {df!r}.")
            df = mean.new_full((), float(df), dtype=torch.float64)
        elif isinstance(df, Tensor) and not (df.is_floating_point() or df.is_complex()):
            df = df.double()
        df = per_row("df", df, mean, ()).double()  # type: ignore[arg-type]
        if core._checks_values():
            refuse_values("df", df.reshape(-1), ~(df > 0).reshape(-1), "positive")
        self._core, self._df = core, df * poison(df > 0)

    @classmethod
    def _of(cls, core: Gaussian, df: Tensor) -> Self:
        dist = object.__new__(cls)
        dist._core, dist._df = core, df
        return dist

    @classmethod
    def _matching(cls, gaussian: Gaussian, df: Tensor) -> Self:
        """The one with the mean and covariance of ``gaussian``, for a float64 ``df`` above 2."""
        core = gaussian._derive(gaussian._moments.scaled(1 - 2 / df))
        return cls._of(core, df.expand(gaussian.batch_shape))

    @property
    def extras(self) -> tuple[Any, ...]:  # type: ignore[override]
        """Further outputs of the model."""
        return self._core.extras

    @property
    def _settings(self) -> Settings:  # type: ignore[override]
        return self._core._settings

    @property
    def mean(self) -> Tensor:
        """``(B, n)``."""
        return self._core.mean

    @property
    def df(self) -> Tensor:
        """``(B,)``, the degrees of freedom."""
        return self._df.to(self.mean.dtype)

    @property
    def scale_matrix(self) -> Tensor:
        """``(B, n, n)``, ``Σ·(df - 2) / df``."""
        return self._core.covariance_matrix

    @property
    def known(self) -> Tensor:
        """``(B, n)``, True for the targets that ``condition`` has fixed."""
        return self._core.known

    @property
    def _finite_df(self) -> Tensor:
        return self._df.clamp(max=GAUSSIAN_DF)

    def gaussian(self) -> Gaussian:
        """The Gaussian with the same mean and covariance. It needs ``df > 2``."""
        df, core = self._finite_df, self._core
        if self._checks_values():
            expected = "above 2 for the covariance to exist"
            refuse_values("df", df.reshape(-1), ~(df > 2).reshape(-1), expected)
        return core._derive(core._moments.scaled(poison(df > 2) / (1 - 2 / df)))

    def entropy(self) -> Tensor:
        """``(B,)``, the entropy of the targets that are not known."""
        half_log_det = self._core._cholesky().diagonal(dim1=-2, dim2=-1).log().sum(-1)
        a, h = self._finite_df / 2, (~self.known).sum(-1, dtype=torch.float64) / 2
        standard = h * LOG_2PI - log_gamma_ratio(a, h) + (a + h) * digamma_step(a, h)
        return (half_log_det + standard).to(self.mean.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """``(*sample_shape, B, n)``, differentiable, in ``df`` too."""
        mean, lower = self.mean, self._core.scale_tril_float64
        shape = (*mean.shape, math.prod(sample_shape))
        noise = torch.randn(shape, dtype=mean.dtype, device=mean.device)
        half = self._df.clamp(max=_LARGEST_SAMPLED_DF) / 2
        # The sampler need not end on NaN. The rate alone spoils that row.
        precision = Gamma(half.nan_to_num(1.0), half, validate_args=False).rsample(shape[-1:])
        draws = mean + (lower @ noise.double()).movedim(-1, 0) * precision.rsqrt()[..., None]
        return draws.reshape(*sample_shape, *mean.shape).to(mean.dtype)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same distributions, broadcast to ``batch_shape``."""
        return self._of(self._core.expand(batch_shape), self._df.expand(tuple(batch_shape)))

    def __getitem__(self, rows: Any) -> Self:
        """The distributions of some rows of the batch. ``extras`` are not carried over."""
        return self._of(self._core[rows], self._df[rows])

    def _log_prob(self, name: str, target: Tensor) -> Tensor:
        moments, target, clash = self._core._align(name, target)
        peak, squared, shrink = self._core._peak_and_distance(name, moments, target)
        count = (target == target).sum(-1, dtype=torch.float64)
        out = log_density(peak, squared, shrink, count, self._finite_df).to(self.mean.dtype)
        return out if clash is None else out + torch.where(clash, -math.inf, 0.0)

    def _conditional_errors(self, name: str, target: Tensor, group_size: int) -> Tensor:
        return self._core._conditional_errors(name, target, group_size)

    def _quantile(self, tail: float, upper: bool) -> Tensor:
        reach = student_quantile(tail, self._finite_df)[..., None] * self._core._deviation()
        return (self.mean - reach if upper else self.mean + reach).to(self.mean.dtype)

    def _condition(self, observed: Tensor) -> Self:
        """Given ``k`` targets, df grows by ``k`` and the scale by ``(df + q) / (df + k)``."""
        core, df = self._core._condition(observed), self._finite_df
        moments, target, _ = self._core._align("observed", observed)
        _, squared, shrink = self._core._peak_and_distance("observed", moments, target)
        count = (target == target).sum(-1, dtype=torch.float64)
        gain = (df + squared / shrink.square()) / (df + count)
        return self._of(core._derive(core._moments.scaled(gain)), self._df + count)

    def _marginal(self, index: Tensor) -> Self:
        return self._of(self._core._marginal(index), self._df)

    def _affine(self, matrix: Tensor, shift: Tensor) -> Self:
        return self._of(self._core._affine(matrix, shift), self._df)

    def _to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return self._of(self._core._to(device, dtype), self._df.to(device))


def log_density(
    peak: Tensor, squared: Tensor, shrink: Tensor | float, count: Tensor, df: Tensor
) -> Tensor:
    """Of a Student-t in ``count`` dimensions, from ``Gaussian._peak_and_distance``."""
    log_shrink = shrink.log() if isinstance(shrink, Tensor) else math.log(shrink)
    falloff = (squared / df + (shrink * shrink - 1)).log1p() - 2 * log_shrink
    return peak + log_gamma_ratio(df / 2, count / 2) - (df + count) / 2 * falloff
