"""Chooses how a GPU runs a step list, by estimating the time of each choice."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .. import _native
from .._card import Card
from .._tiles import ceil_div
from .packing import Hessian, StepList
from .steps import Arena, Op
from .tensors import CPU

# As in csrc/fused/gpu/layout.h and tile.h.
_THREADS, _ROWS_AT_ONCE, _TENSORS_AT_ONCE = 256, 4, 150
_STAGE_ROWS, _STAGE_COLUMNS, _STAGE_BYTES = 128, 32, 128

# Microseconds that a team takes for each unit of work: with a resident tile, and stepwise.
# They are reasoned from instruction counts and latencies. No GPU has timed them.
_MICROSECONDS = {
    "step": (0.3, 2.5),
    "box": (0.5, 0.8),
    "stage": (0.3, 0.35),
    "pair_stage": (0.2, 0.4),
    "tile": (0.1, 0.1),
    "function": (0.5, 0.8),
    "round": (0.15, 0.5),
    "term": (0.01, 0.03),
}
_HIDDEN_SLOWNESS = 8  # Float64 this much slower than float32 still hides behind the loads.
_PAIRED = 1.5  # the speed of a multiprocessor with two teams, against one
_CALL_SECONDS = 1.5e-5
_LAUNCH_SECONDS = 3.5e-6  # of the host, which runs ahead of the GPU
_HANDICAP = 1.4  # A near tie goes to one launch, which needs no workspace and frees the host.
_INDEXABLE_BYTES = 2**62  # The extension gives more than this for what its kernels cannot index.
_RESIDENT_SAMPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)

_Work = tuple[str, float, float]  # its kind, how much one team must do, and how many teams could


class GpuSchedule(NamedTuple):
    """Tiles of ``samples``, each ``resident`` in a team's shared memory or else taken stepwise."""

    seconds: float
    workspace_bytes: int
    shared_bytes: int
    samples: int
    launches: int
    multiprocessors: int
    steps: StepList

    @property
    def resident(self) -> bool:
        return not self.workspace_bytes


def best_gpu_schedule(
    steps: StepList, batch: int, card: Card, memory_limit: float = math.inf
) -> GpuSchedule:
    """The quickest whose workspace fits in ``memory_limit`` bytes, or else the smallest."""
    found = list(gpu_schedules(steps, batch, card, memory_limit))
    return min(found, key=lambda one: (one.workspace_bytes > max(memory_limit, 0), one.seconds))


def gpu_schedules(
    steps: StepList, batch: int, card: Card, memory_limit: float = math.inf
) -> Iterator[GpuSchedule]:
    """Each resident tile that the card can hold, and the largest stepwise one within the limit."""
    operands = len(steps.table.shapes)

    def size(kind: str, samples: int) -> int:
        sizes = operands, samples, steps.dtype.itemsize
        return _native.launch(f"fused_{kind}_bytes", CPU, steps.address, *sizes)

    for samples in _RESIDENT_SAMPLES:
        if samples > batch or (shared := size("resident", samples)) > card.shared_bytes:
            break
        teams = ceil_div(ceil_div(batch, samples), card.multiprocessors)
        paired = teams > 1 and 2 * shared + 1024 <= card.shared_bytes
        work = sum(
            count * boxes * price[0] for count, boxes, price in _priced(steps, samples, card)
        )
        seconds = _CALL_SECONDS + 1e-6 * work * teams / (_PAIRED if paired else 1)
        yield GpuSchedule(seconds, 0, shared, samples, 1, card.multiprocessors, steps)

    most = min(memory_limit, _INDEXABLE_BYTES)
    samples, tiles = batch, 1
    while samples > 1 and size("stepwise", samples) > most:
        tiles += ceil_div(tiles, 4)
        samples = ceil_div(batch, tiles)
    tiles, at_once = ceil_div(batch, samples), _PAIRED * card.multiprocessors
    work = sum(
        count * max(1, boxes / at_once) * price[1]
        for count, boxes, price in _priced(steps, samples, card)
    )
    launches = tiles * len(steps.steps) + ceil_div(operands, _TENSORS_AT_ONCE)
    seconds = _CALL_SECONDS + _HANDICAP * max(1e-6 * work * tiles, _LAUNCH_SECONDS * launches)
    if (workspace := size("stepwise", samples)) > _INDEXABLE_BYTES:
        seconds = math.inf
    yield GpuSchedule(seconds, workspace, 0, samples, launches, card.multiprocessors, steps)


def _priced(
    steps: StepList, samples: int, card: Card
) -> Iterator[tuple[float, float, tuple[float, float]]]:
    for kind, count, boxes in _work(steps, samples):
        if kind == "term" or (kind in ("tile", "function") and steps.dtype.itemsize == 8):
            count *= max(1, card.float64 / _HIDDEN_SLOWNESS)
        yield count, boxes, _MICROSECONDS[kind]


def _work(steps: StepList, samples: int) -> Iterator[_Work]:
    def product(rows: int, columns: int, depth: int, times: int) -> Iterator[_Work]:
        boxes = times * ceil_div(rows, _STAGE_ROWS) * ceil_div(columns, _STAGE_COLUMNS)
        stages = ceil_div(depth * steps.dtype.itemsize, _STAGE_BYTES)
        sharing = 1 if rows > 64 else 2 if rows > 32 else 4
        tiles = ceil_div(columns, 8 * sharing) / ceil_div(columns, _STAGE_COLUMNS)
        yield from (("box", 1, boxes), ("stage", stages, boxes), ("tile", stages * tiles, boxes))
        if step.op is Op.CONTRACT:
            yield "pair_stage", stages * (1 if step.c.arena is Arena.TABLES else 2), boxes

    m, n = steps.inputs, steps.outputs
    pairs = 0 if steps.hessian is Hessian.ZERO else m * (m + 1) // 2
    for step in steps.steps:
        rows = step.out.size
        columns = samples * (n if step.out.arena is Arena.COTANGENTS else steps.jet_lanes)
        yield "step", 1, 1
        match step.op:
            case Op.LINEAR | Op.TRANSPOSE:
                yield from product(rows, columns, step.a.size, 1)
            case Op.CONTRACT:
                yield from product(pairs, n, step.b.size, samples)
            case Op.JACOBIAN | Op.FINISH:
                terms = samples * n * (n + 1) // 2 * (m if step.op is Op.JACOBIAN else pairs)
                yield "term", m + n, 1
                yield "term", 1, terms / _THREADS
            case Op.SUM | Op.MAX:
                yield "round", step.a.size / 32, columns / 32
            case _:
                if step.op is Op.ACTIVATE:
                    yield "function", 1, ceil_div(rows * samples, _THREADS)
                slots = max(1, _THREADS // columns)
                rounds = ceil_div(rows, _ROWS_AT_ONCE * slots) * ceil_div(columns, _THREADS)
                yield "round", 1, rounds
