"""How the paper reads its covariance network, for tables and for pose alike."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .learned import Coefficients

Covariance = Literal["spatial", "precision", "diagonal", "identity"]


@dataclass(frozen=True)
class Layout:
    """What the covariance network's ``n² + 2`` outputs mean. Leading axes are free.

    They are a matrix ``A``, then the roots of ``k1`` and ``k2``. The univariate experiment orders
    them ``k1, k2, k3`` instead, and all of its baselines take the first as a deviation.
    """

    n: int
    univariate: bool = False

    @property
    def size(self) -> int:
        return self.n**2 + 2

    def deviation(self, output: Tensor) -> Tensor:
        return output[..., : self.n]

    def matrix(self, output: Tensor) -> Tensor:
        return output[..., : self.n**2].unflatten(-1, (self.n, self.n))

    def is_precision(self, covariance: Covariance) -> bool:
        return covariance == "precision" and not self.univariate

    def coefficients(self, output: Tensor, covariance: Covariance = "spatial") -> Coefficients:
        """``(k1, k2, factor)``. ``"identity"`` reads only the device of ``output``."""
        if covariance == "identity":
            return None, None, torch.eye(self.n, device=output.device)
        if self.is_precision(covariance):
            # Marginalising a target drops rows of Σ and not of its inverse, so Σ is needed.
            return None, None, torch.linalg.inv_ex(self.matrix(output).double()).inverse.mT
        if covariance != "spatial":
            return None, None, self.deviation(output).diag_embed()
        if self.univariate:
            return output[..., 0].square(), output[..., 1].square(), output[..., 2:, None]
        return output[..., -2].square(), output[..., -1].square(), self.matrix(output)
