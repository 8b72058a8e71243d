"""Tile sizes of the Triton kernels: a fixed table, picked by a pure function of the shape.

The tests compile every entry for sm_80 and sm_90. None has been timed on a GPU.
"""

import functools
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A program's outputs, the length of one step of its loop, its warps and pipeline stages."""

    rows: int
    step: int
    warps: int
    stages: int = 2
    registers: int | None = None  # stated where ptxas would spill to fit one more block on an SM


GRAM = (Tile(16, 64, 2), Tile(32, 32, 4, registers=224), Tile(64, 16, 8))
GRAM_BACKWARD = (Tile(16, 64, 4), Tile(32, 64, 4))
CONTRACTION = (Tile(16, 32, 4), Tile(32, 32, 4))
CONTRACTION_FLOAT64 = (Tile(16, 16, 4), Tile(32, 16, 4, registers=168))  # a step of 32 spills
JET = (Tile(4, 512, 4, 1),)  # 8 lanes would take 170 registers in float64
PAIR_SIDE = 8  # a program of the contraction owns a square of 8 x 8 pairs


def pick(table: tuple[Tile, ...], n: int) -> Tile:
    """The smallest tile that holds ``n`` rows, or else the largest."""
    return next((tile for tile in table if tile.rows >= n), table[-1])


def shrunk(length: int) -> int:
    """A length of a few steps that Triton compiles alike: it tells 1 and multiples of 16 apart."""
    return length if length <= 1 else 144 + length % 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def slices(programs: int, length: int, shortest: int, device: torch.device) -> int:
    """Into how many parts to cut a sum of ``length`` so that the device has work for all of it."""
    return max(1, min(_programs_that_fill(device) // programs, length // shortest))


def contraction_slices(batch: int, n: int, m: int, units: int, device: torch.device) -> int:
    squares = ceil_div(m, PAIR_SIDE)
    programs = batch * ceil_div(n, CONTRACTION[-1].rows) * squares * (squares + 1) // 2
    return slices(programs, units, 512, device)


@functools.cache
def _programs_that_fill(device: torch.device) -> int:
    if device.type != "cuda":  # the interpreter
        return 8
    return 8 * torch.cuda.get_device_properties(device).multi_processor_count
