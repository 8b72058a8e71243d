"""Keeps ``relu(x).sqrt()`` finite where the ReLU is off.

The linear maps multiply, so a slope of 0 and then an infinite one would give NaN. No derivative
reaches such a unit, and its own are set to 0. An op whose only pole is at 0 needs none of this if
its argument is positive whatever the input, as in a LayerNorm or a softmax.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .nodes import Node
from .rules.derivatives import CURVED, PIECEWISE
from .rules.pointwise import Pointwise
from .rules.product import Product
from .rules.shapes import Rearrange

_POLE_AT_ZERO = ("log", "log2", "log10", "pow", "reciprocal", "rsqrt", "sqrt")


class Sign(IntEnum):
    """What the ops that made a value prove about it."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def signs(nodes: Sequence[Node]) -> dict[Node, Sign]:
    """The sign of each of ``nodes``, which come after their inputs."""
    known: dict[Node, Sign] = {}
    for node in nodes:
        known[node] = _sign(node, known)
    return known


def _sign(node: Node, known: dict[Node, Sign]) -> Sign:
    def of(operand: Any) -> Sign:
        if not isinstance(operand, Node):
            return Sign.ANY if operand is None else Sign((operand >= 0) + (operand > 0))
        return Sign.NOT_NEGATIVE if operand.dtype is torch.bool else known.get(operand, Sign.ANY)

    def times(a: Any, b: Any) -> Sign:
        return max(of(a), Sign.NOT_NEGATIVE) if a is b else min(of(a), of(b))

    if isinstance(node, Rearrange):
        return of(node.source)
    if isinstance(node, Product):
        return times(*node.inputs)
    if not isinstance(node, Pointwise):
        return Sign.ANY
    match node.name, *node.arguments:
        case ("exp" | "sigmoid", _):
            return Sign.POSITIVE
        case ("softplus", _, beta, _):
            return of(beta)
        case ("abs" | "relu" | "norm" | "sqrt" | "rsqrt", a):
            return max(of(a), Sign.NOT_NEGATIVE)
        case ("reciprocal", a):
            return of(a)
        case ("pow", a, exponent):
            return times(a, a) if exponent == 2 else of(a)
        case ("mul" | "div", a, b):
            return times(a, b)
        case ("add", a, b, alpha):
            terms = of(a), times(b, alpha)
            return Sign.ANY if Sign.ANY in terms else max(terms)
        case ("clamp_min" | "maximum", a, b) | ("clamp", a, b, None):
            return max(of(a), of(b))
        case ("clamp" | "hardtanh", _, low, high):
            return min(of(low), of(high))
    return Sign.ANY


def kinked(nodes: Sequence[Node]) -> list[Node]:
    """Those of the live ``nodes`` that lead from an op with flat parts to one with a pole."""
    flat: set[Node] = set()
    for node in nodes[1:]:
        sources = [source for source in node.inputs if source.live]
        follows = isinstance(node, Pointwise | Rearrange | Product) and flat.issuperset(sources)
        if follows or _has_flat_parts(node):
            flat.add(node)
    known = signs(nodes) if flat else {}
    wanted: set[Node] = set()
    for node in reversed(nodes):
        if node in wanted or (node in flat and _may_meet_pole(node, known)):
            wanted.update([node], flat.intersection(node.inputs))
    return [node for node in nodes if node in wanted]


def _has_flat_parts(node: Node) -> bool:
    return isinstance(node, Pointwise) and node.name in (*PIECEWISE, "where", "masked_fill", "norm")


def _may_meet_pole(node: Node, known: dict[Node, Sign]) -> bool:
    if not isinstance(node, Pointwise) or not node.curved or node.is_product:
        return False
    argument, *rest = node.arguments
    if node.name == "pow" and type(rest[0]) in (int, float) and rest[0] >= 0 and rest[0] % 1 == 0:
        return False
    if node.name in _POLE_AT_ZERO:
        return known.get(argument) is not Sign.POSITIVE
    return node.name not in CURVED


def silence(nodes: Sequence[Node], states: dict[Node, Any], like: Tensor) -> None:
    """Zero the derivatives of each of ``kinked`` at the units that no tangent reaches."""
    reached: dict[Node, Tensor] = {}  # positive where one does

    def reach(node: Node) -> Tensor:
        return reached.get(node, like.new_ones(1)).expand(like.shape[0], *node.shape)

    for node in nodes:
        if isinstance(node, Pointwise):
            state, flat = states[node], _has_flat_parts(node)
            shares = (
                reach(node.inputs[k]) * (d != 0 if flat else 1) for k, d in state.first.items()
            )
            reached[node] = sum(shares, like.new_zeros(1))
            states[node] = state.where(reached[node] > 0)
        elif isinstance(node, Product):
            ones = [like.new_ones(1, *source.shape) for source in node.inputs]
            shares = (
                node.value(*ones[:k], reach(source), *ones[k + 1 :])
                for k, source in enumerate(node.inputs)
                if source.live
            )
            reached[node] = sum(shares, like.new_zeros(1))
        else:
            reached[node] = node.value(reach(node.inputs[0]))
