"""The heads that are trained: a small network on the standardised point."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._common.precision import WideBuffers
from .._distributions.statistics import centre_and_spread, second_moment
from .expansion import Expansion

Coefficients = tuple[Tensor | None, Tensor | None, Tensor | None]

# Learned log scales are held to this range, so that no input can overflow float32 or push the
# condition number of Σ past what float64 can factorise.
_LOG_RANGE = (-20.0, 10.0)


class _LearnedHead(WideBuffers):
    """A small network on the standardised point, whose last layer starts at zero."""

    _version = 1
    order = 0
    centre: Tensor
    inverse_spread: Tensor
    base: Tensor
    floor_scale: Tensor

    def __init__(
        self, in_features: int, out_features: int, hidden: Sequence[int], floor: float, size: int
    ) -> None:
        super().__init__()
        sizes = (in_features, *hidden)
        if not all(isinstance(width, int) and width > 0 for width in (*sizes, out_features)):
            raise ValueError(
                "in_features, out_features and hidden must be positive integers, got "
                f"{in_features!r}, {out_features!r} and {hidden!r}."
            )
        if not 0 < floor < 1:
            raise ValueError(f"floor must lie between 0 and 1, got {floor!r}.")
        self.in_features, self.out_features, self.floor = in_features, out_features, floor
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(sizes):
            layers += [nn.Linear(fan_in, fan_out), nn.SiLU()]
        self.body = nn.Sequential(*layers)
        self.last = nn.Linear(sizes[-1], size)
        self._zero_last_layer()
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("inverse_spread", torch.ones(in_features))
        self.register_buffer("base", torch.eye(out_features))
        self.register_buffer("floor_scale", torch.full((out_features,), math.sqrt(floor)))

    def _zero_last_layer(self) -> None:
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    @torch.no_grad()
    def initialize(self, expansion: Expansion, target: Tensor) -> None:
        """Restart from the residual covariance of ``target`` ``(B, n)``, in the data's units."""
        centre, spread = centre_and_spread(expansion.point)
        self.centre.copy_(centre)
        self.inverse_spread.copy_(torch.where(spread > 0, 1 / spread, 0.0))
        moment = second_moment(target.double() - expansion.mean.double())
        floor = _floor_scale(target, moment.diagonal().sqrt(), self.floor)
        # The relative part keeps collinear residuals factorisable when they dwarf the floor.
        ridge = floor.square() + 1e-12 * moment.diagonal()
        self.base.copy_(torch.linalg.cholesky(moment + ridge.diag()))
        self.floor_scale.copy_(floor)
        self._zero_last_layer()

    def forward(self, point: Tensor, *extras: Any) -> Coefficients:
        """``(k1, k2, factor)`` at ``point`` ``(B, m)``. Extras are not used."""
        if torch.is_autocast_enabled(point.device.type):
            with torch.autocast(point.device.type, enabled=False):
                return self.forward(point)
        # asinh is linear near 0 and logarithmic far out, which tames inputs far from the data.
        centre, last = self.centre, self.last
        features = ((point.to(centre.dtype) - centre) * self.inverse_spread).asinh()
        raw = last(self.body(features.to(last.weight.dtype)))
        return self._coefficients(raw.to(centre.dtype))

    def _coefficients(self, raw: Tensor) -> Coefficients:
        raise NotImplementedError

    def _factor(self, raw: Tensor, scales: Tensor) -> Tensor:
        """``[base·(I + N)·diag(scales), diag(floor_scale)]``, ``N`` strictly lower from ``raw``."""
        n = self.out_features
        # Dividing by √n keeps a row's variance from moving faster as n grows.
        mixing = raw.unflatten(1, (n, n)).tril(-1)
        base = self.base.expand_as(mixing)
        lower = torch.baddbmm(base, base, mixing, alpha=n**-0.5) * scales[:, None, :]
        return torch.cat((lower, self.floor_scale.diag().expand_as(lower)), dim=2)


