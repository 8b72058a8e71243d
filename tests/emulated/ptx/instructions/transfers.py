"""Moves, loads, stores and asynchronous copies."""

from typing import NamedTuple

import numpy as np

from ..faults import Fault
from ..memory import WINDOW_SHIFT, WINDOWS, check_alignment
from ..operands import elements
from .table import decodes, do_nothing

_SPACES = "global const shared local param"
_HINTS = r"nc volatile c[agsv] lu w[bt] L[12]::\w+"
_WORD = np.dtype(np.uint32)


@decodes("mov")
def _move(instruction):
    targets, sources = map(elements, instruction.operands)
    if len(targets) == len(sources) == 1:
        return instruction.elementwise(lambda a: a)
    bits = instruction.bits
    read = gather(instruction, sources, f"b{bits // len(sources)}")
    write = scatter(instruction, targets, f"b{bits // len(targets)}")
    part = np.dtype(f"uint{bits // len(targets)}")
    return lambda threads: write(threads, read(threads).view(part))


def gather(instruction, operands, type):
    """Reads several operands as the columns of one new array."""
    readers = [instruction.full_reader(operand, type) for operand in operands]
    return lambda threads: np.array([read(threads) for read in readers]).T.copy()


def scatter(instruction, operands, type):
    """The reverse of ``gather``."""
    writers = [instruction.writer(operand, type) for operand in operands]

    def write_columns(threads, values):
        for column, write in enumerate(writers):
            write(threads, values[:, column])

    return write_columns


@decodes("cvta", f"to {_SPACES}")
def _convert_address(instruction):
    window = np.uint64(WINDOWS[instruction.space] << WINDOW_SHIFT)
    return instruction.elementwise(lambda a: a - window if instruction.has("to") else a + window)


@decodes("isspacep", _SPACES)
def _is_in_space(instruction):
    window = WINDOWS[instruction.space]
    return instruction.elementwise(lambda a: a >> WINDOW_SHIFT == window, ["u64"], "pred")


@decodes("ld ldu", f"v[24] {_SPACES} {_HINTS}")
def _load(instruction):
    targets, address = instruction.operands
    space, dtype, count = instruction.space_of(address), instruction.dtype, len(elements(targets))
    read_address = instruction.address_reader(address)
    write = scatter(instruction, elements(targets), instruction.type)

    def step(threads):
        write(threads, threads.memory.load(space, read_address(threads), threads.ids, dtype, count))

    return step


@decodes("st", f"v[24] {_SPACES} {_HINTS}")
def _store(instruction):
    address, sources = instruction.operands
    space, read_address = instruction.space_of(address), instruction.address_reader(address)
    read = gather(instruction, elements(sources), instruction.type)

    def step(threads):
        threads.memory.store(space, read_address(threads), threads.ids, read(threads))

    return step


@decodes("fence membar prefetch", r"\S+")
def _hint(instruction):
    return do_nothing


class _Copy(NamedTuple):
    ids: np.ndarray
    groups: np.ndarray
    addresses: np.ndarray
    words: np.ndarray


class AsyncCopies:
    """The copies in flight. A target holds NaN from when its copy starts until it is waited for."""

    def __init__(self, threads):
        self._committed = np.zeros(threads, np.int64)
        self._copies = []

    def start(self, threads, addresses, words):
        ids = threads.ids
        threads.memory.store("shared", addresses, ids, np.full_like(words, 0xFFFFFFFF))
        self._copies.append(_Copy(ids, self._committed[ids], addresses, words))

    def commit(self, threads):
        self._committed[threads.ids] += 1

    def wait(self, threads, left_in_flight):
        first_pending = np.zeros_like(self._committed)
        first_pending[threads.ids] = self._committed[threads.ids] - left_in_flight
        copies, self._copies = self._copies, []
        for copy in copies:
            due = copy.groups < first_pending[copy.ids]
            if due.any():
                threads.memory.store("shared", copy.addresses[due], copy.ids[due], copy.words[due])
            if not due.all():
                self._copies.append(_Copy(*(field[~due] for field in copy)))


@decodes("cp", r"async ca cg shared global L2::\d+B commit_group wait_group wait_all")
def _copy(instruction):
    if instruction.has("commit_group"):
        return lambda threads: threads.copies.commit(threads)
    if instruction.has("wait_group"):
        left_in_flight = int(instruction.operands[0], 0)
        return lambda threads: threads.copies.wait(threads, left_in_flight)
    if instruction.has("wait_all"):
        return _wait_for_all
    return _start_copy(instruction)


def _wait_for_all(threads):
    threads.copies.commit(threads)
    threads.copies.wait(threads, 0)


def _start_copy(instruction):
    target, source, size, *source_size = instruction.operands
    read_target, read_source = map(instruction.address_reader, (target, source))
    read_size, width = instruction.full_reader([*source_size, size][0], "u32"), int(size, 0)

    def step(threads):
        sources, sizes, ids = read_source(threads), read_size(threads), threads.ids
        if sizes.max() > width:
            raise Fault(f"a copy of {width} bytes has a source of {sizes.max()}")
        check_alignment(sources[sizes > 0], width)
        words = np.zeros((len(ids), width // _WORD.itemsize), _WORD)
        for size in np.unique(sizes[sizes > 0]).tolist():
            chosen = sizes == size
            piece = width if size == width else 1  # a partial copy may end anywhere
            for start in range(0, size, piece):
                words.view(np.uint8)[chosen, start : start + piece] = threads.memory.load(
                    "global", sources[chosen] + start, ids[chosen], np.dtype(np.uint8), piece
                )
        threads.copies.start(threads, read_target(threads), words)

    return step
