"""The paper's six methods: how each reads the covariance network, and what it minimises.

Every loss is Eq. 1, ``log|Σ| + rᵀΣ⁻¹r``, or the method's variant of it, for each row. Leading axes
are free, so the same code serves one network and a stack of trials.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._distributions.gaussian import Gaussian
from ...kernels._gaussian.twin import LOG_2PI

METHODS = ("mse", "diagonal", "nll", "beta_nll", "faithful", "spatial")

BETA = 0.5
#: Added to a learnt precision's diagonal for scoring, as the paper's authors do.
PRECISION_FLOOR = 0.01


@dataclass(frozen=True)
class Layout:
    """What the covariance network's ``n² + 2`` outputs mean.

    They are a matrix ``A``, then the roots of ``k1`` and ``k2``. The univariate experiment orders
    them ``k1, k2, k3`` instead, and all of its baselines take the first as a variance.
    """

    n: int
    univariate: bool = False

    @property
    def size(self) -> int:
        return self.n**2 + 2

    def variance(self, output: Tensor) -> Tensor:
        return output[..., : self.n].square()

    def matrix(self, output: Tensor) -> Tensor:
        return output[..., : self.n**2].unflatten(-1, (self.n, self.n))

    def coefficients(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``k1``, ``k2`` and the factor of ``k3``."""
        if self.univariate:
            return output[..., 0].square(), output[..., 1].square(), output[..., 2:, None]
        return output[..., -2].square(), output[..., -1].square(), self.matrix(output)

    def is_precision(self, method: str) -> bool:
        return method in ("nll", "faithful") and not self.univariate


class PaperHead(nn.Module):
    """The covariance network as a head of ``SpatialVariance``."""

    def __init__(self, network: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.network, self.layout = network, layout

    def forward(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.layout.coefficients(self.network(point))


def spatial_loss(
    layout: Layout, residual: Tensor, output: Tensor, jacobian_gram: Tensor, hessian_gram: Tensor
) -> Tensor:
    """The loss of each row under Spatial Variance, NaN where Σ is not positive definite."""
    k1, k2, factor = layout.coefficients(output)
    # The residual goes in as the mean, since a NaN target would count as unobserved.
    gaussian = Gaussian.from_terms(
        residual, k1, jacobian_gram, k2, hessian_gram, factor, validate_args=False
    )
    return -2 * gaussian.log_prob(torch.zeros_like(residual)) - layout.n * LOG_2PI


def baseline_loss(method: str, layout: Layout, residual: Tensor, output: Tensor | None) -> Tensor:
    """The loss of each row under a method other than ``"spatial"``.

    Args:
        residual: ``(..., n)``.
        output: the covariance network's, ``(..., n² + 2)``. ``"mse"`` has none.
    """
    if output is None:
        return residual.square().sum(-1)
    if method == "faithful":
        return residual.square().sum(-1) + baseline_loss("nll", layout, residual.detach(), output)
    if layout.is_precision(method):
        matrix = layout.matrix(output)
        whitened = (matrix * residual.unsqueeze(-1)).sum(-2)
        return whitened.square().sum(-1) - 2 * _LogAbsDet.apply(matrix)
    variance = layout.variance(output)
    loss = variance.log() + residual.square() / variance
    return (loss * variance.detach() ** BETA if method == "beta_nll" else loss).sum(-1)


def baseline_covariance(method: str, layout: Layout, output: Tensor) -> Tensor:
    """The float64 covariance ``(B, n, n)`` that a baseline is scored with."""
    output = output.double()
    identity = torch.eye(layout.n, dtype=output.dtype, device=output.device)
    if method == "mse":
        return identity.expand(len(output), -1, -1)
    if layout.is_precision(method):
        matrix = layout.matrix(output)
        precision = matrix @ matrix.mT + PRECISION_FLOOR * identity
        return torch.cholesky_inverse(torch.linalg.cholesky(precision))
    return layout.variance(output).diag_embed()


class _LogAbsDet(torch.autograd.Function):
    """``log|det A|``. The backward of ``slogdet`` syncs, and raises if any matrix is singular."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, matrix: Tensor) -> Tensor:
        lu, pivots, _ = torch.linalg.lu_factor_ex(matrix)
        ctx.save_for_backward(lu, pivots)
        return lu.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)

    @staticmethod
    def backward(ctx, grad: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        lu, pivots = ctx.saved_tensors
        scaled_identity = grad.unsqueeze(-1).expand(lu.shape[:-1]).diag_embed()
        return torch.linalg.lu_solve(lu, pivots, scaled_identity, adjoint=True)
