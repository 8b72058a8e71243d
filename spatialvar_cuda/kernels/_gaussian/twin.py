"""The Gaussian kernels in plain PyTorch: their specification, and their path on any device.

All arithmetic is float64. A NaN in ``target`` is an unobserved target: its row and column of Σ
are replaced by the identity's and its residual by 0, which marginalises it exactly and keeps
every sample the same size. A sample that is not finite, or whose Σ is not symmetric, or not
positive definite on the observed targets, comes out as NaN. With ``whole``, Σ must be positive
definite on all targets.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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
        return None if k is None or gram is None else k.double()[..., None, None] * gram.double()

    rest = None if parts.covariance is None else parts.covariance.double()
    if parts.factor is not None:
        factor = parts.factor.double()
        rest = factor @ factor.mT if rest is None else rest + factor @ factor.mT
    return weigh(parts.k1, parts.jacobian_gram), weigh(parts.k2, parts.hessian_gram), rest


def assemble(parts: Parts) -> Tensor:
    """Σ in float64, ``(B, n, n)``."""
    first, *others = (term for term in summands(parts) if term is not None)
    return sum(others, first)


def poison(valid: Tensor) -> Tensor:
    """1 where ``valid`` and NaN elsewhere: a multiplier that spoils gradients as well."""
    return torch.where(valid, 1.0, math.nan)


def is_symmetric(covariance: Tensor) -> Tensor:
    """``(B,)``. False too where an entry is not finite."""
    variance = covariance.diagonal(dim1=1, dim2=2).abs()
    allowed = ASYMMETRY**2 * variance[:, :, None] * variance[:, None, :]
    return ((covariance - covariance.mT).square() <= allowed).flatten(1).all(1)


def _factorise(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, and whether it exists."""
    lower, info = torch.linalg.cholesky_ex(covariance)
    pivots = lower.detach().diagonal(dim1=1, dim2=2).square()
    least = covariance.shape[1] * EPSILON * covariance.detach().diagonal(dim1=1, dim2=2)
    return lower, (info == 0) & (pivots > least).all(1)


class Whitened(NamedTuple):
    """What every op starts from."""

    covariance: Tensor  # Σ, made exactly symmetric
    seen: Tensor  # (B, n)
    lower: Tensor  # the factor L of Σ on the observed targets
    white: Tensor  # L⁻¹r, (B, n, 1)
    spoil: Tensor  # (B, 1, 1): NaN for a failed sample, else 1

    def inverse(self) -> Tensor:
        """``L⁻ᵀ``."""
        eye = torch.eye(self.seen.shape[1], dtype=torch.float64, device=self.seen.device)
        return torch.linalg.solve_triangular(self.lower, eye.expand_as(self.lower), upper=False).mT


def whiten(mean: Tensor, target: Tensor, parts: Parts, whole: bool) -> Whitened:
    covariance = assemble(parts)
    seen = ~target.isnan()
    residual = torch.where(seen, target.double() - mean.double(), 0.0)
    valid = (residual.isfinite() & mean.isfinite()).all(1) & is_symmetric(covariance.detach())
    covariance = (covariance + covariance.mT) / 2
    if whole:
        valid = valid & _factorise(covariance.detach())[1]
    eye = torch.eye(mean.shape[1], dtype=torch.float64, device=mean.device)
    lower, exists = _factorise(torch.where(seen[:, :, None] & seen[:, None, :], covariance, eye))
    spoil = poison(valid & exists)[:, None, None]
    lower = lower * spoil
    white = torch.linalg.solve_triangular(lower, residual[..., None], upper=False) * spoil
    return Whitened(covariance, seen, lower, white, spoil)


def log_prob(state: Whitened) -> Tensor:
    """Log density of the observed targets, ``(B,)``; 0 if there are none."""
    half_log_det = state.lower.diagonal(dim1=1, dim2=2).log().sum(1)
    constant = LOG_2PI * state.seen.sum(1, dtype=torch.float64)
    return -0.5 * (state.white.square().sum((1, 2)) + constant) - half_log_det


