"""What one sample costs under each strategy of ``strategies.py``, and what that is in seconds.

The counts are rough, since only their ratios decide. Work and memory are counted in the model's
dtype, in which a float64 Gram weighs about double.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...kernels import _card
from ..graph.nodes import Node
from ..graph.program import Program, Section

_FLOAT64 = 2
# Torch ops, each of which costs about as much to issue as a node of a pass.
_JACOBIAN_OPS = 4  # to seed a reverse pass and take the Gram of its result
_PACKING_OPS = 8  # to weigh packed Hessians and take their Gram
_CONTRACTION_OPS = 4  # for each curved node of a sweep
_BEND_OPS, _CROSSING_OPS = 3, 6  # for each curved node of jets, and more for each product
_FACTOR_OPS = 70  # for ``square_root`` and the products before it


@dataclass(frozen=True)
class Cost:
    ops: float = 0  # nodes run
    work: float = 0  # multiply-adds
    moved: float = 0  # numbers written and read again
    held: float = 0  # numbers in memory at once
    wide: float = 0  # the part of the work that is in float64 whatever the model's dtype

    def __add__(self, later: "Cost") -> "Cost":
        """One after the other: the second reuses the memory of the first."""
        ops, work, moved = self.ops + later.ops, self.work + later.work, self.moved + later.moved
        return Cost(ops, work, moved, max(self.held, later.held), self.wide + later.wide)

    def repeated(self, times: int) -> "Cost":
        ops, work, moved = times * self.ops, times * self.work, times * self.moved
        return Cost(ops, work, moved, self.held, times * self.wide)

    def holding(self, numbers: float) -> "Cost":
        """The same, while so many more numbers stay in memory."""
        return replace(self, held=self.held + numbers)


class Machine(NamedTuple):
    op: float  # seconds to issue one node's work
    multiply_add: float  # seconds per float32 multiply-add in a matrix product
    byte: float  # seconds per byte of a tensor that is written and read again
    cache: float  # bytes past which a chunk is slower per sample
    float64: float = _FLOAT64  # the time of a float64 multiply-add, in float32 ones

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        card = _card.card_of(device)
        if card or device.type != "cpu":
            card = card or _card.H100
            slower = _card.H100.multiprocessors / card.multiprocessors
            return cls(1.5e-5, 5e-14 * slower, 1e-12 * slower, math.inf, card.float64)
        threads = torch.get_num_threads()
        return cls(1.2e-5, 2.5e-11 / threads, byte=1e-10 / math.sqrt(threads), cache=2**26)

    def seconds(self, cost: Cost, itemsize: int) -> float:
        """Of the arithmetic and the traffic, without the cost of issuing them."""
        if itemsize == torch.float64.itemsize:
            work = cost.work * self.float64
        else:
            work = cost.work + cost.wide * (self.float64 / _FLOAT64 - 1)
        return work * self.multiply_add + cost.moved * self.byte * itemsize


def of_pass(nodes: Sequence[Node], lanes: int) -> Cost:
    """A node that moves data reads its input and writes its output; a move is one of each."""
    sizes = (node.size + node.inputs[0].size for node in nodes if node.moves_data and node.inputs)
    return Cost(len(nodes), lanes * sum(node.work for node in nodes), lanes * sum(sizes) / 2)


def of_neck(program: Program, neck: Node) -> Cost:
    """Of the seed at a neck of ``k`` features, which is found once per call and in float64."""
    prefix, k, m = Section(program.point, neck), neck.size, program.point.size
    matrices = 2 * k * m + 8 * k * k  # the map to the neck, seeded, and ``square_root``'s copies
    factor = Cost(
        ops=len(program.nodes) + _FACTOR_OPS,
        work=(work := _FLOAT64 * k * k * (m + k)),
        wide=work,
        moved=_FLOAT64 * 8 * k * k,
        held=matrices * torch.float64.itemsize / program.dtype.itemsize,
    )
    return (of_pass(prefix.nodes[1:], k) + factor).holding(k * prefix.width)


def of_reverse(section: Section) -> Cost:
    """Of ``JJᵀ`` by reverse mode. It holds a lane for each output, and both results."""
    m, n = section.start.size, section.end.size
    work = _FLOAT64 * n * n * m
    gram = Cost(_JACOBIAN_OPS, work, moved=n * m, held=2 * _FLOAT64 * n * n, wide=work)
    return (of_pass(section.nodes[1:], n) + gram).holding(n * section.width)


def of_forward(section: Section, groups: int) -> Cost:
    """Of ``JJᵀ`` by forward mode. It holds its lanes and seeds, and ``J`` in parts and joined."""
    m, n, lanes = section.start.size, section.end.size, _lanes(section, groups)
    passes = of_pass(section.nodes[1:], lanes).repeated(-(-groups // 2))
    return passes.holding(lanes * (section.width + m) + 2 * n * m)


def of_jets(section: Section, groups: int) -> Cost:
    """Each second-order lane has a temporary. Lanes in groups leave ``JJᵀ`` to reverse mode."""
    lanes, blocks = _lanes(section, groups), _blocks(groups)
    block = _push_jets(section, lanes, _pairs(lanes)) + _packed_gram(section, lanes)
    jets = block.repeated(blocks).holding((lanes + 2 * _pairs(lanes)) * section.width)
    return jets if blocks == 1 else jets + of_reverse(section)


def of_sweep(section: Section, groups: int) -> Cost:
    m, n, lanes = section.start.size, section.end.size, _lanes(section, groups)
    works, shares = zip(*(node.contraction_cost(lanes, n) for node in section.curved), strict=True)
    read = sum((lanes + n) * node.size / 2 for node in section.curved)  # and not written
    contraction = Cost(_CONTRACTION_OPS * len(section.curved), sum(works), read + sum(shares))
    block = of_pass(section.feeding[1:], lanes) + contraction + _packed_gram(section, lanes)
    forward = block.repeated(_blocks(groups)).holding(lanes * (section.width + m) + max(shares))
    return (of_reverse(section) + forward).holding(_kept_cotangents(section))


def of_units(section: Section) -> Cost:
    """Of the sweep in unit space, which overlaps the tangents of every two curved nodes."""
    m, n = section.start.size, section.end.size
    units = [node.units for node in section.curved]
    # A unit with two tangents takes four matrices of overlaps in place of one.
    tangents = 2 if any(node.crossed for node in section.curved) else 1
    matrices = tangents**2
    entries = (sum(units) ** 2 + sum(count**2 for count in units)) / 2
    per_unit = tangents * m + (1 + _FLOAT64) * n  # its tangents, and its cotangents twice
    gram = Cost(
        ops=(2 * matrices + 3) * len(units) ** 2 / 2,  # to make and combine them, and to add up
        work=entries * (matrices * m + _FLOAT64 * n),
        wide=entries * _FLOAT64 * n,
        moved=entries * (matrices + _FLOAT64),
        held=sum(units) * per_unit + (matrices + 1 + _FLOAT64) * max(units) ** 2,
    )
    forward = (of_pass(section.feeding[1:], m) + gram).holding(m * section.width)
    return (of_reverse(section) + forward).holding(_kept_cotangents(section))


def of_sketch(section: Section, groups: int, probes: int) -> Cost:
    """A probe is two tangents and, with the trace, two pairs."""
    at_once = -(-probes // groups)
    lanes = 5 * section.width  # those four, and a temporary
    seeds = 3 * 2 * section.start.size  # both tangents' signs: drawn, shifted and combined
    jets = _push_jets(section, 2 * at_once, 2 * at_once).repeated(groups)
    return of_reverse(section) + jets.holding(at_once * (lanes + seeds))


def _lanes(section: Section, groups: int) -> int:
    """Two groups are pushed at a time."""
    return section.start.size if groups <= 2 else 2 * -(-section.start.size // groups)


def _blocks(groups: int) -> int:
    return max(1, math.comb(groups, 2))


def _pairs(lanes: int) -> int:
    return lanes * (lanes + 1) // 2


def _kept_cotangents(section: Section) -> int:
    """Each curved node keeps a lane for each output, and their common scale."""
    return (section.end.size + 1) * sum(node.size for node in section.curved)


def _packed_gram(section: Section, lanes: int) -> Cost:
    n, pairs = section.end.size, _pairs(lanes)
    hessians = 2 * n * pairs  # as packed, and weighted
    indices = 8 * pairs  # two int64 for each pair, and its weights
    work = n * n * pairs
    return Cost(_PACKING_OPS, work, moved=hessians, held=hessians + indices, wide=work)


def _push_jets(section: Section, lanes: int, pairs: int) -> Cost:
    """Pairs start at the first curved node. A product also crosses its two operands' tangents."""
    nodes = section.nodes[1:]
    bent = nodes[nodes.index(section.curved[0]) :]
    products = [node for node in section.curved if node.crossed]
    operands = sum(source.size for node in products for source in node.inputs if source.live)
    crossing = Cost(
        ops=_CROSSING_OPS * len(products) + _BEND_OPS * len(section.curved),
        work=2 * pairs * sum(node.work for node in products),  # both orders of each pair
        moved=3 * pairs * operands,  # gathered for both orders, then multiplied
    )
    return of_pass(nodes, lanes) + of_pass(bent, pairs) + crossing
