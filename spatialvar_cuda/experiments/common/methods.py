"""The paper's six methods: how each reads the covariance network, and what it minimises.

Every loss is Eq. 1, ``log|Σ| + rᵀΣ⁻¹r``, or the method's variant of it, for each row.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._distributions.gaussian import Gaussian
from ..._distributions.losses import beta_nll, faithful_loss, gaussian_nll
from ..._heads import Coefficients
from ..._heads.paper import Covariance, Layout
from ...kernels._gaussian.twin import LOG_2PI

#: Added to a learnt precision's diagonal for scoring, as the paper's authors do.
PRECISION_FLOOR = 0.01


class Method(NamedTuple):
    """One way to learn a covariance.

    Attributes:
        beta: each target's loss is weighted by its detached variance to this power.
        faithful: the mean minimises the squared error, and Σ the loss of the detached residual.
    """

    covariance: Covariance
    beta: float = 0.0
    faithful: bool = False

    def marginal_loss(self, dist: Gaussian, target: Tensor) -> Tensor:
        """The loss over the targets that are not NaN, with the density's ``log 2π`` terms."""
        if self.beta:
            return 2 * beta_nll(dist.mean, dist.variance, target, beta=self.beta, reduction="none")
        loss = faithful_loss if self.faithful else gaussian_nll
        return 2 * loss(dist.mean, dist, target, reduction="none")

    def loss(self, layout: Layout, residual: Tensor, output: Tensor, *terms: Tensor) -> Tensor:
        """The loss of complete rows. It never raises or syncs, so it serves a stack of trials.

        Args:
            residual: ``(..., n)``.
            output: the covariance network's, ``(..., n² + 2)``. The identity ignores it.
            terms: for Spatial Variance, ``JJᵀ`` and ``Tr(H_i H_j)``.
        """
        if self.covariance == "identity":
            return residual.square().sum(-1)
        if self.faithful:
            likelihood = Method(self.covariance).loss
            return residual.square().sum(-1) + likelihood(layout, residual.detach(), output, *terms)
        if self.covariance == "spatial":
            k1, k2, factor = layout.coefficients(output)
            # The residual goes in as the mean, since a NaN target would count as unobserved.
            gaussian = Gaussian.from_terms(
                residual, k1, terms[0], k2, terms[1], factor, validate_args=False
            )
            return -2 * gaussian.log_prob(torch.zeros_like(residual)) - layout.n * LOG_2PI
        if layout.is_precision(self.covariance):
            matrix = layout.matrix(output)
            whitened = (matrix * residual.unsqueeze(-1)).sum(-2)
            return whitened.square().sum(-1) - 2 * _LogAbsDet.apply(matrix)
        variance = layout.deviation(output).square()
        loss = variance.log() + residual.square() / variance
        return (loss * variance.detach() ** self.beta if self.beta else loss).sum(-1)


#: In the order of the paper's tables.
METHODS = {
    "mse": Method("identity"),
    "diagonal": Method("diagonal"),
    "nll": Method("precision"),
    "beta_nll": Method("diagonal", beta=0.5),
    "faithful": Method("precision", faithful=True),
    "spatial": Method("spatial"),
}


class PaperHead(nn.Module):
    """The covariance network as a head of ``SpatialVariance``, which scores a method."""

    def __init__(
        self, network: nn.Module, layout: Layout, covariance: Covariance = "spatial"
    ) -> None:
        super().__init__()
        self.network, self.layout, self.covariance = network, layout, covariance
        self.order = 2 if covariance == "spatial" else 0

    def forward(self, point: Tensor) -> Coefficients:
        output = self.network(point)
        if self.layout.is_precision(self.covariance):
            matrix = self.layout.matrix(output).double()
            floor = PRECISION_FLOOR * torch.eye(self.layout.n, dtype=matrix.dtype).to(matrix)
            output = torch.linalg.cholesky(matrix @ matrix.mT + floor).flatten(1)
        return self.layout.coefficients(output, self.covariance)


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
