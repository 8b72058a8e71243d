"""The covariance network, as a head of ``SpatialVariance``."""

from typing import get_args

import torch
from torch import Tensor, nn

from .._heads import Coefficients
from .._heads.paper import Covariance, Layout
from ._hourglass import HourglassConfig

_HIDDEN = 64
# Of k1 and k2 in `start_at_identity`. It cannot be 0, where a square has no gradient.
_STARTING_ROOT = 0.1


class PoseHead(nn.Module):
    """Merges the hourglass's detached features from fine to coarse, then gives ``n² + 2`` numbers.

    They are a matrix ``A`` and the roots of ``k1`` and ``k2``.

    Args:
        covariance: How they are read. ``"spatial"``: ``k3 = AAᵀ``. ``"precision"``:
            ``Σ⁻¹ = AAᵀ``. ``"diagonal"``: the first ``n`` are standard deviations.
            ``"identity"``: ``Σ = I``, and the head has no parameters.
    """

    def __init__(self, config: HourglassConfig, covariance: Covariance = "spatial") -> None:
        super().__init__()
        if covariance not in get_args(Covariance):
            raise ValueError(
                f"covariance must be one of {get_args(Covariance)}, got {covariance!r}."
            )
        self.covariance = covariance
        self.order = 2 if covariance == "spatial" else 0
        self.in_features = width = config.channels
        self.out_features = n = 2 * config.joints
        if covariance == "identity":
            return
        self.merges = nn.ModuleList(
            nn.Conv2d(width, width, 2, stride=2) for _ in range(config.levels)
        )
        layers: list[nn.Module] = []
        for fan_in in (width, _HIDDEN, _HIDDEN):
            layers += [nn.Linear(fan_in, _HIDDEN), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.last = nn.Linear(_HIDDEN, Layout(n).size)

    @torch.no_grad()
    def start_at_identity(self) -> None:
        """Start at ``A = I``. A random ``A`` is nearly singular, which wrecks a trained mean."""
        if self.covariance == "identity":
            return
        n = self.out_features
        self.last.weight.zero_()
        self.last.bias.zero_()
        self.last.bias[slice(n) if self.covariance == "diagonal" else slice(0, n**2, n + 1)] = 1
        self.last.bias[-2:] = _STARTING_ROOT

    def forward(self, point: Tensor, heatmaps: Tensor, *scales: Tensor) -> Coefficients:
        """``(k1, k2, factor)`` from ``point`` ``(B, channels)`` and the hourglass's extras."""
        layout = Layout(self.out_features)
        if self.covariance == "identity":
            return layout.coefficients(point, "identity")
        with torch.autocast(point.device.type, enabled=False):
            features = (*scales, point[:, :, None, None])
            merged, *coarser = (each.detach().to(self.last.weight.dtype) for each in features)
            for merge, scale in zip(self.merges, coarser, strict=True):
                merged = merge(merged).relu() + scale
            output = self.last(self.body(merged.flatten(1)))
        return layout.coefficients(output, self.covariance)
