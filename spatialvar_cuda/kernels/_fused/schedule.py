"""Chooses the tile and the threads for a dense plan, by estimating the time of each choice."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import _native
from .plan import Arena, Hessian, Op, Plan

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


class Schedule(NamedTuple):
    """Tiles of ``samples``, taken by ``threads`` one each, or all ``together``."""

    seconds: float
    workspace_bytes: int
    samples: int
    threads: int
    together: bool


def schedules(
    plan: Plan, address: int, batch: int, threads: int, kernels: _native.Kernels, suffix: str
) -> list[Schedule]:
    """Every sensible way to run the plan, whose packed form is at ``address``."""
    width = kernels["dense_vector_bytes"](1, 0, 0, ()) // {"f32": 4, "f64": 8}[suffix]
    measure = kernels[f"dense_workspace_{suffix}"]
    found = []
    for samples in (1, 2, 4, 8, 16):
        if samples > width or samples >= 2 * batch:
            break
        tiles = -(-batch // samples)
        spill = max(1.0, measure(1, 0, 0, (address, samples, 1, False)) / _CACHE_BYTES) ** 0.25
        costs = [(kind, spill * _CYCLES[kind] * k) for kind, k in _work(plan, samples, width)]
        tile = sum(cost for _, cost in costs)
        apart = min(threads, tiles)
        choices: dict[tuple[int, bool], float] = {(1, False): tiles * tile}
        if apart > 1:
            choices[apart, False] = -(-tiles // apart) * tile + _FORK_CYCLES
        if threads > 1:
            # Rows that pass from core to core slow a matrix product less than the other steps.
            slowed = sum(cost * (1.4 if kind in _PRODUCT else 2.8) for kind, cost in costs)
            shared = slowed / threads + _BARRIER_CYCLES * len(plan.steps)
            choices[threads, True] = tiles * shared + _FORK_CYCLES
        for team, cycles in choices.items():
            size = measure(1, 0, 0, (address, samples, *team))
            found.append(
                Schedule(_CALL_SECONDS + cycles / _CYCLES_PER_SECOND, size, samples, *team)
            )
    return found


def _work(plan: Plan, samples: int, width: int) -> Iterator[tuple[str, float]]:
    """How much of each kind of work in ``_CYCLES`` one tile takes."""

    def vectors(lanes: int) -> int:
        return -(-lanes * samples // width)

    m, n = plan.inputs, plan.outputs
    pairs = 0 if plan.hessian is Hessian.ZERO else sum(map(vectors, range(1, m + 1)))
    for step in plan.steps:
        rows = max(block.size for block in step.blocks)
        row = vectors(n if step.out.arena is Arena.COTANGENTS else plan.jet_lanes)
        yield "step", 1
        match step.op:
            case Op.LINEAR | Op.TRANSPOSE:
                active = vectors(step.integers[2]) if step.op is Op.LINEAR else row
                weights = step.out.size * step.a.size
                yield "multiply_add", weights * active
                yield "weight" if step.op is Op.LINEAR else "transposed_weight", weights
                yield "product_vector", step.out.size * row
            case Op.ACTIVATE | Op.MULTIPLY:
                yield "function", rows * samples / width * (step.op is Op.ACTIVATE)
                yield "jet_row", rows
                yield "jet_vector", rows * row
                yield "jet_pair", rows * pairs * (plan.hessian is Hessian.IN_JETS)
            case Op.CONTRACT:
                # The three cases of `contract` in csrc/fused/contract.h.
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
