"""The tensor cores, for TF32 and float64, and the loads and stores that feed them.

A warp holds a matrix in *fragments*. Lane ``4 g + t`` has row ``g`` of each band of 8 rows. Of a
factor, it has column ``t`` of each 4 columns. Of a sum, it has columns ``2 t`` and ``2 t + 1`` of
each 8. Products are added in float64 and rounded once, which is finer than the hardware's sums.
"""

import re

import numpy as np

from ..operands import elements
from ..threads import WARP
from .arithmetic import TF32_BITS
from .collectives import whole_groups_of
from .table import Collective, decodes, do_nothing
from .transfers import gather, scatter

_SHAPE = r"m(\d+)n(\d+)k(\d+)"
_WARPGROUP = 4 * WARP
_WORD = np.dtype(np.uint32)
_ROW_BYTES = np.array([16, 128, 64, 32])  # of a tile in shared memory, by its mode of swizzling


def _shape(instruction):
    return map(int, re.search(_SHAPE, ".".join(instruction.modifiers)).groups())


def _as_factor(values):
    """The tensor cores ignore the low 13 bits of a TF32 operand."""
    if values.dtype == _WORD:
        return (values & TF32_BITS).view(np.float32).astype(np.float64)
    return values


def _factor_reader(instruction, operand, type, rows):
    """Reads fragments as ``(warps, rows, k)``."""
    if type not in ("tf32", "f64"):
        raise NotImplementedError(f"the interpreter has no matrix product of {type}")
    registers, bands = elements(operand), rows // 8
    read, quads = gather(instruction, registers, type), len(registers) // bands

    def read_factor(threads):
        fragments = _as_factor(read(threads)).reshape(-1, 8, 4, quads, bands)
        return fragments.transpose(0, 4, 1, 3, 2).reshape(-1, rows, 4 * quads)

    return read_factor


def _product_fragments(a, b):
    """``a bᵀ`` for each warp, as ``(threads, registers)``."""
    warps, bands, octets = len(a), a.shape[1] // 8, b.shape[1] // 8
    product = (a @ b.transpose(0, 2, 1)).reshape(warps, bands, 8, octets, 4, 2)
    return product.transpose(0, 2, 4, 3, 1, 5).reshape(warps * WARP, -1)


@decodes("mma", f"sync aligned row col rn {_SHAPE}")
def _warp_product(instruction):
    (rows, columns, _), (d, a, b, c) = _shape(instruction), instruction.operands
    sum_type, factor_type, *_ = instruction.types
    read_a = _factor_reader(instruction, a, factor_type, rows)
    read_b = _factor_reader(instruction, b, factor_type, columns)
    read_c = gather(instruction, elements(c), sum_type)
    write = scatter(instruction, elements(d), sum_type)

    def step(threads):
        write(threads, read_c(threads) + _product_fragments(read_a(threads), read_b(threads)))

    return Collective(step, whole_groups_of(WARP))


@decodes("wgmma", f"mma_async fence commit_group wait_group sync aligned {_SHAPE}")
def _warpgroup_product(instruction):
    """It ends at once, so its fences and waits have nothing to do."""
    if not instruction.has("mma_async"):
        return Collective(do_nothing, whole_groups_of(_WARPGROUP))
    (_, columns, depth), (d, a, b, keep, *signs) = _shape(instruction), instruction.operands
    if not a.startswith("{") or signs != ["1", "1"]:
        raise NotImplementedError("the interpreter's wgmma takes A from registers, with no sign")
    read_a = _factor_reader(instruction, a, instruction.type, 16)
    read_descriptor, read_keep = instruction.full_reader(b, "s64"), instruction.reader(keep, "pred")
    read_d, write = (
        gather(instruction, elements(d), "f32"),
        scatter(instruction, elements(d), "f32"),
    )

    def step(threads):
        addresses = _tile_addresses(read_descriptor(threads)[::WARP], columns, depth)
        readers = threads.ids[::WARP].repeat(columns * depth)
        words = threads.memory.load("shared", addresses.reshape(-1), readers, _WORD)
        product = _product_fragments(read_a(threads), _as_factor(words).reshape(addresses.shape))
        write(threads, np.where(read_keep(threads)[:, None], read_d(threads), 0) + product)

    return Collective(step, whole_groups_of(_WARPGROUP))


def _tile_addresses(descriptors, rows, depth):
    """Where each word of each described tile lies in shared memory, as ``(tiles, rows, depth)``."""
    descriptors = descriptors[:, None, None]
    start, leading, stride = (16 * (descriptors >> bit & 0x3FFF) for bit in (0, 16, 32))
    row_bytes = _ROW_BYTES[descriptors >> 62 & 3]
    row, byte = np.arange(rows)[:, None], _WORD.itemsize * np.arange(depth)
    along = np.where(row_bytes == 16, byte // 16 * leading + byte % 16, byte)
    plain = start + row // 8 * stride + row % 8 * row_bytes + along
    return plain ^ 16 * (plain // 128 % (row_bytes // 16))


@decodes("ldmatrix stmatrix", "sync aligned m8n8 x[124] shared")
def _move_matrices(instruction):
    """Lane ``8 i + g`` has the address of row ``g`` of matrix ``i``. A row is four words."""
    loads = instruction.name == "ldmatrix"
    registers, address = instruction.operands if loads else reversed(instruction.operands)
    registers, read_address = elements(registers), instruction.address_reader(address)
    count, space = len(registers), instruction.space

    def rows(threads):
        both = read_address(threads), threads.ids
        return [each.reshape(-1, WARP)[:, : 8 * count].reshape(-1) for each in both]

    def load(threads):
        words = threads.memory.load(space, *rows(threads), _WORD, 4).reshape(-1, count, WARP)
        write(threads, words.transpose(0, 2, 1).reshape(-1, count))

    def store(threads):
        words = read(threads).reshape(-1, WARP, count).transpose(0, 2, 1)
        threads.memory.store(space, *rows(threads), words.reshape(-1, 4))

    read, write = gather(instruction, registers, "b32"), scatter(instruction, registers, "b32")
    return Collective(load if loads else store, whole_groups_of(WARP))
