"""All the steps of one strategy, placed in memory and packed as csrc/fused/steps.h reads them."""

import itertools
import struct
from array import array
from enum import IntEnum

from .steps import ABSENT, FUNCTIONS, ZEROS, Arena, Block, Degree, Network, Op, Step
from .sweep import sweep
from .tensors import TensorTable

Hessian = IntEnum("Hessian", "ZERO IN_JETS CONTRACTED", start=0)
_OVERWRITES_OPERAND = frozenset({Op.SCALE, Op.ADD, Op.WEIGH})
_OVERWRITES_ADDEND = _OVERWRITES_OPERAND | {Op.LINEAR, Op.TRANSPOSE, Op.SUM, Op.ROUTE}
_TABLE_GRAIN = 16  # kTableGrain in csrc/fused/steps.h


class StepList:
    """A network's steps for ``"jets"`` or ``"sweep"``. It holds no tensors; threads may share it.

    Where no Hessian is needed, the two strategies are forward and reverse mode.
    """

    def __init__(self, network: Network, strategy: str, order: int) -> None:
        m, output = network.input.size, network.output
        self.inputs, self.outputs, self.dtype = m, output.size, network.dtype
        self.table = TensorTable(network)
        curved = order == 2 and output.degree is Degree.CURVED
        jacobian = Step(Op.JACOBIAN, a=output)
        if strategy == "jets" or output.degree is Degree.CONSTANT:
            self.hessian = Hessian.IN_JETS if curved else Hessian.ZERO
            self.jet_lanes = 1 + m + (m * (m + 1) // 2 if curved else 0)
            rest = [jacobian]
        elif curved:
            self.hessian, self.jet_lanes = Hessian.CONTRACTED, 1 + m
            rest = [jacobian, *sweep(network, curved)]
        else:
            self.hessian, self.jet_lanes = Hessian.ZERO, 1
            rest = sweep(network, curved)
        self.steps = [*network.steps, *rest, Step(Op.FINISH, a=output)]
        self.packed = self._pack()
        self._aligned = array("q", self.packed)
        self.address = self._aligned.buffer_info()[0]

    def lanes(self, jet: Block) -> int:
        """How many of a jet's lanes may be other than zero."""
        if jet.degree is Degree.CURVED:
            return self.jet_lanes
        return min(self.jet_lanes, 1 + self.inputs)

    def _pack(self) -> bytes:
        offsets, rows = _place(self.steps)
        used = dict.fromkeys(step.coefficients for step in self.steps)
        recipes = {recipe: number for number, recipe in enumerate(filter(None, used))}
        routes: list[tuple[int, int]] = []
        parts, contractions = [], itertools.count()
        for step in self.steps:
            recipe = recipes[step.coefficients] if step.coefficients else ABSENT
            match step.op:
                case Op.LINEAR:
                    integers = (*step.tensors, self.lanes(step.a))
                case Op.SCALE:
                    integers = (recipe,)
                case Op.ACTIVATE:
                    integers = FUNCTIONS.index(step.function), recipe
                case Op.ROUTE:
                    integers = len(routes), len(step.routes)
                    routes += sorted(step.routes, key=lambda route: route[1])
                case Op.CONTRACT:
                    integers = (next(contractions),)
                case _:
                    integers = step.tensors
            blocks = [word for b in step.blocks for word in (b.arena, offsets[b], b.size)]
            integers, scalars = (*integers, 0, 0, 0)[:3], (*step.scalars, 0, 0, 0)[:3]
            parts.append(struct.pack("19q3d", step.op, *blocks, *integers, *scalars))
        elements = 0
        for size, tensors, scalars in recipes:
            parts.append(struct.pack("6q4d", elements, size, *tensors, *scalars))
            elements += 2 * size
        parts += [struct.pack("2q", *route) for route in routes]
        header = struct.pack(
            "10q",
            *(self.inputs, self.outputs, self.jet_lanes, self.hessian),
            *(rows[Arena.JETS], rows[Arena.COTANGENTS], rows[Arena.TABLES]),
            *(len(self.steps), len(recipes), elements),
        )
        return header + b"".join(parts)


def _place(steps: list[Step]) -> tuple[dict[Block, int], dict[Arena, int]]:
    """Each block's first row, and each arena's rows. First fit, in place where a step allows it."""
    last_use = {block: step for step in steps for block in step.blocks}
    offsets, rows = {ZEROS: 0}, dict.fromkeys(Arena, 0)
    live: dict[Arena, dict[Block, tuple[int, int]]] = {arena: {} for arena in Arena}
    for step in steps:
        spent = {block for block in step.blocks if last_use[block] is step} - {ZEROS}
        for block in step.blocks:
            if block in offsets:
                continue
            taken, height = live[block.arena], _height(block)
            donor = _donor(step, spent) if block is step.out else None
            offsets[block] = start = offsets[donor] if donor else _first_gap(taken, height)
            taken[block] = start, start + height
            rows[block.arena] = max(rows[block.arena], start + height)
        for block in spent:
            del live[block.arena][block]
    return offsets, rows


def _height(block: Block) -> int:
    """A table has three planes, each padded."""
    if block.arena is Arena.TABLES:
        return 3 * -(-block.size // _TABLE_GRAIN) * _TABLE_GRAIN
    return block.size


def _donor(step: Step, spent: set[Block]) -> Block | None:
    """An operand that is not needed again, and that the step can overwrite with its result."""
    if step.op in _OVERWRITES_OPERAND:
        candidates = [step.addend, step.a]
    elif step.op in _OVERWRITES_ADDEND and step.addend is not step.a:
        candidates = [step.addend]
    else:
        return None
    return next((b for b in candidates if b in spent and b.size == step.out.size), None)


def _first_gap(taken: dict[Block, tuple[int, int]], height: int) -> int:
    start = 0
    for begin, end in sorted(taken.values()):
        if begin - start >= height:
            break
        start = end
    return start