class DiagonalHead(_LearnedHead):
    """A baseline with independent targets. Arguments as for ``SpatialVarianceHead``."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (64, 64),
        floor: float = 1e-6,
    ) -> None:
        super().__init__(in_features, out_features, hidden, floor, out_features)

    def _coefficients(self, raw: Tensor) -> Coefficients:
        scales = torch.linalg.vector_norm(self.base, dim=1) * raw.clamp(*_LOG_RANGE).exp()
        return None, None, torch.diag_embed(torch.hypot(scales, self.floor_scale))


class CholeskyHead(_LearnedHead):
    """A baseline: ``SpatialVarianceHead`` without the two derivative terms."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (64, 64),
        floor: float = 1e-6,
    ) -> None:
        super().__init__(in_features, out_features, hidden, floor, out_features**2)

    def _coefficients(self, raw: Tensor) -> Coefficients:
        scales = raw[:, :: self.out_features + 1].clamp(*_LOG_RANGE).exp()
        return None, None, self._factor(raw, scales)


class SpatialVarianceHead(_LearnedHead):
    """The default head.

    ``k3 = L₀TTᵀL₀ᵀ + diag(floor·s²)``, where ``T`` is lower triangular with a positive diagonal
    and starts as the identity. ``k1`` and ``k2`` are exponentials times a constant.
    ``initialize`` sets ``L₀L₀ᵀ`` to the residual covariance and scales both terms to it. Until
    then ``L₀ = I`` and ``s = 1``, which suits standardised data.

    Args:
        in_features: ``m``.
        out_features: ``n``.
        hidden: Widths of the hidden layers. ``()`` gives a linear head.
        floor: Σ never falls below ``diag(floor·s²)``. ``s`` is, per target, the smaller of its
            standard deviation and its root mean square residual, as seen by ``initialize``.
        start: The size at which each term starts: the median of ``Tr((L₀L₀ᵀ)⁻¹·term) / n``.
    """

    order = 2
    term_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (64, 64),
        floor: float = 1e-6,
        start: float = 0.1,
    ) -> None:
        super().__init__(in_features, out_features, hidden, floor, out_features**2 + 2)
        if not 0 < start < math.inf:
            raise ValueError(f"start must be positive and finite, got {start!r}.")
        self.start = start
        self.register_buffer("term_scale", torch.full((2,), start))

    @torch.no_grad()
    def initialize(self, expansion: Expansion, target: Tensor) -> None:
        """Restart from the residual covariance of ``target``, and scale both terms to it."""
        super().initialize(expansion, target)
        precision = torch.cholesky_inverse(self.base.double())
        for index, gram in enumerate((expansion.jacobian_gram, expansion.hessian_gram)):
            self.term_scale[index] = self.start
            if gram is not None:
                sizes = gram.double().flatten(1) @ precision.flatten() / self.out_features
                if (sizes > 0).any():
                    self.term_scale[index] /= sizes[sizes > 0].median()

    def _coefficients(self, raw: Tensor) -> Coefficients:
        n = self.out_features
        matrix, weights = raw.split((n * n, 2), dim=1)
        k1, k2 = (self.term_scale * weights.clamp(*_LOG_RANGE).exp()).unbind(1)
        return k1, k2, self._factor(matrix, matrix[:, :: n + 1].clamp(*_LOG_RANGE).exp())


def _floor_scale(target: Tensor, residual_scale: Tensor, floor: float) -> Tensor:
    """The least standard deviation of each target, ``(n,)``, in that target's units."""
    centre, spread = centre_and_spread(target)
    # A constant target has no spread, so its own size sets the unit.
    unit = torch.where(spread > 0, spread, centre.abs())
    unit = torch.where(unit > 0, unit, torch.where(residual_scale > 0, residual_scale, 1.0))
    scale = torch.where(residual_scale > 0, torch.minimum(unit, residual_scale), unit)
    resolution = torch.finfo(target.dtype).eps * torch.maximum(centre.abs(), unit)
    return torch.maximum(math.sqrt(floor) * scale, resolution)
