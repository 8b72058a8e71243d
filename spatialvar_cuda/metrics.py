"""CMAE as a TorchMetrics metric. Needs the ``metrics`` extra."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ._distributions.base import Predictive, check_distribution
from ._distributions.cmae import cmae

__all__ = ["ConditionalMeanAbsoluteError"]


class ConditionalMeanAbsoluteError(Metric):
    """``cmae`` over all the rows of all batches and ranks.

    Args:
        group_size: As for ``cmae``.
        kwargs: Those of ``torchmetrics.Metric``.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    total: Tensor
    rows: Tensor

    def __init__(self, group_size: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.group_size = group_size
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("rows", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, preds: Predictive, target: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch. For tensors, pass ``Gaussian(mean, covariance)``."""
        check_distribution("preds", preds)
        target = preds._targets("target", target, mask)
        self.total += cmae(preds.mean, preds, target, self.group_size, reduction="sum").detach()
        self.rows += (~target.isnan() & ~preds.known).any(-1).sum()

    def compute(self) -> Tensor:
        """The mean so far."""
        return self.total / self.rows
