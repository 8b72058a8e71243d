"""Picks the cheapest way to compute the terms within the memory limit."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ...kernels import _native
from .._options import DEFAULT_PROBES, Options
from ..errors import too_large
from ..graph.nodes import Node
from ..graph.program import Program, Section
from .lowering import Fused, lower

Form = Literal["fused", "packed", "units"]

# Every lane is pushed once for each other group, so more groups than this are refused.
MAX_GROUPS = 32
# Of the memory limit. The allocator's gaps have added a fifth to what the tensors took.
_FILLED = 0.7


class Machine(NamedTuple):
    """Rough costs. Only their ratios matter."""

    op: float  # seconds to issue one node's work
    multiply_add: float  # seconds per float32 multiply-add in a matrix product
    byte: float  # seconds per byte of a tensor that is written and read again
    cache: float  # bytes past which a chunk is slower per sample

    def seconds(self, cost: "_Cost", itemsize: int) -> float:
        """Of the arithmetic and the traffic, without the cost of issuing them."""
        return (cost.work * self.multiply_add / 4 + cost.moved * self.byte) * itemsize


def _machine(device: torch.device) -> Machine:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return Machine(1.2e-5, 2.5e-11 / threads, 1e-10 / math.sqrt(threads), 2**26)
    return Machine(1.5e-5, 5e-14, 1e-12, math.inf)


class Job(NamedTuple):
    """All that a plan depends on, beside the program and the options."""

    batch: int
    device: torch.device
    threads: int
    diagonal_seed: bool
    graph: bool  # autograd records the work
    tracing: bool  # the batch size is symbolic, and no pointer may be taken


@dataclass(frozen=True)
class Plan:
    """``rows`` samples at a time, with the lanes in ``groups``, starting at ``section.start``."""

    strategy: str
    form: Form
    section: Section
    rows: int
    groups: int
    work: float  # multiply-adds per sample
    bytes: float
    seconds: float
    fused: Fused | None = None


class _Cost(NamedTuple):
    """Of one sample: nodes run, multiply-adds, numbers moved and numbers held at once."""

    ops: float
    work: float
    moved: float
    held: float


def plan(program: Program, options: Options, job: Job) -> Plan:
    """The best of ``candidates``. Raises if none fits."""
    key = (options, job)
    if (best := program.plans.get(key)) is None:
        plans = list(candidates(program, options, job))
        fitting = [one for one in plans if one.bytes <= options.memory_limit]
        if not fitting:
            least = min(plans, key=lambda one: one.bytes)
            sizes = program.point.size, program.output.size
            raise too_large(*sizes, least.bytes, min(one.work for one in plans), options)
        if len(program.plans) > 256:
            program.plans.clear()
        best = program.plans[key] = min(fitting, key=lambda one: one.seconds)
    return best


def candidates(program: Program, options: Options, job: Job) -> Iterator[Plan]:
    """Each way that ``options`` allow, chunked to fit the memory limit if it can."""
    curved = options.order == 2 and bool(program.section.curved)
    strategies: Sequence[str] = [options.strategy]
    if options.strategy == "auto" or (options.strategy == "sketch" and not curved):
        strategies = ("jets", "sweep")
    sections = [program.section]
    # The factor at the neck has no gradient where it is singular.
    if curved and program.neck is not None and not (job.tracing or job.graph):
        sections.append(Section(program.neck, program.output))
    fused = _fused(program, options, job)
    for strategy in strategies:
        forms: list[Form] = ["packed", "units"] if strategy == "sweep" and curved else ["packed"]
        plans = [
            _chunked(program, section, strategy, form, curved, options, job)
            for section in sections
            for form in forms
        ]
        yield from plans
        if fused is not None and strategy != "sketch":
            yield _fused_plan(program, fused, strategy, plans[0].work, options, job)


def _fused_plan(
    program: Program, fused: Fused, strategy: str, work: float, options: Options, job: Job
) -> Plan:
    machine, itemsize = _machine(job.device), program.dtype.itemsize
    held = fused.context_bytes(job.batch, itemsize) + program.constant_width * itemsize
    limit = int(min(options.memory_limit - held, 2**62))
    call = strategy, options.order, job.batch, program.dtype, limit
    size, seconds = held + fused.program.workspace_bytes(*call), fused.program.seconds(*call)
    seconds += machine.op * len(fused.steps)
    seconds += job.batch * machine.seconds(_pass(fused.context, 1), itemsize)
    return Plan(strategy, "fused", program.section, job.batch, 1, work, size, seconds, fused)


def _fused(program: Program, options: Options, job: Job) -> Fused | None:
    if job.device.type != "cpu" or options.backend not in ("auto", "native") or program.kinked:
        return None
    if job.graph or job.tracing or not job.diagonal_seed or _native.why_unavailable("cpu"):
        return None
    if "fused" not in program.plans:
        program.plans["fused"] = lower(program)
    return program.plans["fused"]


def _chunked(
    program: Program,
    section: Section,
    strategy: str,
    form: Form,
    curved: bool,
    options: Options,
    job: Job,
) -> Plan:
    machine, itemsize = _machine(job.device), program.dtype.itemsize
    probes = options.probes or DEFAULT_PROBES
    if strategy == "sketch":
        most = probes
    else:
        splits = form == "packed" and (curved or strategy == "jets")
        most = min(section.start.size, MAX_GROUPS) if splits else 1
    # Cutting the lanes saves nothing while autograd keeps every one of them.
    counts = [1] if job.graph else sorted({1, most, *(2**k for k in range(2, most.bit_length()))})

    values = _pass([node for node in program.nodes if not node.constant], 1)
    setup = _Cost(0, 0, 0, 0)
    if section is not program.section:
        setup = _neck_cost(program, section.start, itemsize)
    setup = setup._replace(held=setup.held + program.constant_width)
    for groups in counts:
        cost = _cost(section, strategy, form, curved, groups, probes, itemsize)
        held = cost.held + program.value_width
        if job.graph:
            held = 2 * (held + cost.moved + values.moved)
        room = (options.memory_limit - setup.held * itemsize) * _FILLED
        if held * itemsize <= room:
            break

    sample = held * itemsize
    rows = max(1, int(min(job.batch, min(room, math.inf if job.graph else machine.cache) / sample)))
    chunks = -(-job.batch // rows)

    arithmetic = functools.partial(machine.seconds, itemsize=itemsize)
    seconds = machine.op * (setup.ops + chunks * (3 * values.ops + cost.ops)) + arithmetic(setup)
    seconds += job.batch * (arithmetic(cost) + arithmetic(values))
    weights = sum(node.size for node in program.sources if node.constant)
    seconds += 3 * chunks * weights * itemsize * machine.byte  # each pass reads them all
    size = rows * sample + setup.held * itemsize
    return Plan(strategy, form, section, rows, groups, cost.work + values.work, size, seconds)


def _pass(nodes: Sequence[Node], lanes: int) -> _Cost:
    moved = sum(
        node.size + node.inputs[0].size for node in nodes if node.moves_data and node.inputs
    )
    return _Cost(len(nodes), lanes * sum(node.work for node in nodes), lanes * moved / 2, 0)


def _sum(parts: Sequence[_Cost], repeats: int, held: float) -> _Cost:
    ops, work, moved, _ = (repeats * sum(column) for column in zip(*parts, strict=True))
    return _Cost(ops, work, moved, held)


def _neck_cost(program: Program, neck: Node, itemsize: int) -> _Cost:
    """Of finding the seed at the neck, which is done once per call and in float64."""
    prefix, k, m = Section(program.point, neck), neck.size, program.point.size
    factor = _Cost(len(program.nodes) + 70, 2 * k * k * (m + k), 16 * k * k, 0)
    held = k * prefix.width + (2 * k * m + 8 * k * k) * 8 / itemsize
    return _sum([_pass(prefix.nodes[1:], k), factor], 1, held)


def _cost(
    section: Section,
    strategy: str,
    form: Form,
    curved: bool,
    groups: int,
    probes: int,
    itemsize: int,
) -> _Cost:
    m, n, nodes, width = section.start.size, section.end.size, section.nodes[1:], section.width
    reverse = _sum([_pass(nodes, n), _Cost(4, 2 * n * n * m, n * m, 0)], 1, n * (width + 4 * n))
    if strategy == "sketch":
        count = -(-probes // groups)
        jets = _sum([_jets(section, 2 * count, 2 * count)], groups, 0)
        return _sum([reverse, jets], 1, max(reverse.held, count * (5 * width + 6 * m)))
    lanes = m if groups <= 2 else 2 * -(-m // groups)
    if not curved:
        forward = _sum([_pass(nodes, lanes)], -(-groups // 2), lanes * (width + m) + 2 * n * m)
        return reverse if strategy == "sweep" else forward
    blocks, pairs = max(1, groups * (groups - 1) // 2), lanes * (lanes + 1) // 2
    packing = _Cost(8, n * n * pairs, 2 * n * pairs, 2 * n * pairs + 8 * pairs)
    if strategy == "jets":
        held = (lanes + 2 * pairs) * width + packing.held
        jets = _sum([_jets(section, lanes, pairs), packing], blocks, held)
        return jets if blocks == 1 else _sum([jets, reverse], 1, max(held, reverse.held))

    tangents = _pass(section.feeding[1:], lanes)
    stored = (n + 1) * sum(node.size for node in section.curved)
    if form == "units":
        count = sum(node.units for node in section.curved)
        largest = max(node.units for node in section.curved)
        passes = 4 if any(node.crossed for node in section.curved) else 1
        overlaps = (count * count + sum(node.units**2 for node in section.curved)) / 2
        ops = (3 + 2 * passes) * len(section.curved) ** 2 / 2
        gram = _Cost(ops, overlaps * (passes * m + 2 * n), overlaps * (2 + passes), 0)
        held = count * (min(passes, 2) * m + 3 * n) + (3 + passes) * largest**2 + m * width
        return _sum([reverse, tangents, gram], 1, stored + max(reverse.held, held))
    costs = [node.contraction_cost(lanes, n) for node in section.curved]
    moved = sum((lanes + n) * node.size / 2 for node in section.curved)
    contraction = _Cost(
        4 * len(costs), sum(work for work, _ in costs), moved + sum(size for _, size in costs), 0
    )
    held = lanes * (width + m) + max(size for _, size in costs) + packing.held
    forward = _sum([tangents, contraction, packing], blocks, 0)
    return _sum([reverse, forward], 1, stored + max(reverse.held, held))


def _jets(section: Section, lanes: int, pairs: int) -> _Cost:
    nodes = section.nodes[1:]
    bent = nodes[nodes.index(section.curved[0]) :]
    products = [node for node in section.curved if node.crossed]
    operands = sum(source.size for node in products for source in node.inputs if source.live)
    work = 2 * pairs * sum(node.work for node in products)
    crossing = _Cost(6 * len(products) + 3 * len(section.curved), work, 3 * pairs * operands, 0)
    return _sum([_pass(nodes, lanes), _pass(bent, pairs), crossing], 1, 0)
