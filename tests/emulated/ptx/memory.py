"""The state spaces. Each checks an access and maps it to an address in this process."""

from types import SimpleNamespace

import numpy as np

from .faults import Fault
from .races import RaceDetector
from .threads import WARP

WIDEST = 16  # bytes in one access
# A generic address names its space in the top byte, which is 0 in every address of this process.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "shared": 1, "local": 2, "param": 3}


def _all_of_memory(width):
    """This process's memory as cells of ``width`` bytes. NumPy refuses 0, so it skips one cell."""
    cells = (1 << WINDOW_SHIFT) // width
    typestr = f"<u{width}" if width <= 8 else f"|V{width}"
    interface = {"data": (width, False), "shape": (cells,), "typestr": typestr, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


# Most of these cells are not mapped, so never bind one to a name that a traceback would print.
_CELLS = {width: _all_of_memory(width) for width in (1, 2, 4, 8, WIDEST)}


def poisoned(size):
    """Aligned bytes with every bit set, which is NaN in each floating-point type."""
    spare = np.full(size + WIDEST, 0xFF, np.uint8)
    return spare[-spare.ctypes.data % WIDEST :][:size]


class _Private:
    """A space of ``size`` bytes, of which thread ``t`` sees copy ``copy_of[t]``."""

    def __init__(self, name, size, copy_of):
        self._name, self._size, self.detectors = name, size, []
        pitch = -(-size // WIDEST) * WIDEST
        self.bytes = poisoned(pitch * (int(copy_of[-1]) + 1))
        self._base, self._starts = self.bytes.ctypes.data, copy_of * pitch

    def locate(self, addresses, width, ids, writing):
        addresses = addresses & 0xFFFFFFFF
        if (last := int(addresses.max())) + width > self._size:
            raise Fault(f"{self._name} memory out of bounds: byte {last} of {self._size}")
        offsets = addresses + self._starts[ids]
        for detector in self.detectors:
            detector.note(offsets, width, ids, writing)
        return offsets + self._base


class _Global:
    """Only the bytes of the allocations, each a ``range`` of addresses, may be touched."""

    def __init__(self, allocations):
        ordered = sorted([range(0), *allocations], key=lambda each: each.start)
        self._starts = np.array([each.start for each in ordered])
        self._ends = np.maximum.accumulate([each.stop for each in ordered])
        # For the detectors, the allocations are laid end to end.
        sizes = (self._ends - self._starts) // WIDEST * WIDEST + WIDEST
        self._gaps = self._starts - (sizes.cumsum() - sizes)
        self.size, self.detectors = int(sizes.sum()), []

    def locate(self, addresses, width, ids, writing):
        which = self._starts[1:].searchsorted(addresses, "right")
        outside = (addresses > self._ends[which] - width) | (addresses < 0)
        if outside.any():
            raise Fault(f"global memory out of bounds: {width} bytes at {addresses[outside][0]:#x}")
        offsets = addresses - self._gaps[which]
        for detector in self.detectors:
            detector.note(offsets, width, ids, writing)
        return addresses


class Memory:
    """All that some blocks of a launch can address. Shared and local memory start as NaN.

    An access has one address for each thread in ``ids``. Its space is None if it is generic.
    """

    def __init__(self, kernel, arguments, shared_bytes, allocations, threads):
        everyone, blocks = np.arange(threads.count), threads.block_of
        tables = [range(t.ctypes.data, t.ctypes.data + t.nbytes) for t in kernel.tables]
        device = _Global([*allocations, *tables])
        shared = _Private("shared", kernel.sizes["shared"] + shared_bytes, blocks)
        local = _Private("local", kernel.sizes["local"], everyone)
        parameters = _Private("param", kernel.sizes["param"], np.zeros_like(everyone))
        for (_, start, size), value in zip(kernel.parameters, arguments, strict=True):
            parameters.bytes[start : start + size] = np.frombuffer(value, np.uint8)
        self._spaces = {"global": device, "shared": shared, "local": local, "param": parameters}

        warps, self._blocks = everyone // WARP, threads.blocks
        in_shared = RaceDetector("warps in shared memory", len(shared.bytes), warps, blocks)
        in_global = RaceDetector("warps in global memory", device.size, warps, blocks)
        self._between_blocks = RaceDetector("blocks", device.size, blocks, blocks)
        self._between_warps = in_shared, in_global
        shared.detectors, device.detectors = [in_shared], [in_global, self._between_blocks]

    def pass_barrier(self, blocks):
        """Faults if the warps of the marked blocks have raced since their last barrier."""
        for detector in self._between_warps:
            detector.settle(blocks)

    def end_launch(self):
        for detector in (self._between_blocks, *self._between_warps):
            detector.settle(np.ones(self._blocks, bool))

    def load(self, space, addresses, ids, dtype, count=1):
        """``count`` consecutive values for each thread, as ``(threads, count)``."""
        width = count * dtype.itemsize
        located = self._locate(space, addresses, width, ids, writing=False)
        return _CELLS[width][located // width - 1].view(dtype).reshape(-1, count)

    def store(self, space, addresses, ids, values):
        """The reverse of ``load``."""
        width = values.shape[1] * values.itemsize
        located = self._locate(space, addresses, width, ids, writing=True)
        _CELLS[width][located // width - 1] = values.reshape(-1).view(_CELLS[width].dtype)

    def _locate(self, space, addresses, width, ids, writing):
        if space is None:
            return self._locate_generic(addresses, width, ids, writing)
        check_alignment(addresses, width)
        if writing and space == "param":
            raise Fault("a store to the kernel's parameters")
        return self._spaces[space].locate(addresses, width, ids, writing)

    def _locate_generic(self, addresses, width, ids, writing):
        windows = addresses >> WINDOW_SHIFT
        first, last = int(windows.min()), int(windows.max())
        if first < 0 or last >= len(WINDOWS):
            raise Fault("a generic address is out of bounds of every space")
        if first == last:
            return self._locate(list(WINDOWS)[first], addresses, width, ids, writing)
        located = np.empty_like(addresses)
        for space, window in WINDOWS.items():
            if (inside := windows == window).any():
                part = addresses[inside]
                located[inside] = self._locate(space, part, width, ids[inside], writing)
        return located


def check_alignment(addresses, width):
    if np.bitwise_or.reduce(addresses) % width:
        raise Fault(f"misaligned access: {width} bytes at {addresses[addresses % width > 0][0]:#x}")