def conditional_errors(state: Whitened, group_size: int) -> tuple[Tensor, Tensor]:
    """Distance from each group of targets to its mean given all other observed targets.

    With ``Λ = Σ⁻¹`` it is ``‖Λ_gg⁻¹(Λr)_g‖``. Returns that, ``(B, n / group_size)``, and whether
    each group has an observed target.
    """
    batch, n = state.seen.shape
    shape = (batch, n // group_size, group_size)
    inverse = state.inverse()
    rows = inverse.reshape(*shape, n)
    pull = (inverse @ state.white).reshape(*shape, 1)
    errors = torch.linalg.solve_ex(rows @ rows.mT, pull).result
    return torch.linalg.vector_norm(errors, dim=(2, 3)), state.seen.reshape(shape).any(2)


def cmae(state: Whitened, group_size: int, reduction: str) -> Tensor:
    """Each row's mean error over its observed groups, or the sum or mean over rows with any."""
    errors, present = conditional_errors(state, group_size)
    counts = present.sum(1)
    rows = errors.where(present, 0.0).sum(1) / counts.clamp(min=1) * state.spoil[:, 0, 0]
    if reduction == "rows":
        return rows.where(counts > 0, math.nan)
    return rows.sum() if reduction == "sum" else rows.sum() / counts.count_nonzero()


def condition(state: Whitened, mean: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and covariance given the observed targets.

    Observed targets keep their value exactly, and their rows and columns are exactly 0.
    """
    covariance, seen, lower, white, spoil = state
    cross = torch.where(seen[:, :, None], covariance, 0.0)
    gain = torch.linalg.solve_triangular(lower, cross, upper=False).mT
    shifted = torch.where(seen, target.double(), mean.double() + (gain @ white)[..., 0])
    rest = torch.where(seen[:, :, None] | seen[:, None, :], 0.0, covariance - gain @ gain.mT)
    return shifted * spoil[:, 0], (rest + rest.mT) / 2 * spoil


def forward(
    op: str, mean: Tensor, target: Tensor, parts: Parts, whole: bool, group_size: int
) -> list[Tensor]:
    """The results of one op. Matrices are float64, and the others have ``mean``'s dtype."""
    if op == "assemble":
        return [assemble(parts)]
    state = whiten(mean, target, parts, whole)
    if op == "cholesky":
        return [state.lower]
    if op == "condition":
        shifted, rest = condition(state, mean, target)
        return [shifted.to(mean.dtype), rest]
    if op == "log_prob":
        out = log_prob(state)
    elif op == "mahalanobis":
        out = torch.linalg.vector_norm(state.white, dim=(1, 2))
    elif op == "conditional_errors":
        errors, present = conditional_errors(state, group_size)
        out = errors.where(present, math.nan)
    else:
        out = cmae(state, group_size, op.removeprefix("cmae_"))
    return [out.to(mean.dtype)]


def backward(
    upstream: Tensor,
    mean: Tensor,
    target: Tensor,
    parts: Parts,
    whole: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The ``wanted`` gradients of ``log_prob``, out of ``(mean, target, *parts)``.

    With ``α = Σ⁻¹r``, that of the mean is ``α`` and that of Σ is ``(ααᵀ - Σ⁻¹) / 2``.
    """
    state = whiten(mean, target, parts, whole)
    inverse = state.inverse()
    pull = inverse @ state.white
    scale = upstream.double()[:, None, None]
    both = state.seen[:, :, None] & state.seen[:, None, :]
    sigma = scale / 2 * both * (pull @ pull.mT - inverse @ inverse.mT)
    inputs: tuple[Any, ...] = (mean, target, *parts)
    k1, jacobian_gram, k2, hessian_gram, factor = inputs[3:]
    formulas = (
        lambda: (scale * pull)[..., 0],
        lambda: (-scale * pull)[..., 0],
        lambda: sigma,
        lambda: (sigma * jacobian_gram).sum((1, 2)),
        lambda: sigma * k1[:, None, None],
        lambda: (sigma * hessian_gram).sum((1, 2)),
        lambda: sigma * k2[:, None, None],
        lambda: 2 * sigma @ factor.double(),
    )
    chosen = zip(formulas, inputs, wanted, strict=True)
    return [formula().to(value.dtype) for formula, value, want in chosen if want]
