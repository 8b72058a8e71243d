"""The paper's fully connected residual network."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn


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

    Maps ``(B, in_features)`` to ``(B, out_features)``. The paper uses one for the mean and one
    for the covariance: ELU, five blocks and a width of ``n² + 2`` for ``n`` targets, or tanh,
    two blocks and a width of 50 for the sinusoids.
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
