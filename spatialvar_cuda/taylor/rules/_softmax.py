"""The rule for a softmax of many rows, as in attention.

With ``δ`` for a tangent less its mean under ``y``, the linear map is ``y·δ``. The second
derivative is that same map applied to ``δ_a·δ_b``, which takes half the passes of its parts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...kernels import contraction
from ...kernels._backend import Backend
from .._lanes import Lanes
from ._node import Curved, Node, Tangents, Units
from ._pointwise import flatten_units


class Softmax(Curved):
    def __init__(self, op: OpOverload, source: Node, axis: int) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.axis = axis % len(self.shape) - len(self.shape)
        self.safe = op is torch.ops.aten._safe_softmax.default  # an all-masked row gives zeros
        self.curved, self.units, self.kept = True, self.size, self.size

    def value(self, *inputs: Tensor) -> Tensor:
        return (torch._safe_softmax if self.safe else torch.softmax)(inputs[0], self.axis)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        return value

    def _map(self, y: Tensor, lanes: Lanes | None) -> Lanes:
        assert lanes is not None
        stack = lanes.dense()
        return Lanes(stack - (stack * y).sum(self.axis, True), y)

    def push(self, state: Tensor, tangents: Tangents) -> Lanes:
        return self._map(state, tangents[0])

    def pull(self, state: Tensor, cotangents: Lanes, index: int) -> Lanes:
        return self._map(state, cotangents)

    def second_order(
        self, state: Tensor, first: Tangents, second: Tangents, pairs: Tensor, backend: Backend
    ) -> tuple[Lanes, Lanes]:
        slopes = self.push(state, first)
        bends = slopes.base[pairs[0]] * slopes.base[pairs[1]]
        bends = bends if second[0] is None else bends + second[0].dense()
        return slopes, self._map(state, Lanes(bends))

    def as_units(self, state: Tensor, cotangents: Lanes, tangents: Tangents) -> list[Units]:
        return [
            Units(self._map(state, cotangents).base, state, self.push(state, tangents).base, None)
        ]

    def contract(
        self, state: Tensor, cotangents: Lanes, tangents: Tangents, backend: Backend
    ) -> Tensor:
        (units,) = self.as_units(state, cotangents, tangents)
        return contraction(*flatten_units(units, state.shape[0]), backend=backend)
