"""The threads of some blocks of a grid: their registers, and which of them are running."""

import math

import numpy as np

from .program import DTYPES

WARP = 32
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "%laneid",
    "%warpid",
    "%dynamic_smem_size",
    "%carry",  # the flag of add.cc and its kin, which has no name in PTX
)


class RegisterFile(dict):
    """``file[register, type]`` is that register of every thread, viewed as ``type``.

    A register starts with all its bits set, which is NaN.
    """

    def __init__(self, threads):
        self._threads, self._storage = threads, {}

    def __missing__(self, key):
        register, type = key
        stored, viewed = DTYPES[register.type], DTYPES[type]
        if register.name not in self._storage:
            fill = 0 if register.type == "pred" else 0xFF
            self._storage[register.name] = np.full(self._threads * stored.itemsize, fill, np.uint8)
        low_parts = slice(None, None, stored.itemsize // viewed.itemsize)
        self[key] = self._storage[register.name].view(viewed)[low_parts]
        return self[key]

    def preset(self, name, values):
        self._storage[name] = np.full(self._threads, values, np.uint32)


class Threads:
    """Threads are numbered block after block, and each block is padded to whole warps.

    Attributes:
        ids: The running threads, in order.
        running: An index that takes those threads from a register, as a view if it can.
    """

    def __init__(self, configuration, blocks):
        self.blocks, self.block_size = len(blocks), math.prod(configuration.block)
        self.pitch = -(-self.block_size // WARP) * WARP
        self.count = self.blocks * self.pitch
        self.block_of, rank = np.divmod(np.arange(self.count), self.pitch)
        self.registers = RegisterFile(self.count)
        self._set_coordinates("tid", rank % self.block_size, configuration.block)
        self._set_coordinates("ctaid", np.array(blocks)[self.block_of], configuration.grid)
        self.registers.preset("%laneid", rank % WARP)
        self.registers.preset("%warpid", rank // WARP)
        self.registers.preset("%dynamic_smem_size", configuration.shared_bytes)
        self.select(np.flatnonzero(rank < self.block_size))

    def select(self, ids):
        self.ids = ids
        self.running = slice(None) if len(ids) == self.count else ids

    def _set_coordinates(self, name, ranks, sizes):
        coordinates = np.unravel_index(ranks, sizes, order="F")
        for axis, values, size in zip("xyz", coordinates, sizes, strict=True):
            self.registers.preset(f"%{name}.{axis}", values)
            self.registers.preset(f"%n{name}.{axis}", size)
