"""The rule for elementwise ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels import contraction, jet_activation
from ....kernels._backend import Backend
from ..lanes import Coefficient, Lanes, product, total
from ..nodes import Curved, Node, OuterProducts, Tangents, Template
from .derivatives import AFFINE, CURVED, PIECEWISE
from .rewrites import any_root
from .shapes import common_leading


class Partials(NamedTuple):
    """``first[k]`` for each live input, and ``(k, l, weight)`` with ``k <= l`` for the Hessian.

    A mixed weight is twice the partial derivative, since it stands for both orders.
    """

    first: dict[int, Coefficient]
    second: list[tuple[int, int, Coefficient]]
    like: Tensor  # no elements, but the value's dtype and number of samples

    def where(self, mask: Tensor, other: float = 0) -> "Partials":
        """These derivatives where ``mask`` is set, and ``other`` elsewhere."""
        rest = self.like.new_full((), other)

        def masked(coefficient: Coefficient) -> Coefficient:
            return torch.where(mask, coefficient, rest)

        first = {k: masked(slope) for k, slope in self.first.items()}
        return Partials(first, [(k, j, masked(bend)) for k, j, bend in self.second], self.like)


class Elementwise(Curved):
    """The chain rule, for any op whose live inputs have the shape of its output."""

    def push(self, state: Partials, tangents: Tangents) -> Lanes:
        return total([t.times(state.first[k]) for k, t in enumerate(tangents) if t is not None])

    def pull(self, state: Partials, cotangents: Lanes, index: int) -> Lanes:
        return cotangents.times(state.first[index])

    def second_order(
        self, state: Partials, first: Tangents, second: Tangents, pairs: Tensor, backend: Backend
    ) -> tuple[Lanes, Lanes]:
        if len(state.first) == 1:
            return self._activation(state, first, second, pairs, backend)
        terms = [self.push(state, second)] if any(second) else []
        for k, other, weight in state.second:
            left, right = _dense(first[k]), _dense(first[other])
            mixed = left[pairs[0]] * right[pairs[1]]
            if k != other:
                mixed, weight = torch.addcmul(mixed, left[pairs[1]], right[pairs[0]]), weight / 2
            terms.append(Lanes(mixed).times(weight))
        return self.push(state, first), total(terms)

    def _activation(
        self, state: Partials, first: Tangents, second: Tangents, pairs: Tensor, backend: Backend
    ) -> tuple[Lanes, Lanes]:
        ((k, _, bend),) = state.second
        shape = (state.like.shape[0], *self.shape)

        def flat(lanes: Lanes | None) -> Tensor:
            return _dense(lanes).expand(-1, *shape).flatten(1)

        d1, d2 = (_tensor(c, state.like).expand(shape).flatten() for c in (state.first[k], bend))
        bends = None if second[k] is None else flat(second[k])
        out = jet_activation(d1, d2, flat(first[k]), bends, pairs, backend=backend)
        return Lanes(out[0].unflatten(1, shape)), Lanes(out[1].unflatten(1, shape))

    def as_units(
        self, state: Partials, cotangents: Lanes, tangents: Tangents
    ) -> list[OuterProducts]:
        units = []
        for k, other, weight in state.second:
            left, right = tangents[k], tangents[other]
            assert left is not None and right is not None
            scale = product(weight, cotangents.scale, left.scale, right.scale)
            units.append(
                OuterProducts(
                    cotangents.base, scale, left.base, None if left is right else right.base
                )
            )
        return units

    def contract(
        self, state: Partials, cotangents: Lanes, tangents: Tangents, backend: Backend
    ) -> Tensor:
        shares = [
            contraction(*flatten_units(units, state.like.shape[0]), backend=backend)
            for units in self.as_units(state, cotangents, tangents)
        ]
        return sum(shares[1:], shares[0])


def _dense(lanes: Lanes | None) -> Tensor:
    assert lanes is not None
    return lanes.dense()


def _tensor(coefficient: Coefficient, like: Tensor) -> Tensor:
    if isinstance(coefficient, Tensor):
        return coefficient.to(like.dtype)
    return like.new_full((), coefficient)


def flatten_units(
    units: OuterProducts, rows: int | None = None
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """Each of the four with its units on one axis, and ``rows`` samples if that is given."""
    cotangents, weight, left, right = units
    stacks = [stack for stack in (cotangents, left, right) if stack is not None]
    shape = common_leading([stack.movedim((0, 1), (-2, -1)) for stack in stacks], 2)
    # The units may come in any order, so take the one in which the tangents lie in memory.
    order = sorted(range(2, left.ndim), key=lambda axis: -left.stride()[axis]) if rows else None

    def flat(stack: Tensor) -> Tensor:
        stack = stack.expand(-1, -1, *shape)
        stack = stack if order is None else stack.permute(0, 1, *order)
        return stack[..., None].flatten(2).expand(-1, rows or -1, -1)

    if weight is not None:
        weight = _tensor(weight, left)
        weight = flat(weight[(None,) * (left.ndim - weight.ndim)])[0]
    return flat(cotangents), weight, flat(left), None if right is None else flat(right)


class Pointwise(Elementwise):
    """An elementwise op of torch. Inputs that are not live have its rank, and may broadcast.

    ``name`` picks its derivatives, and is that of the op by default.
    """

    def __init__(self, template: Template, result: Tensor | Node, name: str = "") -> None:
        super().__init__(template.nodes, result.shape, result.dtype)
        self.template = template
        self.name = name = name or template.op.overloadpacket.__name__
        self.moving = [k for k, node in enumerate(self.inputs) if node.live]
        count = len(self.moving)
        self.is_product = name == "mul" and count == 2
        self.curved = self.live and (self.is_product or not (name in AFFINE or name in PIECEWISE))
        self.crossed = count > 1
        self.units = self.size * (1 if self.is_product else count * (count + 1) // 2)
        is_sum = name in ("add", "sub", "rsub", "neg")
        scaled = name in AFFINE and all(node.live or node.constant for node in self.inputs)
        self.affine = is_sum or (scaled and not self.curved)
        self._is_activation = name in CURVED and self.moving == [0] and template.names[0] == "self"
        self._formula = AFFINE.get(name) or PIECEWISE.get(name)
        self.uses_autograd = not (self._is_activation or self._formula)
        self.moves_data = count > 1 or not self.affine
        self.kept = 0 if self.affine else count * self.size + self.curved * self.units

    @property
    def arguments(self) -> list[Any]:
        """The op's arguments in order, with nodes in place of tensors."""
        return list(self.template.fill(self.inputs).values())  # type: ignore[arg-type]

    def value(self, *inputs: Tensor) -> Tensor:
        return self.template(*inputs)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Partials:
        named = self.template.fill(inputs)
        like = value.new_empty(value.shape[0], 0)
        if self._is_activation:
            slope, bend = CURVED[self.name](value, *named.values())
            return Partials({0: slope}, [(0, 0, bend)], like)
        if self._formula is not None:
            by_name = dict(zip(named, self._formula(value, *named.values()), strict=False))
            first = {k: _cast(by_name[self.template.names[k]], like) for k in self.moving}
            return Partials(first, [(0, 1, 2.0)] * self.is_product, like)
        partials = self._by_autograd(inputs, value, like)
        return partials.where(value != 0) if self.name == "hypot" else partials  # as for a norm

    def _by_autograd(self, inputs: Sequence[Tensor], value: Tensor, like: Tensor) -> Partials:
        ones = torch.ones_like(value)

        def call(*moving: Tensor) -> Tensor:
            given = dict(zip(self.moving, moving, strict=True))
            return self.template(*(given.get(k, tensor) for k, tensor in enumerate(inputs)))

        def slopes(*moving: Tensor) -> tuple[Tensor, ...]:
            return torch.func.vjp(call, *moving)[1](ones)

        point = [inputs[k] for k in self.moving]
        second = []
        for row in range(len(point) * self.curved):
            bends = torch.func.vjp(lambda *moving, row=row: slopes(*moving)[row], *point)[1](ones)
            second += [
                (self.moving[row], k, bend if k == self.moving[row] else 2 * bend)
                for k, bend in zip(self.moving[row:], bends[row:], strict=True)
            ]
        return Partials(dict(zip(self.moving, slopes(*point), strict=True)), second, like)


