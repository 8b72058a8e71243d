"""A stacked hourglass (Newell et al., 2016) that recurses until one pixel is left."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._heatmaps import soft_argmax

#: Crop pixels per heatmap pixel.
STRIDE = 4


@dataclass(frozen=True)
class HourglassConfig:
    """The network's sizes. The defaults are the paper's.

    Attributes:
        joints: How many heatmaps, ``J``. The model has ``n = 2·J`` outputs.
        channels: The width of the hourglasses, and so ``m``.
        stacks: Hourglasses in a row.
        heatmap_size: A power of two. Crops are four times as large.
        stem_channels: The width of the first convolution.
    """

    joints: int = 14
    channels: int = 64
    stacks: int = 2
    heatmap_size: int = 64
    stem_channels: int = 64

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            least = 2 if name in ("channels", "heatmap_size") else 1
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
        if self.heatmap_size.bit_count() != 1:
            raise ValueError(f"heatmap_size must be a power of two, got {self.heatmap_size}.")

    @property
    def crop_size(self) -> int:
        return STRIDE * self.heatmap_size

    @property
    def levels(self) -> int:
        """How many halvings lead from a heatmap to one pixel."""
        return self.heatmap_size.bit_length() - 1


class _Residual(nn.Module):
    """A pre-activation bottleneck: 1×1 to half the channels, 3×3, 1×1."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        layers: list[nn.Module] = []
        for fan_in, fan_out, kernel in ((inputs, half, 1), (half, half, 3), (half, outputs, 1)):
            convolution = nn.Conv2d(fan_in, fan_out, kernel, padding=kernel // 2)
            layers += [nn.BatchNorm2d(fan_in), nn.ELU(), convolution]
        self.branch = nn.Sequential(*layers)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.branch(x)


class _Stack(nn.Module):
    """One hourglass, and the layers that turn its output into heatmaps."""

    def __init__(self, config: HourglassConfig) -> None:
        super().__init__()
        width = config.channels
        self.skips, self.down, self.up = (
            nn.ModuleList(_Residual(width, width) for _ in range(config.levels)) for _ in range(3)
        )
        self.bottleneck = _Residual(width, width)
        self.features = nn.Sequential(
            _Residual(width, width), nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.ELU()
        )
        self.heatmaps = nn.Conv2d(width, config.joints, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        scales, skipped = [], []
        for skip, down in zip(self.skips, self.down, strict=True):
            scales.append(x)
            skipped.append(skip(x))
            x = down(F.max_pool2d(x, 2))
        return *self.decode(self.bottleneck(x), skipped), scales

    def decode(self, x: Tensor, skipped: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Heatmaps and features from the narrowest vector and the skips, finest first."""
        for up, skip in zip(self.up, reversed(skipped), strict=True):
            x = skip + F.interpolate(up(x), scale_factor=2.0, mode="nearest")
        features = self.features(x)
        return self.heatmaps(features), features


class StackedHourglass(nn.Module):
    """Maps crops to joint coordinates, with a vector of ``channels`` numbers at its narrowest.

    ``SpatialVariance(model, channels, 2 * joints, at=model.point)`` expands around that vector,
    and holds the skip connections fixed.
    """

    def __init__(self, config: HourglassConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or HourglassConfig()
        width, stem = config.channels, config.stem_channels
        self.stem = nn.Sequential(
            nn.Conv2d(3, stem, 7, stride=2, padding=3),
            nn.BatchNorm2d(stem),
            nn.ELU(),
            _Residual(stem, 2 * stem),
            nn.MaxPool2d(2),
            _Residual(2 * stem, 2 * stem),
            _Residual(2 * stem, width),
        )
        self.stacks = nn.ModuleList(_Stack(config) for _ in range(config.stacks))
        self.merges = nn.ModuleList(
            nn.Conv2d(width + config.joints, width, 1) for _ in range(config.stacks - 1)
        )

    @property
    def point(self) -> str:
        """The name of the submodule that gives the last hourglass's ``(B, channels, 1, 1)``."""
        return f"stacks.{self.config.stacks - 1}.bottleneck"

    def forward(self, crops: Tensor) -> tuple[Tensor, ...]:
        """``(coordinates, heatmaps, *scales)`` for ``crops`` ``(B, 3, crop_size, crop_size)``.

        Returns:
            ``(B, 2·J)`` as ``x₀, y₀, x₁, …`` in heatmap pixels; every stack's heatmaps,
            ``(B, stacks, J, size, size)``; and what enters each level of the last hourglass, from
            ``(B, channels, size, size)`` down to ``(B, channels, 2, 2)``.
        """
        size = self.config.crop_size
        if crops.shape[1:] != (3, size, size):
            raise ValueError(
                f"crops must have shape (B, 3, {size}, {size}), got {tuple(crops.shape)}."
            )
        x = self.stem(crops)
        every = []
        for index, stack in enumerate(self.stacks):
            heatmaps, features, scales = stack(x)
            every.append(heatmaps)
            if index < len(self.merges):
                x = x + self.merges[index](torch.cat((features, heatmaps), dim=1))
        return soft_argmax(heatmaps).flatten(1), torch.stack(every, dim=1), *scales
