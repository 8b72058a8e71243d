"""The heads that are trained: a small network on the standardised point."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._common.precision import WideBuffers
from .._common.torch_private import PreparesLoading
from .._distributions.statistics import centre_and_spread, second_moment
from .expansion import Expansion

Coefficients = tuple[Tensor | None, Tensor | None, Tensor | None]

# Learned log scales are held to this range, so that no input can overflow float32 or push the
# condition number of Σ past what float64 can factorise.
_LOG_RANGE = (-40.0, 10.0)
# The floor when none is given. Unlike one that is given, it sinks with Σ.
_FLOOR = 1e-6


class _LearnedHead(WideBuffers, PreparesLoading):
    """A small network on the standardised point, whose last layer starts at zero."""

    _version = 1
    order = 0
    sinks = False
    centre: Tensor
    inverse_spread: Tensor
    base: Tensor
    floor_scale: Tensor  # the floor's deviations at the start, and their upper limit
    least_scale: Tensor  # their lower limit
    term_floor: Tensor  # (2, n), what each derivative term adds to them at its starting weight
    follows: Tensor  # 1 if Σ is to follow a model that still learns, else 0: see `_log_scales`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int],
        floor: float | None,
        size: int,
    ) -> None:
        super().__init__()
        sizes = (in_features, *hidden)
        if not all(isinstance(width, int) and width > 0 for width in (*sizes, out_features)):
            raise ValueError(
                "in_features, out_features and hidden must be positive integers, got "
                f"{in_features!r}, {out_features!r} and {hidden!r}."
            )
        self.sinks, floor = floor is None, _FLOOR if floor is None else floor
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
        least = torch.finfo(torch.float32).eps if self.sinks else math.sqrt(floor)
        self.register_buffer("least_scale", torch.full((out_features,), least))
        self.register_buffer("term_floor", torch.zeros(2, out_features))
        self.register_buffer("follows", torch.tensor(float(self.sinks)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, value in _fixed_floor(self.floor_scale).items():
            if not hasattr(self, name):
                self.register_buffer(name, value)

    def _prepare_loading(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}floor_scale" in state:
            for name, value in _fixed_floor(state[f"{prefix}floor_scale"]).items():
                state.setdefault(prefix + name, value)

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
        floor, least = _floor_scales(target, moment.diagonal().sqrt(), self.floor)
        # The relative part keeps collinear residuals factorisable when they dwarf the floor.
        ridge = floor.square() + 1e-12 * moment.diagonal()
        self.base.copy_(torch.linalg.cholesky(moment + ridge.diag()))
        self.floor_scale.copy_(floor)
        self.least_scale.copy_(least if self.sinks else floor)
        self.follows.fill_(self.sinks)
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

    def _log_sizes(self) -> list[int]:
        """The outputs that are the log of a scale or of a term's weight, unless it ``follows``."""
        n, outputs = self.out_features, self.last.out_features
        if outputs == n:
            return list(range(n))
        return [*range(0, n * n, n + 1), *range(n * n, outputs)]

    def _log_scales(self, matrix: Tensor) -> Tensor:
        """``(B, n, n)``, for each entry of the factor the log scale of its row plus its column's.

        The diagonal of ``matrix`` ``(B, n·n)`` scales the columns. But a column is shared with all
        later targets, so one of those could grow precise only by an exact cancellation. In a head
        that ``follows``, the rest of the first row of ``matrix`` scales the later targets' rows.
        """
        n = self.out_features
        rows = nn.functional.pad(matrix[:, 1:n], (1, 0))
        return torch.addcmul(matrix[:, None, :: n + 1], rows.unsqueeze(2), self.follows)

    def _factor(self, mixing: Tensor, logs: Tensor, weights: Tensor | None = None) -> Tensor:
        """``[base·(I + N) ∘ exp(logs), diag(floor)]``, ``N`` strictly lower from ``mixing``."""
        n = self.out_features
        # Dividing by √n keeps a row's variance from moving faster as n grows.
        mixing = mixing.reshape(-1, n, n).tril(-1)
        base = self.base.expand_as(mixing)
        lower = torch.baddbmm(base, base, mixing, alpha=n**-0.5) * _bounded_exp(logs)
        floor = self._floor(torch.linalg.vector_norm(lower.detach(), dim=2), weights)
        return torch.cat((lower, floor.diag_embed()), dim=2)

    def _floor(self, own: Tensor, weights: Tensor | None = None) -> Tensor:
        """``(B, n)``. It sinks with each target's ``own`` deviation, as the model comes to fit.

        So it bounds the correlations, which is all that factorising Σ needs, and not the size.
        It carries no gradient.
        """
        share = math.sqrt(self.floor)
        if weights is None:
            floor = share * own
        else:
            floor = torch.addmm(own, weights.detach().sqrt(), self.term_floor, beta=share)
        return floor.clamp(self.least_scale, self.floor_scale)


