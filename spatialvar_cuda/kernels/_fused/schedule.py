"""Chooses the tile and the threads for a step list, by estimating the time of each choice."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from .. import _native
from .packing import Hessian, StepList
from .steps import Arena, Op
from .tensors import CPU

# Cycles for each unit of work. A least-squares fit to 373 timings of random networks on one core of
# an AMD EPYC with AVX2; four in five were within 8%.
_CYCLES = {
    "step": 54,
    "row": 2.0,
    "vector": 1.6,
    "multiply_add": 0.51,
    "weight": 0.13,
    "transposed_weight": 0.2,
    "product_vector": 4.2,
    "function": 5.3,
    "jet_row": 12,
    "jet_vector": 1.2,
    "jet_pair": 4.1,
    "contracted": 0.45,
    "term": 4.3,
    "pair": 1.6,
    "shuffled_pair": 2.5,
    "hessian_vector": 2.1,
    "gram_vector": 2.8,
    "gram_entry": 1.3,
}
_PRODUCT = ("multiply_add", "weight", "transposed_weight")
_OUTPUTS_AT_ONCE = 6
_CYCLES_PER_SECOND = 3.2e9
_CALL_SECONDS = 1.5e-5
_FORK_CYCLES = 10_000
_BARRIER_CYCLES = 4_000
_CACHE_BYTES = 8 << 20
_LONGEST_CALL_SECONDS = 0.2  # Python sees Ctrl-C only between native calls.


class Schedule(NamedTuple):
    """Tiles of ``samples``, taken by ``threads`` one each, or all ``together``.

    The workspace does not grow with the batch past one tile per thread.
    """

    seconds: float
    workspace_bytes: int
    samples: int
    threads: int
    together: bool
    samples_per_call: int
    steps: StepList


def best_schedule(
    steps: StepList, batch: int, threads: int, memory_limit: float = math.inf
) -> Schedule:
    """The quickest whose workspace fits in ``memory_limit`` bytes, or else the smallest."""
    found = list(schedules(steps, batch, threads))
    fitting = [one for one in found if one.workspace_bytes <= memory_limit]
    return min(fitting) if fitting else min(found, key=lambda one: one.workspace_bytes)


def schedules(steps: StepList, batch: int, threads: int) -> Iterator[Schedule]:
    """Every sensible way to run a batch of one sample or more."""
    width = _native.launch("fused_vector_bytes", CPU) // steps.dtype.itemsize
    suffix = _native.SUFFIX[steps.dtype]
    measure = partial(_native.launch, f"fused_workspace_{suffix}", CPU, steps.address)
    for samples in (1, 2, 4, 8, 16):
        if samples > width or samples >= 2 * batch:
            break
        tiles = -(-batch // samples)
        spill = max(1.0, measure(samples, 1, False) / _CACHE_BYTES) ** 0.25
        costs = [(kind, spill * _CYCLES[kind] * k) for kind, k in _work(steps, samples, width)]
        alone = sum(cost for _, cost in costs)
        teams = {(1, False): alone, (min(threads, tiles), False): alone}  # cycles for a tile
        if threads > 1:
            # Rows that pass from core to core slow a matrix product less than the other steps.
            slowed = sum(cost * (1.4 if kind in _PRODUCT else 2.8) for kind, cost in costs)
            teams[threads, True] = slowed / threads + _BARRIER_CYCLES * len(steps.steps)
        for (team, together), tile in teams.items():
            at_once = 1 if together else team
            cycles = -(-tiles // at_once) * tile + (_FORK_CYCLES if team > 1 else 0)
            seconds = _CALL_SECONDS + cycles / _CYCLES_PER_SECOND
            rounds = max(1, int(_LONGEST_CALL_SECONDS * _CYCLES_PER_SECOND / tile))
            size, per_call = measure(samples, team, together), rounds * at_once * samples
            yield Schedule(seconds, size, samples, team, together, per_call, steps)


def _work(steps: StepList, samples: int, width: int) -> Iterator[tuple[str, float]]:
    """How much of each kind of work in ``_CYCLES`` one tile takes."""

    def vectors(lanes: int) -> int:
        return -(-lanes * samples // width)

    m, n = steps.inputs, steps.outputs
    pairs = 0 if steps.hessian is Hessian.ZERO else sum(map(vectors, range(1, m + 1)))
    for step in steps.steps:
        rows = max(block.size for block in step.blocks)
        row = vectors(n if step.out.arena is Arena.COTANGENTS else steps.jet_lanes)
        yield "step", 1
        match step.op:
            case Op.LINEAR | Op.TRANSPOSE:
                active = vectors(steps.lanes(step.a)) if step.op is Op.LINEAR else row
                weights = step.out.size * step.a.size
                yield "multiply_add", weights * active
                yield "weight" if step.op is Op.LINEAR else "transposed_weight", weights
                yield "product_vector", step.out.size * row
            case Op.ACTIVATE | Op.MULTIPLY:
                yield "function", rows * samples / width * (step.op is Op.ACTIVATE)
                yield "jet_row", rows
                yield "jet_vector", rows * row
                yield "jet_pair", rows * pairs * (steps.hessian is Hessian.IN_JETS)
            case Op.CONTRACT:
                # The three cases of `contract` in csrc/fused/cpu/contract.h.
                terms, outputs, length = rows, n, pairs
                if step.c.arena is Arena.TABLES:
                    outputs = n if step.a.size == rows else 1
                elif step.c.size < rows:
                    length = row
                else:
                    terms *= 2
                yield "contracted", terms * outputs * length
                yield "term", terms * outputs
                kind = "pair" if samples == width else "shuffled_pair"
                yield kind, terms * length * -(-outputs // _OUTPUTS_AT_ONCE)
                yield "hessian_vector", n * pairs
            case Op.JACOBIAN | Op.FINISH:
                yield "gram_vector", n * n * (vectors(m) if step.op is Op.JACOBIAN else pairs)
                yield "gram_entry", n * n * width
            case _:
                yield "row", rows
                yield "vector", rows * row
