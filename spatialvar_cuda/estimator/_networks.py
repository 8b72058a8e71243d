"""What lies between a table in raw units and the layer."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._distributions.statistics import centre_and_spread, drop_outliers, second_moment

# Inputs pass unchanged within this many standard deviations, and grow logarithmically beyond.
_LINEAR_RANGE = 4.0


class Units(nn.Module):
    """Maps raw columns to standard ones. It is the identity until ``measure`` is called."""

    x_centre: Tensor
    x_gain: Tensor
    x_range: Tensor
    y_centre: Tensor
    y_scale: Tensor

    def __init__(self, m: int, n: int) -> None:
        super().__init__()
        buffers = {
            "x_centre": torch.zeros(m),
            "x_gain": torch.ones(m),
            "x_range": torch.tensor(torch.inf),
            "y_centre": torch.zeros(n),
            "y_scale": torch.ones(n),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.double())

    def measure(self, x: Tensor, y: Tensor) -> None:
        self.x_centre, spread = centre_and_spread(x)
        self.x_gain = torch.where(spread > 0, 1 / spread, 0.0)
        self.x_range.fill_(_LINEAR_RANGE)
        self.y_centre, spread = centre_and_spread(y)
        scale = torch.where(spread > 0, spread, self.y_centre.abs())
        self.y_scale = torch.where(scale > 0, scale, 1.0)

    def inputs(self, x: Tensor) -> Tensor:
        z = (x - self.x_centre) * self.x_gain
        inner = z.clamp(-self.x_range, self.x_range)
        return inner + (z - inner).asinh()

    def targets(self, y: Tensor) -> Tensor:
        return (y - self.y_centre) / self.y_scale


class MeanNetwork(nn.Module):
    """``linear(x) + root·network(x)``: the network learns whitened residuals of a linear fit.

    Targets that are constant, duplicates, or sums of other columns then stay so in the mean.
    """

    weight: Tensor
    bias: Tensor
    root: Tensor

    def __init__(self, network: Callable[[Tensor], Tensor], m: int, n: int) -> None:
        super().__init__()
        self.network = network
        dtype = working_dtype(network)
        self.register_buffer("weight", torch.zeros(n, m, dtype=dtype))
        self.register_buffer("bias", torch.zeros(n, dtype=dtype))
        self.register_buffer("root", torch.eye(n, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        white = self.network(x).reshape(-1, len(self.bias))
        return functional.linear(x, self.weight, self.bias) + functional.linear(white, self.root)

    def start(self, x: Tensor, y: Tensor) -> Tensor:
        """Fit the linear part to standard ``x`` and ``y``. Returns its residual covariance."""
        design = functional.pad(x.double(), (0, 1), value=1.0)
        clean = drop_outliers(y.double())
        usual = (clean.isnan() == y.isnan()).all(1) & (x.abs() <= 2 * _LINEAR_RANGE).all(1)
        seen = ~clean.isnan() & usual[:, None]
        patterns, pattern_of = seen.unique(dim=1, return_inverse=True)
        solution = design.new_zeros(design.shape[1], y.shape[1])
        for index, rows in enumerate(patterns.T):
            columns = pattern_of == index
            solution[:, columns] = _ridge(design[rows], clean[rows][:, columns])
        moment = second_moment(clean - design @ solution)
        self.weight.copy_(solution[:-1].T)
        self.bias.copy_(solution[-1])
        self.root.copy_(square_root(moment))
        return moment


def default_network(m: int, n: int, hidden: Sequence[int]) -> nn.Module:
    """A SiLU network, smooth so that both terms exist, whose output starts at zero."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise((m, *hidden)):
        layers += [nn.Linear(fan_in, fan_out), nn.SiLU()]
    last = nn.Linear((m, *hidden)[-1], n)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


def working_dtype(model: object) -> torch.dtype:
    """The dtype of a module's weights. float32 for a function."""
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)


def square_root(covariance: Tensor) -> Tensor:
    """``R`` with ``RRᵀ = covariance``, which may be singular. Units do not affect its accuracy."""
    scale = covariance.diagonal().sqrt()
    unit = scale.where(scale > 0, 1.0)
    return scale[:, None] * symmetric_root(covariance / unit / unit[:, None])


def symmetric_root(covariance: Tensor) -> Tensor:
    """The symmetric square root of ``(..., n, n)`` positive semi-definite matrices."""
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt()[..., None, :] @ vectors.mT


def _ridge(design: Tensor, y: Tensor) -> Tensor:
    """Least squares, with a penalty that vanishes once rows far outnumber columns."""
    rows, columns = max(len(design), 1), design.shape[1]
    penalty = rows * ((columns / rows) ** 3 + 1e-10)
    gram = design.T @ design
    gram.diagonal().add_(penalty)
    return torch.linalg.solve(gram, design.T @ y)
