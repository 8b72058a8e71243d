"""The fitted part of the estimator: raw inputs in, a Gaussian in raw units out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor, nn

from .._distributions.gaussian import Gaussian
from .._layer import SpatialVariance
from ._heads import ShrunkHead, make_head
from ._networks import MeanNetwork, Units, default_network, working_dtype

Model = Callable[[Tensor], Tensor]

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Architecture:
    """All that is needed to rebuild a predictor, but for the user's own model."""

    m: int
    n: int
    covariance: str
    hidden: Sequence[int]
    own_model: bool
    frozen: bool

    def mean(self, model: Model | None) -> Model:
        """The network behind the mean, around a copy of ``model``."""
        if model is None:
            return MeanNetwork(default_network(self.m, self.n, self.hidden), self.m, self.n)
        if isinstance(model, nn.Module):
            model = copy.deepcopy(model).eval()
            if working_dtype(model).itemsize < 4:
                model = model.float()
        return model if self.frozen else MeanNetwork(model, self.m, self.n)

    @property
    def joint(self) -> bool:
        """Whether the mean goes on training along with the covariance."""
        return not self.frozen and self.covariance != "wasserstein"

    def layer(self, mean: Model) -> SpatialVariance:
        """The untrained layer. Where the mean moves on, ``mean`` stays behind as its proxy."""
        head = make_head(self.covariance, self.m, self.n).to(working_dtype(mean))
        model = copy.deepcopy(mean) if self.joint else mean
        proxy = mean if self.joint and head.order else None
        return SpatialVariance(model, self.m, self.n, head=head, proxy=proxy)


class Predictor(nn.Module):
    """``units`` and a trained ``layer``, whose head is a ``ShrunkHead``."""

    def __init__(self, architecture: Architecture, units: Units, layer: SpatialVariance) -> None:
        super().__init__()
        self.architecture, self.units, self.layer = architecture, units, layer
        self.place(self.device).eval()

    @property
    def device(self) -> torch.device:
        return self.units.y_scale.device

    def place(self, device: str | torch.device) -> Self:
        """Move to ``device``, with the default network in that device's dtype.

        On the CPU it is float64, so that a row's result does not depend on the batch around it.
        """
        self.to(device)
        if not self.architecture.own_model:
            self.layer.to(torch.float32 if self.device.type == "cuda" else torch.float64)
        return self

    @torch.no_grad()
    def mean(self, x: Tensor) -> Tensor:
        """``(B, n)`` on the CPU in float64. No derivative is taken."""
        means = [self.layer.model(chunk) for chunk in self._inputs(x).split(_ROWS_AT_ONCE)]
        mean = torch.cat(means).reshape(len(x), -1).double()
        return (mean * self.units.y_scale + self.units.y_centre).cpu()

    @torch.no_grad()
    def forward(self, x: Tensor) -> Gaussian:
        """The distribution on the CPU in float64, with its terms kept apart."""
        seen = self.layer.precompute(self._inputs(x))
        k1, k2, factor = self.layer.head(seen.point)
        parts = (k1, seen.jacobian_gram, k2, seen.hessian_gram, factor)
        terms = (part if part is None else part.double().cpu() for part in parts)
        standard = Gaussian.from_terms(seen.mean.double().cpu(), *terms)
        return standard.affine(shift=self.units.y_centre.cpu(), scale=self.units.y_scale.cpu())

    def _inputs(self, x: Tensor) -> Tensor:
        like = cast(ShrunkHead, self.layer.head).anchor
        return self.units.inputs(x.to(like.device)).to(like.dtype)
