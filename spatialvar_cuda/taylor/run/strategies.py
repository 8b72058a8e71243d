"""Both terms for one chunk of samples, from the passes over a recorded model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from ...kernels import gram
from ...kernels._backend import Backend
from ..graph.lanes import triangle
from ..graph.program import Section, States
from ..graph.rules.pointwise import flatten_units
from .passes import curved_tangents, pull_back, push_jets
from .seed import Seed
from .terms import Terms


@dataclass
class Chunk:
    """A model linearised at some samples. ``output`` is ``(B, n)``.

    With ``groups`` above 2, the lanes are cut into that many groups and taken two groups at a time.
    """

    section: Section
    states: States
    output: Tensor
    seed: Seed
    backend: Backend
    curved: bool
    trace: bool
    groups: int = 1

    def gram(self, rows: Tensor) -> Tensor:
        return gram(rows.expand(self.output.shape[0], -1, -1), backend=self.backend)

    def reverse(self, keep: bool = False) -> tuple[Tensor, dict]:
        """``JCJᵀ`` by reverse mode, and the cotangents."""
        jacobian, cotangents = pull_back(self.section, self.states, self.output, keep)
        return self.gram(self.seed.apply(jacobian)), cotangents

    def seeds(self, lanes: Tensor | None = None) -> Tensor:
        if lanes is None:
            lanes = torch.arange(self.seed.size, device=self.output.device)
        return self.seed.columns(lanes, self.output)


def jets(chunk: Chunk) -> Terms:
    """Push first- and second-order lanes forward together."""
    push = partial(push_jets, chunk.section, chunk.states, backend=chunk.backend)
    if not chunk.curved:
        lanes = torch.arange(chunk.seed.size, device=chunk.output.device)
        groups = lanes.tensor_split(-(-chunk.groups // 2))
        jacobian = torch.cat([push(chunk.seeds(group), None)[0] for group in groups], 2)
        return Terms.flat(chunk.gram(jacobian), chunk.trace)
    slopes: Any = None  # of the last set of lanes, which is all of them unless they are cut

    def hessians(seeds: Tensor, pairs: Tensor) -> Tensor:
        nonlocal slopes
        slopes, bends = push(seeds, pairs)
        return bends  # type: ignore[return-value]

    second = _hessian_terms(chunk, hessians)
    return Terms(chunk.gram(slopes) if chunk.groups <= 2 else chunk.reverse()[0], *second)


def sweep(chunk: Chunk) -> Terms:
    """Pull cotangents back, then push tangents forward and contract the two at each curved node."""
    first, cotangents = chunk.reverse(keep=chunk.curved)
    if not chunk.curved:
        return Terms.flat(first, chunk.trace)

    def hessians(seeds: Tensor, pairs: Tensor) -> Tensor:
        totals: dict[int, Tensor] = {}  # by rank, so that whole matrices are packed only once
        for node, tangents in curved_tangents(chunk.section, chunk.states, seeds):
            share = node.contract(chunk.states[node], cotangents[node], tangents, chunk.backend)
            share = share.expand(chunk.output.shape[0], *share.shape[1:])
            known = totals.get(share.ndim)
            totals[share.ndim] = share.contiguous() if known is None else known.add_(share)
        if (half := totals.get(4)) is None:
            return totals[3]
        places = (pairs[0] * len(seeds) + pairs[1]).expand(*half.shape[:2], -1)
        packed = (half + half.mT).flatten(2).gather(2, places)
        return packed + totals[3] if 3 in totals else packed

    return Terms(first, *_hessian_terms(chunk, hessians))


def _hessian_terms(
    chunk: Chunk, hessians: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """``G`` and the trace, from a function that gives packed Hessians for some of the lanes."""
    grams: list[Tensor] = []
    traces: list[Tensor] = []
    for lanes, pairs, fresh in _blocks(chunk.seed.size, chunk.groups, chunk.output):
        packed = hessians(chunk.seeds(lanes), pairs)
        diagonal = (pairs[0] == pairs[1]).to(packed.dtype)
        weights = (2 - diagonal).sqrt()
        if fresh is not None:
            weights, diagonal = weights * fresh, diagonal * fresh
        grams = [sum(grams, chunk.gram(packed * weights))]
        if chunk.trace:
            traces = [sum(traces, (packed * diagonal).sum(2, dtype=torch.float64))]
    return grams[0], traces[0].expand(chunk.output.shape) if traces else None


def _blocks(
    size: int, groups: int, like: Tensor
) -> Iterator[tuple[Tensor | None, Tensor, Tensor | None]]:
    """Sets of lanes, their pairs, and which of those pairs no earlier set held."""
    if groups <= 2:
        yield None, triangle(size, like), None
        return
    parts = torch.arange(size, device=like.device).tensor_split(groups)
    for a, b in combinations(range(groups), 2):
        lanes = torch.cat((parts[a], parts[b]))
        pairs = triangle(len(lanes), like)
        in_a, in_b = pairs[1] < len(parts[a]), pairs[0] >= len(parts[a])
        yield lanes, pairs, ~((in_a & ((a, b) != (0, 1))) | (in_b & (a != 0)))


def sweep_units(chunk: Chunk) -> Terms:
    """The sweep with no Hessian at all: ``G = C·(TTᵀ)²·Cᵀ``, squared elementwise."""
    first, cotangents = chunk.reverse(keep=True)
    blocks = []
    for node, tangents in curved_tangents(chunk.section, chunk.states, chunk.seeds()):
        for units in node.as_units(chunk.states[node], cotangents[node], tangents):
            given, weight, left, right = flatten_units(units)
            weighted = (given if weight is None else given * weight).transpose(0, 1).double()
            left = left.transpose(0, 1)
            blocks.append((weighted, left, left if right is None else right.transpose(0, 1)))

    # Rounding can leave the matrix of overlaps indefinite by about this much, and G with it.
    count = sum(block[1].shape[2] for block in blocks)
    lift = math.sqrt(count) * torch.finfo(chunk.output.dtype).eps
    half = torch.zeros_like(first)
    for row, column in combinations_with_replacement(blocks, 2):
        (c, a, b), (d, p, q) = row, column
        overlaps = _overlaps(a, p)
        if a is b and p is q:
            overlaps = overlaps.square()
        else:
            overlaps = (overlaps * _overlaps(b, q) + _overlaps(a, q) * _overlaps(b, p)) / 2
        share = _matmul(c, overlaps.double())
        if row is column:
            share = (share + c * (lift * overlaps.diagonal(dim1=1, dim2=2)[:, None])) / 2
        half = half + share @ d.mT
    trace = None
    if chunk.trace:
        traces = ((c * (a * b).sum(1, keepdim=True)).sum(2) for c, a, b in blocks)
        trace = sum(traces, first.new_zeros(chunk.output.shape))
    return Terms(first, half + half.mT, trace)


def _overlaps(left: Tensor, right: Tensor) -> Tensor:
    """``leftᵀ·right``. Either may be shared by all samples."""
    if left.shape[0] == 1 and right.shape[0] != 1:
        return _matmul(right.mT, left).mT
    return _matmul(left.mT, right)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ (right[0] if right.shape[0] == 1 else right)


def sketch(chunk: Chunk, probes: int) -> Terms:
    """Estimate ``G`` as the mean of ``h hᵀ``, for ``h_i = uᵀH_i v`` with random signs."""
    first, _ = chunk.reverse()
    output = chunk.output
    second, trace = torch.zeros_like(first), first.new_zeros(output.shape)
    step = -(-probes // chunk.groups)
    for done in range(0, probes, step):
        count = min(step, probes - done)
        signs = output.new_empty(output.shape[0], 2 * count, chunk.seed.size).bernoulli_() * 2 - 1
        u = torch.arange(count, device=output.device)
        pairs = torch.stack((u, u + count))
        if chunk.trace:  # the mean of uᵀHu
            pairs = torch.cat((pairs, torch.stack((u, u))), 1)
        seeds = chunk.seed.combine(signs).transpose(0, 1)
        _, bends = push_jets(chunk.section, chunk.states, seeds, pairs, chunk.backend)
        assert bends is not None
        second = second + chunk.gram(bends[:, :, :count])
        trace = trace + bends[:, :, count:].sum(2)
    return Terms(first, second / probes, trace / probes if chunk.trace else None)
