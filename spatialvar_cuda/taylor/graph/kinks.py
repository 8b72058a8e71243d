"""Keeps ``relu(x).sqrt()`` finite where the ReLU is off.

The linear maps multiply, so a slope of 0 and then an infinite one would give NaN. No derivative
reaches such a unit, and its own are set to 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .lanes import Coefficient
from .nodes import Node
from .rules.derivatives import CURVED, PIECEWISE
from .rules.pointwise import Partials, Pointwise
from .rules.product import Product
from .rules.shapes import Rearrange


def kinked(nodes: Sequence[Node]) -> list[Node]:
    """Those of the live ``nodes`` that lead from an op with flat parts to one with a pole."""
    flat: set[Node] = set()
    for node in nodes[1:]:
        sources = [source for source in node.inputs if source.live]
        if _has_flat_parts(node) or (_passes_zeros(node) and flat.issuperset(sources)):
            flat.add(node)
    wanted: set[Node] = set()
    for node in reversed(nodes):
        if node in wanted or (node in flat and _has_pole(node)):
            wanted.update([node], flat.intersection(node.inputs))
    return [node for node in nodes if node in wanted]


def _has_flat_parts(node: Node) -> bool:
    return isinstance(node, Pointwise) and node.name in (*PIECEWISE, "where", "masked_fill")


def _passes_zeros(node: Node) -> bool:
    """An exponential or an added epsilon keeps what follows away from its pole."""
    if not isinstance(node, Pointwise):
        return isinstance(node, Rearrange | Product)
    shift = node.template.named.get("other") if node.name == "add" else None
    return node.name != "exp" and not (type(shift) is float and 0 < shift < 0.5)


def _has_pole(node: Node) -> bool:
    if not isinstance(node, Pointwise) or not node.curved or node.is_product:
        return False
    if node.name == "pow":
        exponent = node.template.named["exponent"]
        return type(exponent) not in (int, float) or exponent < 0 or exponent % 1 != 0
    return node.name in ("log", "reciprocal", "rsqrt", "sqrt") or node.name not in CURVED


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
            states[node] = _where(reached[node] > 0, state, like)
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


def _where(mask: Tensor, state: Partials, like: Tensor) -> Partials:
    def masked(coefficient: Coefficient) -> Coefficient:
        return torch.where(mask, coefficient, like.new_zeros(()))

    first = {k: masked(slope) for k, slope in state.first.items()}
    return Partials(first, [(k, j, masked(bend)) for k, j, bend in state.second], state.like)
