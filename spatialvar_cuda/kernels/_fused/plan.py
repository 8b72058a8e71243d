"""The steps that the dense kernel runs: their memory, and their binary form (csrc/fused/plan.h)."""

import struct
from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from .instructions import ABSENT

Arena = IntEnum("Arena", "ZEROS JETS COTANGENTS TABLES", start=0)
Hessian = IntEnum("Hessian", "ZERO IN_JETS CONTRACTED", start=0)
Op = IntEnum(
    "Op",
    "SEED IDENTITY LINEAR TRANSPOSE SCALE ADD ACTIVATE MULTIPLY WEIGH SUM MAX ROUTE CONTRACT "
    "JACOBIAN FINISH",
    start=0,
)
_OVERWRITES_OPERAND = frozenset({Op.SCALE, Op.ADD, Op.WEIGH})
_OVERWRITES_ADDEND = _OVERWRITES_OPERAND | {Op.LINEAR, Op.TRANSPOSE, Op.SUM, Op.ROUTE}
TAKES_ADDEND = _OVERWRITES_ADDEND | {Op.ACTIVATE, Op.MULTIPLY}
_TABLE_GRAIN = 16


@dataclass(eq=False)
class Block:
    """Rows of scratch memory, one per feature. Each block is written by one step."""

    arena: Arena
    size: int
    offset: int = ABSENT

    @property
    def rows(self) -> int:
        if self.arena is Arena.TABLES:
            return 3 * -(-self.size // _TABLE_GRAIN) * _TABLE_GRAIN
        return self.size


ZEROS = Block(Arena.ZEROS, 0, 0)


@dataclass
class Step:
    op: Op
    out: Block = ZEROS
    a: Block = ZEROS
    b: Block = ZEROS
    c: Block = ZEROS
    addend: Block = ZEROS
    integers: tuple[int, ...] = ()
    scalars: tuple[float, ...] = ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.out, self.a, self.b, self.c, self.addend


class Coefficients(NamedTuple):
    """The recipe for a scale and a shift per feature. The middle four are tensor positions."""

    size: int
    weight: int
    bias: int
    mean: int = ABSENT
    variance: int = ABSENT
    scalars: tuple[float, ...] = (1.0, 1.0, 0.0)
    eps: float = 0.0


@dataclass
class Plan:
    inputs: int
    outputs: int
    jet_lanes: int
    hessian: Hessian
    steps: list[Step] = field(default_factory=list)
    coefficients: list[Coefficients] = field(default_factory=list)
    routes: list[tuple[int, int]] = field(default_factory=list)


def pack(plan: Plan) -> "array[int]":
    """Give every block its place, and return the plan as the kernel reads it."""
    rows = _place(plan.steps)
    parts = []
    for step in plan.steps:
        blocks = [word for block in step.blocks for word in (block.arena, block.offset, block.size)]
        integers, scalars = (*step.integers, 0, 0, 0)[:3], (*step.scalars, 0, 0, 0)[:3]
        parts.append(struct.pack("19q3d", step.op, *blocks, *integers, *scalars))
    elements = 0
    for recipe in plan.coefficients:
        parts.append(struct.pack("6q4d", elements, *recipe[:5], *recipe.scalars, recipe.eps))
        elements += 2 * recipe.size
    parts += [struct.pack("2q", *route) for route in plan.routes]
    header = struct.pack(
        "10q",
        *(plan.inputs, plan.outputs, plan.jet_lanes, plan.hessian),
        *(rows[Arena.JETS], rows[Arena.COTANGENTS], rows[Arena.TABLES]),
        *(len(plan.steps), len(plan.coefficients), elements),
    )
    return array("q", header + b"".join(parts))


def _place(steps: list[Step]) -> dict[Arena, int]:
    """First fit, in place where a step allows it. Returns the rows that each arena needs."""
    last_use = {block: step for step in steps for block in step.blocks}
    live: dict[Arena, list[Block]] = {arena: [] for arena in Arena}
    rows = dict.fromkeys(Arena, 0)
    for step in steps:
        spent = [block for block in step.blocks if last_use[block] is step and block is not ZEROS]
        for block in step.blocks:
            if block.offset != ABSENT:
                continue
            donor = _donor(step, spent) if block is step.out else None
            block.offset = donor.offset if donor else _first_gap(live[block.arena], block.rows)
            live[block.arena].append(block)
            rows[block.arena] = max(rows[block.arena], block.offset + block.rows)
        for block in set(spent):
            live[block.arena].remove(block)
    return rows


def _donor(step: Step, spent: list[Block]) -> Block | None:
    """An operand that is not needed again, and that the step can overwrite with its result."""
    if step.op in _OVERWRITES_OPERAND:
        candidates = [step.addend, step.a]
    elif step.op in _OVERWRITES_ADDEND and step.addend is not step.a:
        candidates = [step.addend]
    else:
        return None
    return next((b for b in candidates if b in spent and b.size == step.out.size), None)


def _first_gap(live: list[Block], rows: int) -> int:
    start = 0
    for block in sorted(live, key=lambda block: block.offset):
        if block.offset - start >= rows:
            break
        start = block.offset + block.rows
    return start
