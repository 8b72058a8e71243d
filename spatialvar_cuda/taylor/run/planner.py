"""Picks the cheapest way to compute the terms within the memory limit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from ..._common.cuda_graphs import capturing
from ...kernels import _card, _native, choose_backend
from ...kernels._fused.gpu_schedule import GpuSchedule, best_gpu_schedule
from ...kernels._fused.schedule import Schedule, best_schedule
from .._options import DEFAULT_PROBES, Options
from ..errors import too_large
from ..graph.program import Program, Section
from . import costs
from .costs import Cost, Machine
from .lowering import Fused, lower

Form = Literal["fused", "packed", "units"]

# Every lane is pushed once for each other group, so more groups than this are refused.
MAX_GROUPS = 32
# Of the memory limit. The allocator's gaps have added a fifth to what the tensors took.
_FILLED = 0.7
_ALWAYS_FREE = 2**27  # Bytes of a GPU. A larger plan is worth asking what is free on each call.
_OPS_PER_VALUE = 3  # to evaluate a node and to find its derivatives
_PASSES = 3  # values, cotangents and tangents: each reads all the weights


class Job(NamedTuple):
    """All that a plan depends on, beside the program and the options."""

    batch: int
    device: torch.device
    threads: int
    diagonal_seed: bool
    graph: bool  # autograd records the work
    tracing: bool  # the batch size is symbolic, and no pointer may be taken
    fuses: bool = True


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
    fused: tuple[Fused, Schedule | GpuSchedule] | None = None
    limit: float | None = None  # the default limit on a GPU, if the plan stands or falls with it


def plan(program: Program, options: Options, job: Job) -> Plan:
    """The best of ``candidates`` that can run. Raises if none fits."""
    best = _best(program, options, job)
    if best.fused is None or isinstance(best.fused[1], Schedule):
        return best
    if _card.card_of(job.device) is _card.H100:  # There is no GPU to check the kernel on.
        return best
    if choose_backend("fused", options.backend, job.device, program.dtype).name == "native":
        return best
    return _best(program, options, job._replace(fuses=False))


def _best(program: Program, options: Options, job: Job) -> Plan:
    key = (options, job)
    best = program.plans.get(key)
    if best is not None and (best.limit is None or capturing(job.device)):
        return best
    limit = options.limit_on(job.device)
    if best is not None and best.limit == limit:
        return best
    plans = list(candidates(program, replace(options, memory_limit=limit), job))
    fitting = [one for one in plans if one.bytes <= limit]
    if not fitting:
        sizes = program.point.size, program.output.size
        least = min(one.bytes for one in plans), min(one.work for one in plans)
        raise too_large(*sizes, *least, options, limit)
    best = min(fitting, key=lambda one: one.seconds)
    follows_card = options.memory_limit is None and job.device.type == "cuda"
    held_back = any(one.seconds < best.seconds for one in plans)
    if follows_card and (held_back or best.bytes > min(_ALWAYS_FREE, limit / 4)):
        best = replace(best, limit=limit)
    if len(program.plans) > 256:
        program.plans.clear()
    program.plans[key] = best
    return best


def candidates(program: Program, options: Options, job: Job) -> Iterator[Plan]:
    """Each way that ``options`` allow, chunked to fit the memory limit if it can."""
    options = replace(options, memory_limit=options.limit_on(job.device))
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


def _fused(program: Program, options: Options, job: Job) -> Fused | None:
    if options.backend not in ("auto", "native") or program.kinked or not job.fuses:
        return None
    if job.graph or job.tracing or not job.diagonal_seed:
        return None
    imagined = _card.card_of(job.device) is _card.H100
    if _native.why_unavailable("cpu" if imagined else job.device.type):
        return None
    try:
        return program.plans["fused"]
    except KeyError:
        return program.plans.setdefault("fused", lower(program))


def _fused_plan(
    program: Program, fused: Fused, strategy: str, work: float, options: Options, job: Job
) -> Plan:
    machine, itemsize = Machine.of(job.device), program.dtype.itemsize
    context = 2 * job.batch * sum(node.size for node in fused.context)  # with temporaries
    held = (context + program.constant_width) * itemsize
    steps = fused.step_list(strategy, options.order)
    room = options.limit_on(job.device) - held
    schedule: Schedule | GpuSchedule
    if card := _card.card_of(job.device):
        schedule = best_gpu_schedule(steps, job.batch, card, room)
    else:
        schedule = best_schedule(steps, job.batch, job.threads, room)
    seconds = schedule.seconds + machine.op * len(fused.evaluated)
    seconds += job.batch * machine.seconds(costs.of_pass(fused.context, 1), itemsize)
    size, section = held + schedule.workspace_bytes, program.section
    return Plan(strategy, "fused", section, job.batch, 1, work, size, seconds, (fused, schedule))


def _chunked(
    program: Program,
    section: Section,
    strategy: str,
    form: Form,
    curved: bool,
    options: Options,
    job: Job,
) -> Plan:
    """The fewest groups of lanes with which one sample fits, and then the most samples."""
    machine, itemsize = Machine.of(job.device), program.dtype.itemsize
    values = costs.of_pass([node for node in program.nodes if not node.constant], 1)
    setup = Cost() if section is program.section else costs.of_neck(program, section.start)
    setup_bytes = (setup.held + program.constant_width) * itemsize
    room = (options.limit_on(job.device) - setup_bytes) * _FILLED
    for groups, cost in _cuts(section, strategy, form, curved, options):  # noqa: B007
        sample_bytes = (cost.held + program.value_width) * itemsize
        if job.graph:  # Autograd keeps all that is moved, with gradients, so groups save nothing.
            sample_bytes = 2 * (sample_bytes + (cost.moved + values.moved) * itemsize)
        if job.graph or sample_bytes <= room:
            break
    chunk_bytes = room if job.graph else min(room, machine.cache)
    rows = max(1, int(min(job.batch, chunk_bytes / sample_bytes)))
    chunks = -(-job.batch // rows)

    weight_bytes = sum(node.size for node in program.sources if node.constant) * itemsize
    seconds = machine.op * (setup.ops + chunks * (_OPS_PER_VALUE * values.ops + cost.ops))
    seconds += machine.seconds(setup, itemsize) + chunks * _PASSES * weight_bytes * machine.byte
    seconds += job.batch * machine.seconds(values + cost, itemsize)
    size = rows * sample_bytes + setup_bytes
    return Plan(strategy, form, section, rows, groups, cost.work + values.work, size, seconds)


def _cuts(
    section: Section, strategy: str, form: Form, curved: bool, options: Options
) -> Iterator[tuple[int, Cost]]:
    """Each number of groups that the lanes can be cut into, from 1 up, and a sample's cost."""
    if strategy == "sketch":
        probes = options.probes or DEFAULT_PROBES
        for groups in _group_counts(probes):
            yield groups, costs.of_sketch(section, groups, probes)
    elif form == "units":
        yield 1, costs.of_units(section)
    elif strategy == "sweep" and not curved:
        yield 1, costs.of_reverse(section)
    else:
        jets = costs.of_jets if curved else costs.of_forward
        cost_of = jets if strategy == "jets" else costs.of_sweep
        for groups in _group_counts(min(section.start.size, MAX_GROUPS)):
            yield groups, cost_of(section, groups)


def _group_counts(most: int) -> list[int]:
    """Powers of two, but not 2 itself: two groups are taken at a time, so that is no cut."""
    return sorted({1, most, *(2**k for k in range(2, most.bit_length()))})
