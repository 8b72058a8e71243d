"""The rule for a softmax of many rows, as in attention.

With ``δ`` for a tangent less its mean under the output ``y``, the linear map is ``y·δ``. The second
derivative is that same map applied to ``δ_a·δ_b``, which takes half the passes of its parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...._common.torch_private import OpOverload, safe_softmax
from ....kernels import contraction
from ....kernels._backend import Backend
from ..lanes import Lanes
from ..nodes import Curved, Node, OuterProducts, Tangents
from .pointwise import flatten_units


@dataclass
class _State:
    y: Tensor
    centred: tuple[Lanes | None, Tensor] | None = None  # by ``as_units``, for the ``push`` after it


class Softmax(Curved):
    def __init__(self, op: OpOverload, source: Node, axis: int) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.axis = axis % len(self.shape) - len(self.shape)
        self.safe = op is torch.ops.aten._safe_softmax.default  # an all-masked row gives zeros
        self.curved, self.units, self.kept = True, self.size, self.size

    def value(self, *inputs: Tensor) -> Tensor:
        return (safe_softmax if self.safe else torch.softmax)(inputs[0], self.axis)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> _State:
        return _State(value)

    def _centre(self, state: _State, lanes: Lanes | None) -> Tensor:
        assert lanes is not None
        known, state.centred = state.centred, None
        if known is not None and known[0] is lanes:
            return known[1]
        stack = lanes.dense()
        return stack - (stack * state.y).sum(self.axis, True)

    def push(self, state: _State, tangents: Tangents) -> Lanes:
        return Lanes(self._centre(state, tangents[0]), state.y)

    def pull(self, state: _State, cotangents: Lanes, index: int) -> Lanes:
        return self.push(state, [cotangents])

    def second_order(
        self, state: _State, first: Tangents, second: Tangents, pairs: Tensor, backend: Backend
    ) -> tuple[Lanes, Lanes]:
        slopes = self.push(state, first)
        bends = slopes.base[pairs[0]] * slopes.base[pairs[1]]
        bends = bends if second[0] is None else bends + second[0].dense()
        return slopes, self.push(state, [Lanes(bends)])

    def as_units(self, state: _State, cotangents: Lanes, tangents: Tangents) -> list[OuterProducts]:
        weights, slopes = self._centre(state, cotangents), self._centre(state, tangents[0])
        state.centred = tangents[0], slopes
        return [OuterProducts(weights, state.y, slopes, None)]

    def contract(
        self, state: _State, cotangents: Lanes, tangents: Tangents, backend: Backend
    ) -> Tensor:
        (units,) = self.as_units(state, cotangents, tangents)
        return contraction(*flatten_units(units, state.y.shape[0]), backend=backend)
