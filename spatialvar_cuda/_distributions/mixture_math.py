"""The quantiles and conditional means of a mixture. Tensors are float64."""

import math

import torch
from torch import Tensor

from .._common.torch_private import is_traced
from ..kernels._gaussian.twin import LOG_2PI
from .base import invert_lower
from .special import ROUGH, student_cdf, student_density, student_quantile
from .student import log_density

# The search ends within this share of the tail, and a last Newton step squares that.
_TOLERANCE = 1e-6
# Enough for bisection alone to use up float64.
_MOST_STEPS = 64
# Where the density is nearly 0, between two modes, that last step would leap. This is its longest,
# as a share of the distance at which the components lie.
_LONGEST_POLISH = 1e-3
_NARROWEST = 1e-150


def lower_quantile(
    tail: float, weights: Tensor, centres: Tensor, widths: Tensor, df: Tensor
) -> Tensor:
    """The point with ``tail`` under it, for univariate Student-t components on the last axis."""
    widths = widths.clamp(min=_NARROWEST)
    point = _search(tail, weights.detach(), centres.detach(), widths.detach(), df.detach())
    z = (point[..., None] - centres) / widths
    fixed = z.detach()
    densities = student_density(fixed, df.detach())
    excess = (weights * (student_cdf(fixed, df) + densities * (z - fixed))).sum(-1) - tail
    # This step carries the gradient, by the implicit function theorem.
    step = excess / (weights * densities / widths).sum(-1).detach().clamp(min=_NARROWEST)
    reach = (weights * widths * (1 + fixed.abs())).sum(-1)
    leap = step.detach().masked_fill(step.abs() <= _LONGEST_POLISH * reach, 0.0)
    return point - (step - leap)


def _search(tail: float, weights: Tensor, centres: Tensor, widths: Tensor, df: Tensor) -> Tensor:
    """Newton's method on the log of the mass, kept between the components' own quantiles."""
    own = centres + widths * student_quantile(tail, df)
    low, high, point = own.amin(-1), own.amax(-1), (weights * own).sum(-1)
    last = high - low
    for _ in range(_MOST_STEPS):
        z = (point[..., None] - centres) / widths
        mass = (weights * student_cdf(z, df, ROUGH)).sum(-1)
        miss = (mass / tail).log()
        low, high = torch.where(miss < 0, point, low), torch.where(miss < 0, high, point)
        middle = (low + high) / 2
        going = (miss.abs() > _TOLERANCE) & (low < middle) & (middle < high)
        if not is_traced() and not going.any():
            break
        step = miss * mass / (weights * student_density(z, df) / widths).sum(-1)
        guess = point - step
        trusted = (low < guess) & (guess < high) & (step.abs() <= last)
        guess = torch.where(trusted, guess, middle)
        last, point = (guess - point).abs(), torch.where(going, guess, point)
    return point


def leave_out_errors(
    lower: Tensor, residual: Tensor, seen: Tensor, log_weights: Tensor, df: Tensor, size: int
) -> Tensor:
    """Each group of ``size`` targets less its mean given the others, ``(..., n / size, size)``.

    With ``Λ`` the inverse of a component's scale, its error is ``e = Λ_gg⁻¹(Λr)_g``. The others
    lie at the distance of ``r - e``, and their determinant is ``det Λ_gg / det Λ``. So one factor
    for each component also gives its weight for every group.

    Args:
        lower: ``(..., K, n, n)``, the factors of the scales on the observed targets.
        residual: ``(..., K, n)``, 0 where not ``seen``.
        log_weights, df: ``(..., K)``.
    """
    inverse = invert_lower(lower)
    white = (inverse @ residual[..., None])[..., None, :, :]
    columns = inverse.mT.unflatten(-2, (-1, size))
    blocks, pull = columns @ columns.mT, columns @ white
    if size == 1:
        errors, half_log_blocks = pull / blocks, blocks[..., 0, 0].log() / 2
    else:
        roots = torch.linalg.cholesky_ex(blocks).L
        inverse_roots = invert_lower(roots)
        errors, half_log_blocks = inverse_roots.mT @ (inverse_roots @ pull), _log_diagonal(roots)
    squared = (white - columns.mT @ errors).square().sum((-2, -1))
    counts = seen.unflatten(-1, (-1, size)).sum(-1, dtype=torch.float64)
    others = counts.sum(-1, keepdim=True) - counts
    peak = -_log_diagonal(lower)[..., None] - half_log_blocks - others * LOG_2PI / 2
    evidence = log_density(peak, squared, 1.0, others, df[..., None])
    posterior = (log_weights[..., None] + evidence).softmax(-2)
    return (posterior[..., None] * errors[..., 0]).sum(-3)


def safe_log(weights: Tensor) -> Tensor:
    """A weight of 0 gives ``-inf``, and gets a gradient of 0 in place of NaN."""
    absent = weights == 0
    return weights.masked_fill(absent, 1.0).log().masked_fill(absent, -math.inf)


def _log_diagonal(lower: Tensor) -> Tensor:
    return lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)
