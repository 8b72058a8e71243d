"""The covariance models that the estimator offers, and their shrinkage toward a constant."""

from typing import Any

import torch
from torch import Tensor, nn

from .._heads import CholeskyHead, Coefficients, DiagonalHead, SpatialVarianceHead
from ._wasserstein import WassersteinHead

Head = DiagonalHead | CholeskyHead | SpatialVarianceHead

KINDS = ("constant", "diagonal", "cholesky", "wasserstein", "spatial")


def make_head(kind: str, m: int, n: int) -> Head:
    """The untrained head for one of ``KINDS``."""
    if kind == "constant":
        head = CholeskyHead(m, n, hidden=())
        head.last.weight.requires_grad_(False)  # It starts at zero, which leaves the bias alone.
        return head
    classes: dict[str, type[Head]] = {
        "diagonal": DiagonalHead,
        "cholesky": CholeskyHead,
        "wasserstein": WassersteinHead,
        "spatial": SpatialVarianceHead,
    }
    return classes[kind](m, n)


class ShrunkHead(nn.Module):
    """``weights[0]·Σ(x) + weights[1]·anchor·anchorᵀ``, above the floor of ``head``."""

    weights: Tensor
    anchor: Tensor

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head, self.order = head, head.order
        self.register_buffer("weights", head.base.new_tensor([1.0, 0.0]))
        self.register_buffer("anchor", torch.zeros_like(head.base))

    def forward(self, point: Tensor, *extras: Any) -> Coefficients:
        return self.shrink(self.head(point))

    def shrink(self, coefficients: Coefficients) -> Coefficients:
        k1, k2, factor = coefficients
        assert factor is not None
        own, constant = self.weights
        learned = own.sqrt() * factor[:, :, : len(self.anchor)]
        fixed = torch.cat((constant.sqrt() * self.anchor, self.head.floor_scale.diag()), dim=1)
        return (
            None if k1 is None else own * k1,
            None if k2 is None else own * k2,
            torch.cat((learned, fixed.expand(len(factor), -1, -1)), dim=2),
        )
