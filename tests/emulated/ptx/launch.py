"""Checks a launch, and runs its grid some blocks at a time."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from .faults import Fault
from .instructions import AsyncCopies
from .memory import Memory
from .scheduler import Scheduler
from .threads import WARP, Threads

DEFAULT_SHARED_BYTES = 48 * 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_THREADS_AT_ONCE = 8192  # bounds the memory that the registers take


class Configuration(NamedTuple):
    """``opted_in`` is the dynamic shared memory that the host has allowed the kernel, if it has."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0
    opted_in: int | None = None


class Wave(Threads):
    """The threads that are interpreted together, with the memory that they see."""

    def __init__(self, kernel, configuration, blocks, arguments, allocations):
        super().__init__(configuration, blocks)
        self.memory = Memory(kernel, arguments, configuration.shared_bytes, allocations, self)
        self.copies = AsyncCopies(self.count)


def check_configuration(kernel, configuration, shared_limit):
    """Faults where the runtime would refuse, on a GPU that gives a block ``shared_limit`` bytes."""
    grid, block, dynamic, opted_in = configuration
    if not all(1 <= size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        raise Fault(f"invalid grid {grid}")
    threads = math.prod(block)
    if not 1 <= threads <= kernel.most_threads or kernel.required_threads not in (None, threads):
        raise Fault(f"the kernel was not compiled for blocks of {threads} threads")
    static = kernel.sizes["shared"]
    allowed = DEFAULT_SHARED_BYTES - static if opted_in is None else opted_in
    if dynamic > allowed:
        raise Fault(f"{dynamic} bytes of dynamic shared memory, having opted in to {allowed}")
    if static + allowed > shared_limit:
        raise Fault(f"opted in to {allowed} bytes of shared memory, on a GPU with {shared_limit}")


def run(kernel, configuration, arguments, allocations):
    """Run a kernel, and return how many threads executed each opcode.

    Args:
        arguments: The bytes of each parameter.
        allocations: The ``range`` of addresses of each piece of global memory.
    """
    blocks = range(math.prod(configuration.grid))
    at_once = _THREADS_AT_ONCE // max(WARP, math.prod(configuration.block))
    executed = Counter()
    for first in blocks[::at_once]:
        wave = Wave(kernel, configuration, blocks[first : first + at_once], arguments, allocations)
        with np.errstate(all="ignore"):
            executed += Scheduler(kernel, wave).run()
    return executed