class DiagonalHead(_LearnedHead):
    """A baseline with independent targets. Arguments as for ``SpatialVarianceHead``."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (64, 64),
        floor: float | None = None,
    ) -> None:
        super().__init__(in_features, out_features, hidden, floor, out_features)

    def _coefficients(self, raw: Tensor) -> Coefficients:
        scales = torch.linalg.vector_norm(self.base, dim=1) * _bounded_exp(raw)
        return None, None, torch.diag_embed(torch.hypot(scales, self._floor(scales.detach())))


class CholeskyHead(_LearnedHead):
    """A baseline: ``SpatialVarianceHead`` without the two derivative terms."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (64, 64),
        floor: float | None = None,
    ) -> None:
        super().__init__(in_features, out_features, hidden, floor, out_features**2)

    def _coefficients(self, raw: Tensor) -> Coefficients:
        return None, None, self._factor(raw, self._log_scales(raw))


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
            standard deviation and its root mean square residual, as seen by ``initialize``. With
            None it is 1e-6, and ``s`` sinks with the target's predicted deviation, so that Σ stays
            factorisable and can still reach any noise that the targets' dtype resolves. ``k3``
            then also has a scale for each target, and ``k1`` and ``k2`` shrink with the least.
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
        floor: float | None = None,
        start: float = 0.1,
    ) -> None:
        super().__init__(in_features, out_features, hidden, floor, out_features**2 + 2)
        if not 0 < start < math.inf:
            raise ValueError(f"start must be positive and finite, got {start!r}.")
        self.start = start
        self.register_buffer("term_scale", torch.full((2,), start))
        self.term_floor += math.sqrt(start) * self.floor_scale

    @torch.no_grad()
    def initialize(self, expansion: Expansion, target: Tensor) -> None:
        """Restart from the residual covariance of ``target``, and scale both terms to it."""
        super().initialize(expansion, target)
        precision = torch.cholesky_inverse(self.base.double())
        for index, gram in enumerate((expansion.jacobian_gram, expansion.hessian_gram)):
            self.term_scale[index], self.term_floor[index] = self.start, 0.0
            if gram is not None:
                sizes = gram.double().flatten(1) @ precision.flatten() / self.out_features
                if (sizes > 0).any():
                    self.term_scale[index] /= sizes[sizes > 0].median()
                    self.term_floor[index] = math.sqrt(self.start) * self.floor_scale

    def _coefficients(self, raw: Tensor) -> Coefficients:
        n = self.out_features
        matrix, weights = raw.split_with_sizes((n * n, 2), dim=1)
        logs = self._log_scales(matrix)
        # The terms reach every target, so they shrink with the harmonic mean of the pivots'
        # squares. Otherwise they come to stand in for one target's noise, and hold the others wide.
        excess = (-2 * logs.diagonal(dim1=1, dim2=2)).logsumexp(1, keepdim=True) - math.log(n)
        weights = _bounded_exp(torch.addcmul(weights, excess, self.follows, value=-1))
        k1, k2 = (self.term_scale * weights).unbind(1)
        return k1, k2, self._factor(matrix, logs, weights)


def _bounded_exp(logs: Tensor) -> Tensor:
    # The backward pass of hardtanh is one op, and that of clamp is four.
    return nn.functional.hardtanh(logs, *_LOG_RANGE).exp()


def _fixed_floor(floor_scale: Tensor) -> dict[str, Tensor]:
    """The buffers that release 0.1.0 did not save. With these values its Σ is as it was."""
    zeros = floor_scale.new_zeros(2, len(floor_scale))
    return {"least_scale": floor_scale.clone(), "term_floor": zeros, "follows": zeros.new_zeros(())}


def _floor_scales(target: Tensor, residual_scale: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """The floor's first and least deviation for each target, ``(n,)``, in that target's units."""
    centre, spread = centre_and_spread(target)
    # A constant target has no spread, so its own size sets the unit.
    unit = torch.where(spread > 0, spread, centre.abs())
    unit = torch.where(unit > 0, unit, torch.where(residual_scale > 0, residual_scale, 1.0))
    scale = torch.where(residual_scale > 0, torch.minimum(unit, residual_scale), unit)
    resolution = torch.finfo(target.dtype).eps * torch.maximum(centre.abs(), unit)
    first = torch.maximum(math.sqrt(floor) * scale, resolution)
    # A constant target has no noise to reach.
    return first, torch.where(spread > 0, resolution, first)
