"""Chooses the tile and the threads for a dense plan, by estimating the time of each choice."""

from typing import NamedTuple

from . import _native
from ._dense_plan import Arena, Hessian, Op, Plan, Step

_CYCLES_PER_SECOND = 3.6e9
_CALL_SECONDS = 1.5e-5
_FORK_CYCLES = 10_000
_BARRIER_CYCLES = 1_500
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
        tile = sum(_cycles(plan, step, samples, width) for step in plan.steps)
        tile *= max(1.0, measure(1, 0, 0, (address, samples, 1, False)) / _CACHE_BYTES) ** 0.25
        apart = min(threads, tiles)
        choices = {(1, False): tiles * tile}
        if apart > 1:
            choices[apart, False] = -(-tiles // apart) * tile + _FORK_CYCLES
        if threads > 1:
            shared = tile * (0.1 + 0.9 / threads) + _BARRIER_CYCLES * len(plan.steps)
            choices[threads, True] = tiles * shared + _FORK_CYCLES
        for team, cycles in choices.items():
            size = measure(1, 0, 0, (address, samples, *team))
            found.append(
                Schedule(_CALL_SECONDS + cycles / _CYCLES_PER_SECOND, size, samples, *team)
            )
    return found


def _cycles(plan: Plan, step: Step, samples: int, width: int) -> float:
    def vectors(lanes: int) -> int:
        return -(-lanes * samples // width)

    m, n = plan.inputs, plan.outputs
    pairs = 0 if plan.hessian is Hessian.ZERO else sum(map(vectors, range(1, m + 1)))
    rows = max(block.size for block in step.blocks)
    row = vectors(n if step.out.arena is Arena.COTANGENTS else plan.jet_lanes)
    match step.op:
        case Op.LINEAR | Op.TRANSPOSE:
            active = vectors(step.integers[2]) if step.op is Op.LINEAR else row
            return step.out.size * (step.a.size * (0.52 * active + 0.2) + row)
        case Op.ACTIVATE | Op.MULTIPLY:
            return rows * (8 + 12 * samples / width + 2 * row)
        case Op.CONTRACT:
            return rows * (2 * n + pairs * (0.6 * n + 2))
        case Op.JACOBIAN:
            return n * n * (vectors(m) + width)
        case Op.FINISH:
            return n * n * (pairs + width)
    return rows * (3 + 1.5 * row)
