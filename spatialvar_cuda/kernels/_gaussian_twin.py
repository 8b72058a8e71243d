"""The Gaussian kernels in plain PyTorch: their specification, and their path on any device.

All arithmetic is float64. A NaN in ``target`` is an unobserved target: its row and column of Σ
are replaced by the identity's and its residual by 0, which marginalises it exactly and keeps
every sample the same size. A sample whose Σ cannot be factorised comes out as NaN.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG_2PI = math.log(2 * math.pi)
# Σ counts as symmetric while |Σ_ij - Σ_ji| stays within this share of sqrt(Σ_ii Σ_jj).
ASYMMETRY = 1e-2
# A pivot below n·EPSILON·Σ_ii is rounding noise, so Σ counts as singular.
EPSILON = 2.0**-52


class Parts(NamedTuple):
    """``Σ = covariance + k1·jacobian_gram + k2·hessian_gram + factor·factorᵀ``; None is absent.

    Matrices are ``(B, n, n)``, coefficients ``(B,)`` and ``factor`` is ``(B, n, r)``. Each may be
    float32 or float64.
    """

    covariance: Tensor | None = None
    k1: Tensor | None = None
    jacobian_gram: Tensor | None = None
    k2: Tensor | None = None
    hessian_gram: Tensor | None = None
    factor: Tensor | None = None


def summands(parts: Parts) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The Jacobian term, the Hessian term and the rest of Σ, in float64."""

    def weigh(k: Tensor | None, gram: Tensor | None) -> Tensor | None:
        return None if k is None or gram is None else k.double()[:, None, None] * gram.double()

    rest = None if parts.covariance is None else parts.covariance.double()
    if parts.factor is not None:
        factor = parts.factor.double()
        rest = factor @ factor.mT if rest is None else rest + factor @ factor.mT
    return weigh(parts.k1, parts.jacobian_gram), weigh(parts.k2, parts.hessian_gram), rest


def assemble(parts: Parts) -> Tensor:
    """Σ in float64, ``(B, n, n)``."""
    first, *others = (term for term in summands(parts) if term is not None)
    return sum(others, first)


def restrict(covariance: Tensor, keep: Tensor) -> Tensor:
    """Σ with the identity's rows and columns wherever ``keep`` ``(B, n)`` is False."""
    eye = torch.eye(keep.shape[-1], dtype=covariance.dtype, device=covariance.device)
    return torch.where(keep[:, :, None] & keep[:, None, :], covariance, eye)


def cholesky(covariance: Tensor) -> Tensor:
    """The lower factor of each Σ; all NaN where Σ is not symmetric and positive definite."""
    n = covariance.shape[-1]
    lower, info = torch.linalg.cholesky_ex((covariance + covariance.mT) / 2)
    plain = covariance.detach()
    variance = plain.diagonal(dim1=-2, dim2=-1)
    pivots = lower.detach().diagonal(dim1=-2, dim2=-1).square()
    allowed = ASYMMETRY**2 * variance[..., :, None] * variance[..., None, :]
    symmetric = ((plain - plain.mT).square() <= allowed).flatten(-2).all(-1)
    valid = (info == 0) & symmetric & (pivots > n * EPSILON * variance).all(-1)
    return lower * poison(valid)[..., None, None]


def poison(valid: Tensor) -> Tensor:
    """1 where ``valid`` and NaN elsewhere: a multiplier that spoils gradients as well."""
    return torch.where(valid, 1.0, math.nan)


def whiten(mean: Tensor, target: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The observed mask ``(B, n)``, the factor ``L`` of Σ on it, and ``L⁻¹r`` ``(B, n, 1)``."""
    seen = ~target.isnan()
    residual = torch.where(seen, target.double() - mean.double(), 0.0)
    finite = (residual.isfinite() & mean.isfinite()).all(-1)
    lower = cholesky(restrict(covariance, seen)) * poison(finite)[:, None, None]
    return seen, lower, torch.linalg.solve_triangular(lower, residual[..., None], upper=False)


def log_prob(mean: Tensor, target: Tensor, parts: Parts) -> Tensor:
    """Log density of the observed targets, ``(B,)`` in ``mean``'s dtype; 0 if there are none."""
    seen, lower, white = whiten(mean, target, assemble(parts))
    half_log_det = lower.diagonal(dim1=1, dim2=2).log().sum(1)
    constant = LOG_2PI * seen.sum(1, dtype=torch.float64)
    return (-0.5 * (white.square().sum((1, 2)) + constant) - half_log_det).to(mean.dtype)


def conditional_errors(mean: Tensor, target: Tensor, parts: Parts, group_size: int) -> Tensor:
    """Distance from each group of targets to its mean given all other observed targets.

    With ``Λ = Σ⁻¹`` it is ``‖Λ_gg⁻¹(Λr)_g‖``. Returns ``(B, n / group_size)`` in ``mean``'s
    dtype, NaN for a group with nothing observed.
    """
    batch, n = mean.shape
    groups = n // group_size
    seen, lower, white = whiten(mean, target, assemble(parts))
    eye = torch.eye(n, dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(lower, eye, upper=False).mT
    pull = (inverse @ white).reshape(batch, groups, group_size, 1)
    rows = inverse.reshape(batch, groups, group_size, n)
    errors = torch.linalg.solve_ex(rows @ rows.mT, pull).result
    distance = torch.linalg.vector_norm(errors, dim=(2, 3))
    present = seen.reshape(batch, groups, group_size).any(2)
    return torch.where(present, distance, math.nan).to(mean.dtype)


def condition(mean: Tensor, target: Tensor, parts: Parts) -> tuple[Tensor, Tensor]:
    """Mean (in ``mean``'s dtype) and float64 covariance given the observed targets.

    Observed targets keep their value exactly, and their rows and columns are exactly 0.
    """
    covariance = assemble(parts)
    seen, lower, white = whiten(mean, target, covariance)
    covariance = (covariance + covariance.mT) / 2
    cross = torch.where(seen[:, :, None], covariance, 0.0)
    gain = torch.linalg.solve_triangular(lower, cross, upper=False).mT
    shifted = torch.where(seen, target.double(), mean.double() + (gain @ white)[..., 0])
    rest = torch.where(seen[:, :, None] | seen[:, None, :], 0.0, covariance - gain @ gain.mT)
    valid = white.isfinite().flatten(1).all(1) & covariance.isfinite().flatten(1).all(1)
    spoil = poison(valid)
    return (shifted * spoil[:, None]).to(mean.dtype), rest * spoil[:, None, None]