class Norm(Pointwise):
    """The root of a sum of squares, which has a kink at 0 and not a pole."""

    def __init__(self, square: Node) -> None:
        super().__init__(Template(torch.ops.aten.sqrt.default, {"self": square}), square, "norm")

    def value(self, *inputs: Tensor) -> Tensor:
        return any_root(inputs[0], 2) if inputs[0].requires_grad else inputs[0].sqrt()


def _cast(coefficient: Coefficient | None, like: Tensor) -> Coefficient:
    assert coefficient is not None
    return coefficient.to(like.dtype) if isinstance(coefficient, Tensor) else float(coefficient)


class BatchNorm(Elementwise):
    """In eval mode. The inputs are the operand and then the constants that ``names`` lists."""

    affine = True
    moves_data = False

    def __init__(self, source: Node, constants: dict[str, Node], eps: float) -> None:
        super().__init__((source, *constants.values()), source.shape, source.dtype)
        self.names, self.eps = tuple(constants), eps

    def _affine(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        shape = (1, 1, -1) + (1,) * (len(self.shape) - 2)
        given = {name: t.reshape(shape) for name, t in zip(self.names, inputs[1:], strict=True)}
        scale = (given["running_var"] + self.eps).rsqrt()
        scale = scale * given["weight"] if "weight" in given else scale
        return given["running_mean"], scale, given.get("bias")

    def value(self, *inputs: Tensor) -> Tensor:
        mean, scale, bias = self._affine(inputs)
        centred = inputs[0] - mean
        return centred * scale if bias is None else torch.addcmul(bias, centred, scale)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Partials:
        return Partials({0: self._affine(inputs)[1]}, [], value.new_empty(value.shape[0], 0))
