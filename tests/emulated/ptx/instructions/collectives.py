"""Barriers, shuffles and votes. Every thread that one of them names must reach it."""

import numpy as np

from ..faults import Fault
from ..threads import WARP
from .table import Collective, decodes, do_nothing


def whole_groups_of(size):
    """Groups of consecutive threads: a warp, or the four warps of a warpgroup."""

    def whole_groups(threads):
        groups = threads.ids // size
        return np.bincount(groups)[groups] == size

    return whole_groups


def _whole_blocks(threads):
    blocks = threads.block_of[threads.running]
    return np.bincount(blocks)[blocks] == threads.block_size


def _whole_masks(read_mask):
    def whole_groups(threads):
        masks = read_mask(threads)
        if not (masks >> threads.ids % WARP & 1).all():
            raise Fault("a lane is not in its own mask")
        return _ballot(threads, True) & masks == masks

    return whole_groups


def _ballot(threads, votes):
    """For each running thread, a bit for each running lane of its warp that votes yes."""
    lanes = np.zeros(threads.count, bool)
    lanes[threads.running] = votes
    return np.packbits(lanes, bitorder="little").view(np.uint32)[threads.ids // WARP]


@decodes("bar barrier", "cta warp sync aligned red and or popc")
def _barrier(instruction):
    if instruction.has("warp"):
        read_mask = instruction.reader(instruction.operands[0], "u32")
        return Collective(do_nothing, _whole_masks(read_mask))
    if len(instruction.operands) != (3 if instruction.has("red") else 1):
        raise NotImplementedError("the interpreter has no barrier for part of a block")
    reduce = _block_reduction(instruction) if instruction.has("red") else do_nothing

    def step(threads):
        met = np.zeros(threads.blocks, bool)
        met[threads.block_of[threads.running]] = True
        threads.memory.pass_barrier(met)
        reduce(threads)

    return Collective(step, _whole_blocks)


def _block_reduction(instruction):
    target, _, vote = instruction.operands
    read, write = (
        instruction.full_reader(vote, "pred"),
        instruction.writer(target, instruction.type),
    )
    reduce = instruction.choice({"and": np.all, "or": np.any, "popc": np.sum})

    def step(threads):
        results = reduce(read(threads).reshape(-1, threads.block_size), axis=1)
        write(threads, results.repeat(threads.block_size))

    return step


@decodes("shfl", "sync up down bfly idx")
def _shuffle(instruction):
    targets, value, offset, bounds, mask = instruction.operands
    target, _, flag = targets.partition("|")
    read_value, read_mask = (instruction.full_reader(each, "b32") for each in (value, mask))
    read_offset, read_bounds = (instruction.reader(each, "s32") for each in (offset, bounds))
    write, write_flag = instruction.writer(target, "b32"), instruction.writer(flag or "_", "pred")
    mode = instruction.modifiers[-1]

    def step(threads):
        lanes, masks = threads.ids % WARP, read_mask(threads)
        sources, in_range = _source_lanes(mode, lanes, read_offset(threads), read_bounds(threads))
        if not (masks >> sources & 1).all():
            raise Fault("a shuffle reads a lane that is not in its mask")
        partners = threads.ids.searchsorted(threads.ids - lanes + sources)
        if (masks[partners] != masks).any():
            raise Fault("the lanes of a shuffle disagree on its mask")
        write(threads, read_value(threads)[partners])
        write_flag(threads, in_range)

    return Collective(step, _whole_masks(read_mask))


def _source_lanes(mode, lanes, offset, bounds):
    """The lane that each reads, which is its own if the one that it asks for is out of range."""
    offset, segment = offset % WARP, (bounds >> 8) % WARP
    limit = lanes & segment | bounds % WARP & ~segment
    match mode:
        case "up":
            asked = lanes - offset
        case "down":
            asked = lanes + offset
        case "bfly":
            asked = lanes ^ offset
        case "idx":
            asked = lanes & segment | offset & ~segment
    in_range = asked >= limit if mode == "up" else asked <= limit
    return np.where(in_range, asked, lanes), in_range


@decodes("vote", "sync all any ballot")
def _vote(instruction):
    target, vote, mask = instruction.operands
    read_vote, read_mask = instruction.reader(vote, "pred"), instruction.reader(mask, "u32")
    write = instruction.writer(target, instruction.type)

    def step(threads):
        masks = read_mask(threads)
        ballot = _ballot(threads, read_vote(threads)) & masks
        write(threads, instruction.choice({"all": ballot == masks, "any": ballot != 0}, ballot))

    return Collective(step, _whole_masks(read_mask))
