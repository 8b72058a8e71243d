"""The head of error propagation, which has nothing to train."""

from typing import Any

import torch
from torch import Tensor

from .._common.precision import WideBuffers
from .learned import Coefficients


class PropagationHead(WideBuffers):
    """``k1 = 1`` and ``k2 = ½``: with ``input_covariance``, second-order error propagation.

    Args:
        noise: The covariance ``(n, n)`` of noise on the outputs, positive definite. Without it Σ
            may be singular, and then it has no density.
    """

    _version = 1
    order = 2
    factor: Tensor | None

    def __init__(self, noise: Tensor | None = None) -> None:
        super().__init__()
        factor = None
        if noise is not None:
            if noise.ndim != 2 or noise.shape[0] != noise.shape[1]:
                raise ValueError(f"noise must have shape (n, n), got {tuple(noise.shape)}.")
            factor, info = torch.linalg.cholesky_ex(noise.detach().double())
            if info:
                raise ValueError(f"noise must be positive definite, got {noise}.")
        self.register_buffer("factor", factor)

    def forward(self, point: Tensor, *extras: Any) -> Coefficients:
        """``(1, ½, factor)`` for each row of ``point``."""
        ones = point.new_ones(point.shape[0])
        return ones, ones / 2, self.factor
