"""Decodes a basic block: its guards, and where its threads go next.

A *jump* takes the threads and returns pairs of a block's index and the threads that go there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..faults import Fault
from ..operands import Instruction
from ..program import JUMPS
from .table import Collective, decode, decodes


class Code(NamedTuple):
    whole_groups: Callable | None  # if the first step is a collective one
    steps: list[Callable]
    jump: Callable


def decoded(block):
    if block.code is None:
        block.code = _decode_block(block)
    return block.code


def _decode_block(block):
    following = block.index + 1
    whole_groups, steps, jump = None, [], _jump_to(following)
    for statement in block.statements:
        instruction = Instruction(statement)
        guard = statement.guard and instruction.full_reader(statement.guard, "pred")
        if instruction.name in JUMPS:
            jump = _decode_jump(instruction, following)
            jump = _guarded_jump(jump, guard, following) if guard else jump
            continue
        step = decode(instruction)
        if isinstance(step, Collective):
            if guard:
                raise NotImplementedError(f"the interpreter cannot guard {statement}")
            step, whole_groups = step
        steps.append(_guarded_step(step, guard) if guard else step)
    return Code(whole_groups, steps, jump)


def _guarded_step(step, guard):
    def guarded(threads):
        ids = threads.ids
        if len(chosen := ids[guard(threads)]):
            threads.select(chosen)
            step(threads)
            threads.select(ids)

    return guarded


def _guarded_jump(jump, guard, following):
    def guarded(threads):
        ids, taken = threads.ids, guard(threads)
        count = np.count_nonzero(taken)
        if count == 0:
            return [(following, ids)]
        if count == len(ids):
            return jump(threads)
        threads.select(ids[taken])
        return [(following, ids[~taken]), *jump(threads)]

    return guarded


def _decode_jump(instruction, following):
    scope, operands = instruction.scope, instruction.operands
    if instruction.name == "bra":
        return _jump_to(scope[operands[0]].index)
    if instruction.name == "brx":
        targets = [scope[label].index for label in scope[operands[1]]]
        return _jump_by_table(instruction.full_reader(operands[0], "u32"), targets)
    if instruction.name == "call":
        return _call(scope[operands[0]], following)
    if instruction.name == "ret" and (return_to := scope["return to"]):
        return lambda threads: _part(threads, threads.registers[return_to, "u32"][threads.running])
    return lambda threads: []


def _jump_to(target):
    return lambda threads: [(target, threads.ids)]


def _jump_by_table(read_index, targets):
    def jump(threads):
        parts = _part(threads, read_index(threads))
        if any(index >= len(targets) for index, _ in parts):
            raise Fault(f"an indexed branch is out of bounds of its {len(targets)} targets")
        return [(targets[index], ids) for index, ids in parts]

    return jump


def _call(callee, following):
    def jump(threads):
        threads.registers[callee.return_to, "u32"][threads.running] = following
        return [(callee.start.index, threads.ids)]

    return jump


def _part(threads, values):
    """Each distinct value, with the running threads that have it."""
    return [(int(value), threads.ids[values == value]) for value in np.unique(values)]


@decodes("trap")
def _trap(instruction):
    def step(threads):
        raise Fault("the kernel trapped")

    return step
