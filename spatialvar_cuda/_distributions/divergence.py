"""Teaches ``torch.distributions.kl_divergence`` our Gaussian, beside itself and beside torch's."""

import math

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, register_kl

from .._common.arguments import as_target
from .gaussian import Gaussian
from .moments import disagree


@register_kl(Gaussian, Gaussian)
def _between_gaussians(p: Gaussian, q: Gaussian) -> Tensor:
    """``(B,)``. It is infinite unless both have fixed the same targets, at the same values."""
    sizes = zip(p.batch_shape[::-1], q.batch_shape[::-1], strict=False)
    if p.event_shape != q.event_shape or not all(a == b or 1 in (a, b) for a, b in sizes):
        raise ValueError(
            f"p and q must have the same targets and batches that broadcast, got {p} and {q}."
        )
    as_target("q", q.mean, p.mean)
    ours, theirs = p._cholesky(), q._cholesky()
    offset = (p.mean.double() - q.mean.double()).masked_fill(q.known, 0.0)
    ratio = torch.linalg.solve_triangular(theirs, ours, upper=False)
    white = torch.linalg.solve_triangular(theirs, offset[..., None], upper=False)
    squares = ratio.square().sum((-2, -1)) + white.square().sum((-2, -1))
    divergence = (squares - p.event_shape[0]) / 2 - ratio.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    apart = (p.known != q.known) | (q.known & disagree(p.mean, q.mean))
    return (divergence + torch.where(apart.any(-1), math.inf, 0.0)).to(p.mean.dtype)


@register_kl(Gaussian, MultivariateNormal)
def _to_torchs(p: Gaussian, q: MultivariateNormal) -> Tensor:
    return _between_gaussians(p, Gaussian.from_terms(q.mean, factor=q.scale_tril))


@register_kl(MultivariateNormal, Gaussian)
def _from_torchs(p: MultivariateNormal, q: Gaussian) -> Tensor:
    return _between_gaussians(Gaussian.from_terms(p.mean, factor=p.scale_tril), q)
