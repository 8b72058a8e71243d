"""The paper's fully connected residual networks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._heads.paper import Layout


class ResidualBlock(nn.Module):
    """``h + act(BatchNorm(Linear(act(Linear(h)))))``."""

    def __init__(self, width: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.first = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.activation = activation()

    def forward(self, h: Tensor) -> Tensor:
        return h + self.activation(self.norm(self.second(self.activation(self.first(h)))))


class ResidualNetwork(nn.Module):
    """``z = Linear(x)``, ``h = z + act(z)``, residual blocks, then a linear output.

    Maps ``(B, in_features)`` to ``(B, out_features)``.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        blocks: int = 5,
        activation: Callable[[], nn.Module] = nn.ELU,
    ) -> None:
        super().__init__()
        self.stem = nn.Linear(in_features, width)
        self.activation = activation()
        self.blocks = nn.Sequential(*(ResidualBlock(width, activation) for _ in range(blocks)))
        self.output = nn.Linear(width, out_features)

    def forward(self, x: Tensor) -> Tensor:
        z = self.stem(x)
        return self.output(self.blocks(z + self.activation(z)))


@dataclass(frozen=True)
class NetworkPair:
    """The mean's network and the covariance's, for a trial with ``m`` inputs."""

    m: int
    layout: Layout

    @property
    def width(self) -> int:
        return 50 if self.layout.univariate else self.layout.size

    @property
    def blocks(self) -> int:
        return 2 if self.layout.univariate else 5

    @property
    def weights(self) -> int:
        """About how many both networks have."""
        return (4 * self.blocks + 1) * self.width**2

    def build(self, seed: int) -> list[ResidualNetwork]:
        """The mean network and the covariance network, which depend on ``seed`` alone."""
        activation = nn.Tanh if self.layout.univariate else nn.ELU
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return [
                ResidualNetwork(self.m, outputs, self.width, self.blocks, activation)
                for outputs in (self.layout.n, self.layout.size)
            ]
