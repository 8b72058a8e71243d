"""The networks and inputs that ``curvature`` is timed on."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spatialvar_cuda.experiments.paper.networks import ResidualNetwork

RANDOM_COUNT = 10
_ACTIVATIONS = (nn.ELU, nn.GELU, nn.Mish, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Softplus, nn.Tanh)
_NORMS = (None, nn.BatchNorm1d, nn.LayerNorm)
# Of B * n * m * (hidden units), which the peers hold several times over.
_MOST_RANDOM_ELEMENTS = 3e7


class Workload(NamedTuple):
    name: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]

    def on(self, device: torch.device) -> tuple[nn.Module, Tensor]:
        """The model, in training mode and with running statistics of its own, and its input."""
        model = self.make()
        with torch.no_grad():
            model(torch.randn(16, *self.shape[1:]))
        return model.to(device), torch.randn(self.shape).to(device)


def paper_network(m: int, n: int, batch: int) -> Workload:
    width = n * n + 2
    name = f"m={m} n={n} width={width} B={batch}"
    return Workload(name, lambda: ResidualNetwork(m, n, width), (batch, m))


def mlp(sizes: list[int], activation: type, norm: type | None = None) -> nn.Module:
    layers = []
    for inputs, outputs in zip(sizes[:-2], sizes[1:-1], strict=True):
        layers += [nn.Linear(inputs, outputs), *([norm(outputs)] if norm else []), activation()]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def random_network(seed: int, position: int) -> Workload:
    """One of ten, whose batch sizes are spread evenly in the logarithm from 1 to 4,096."""
    draw = random.Random(f"{seed} {position}")
    batch = round(4096 ** (position / (RANDOM_COUNT - 1)))
    activation, norm = draw.choice(_ACTIVATIONS), draw.choice(_NORMS)
    while True:
        m, n, width = (round(2 ** draw.uniform(*r)) for r in [(1, 5), (1, 5), (4, 9)])
        depth = draw.randint(1, 6)
        if batch * n * m * width * depth <= _MOST_RANDOM_ELEMENTS:
            break
    kinds = " ".join(kind.__name__.removesuffix("1d") for kind in (activation, norm) if kind)
    name = f"m={m} n={n} {depth}x{width} {kinds} B={batch}"
    return Workload(name, lambda: mlp([m, *[width] * depth, n], activation, norm), (batch, m))


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.SiLU()),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 4 * 4, 32), nn.SiLU(), nn.Linear(32, 6)),
    )


def _transformer() -> nn.Module:
    block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Linear(4, 32), block, nn.Flatten(), nn.Linear(8 * 32, 6))


PAPER_SHAPES = [
    paper_network(*shape)
    for shape in [(3, 9, 32), (3, 9, 256), (4, 14, 32), (7, 21, 32), (10, 10, 32), (20, 20, 32)]
]
CNN = Workload("CNN, 8x8 image, n=6 B=32", _cnn, (32, 1, 8, 8))
TRANSFORMER = Workload("Transformer block, 8x4 input, n=6 B=32", _transformer, (32, 8, 4))
LAYER_NORM = Workload(
    "LayerNorm MLP 16-128-128-128-8 B=32",
    lambda: mlp([16, 128, 128, 128, 8], nn.GELU, nn.LayerNorm),
    (32, 16),
)
HEAD = Workload("head 768-256-256-12 B=8", lambda: mlp([768, 256, 256, 12], nn.GELU), (8, 768))


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def least_flops(model: nn.Module, x: Tensor) -> float:
    """The arithmetic of the cheaper of jets and the sweep, for a fully connected network.

    A multiply-add is two operations. Only matrix products count, and every activation is taken to
    be curved unless all are ReLU.
    """
    layers = linear_layers(model)
    forward = sum(layer.weight.numel() for layer in layers)
    units = sum(layer.out_features for layer in layers[:-1])
    m, n = layers[0].in_features, layers[-1].out_features
    pairs = math.comb(m + 1, 2)
    kinds = {type(module) for module in model.modules()}
    if nn.ReLU in kinds and nn.LayerNorm not in kinds:
        return 2 * len(x) * (1 + min(m, n)) * forward
    return 2 * len(x) * min((1 + m + pairs) * forward, (1 + m + n) * forward + n * units * pairs)
