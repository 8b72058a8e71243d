"""Refuses a Hessian that a root at 0 would make wrong.

A root ``r`` is a norm, ``abs`` or the like. At 0 it has a kink, where it gets a slope of 0 as in
autograd. That is a convention if the output has a kink there too. But if ``∂f/∂r = 0``, as for
``cos(r)``, the output may be smooth, and its Hessian then lacks the share of ``r²·∂²f/∂r² / 2``.
Plain squares never get here: see ``rules/squares.py``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels._ops import tracing
from .kinks import Sign, signs
from .lanes import Lanes
from .nodes import Curved, Node
from .rules.limits import hidden_curvature
from .rules.pointwise import Partials, Pointwise
from .rules.shapes import Rearrange
from .rules.squares import is_square_root, is_sum_of_squares

_ROUNDINGS = 8  # A sum has cancelled if it is within so many roundings of its terms.


def curved_roots(nodes: Sequence[Node]) -> list[Pointwise]:
    """The roots among the live ``nodes``, if a curved op may feel the zero of one."""
    bent: set[Node] = set()  # they lead to a curved op
    activated: set[Node] = set()  # they lead straight to an activation
    for node in reversed(nodes):
        name = node.name if isinstance(node, Pointwise) else None
        # A positive floor, as in ``normalize``, hides all that happens near 0.
        if name in ("clamp", "clamp_min") and signs([node])[node] is Sign.POSITIVE:
            continue
        if node.curved or node in bent:
            bent.update(node.inputs)
        if isinstance(node, Pointwise) and node.curved:
            if not node.is_product and name not in ("reciprocal", "rsqrt", "log"):
                activated.update(node.inputs)
        elif node in activated and isinstance(node, Pointwise | Rearrange):
            activated.update(node.inputs)

    def is_root(node: Pointwise) -> bool:
        # Any other square root gives NaN at 0, as in autograd, and the fused executor can run it.
        if is_square_root(node):
            return node in activated and is_sum_of_squares(node.inputs[0])
        return node.name in ("abs", "hypot", "norm")

    # One root's kink may cancel another's, so they count together.
    roots = [node for node in nodes if isinstance(node, Pointwise) and is_root(node)]
    return roots if bent.intersection(roots) else []


def faulty_rows(
    nodes: Sequence[Node], zeros: dict[Pointwise, Tensor], states: dict[Node, Any], like: Tensor
) -> Tensor | None:
    """Raise if a Hessian lacks a share. Where no value may be read, return those rows instead.

    ``zeros`` marks where each root is 0, and ``like`` is the output.
    """
    readable = like.is_cpu and not tracing(like)
    zeros = {root: zero for root, zero in zeros.items() if not readable or zero.any()}
    if not zeros:
        return None
    with torch.no_grad():
        slope, bend = _along_roots(nodes, zeros, states, like)
    rows = ((slope == 0) & (bend != 0)).any(1)
    if not readable:
        return rows
    if rows.any():
        met = [root.name for root, zero in zeros.items() if zero[rows].any()]
        raise hidden_curvature(*met, slow=False)
    return None


def _along_roots(
    nodes: Sequence[Node], zeros: dict[Pointwise, Tensor], states: dict[Node, Any], like: Tensor
) -> tuple[Tensor, Tensor]:
    """The output's first and second derivative, ``(B, n)``, as the roots leave 0 together.

    This pushes a jet of two lanes. Lane 0 moves the point in a direction with no pattern. Lane 1
    moves each root as fast as that makes it grow, which is not at all behind a ReLU that is off.
    """
    point, rows = nodes[0], like.shape[0]
    lanes = torch.arange(2, device=like.device)
    direction = torch.arange(1, point.size + 1, device=like.device).to(like.dtype).cos()
    seeds = torch.stack((direction, torch.zeros_like(direction))).view(2, 1, *point.shape)
    jets = {point: (seeds, torch.zeros_like(seeds))}
    readers = {source: node for node in nodes[1:] for source in node.inputs}
    for node in nodes[1:]:
        state = states[node]
        first, second = (
            [Lanes(jets[source][order]) if source.live else None for source in node.inputs]
            for order in (0, 1)
        )
        if isinstance(node, Curved) and node.curved:
            pushed = node.second_order(state, first, second, lanes.expand(2, 2), "torch")
        else:
            pushed = node.push(state, first), node.push(state, second)
        slope, bend = (part.dense().nan_to_num(0, 0, 0) for part in pushed)
        operands = [jets[source] for source in node.inputs if source.live]
        if isinstance(node, Pointwise) and len(operands) > 1:
            slope = _cancelled(slope, state, operands)
        if isinstance(node, Pointwise) and node in zeros:
            on_square = node.name not in ("abs", "hypot")
            square = sum(b.abs() / 2 if on_square else a * a for a, b in operands)
            speed = torch.as_tensor(square).sum(0).sqrt() * zeros[node]
            slope = slope + torch.stack((torch.zeros_like(speed), speed))
        jets[node] = slope, bend
        for source in node.inputs:
            if readers[source] is node:
                jets.pop(source, None)
    return slope[1].expand(rows, -1), bend[1].expand(rows, -1)


def _cancelled(slope: Tensor, state: Partials, operands: list[tuple[Tensor, Tensor]]) -> Tensor:
    """``slope`` with exact zeros where its terms cancel, as those of ``(1 + r)·exp(-r)`` do."""
    size = sum((a * d).abs() for (a, _), d in zip(operands, state.first.values(), strict=True))
    return slope * (slope.abs() > _ROUNDINGS * torch.finfo(slope.dtype).eps * size)
