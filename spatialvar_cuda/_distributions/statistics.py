"""Statistics of a table that bear missing values, constant columns and gross outliers."""

import math

import torch
from torch import Tensor

from .gaussian import Gaussian

# An entry is a gross outlier beyond _REACH times its column's _QUANTILE of magnitudes. For normal
# data that is 14 standard deviations, so heavy tails stay in.
_QUANTILE = 0.98
_REACH = 6.0
_EM_STEPS = 20
_EM_ELEMENTS = 2**22


def drop_outliers(deviations: Tensor) -> Tensor:
    """``deviations`` ``(B, n)`` from a centre, with NaN in place of gross outliers."""
    size = deviations.abs()
    typical = size.nanquantile(_QUANTILE, dim=0, interpolation="lower")
    return deviations.masked_fill((size > _REACH * typical) & (typical > 0), math.nan)


def centre_and_spread(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each column without its outliers; exactly 0 if constant."""
    columns = columns.double()
    median = columns.nanmedian(0).values
    deviations = drop_outliers(columns - median)
    offset = deviations.nanmean(0)
    return median + offset, (deviations - offset).square().nanmean(0).sqrt()


def second_moment(residuals: Tensor) -> Tensor:
    """``E[rrᵀ]`` of float64 ``residuals`` ``(B, n)``, positive semi-definite, without outliers.

    Missing entries are integrated out by expectation maximisation. With fewer than ``2n`` rows
    the estimate is shrunk toward its diagonal, since it would be singular or nearly so.
    """
    residuals = drop_outliers(residuals)
    residuals = residuals[~residuals.isnan().all(1)]
    count, n = residuals.shape
    scale = residuals.square().nanmean(0).sqrt().nan_to_num(0.0)
    unit = residuals / scale.where(scale > 0, 1.0)
    partial = unit.isnan().any(1)
    complete = unit[~partial].T @ unit[~partial]
    eye = torch.eye(n, dtype=unit.dtype, device=unit.device)
    shrinkage = max(0.0, 1 - count / (2 * n))
    moment = eye
    for _ in range(_EM_STEPS if partial.any() else 1):
        total = complete
        for rows in unit[partial].split(max(1, _EM_ELEMENTS // n**2)):
            filled = Gaussian(torch.zeros_like(rows), moment + 1e-9 * eye).condition(rows)
            total = total + filled.mean.T @ filled.mean + filled.covariance_float64.sum(0)
        moment = torch.lerp(total / max(count, 1), eye, shrinkage)
    return moment * scale[:, None] * scale
