"""Takes the square of a root without taking the root, so that it is smooth at 0."""

import copy
from collections.abc import Sequence

import torch

from ..nodes import Node, Template
from .pointwise import Pointwise
from .product import Product
from .shapes import Concatenate, Gather, Rearrange, Sum

aten = torch.ops.aten
_REACH = 16  # The most ops that are looked through. It bounds the work on long chains.


def is_square_root(node: Pointwise) -> bool:
    return node.name == "sqrt" or (node.name == "pow" and node.arguments[1] == 0.5)


def factors(node: Node) -> tuple[Node, Node] | None:
    """The two live nodes that ``node`` is the elementwise product of, if it is one."""
    if not isinstance(node, Pointwise) or not node.live:
        return None
    squares = node.name == "pow" and node.arguments[1] == 2
    return (node.inputs[0], node.inputs[-1]) if squares or node.is_product else None


def without_root(node: Node) -> Node:
    """``node``, or an equivalent with no root if it multiplies two multiples of one."""
    if (pair := factors(node)) is None:
        return node
    (left, left_scalings), (right, right_scalings) = map(_unscaled, pair)
    square = _square(left, _REACH) if _is_same(left, right) else None
    return node if square is None else _scaled(square, left_scalings + right_scalings)


def is_sum_of_squares(node: Node, reach: int = _REACH) -> bool:
    node, _ = _unscaled(node)
    if pair := (node.inputs if isinstance(node, Product) else factors(node)):
        return _is_same(_unscaled(pair[0])[0], _unscaled(pair[1])[0])
    adds = isinstance(node, Rearrange) or (isinstance(node, Pointwise) and node.name == "add")
    return adds and reach > 0 and all(is_sum_of_squares(part, reach - 1) for part in node.inputs)


def _is_same(a: Node, b: Node, reach: int = _REACH // 2) -> bool:
    """Whether two nodes come from the same values by the same ops."""

    def settings(node: Node) -> object:
        if isinstance(node, Pointwise):
            return node.name, node.template.op, node.template.names, repr(node.template.named)
        return vars(node) | {"inputs": None, "source": None}

    if a is b or not reach or not isinstance(a, Pointwise | Product | Rearrange):
        return a is b
    if type(a) is not type(b) or settings(a) != settings(b) or len(a.inputs) != len(b.inputs):
        return False
    return all(_is_same(p, q, reach - 1) for p, q in zip(a.inputs, b.inputs, strict=True))


def _unscaled(node: Node) -> tuple[Node, list[Pointwise]]:
    """What ``node`` is a fixed multiple of, and the ops that scale it."""
    scalings: list[Pointwise] = []
    while isinstance(node, Pointwise) and len(node.moving) == 1 and len(scalings) < _REACH:
        if node.name not in ("mul", "div", "neg") or len(node.arguments) > 2:
            break
        scalings.append(node)
        node = node.inputs[node.moving[0]]
    return node, scalings


def _scaled(node: Node, scalings: Sequence[Pointwise]) -> Node:
    for scaling in scalings:
        node = _applied(scaling, [node if source.live else source for source in scaling.inputs])
    return node


def _applied(node: Node, inputs: Sequence[Node]) -> Node:
    """The op of ``node`` on other inputs of the same shapes."""
    other = copy.copy(node)
    other.inputs = tuple(inputs)
    if isinstance(other, Rearrange):
        (other.source,) = inputs
    return other


def _square(node: Node, reach: int) -> Node | None:
    """The square of ``node`` if it holds roots, which may have been scaled and moved about."""
    node, scalings = _unscaled(node)
    if not node.live or not reach:
        return None
    if isinstance(node, Pointwise):
        square = _radicand(node)
    elif isinstance(node, Gather):
        square = _square(node.inputs[0], reach - 1)
        square = square and _applied(node, (square, node.inputs[1]))
    elif isinstance(node, Rearrange | Concatenate) and not isinstance(node, Sum):
        parts = []
        for source in node.inputs:
            if (part := _square(source, reach - 1)) is None:
                return None
            parts.append(part)
        square = _applied(node, parts)
    else:
        return None
    return square and _scaled(square, 2 * scalings)


def _radicand(node: Pointwise) -> Node | None:
    if node.name == "norm" or is_square_root(node):
        return node.inputs[0]
    if node.name not in ("abs", "hypot"):
        return None
    first, *rest = (
        without_root(Pointwise(Template(aten.pow.Tensor_Scalar, {"self": x, "exponent": 2}), x))
        for x in node.inputs
    )
    if not rest:
        return first
    return Pointwise(Template(aten.add.Tensor, {"self": first, "other": rest[0], "alpha": 1}), node)
