"""The rule for matrix products, dot products and products that broadcast."""

import functools
import math
import string
from collections.abc import Sequence

import torch
from torch import Tensor

from ...._common.torch_private import einsum
from ....kernels._backend import Backend
from ....kernels._ops import tracing
from ..lanes import Lanes, total
from ..nodes import Curved, Node, OuterProducts, Shape, Tangents

_CACHED_NUMBERS = 2**20  # Larger intermediates come in fresh pages, which are slow to touch.


class Product(Curved):
    """Multiplies two inputs of equal rank, and adds up the axes where ``shape`` has a 1."""

    crossed = True

    def __init__(self, left: Node, right: Node, shape: Sequence[int]) -> None:
        super().__init__((left, right), shape, torch.promote_types(left.dtype, right.dtype))
        self.curved = left.live and right.live
        self.affine = left.constant or right.constant
        self.work = self.units = math.prod(map(max, left.shape, right.shape))
        self.kept = sum(node.size for node in self.inputs if not node.constant)

    def value(self, *inputs: Tensor) -> Tensor:
        return _fold("Z,Z->Z", inputs[0], inputs[1], self.shape)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Sequence[Tensor]:
        return inputs

    def _times(self, lanes: Lanes, factor: Tensor, shape: Shape) -> Lanes:
        if lanes.base.shape[2:] == shape and math.prod(shape) == self.units:
            return lanes.times(factor)
        return Lanes(_fold("LZ,Z->LZ", lanes.dense(), factor, shape))

    def push(self, state: Sequence[Tensor], tangents: Tangents) -> Lanes:
        if tangents[0] is not None and self.inputs[0] is self.inputs[1]:
            return self._times(tangents[0], 2 * state[0], self.shape)
        return total(
            [self._times(t, state[1 - k], self.shape) for k, t in enumerate(tangents) if t]
        )

    def pull(self, state: Sequence[Tensor], cotangents: Lanes, index: int) -> Lanes:
        return self._times(cotangents, state[1 - index], self.inputs[index].shape)

    def second_order(
        self,
        state: Sequence[Tensor],
        first: Tangents,
        second: Tangents,
        pairs: Tensor,
        backend: Backend,
    ) -> tuple[Lanes, Lanes]:
        left, right = _both(first)
        terms = [
            Lanes(_fold("LZ,LZ->LZ", left[a], right[b], self.shape))
            for a, b in ((pairs[0], pairs[1]), (pairs[1], pairs[0]))[: 2 - (left is right)]
        ]
        terms *= 1 + (left is right)
        if any(second):
            terms.append(self.push(state, second))
        return self.push(state, first), total(terms)

    def as_units(
        self, state: Sequence[Tensor], cotangents: Lanes, tangents: Tangents
    ) -> list[OuterProducts]:
        left, right = _both(tangents)
        return [OuterProducts(cotangents.dense(), 2.0, left, None if left is right else right)]

    def _orders(self, lanes: int, outputs: int, sharing: int = 1) -> list[tuple[int, int]]:
        """The cost of leaving the left tangents, the right ones or the cotangents for last.

        ``sharing`` samples have the same tangents, and so the same products of them.
        """
        sizes = [node.size for node in (*self.inputs, self)]
        stacks = (outputs * lanes, outputs * lanes, -(-lanes * lanes // sharing))
        return [
            (stack * self.work + outputs * lanes * lanes * size, 2 * stack * size)
            for stack, size in zip(stacks, sizes, strict=True)
        ]

    def contraction_cost(self, lanes: int, outputs: int) -> tuple[int, int]:
        work, stored = min(self._orders(lanes, outputs))
        return work, stored + 4 * outputs * lanes * lanes

    def contract(
        self, state: Sequence[Tensor], cotangents: Lanes, tangents: Tangents, backend: Backend
    ) -> Tensor:
        both, given = _both(tangents), cotangents.dense()
        batch, known = state[0].shape[0], not tracing(given)
        sizes = len(both[0]), len(given)
        shared = known and both[0].shape[1] == both[1].shape[1] == 1
        costs = self._orders(*sizes, given.shape[1] if shared else 1)
        planned = self.contraction_cost(*sizes)[1]
        last = costs.index(min(cost for cost in costs if cost[1] <= planned))
        if last == 2:
            pairwise = _fold("XZ,YZ->ZXY", both[0], both[1], self.shape)
            return _fold("IZ,ZXY->ZIXY", given, pairwise, None)
        factors = given, both[1 - last], both[last]
        large = known and given.is_cpu and batch * costs[last][1] > _CACHED_NUMBERS
        return _by_output(*factors) if large else _chained(*factors)


def _chained(cotangents: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """``(1 or B, n, lanes, lanes)``: the product of all three, added up over the nodes' axes."""
    axes = string.ascii_lowercase[: last.ndim - 2]
    kept = "".join(axis for axis, size in zip(axes, last.shape[2:], strict=True) if size != 1)
    # ``pulled`` has to be copied, which is quickest in long runs: so the lanes go last.
    pulled = torch.einsum(f"IZ{axes},XZ{axes}->Z{kept}IX", cotangents, first)
    size, outputs, lanes = math.prod(last.shape[2:]), len(cotangents), len(first)
    rows = pulled.reshape(pulled.shape[0], size, outputs * lanes).mT
    columns = last.reshape(*last.shape[:2], size).permute(1, 2, 0)
    return (rows @ columns).unflatten(1, (outputs, lanes))


def _by_output(cotangents: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """The transpose of ``_chained``, one output at a time, so that no product has to be copied."""
    axes = range(2, last.ndim)
    inner = [axis for axis in axes if last.shape[axis] == 1]
    left = [axis for axis in axes if first.shape[axis] == 1 and axis not in inner]
    right = [axis for axis in axes if cotangents.shape[axis] == 1 and axis not in inner + left]
    common = [axis for axis in axes if axis not in inner + left + right]
    full = torch.broadcast_shapes(*(stack.shape[1:] for stack in (cotangents, first, last)))
    batch, lanes = full[0], len(first)

    def arranged(stack: Tensor, missing: list[int], *groups: list[int]) -> Tensor:
        sizes = [1 if axis in missing else size for axis, size in enumerate(full, 1)]
        stack = stack.expand(-1, *sizes)
        shape = [math.prod(stack.shape[axis] for axis in group) for group in groups]
        return stack.permute(*sum(groups, missing)).reshape(shape)

    weights = arranged(cotangents, right, [0], [1, *common], left, inner)
    columns = arranged(first, left, [1, *common], inner, [*right, 0])
    rows = arranged(last, inner, [1], [0], common + left + right)
    return torch.stack([rows @ (one @ columns).view(batch, -1, lanes) for one in weights], 1)


def _both(tangents: Tangents) -> tuple[Tensor, Tensor]:
    left, right = tangents
    assert left is not None and right is not None
    return left.dense(), right.dense()


def _fold(leading: str, left: Tensor, right: Tensor, shape: Shape | None) -> Tensor:
    """``left * right``, summed down to ``shape``. ``leading`` is the einsum of the front axes."""
    equation, front = _equation(leading, left.ndim, shape)
    result = einsum(equation, left, right)
    return result.reshape(result.shape[:front] + (shape or ()))


@functools.lru_cache(maxsize=1024)
def _equation(leading: str, rank: int, shape: Shape | None) -> tuple[str, int]:
    operands, out = leading.split("->")
    first, second = operands.split(",")
    axes = string.ascii_lowercase[: rank - len(first)]
    kept = "".join(axis for axis, size in zip(axes, shape or (), strict=False) if size != 1)
    return f"{first}{axes},{second}{axes}->{out}{kept}", len(out)
