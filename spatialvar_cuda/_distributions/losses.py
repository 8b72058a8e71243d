"""Losses on tensors.

All take ``mean`` and ``target`` of shape ``(B, n)``. A target that is NaN, or False in ``mask``
(one flag per target, or ``(B, K)`` for ``K`` equal groups), is unobserved and is marginalised.
``reduction="none"`` gives ``(B,)``. A row with nothing observed has loss 0 and does not count in
``"mean"``.
"""

import torch
from torch import Tensor

from .._common.arguments import (
    Reduction,
    as_mean,
    check_reduction,
    per_row,
    read_targets,
    reads_values,
)
from ..kernels._gaussian.faults import refuse_infinite_targets, refuse_values
from ..kernels._gaussian.twin import LOG_2PI, poison
from .base import Predictive
from .gaussian import Gaussian, as_gaussian


def gaussian_nll(
    mean: Tensor,
    covariance: Tensor | Predictive,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The negative log density ``(rᵀΣ⁻¹r + log det Σ + n·log 2π) / 2``, with ``r = target - mean``.

    Args:
        covariance: ``(B, n, n)`` or ``(n, n)``, or a distribution whose Σ is used unrounded.
    """
    dist = as_gaussian(mean, covariance)
    target = dist._targets("target", target, mask)
    return _reduce(-_log_prob(dist, target), target, reduction)


def faithful_loss(
    mean: Tensor,
    covariance: Tensor | Predictive,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """``‖r‖² / 2`` for the mean, plus the NLL of the detached residual for Σ (Stirn et al., 2023).

    Args:
        covariance: As for ``gaussian_nll``.
    """
    dist = as_gaussian(mean, covariance)
    target = dist._targets("target", target, mask)
    nll = -_log_prob(as_gaussian(dist.mean.detach(), dist), target)
    residual = torch.where(target.isnan(), 0.0, target - dist.mean)
    return _reduce(nll + residual.square().sum(-1) / 2, target, reduction)


def diagonal_nll(
    mean: Tensor,
    variance: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """``gaussian_nll`` for a diagonal Σ.

    Args:
        variance: ``(B, n)`` or ``(n,)``, positive.
    """
    return beta_nll(mean, variance, target, beta=0.0, mask=mask, reduction=reduction)


def beta_nll(
    mean: Tensor,
    variance: Tensor,
    target: Tensor,
    *,
    beta: float = 0.5,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Each target's NLL weighted by its detached ``variance ** beta`` (Seitzer et al., 2022).

    Args:
        variance: ``(B, n)`` or ``(n,)``, positive.
        beta: 0 gives ``diagonal_nll``; 1 gives the mean the gradients of the squared error.
    """
    if not 0 <= beta < float("inf"):
        raise ValueError(f"beta must be a finite number, 0 or more, got {beta!r}.")
    mean = as_mean(mean)
    variance = per_row("variance", variance, mean, (mean.shape[-1],))
    target = read_targets("target", target, mask, mean, None)
    hidden = target.isnan()
    residual = (target - mean).masked_fill(hidden, 0.0)
    variance = torch.where(hidden, 1.0, variance)
    terms = (residual.square() / variance + variance.log() + LOG_2PI).masked_fill(hidden, 0.0)
    if beta:
        terms = terms * variance.detach() ** beta
    loss = (terms.sum(-1) / 2).to(mean.dtype)
    finite = loss.isfinite()
    if not reads_values(mean, None):
        loss = loss * poison(finite)
    elif not finite.all():
        refuse_values("mean", mean, ~mean.isfinite(), "finite")
        refuse_infinite_targets("target", target)
        positive = variance.isfinite() & (variance > 0)
        refuse_values("variance", variance, ~positive, "positive and finite")
    return _reduce(loss, target, reduction)


def _log_prob(dist: Gaussian, target: Tensor) -> Tensor:
    return dist._in_chunks(dist._log_prob, "target", target)


def _reduce(losses: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    check_reduction(reduction)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / (target == target).any(-1).expand_as(losses).sum().clamp(min=1)
