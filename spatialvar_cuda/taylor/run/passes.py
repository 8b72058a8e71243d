"""The three passes over a recorded model: tangents, cotangents and jets."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...kernels._backend import Backend
from ..graph.lanes import Lanes, total
from ..graph.nodes import Curved, Node, Tangents
from ..graph.program import Section, States


def as_lanes(vectors: Tensor, node: Node) -> Lanes:
    """``(lanes, 1 or B, size)`` in the shape of ``node``."""
    return Lanes(vectors.reshape(*vectors.shape[:2], *node.shape))


def as_rows(lanes: Lanes) -> Tensor:
    """``(1 or B, size, lanes)``."""
    return lanes.dense()[..., None].flatten(2).permute(1, 2, 0)


def pull_back(
    section: Section, states: States, like: Tensor, keep: bool
) -> tuple[Tensor, dict[Node, Lanes]]:
    """The Jacobian ``(1 or B, n, m)`` and, with ``keep``, the cotangents at each curved node."""
    basis = torch.eye(section.end.size, dtype=like.dtype, device=like.device)
    pending = {section.end: as_lanes(basis[:, None], section.end)}
    kept = {}
    for node in reversed(section.nodes[1:]):
        cotangents = pending.pop(node)
        for index, source in enumerate(node.inputs):
            if source.live:
                share = node.pull(states[node], cotangents, index)
                pending[source] = total([pending[source], share]) if source in pending else share
        if keep and node.curved:
            kept[node] = cotangents
    return as_rows(pending[section.start]).mT, kept


def curved_tangents(
    section: Section, states: States, seeds: Tensor
) -> Iterator[tuple[Curved, Tangents]]:
    """Push ``seeds`` forward, and yield each curved node with the tangents of its inputs."""
    held = {section.start: as_lanes(seeds, section.start)}
    spent = section.feeding_spent
    read = {source for sources in spent.values() for source in sources}
    for node in section.feeding[1:]:
        tangents = [held.get(source) for source in node.inputs]
        for source in spent[node]:
            del held[source]
        if isinstance(node, Curved) and node.curved:
            yield node, tangents
        if node in read:
            held[node] = node.push(states[node], tangents)


def push_jets(
    section: Section, states: States, seeds: Tensor, pairs: Tensor | None, backend: Backend
) -> tuple[Tensor, Tensor | None]:
    """Derivatives along ``seeds``, ``(1 or B, n, lanes)``, and along ``pairs`` of them."""
    first = {section.start: as_lanes(seeds, section.start)}
    second: dict[Node, Lanes] = {}
    for node in section.nodes[1:]:
        state = states[node]
        slopes = [first.get(source) for source in node.inputs]
        bends: Sequence[Lanes | None] = [second.get(source) for source in node.inputs]
        for source in section.spent[node]:
            del first[source]
            second.pop(source, None)
        if pairs is not None and isinstance(node, Curved) and node.curved:
            first[node], second[node] = node.second_order(state, slopes, bends, pairs, backend)
        else:
            first[node] = node.push(state, slopes)
            if any(bends):
                second[node] = node.push(state, bends)
    return as_rows(first[section.end]), as_rows(second[section.end]) if second else None
