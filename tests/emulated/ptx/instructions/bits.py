"""Logic, shifts and bit fields. Like PTX, NumPy shifts everything out when the count is large."""

import numpy as np

from .table import decodes

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


@decodes(" ".join(_LOGIC))
def _logic(instruction):
    return instruction.elementwise(_LOGIC[instruction.name])


@decodes("shl shr")
def _shift(instruction):
    shift = np.left_shift if instruction.name == "shl" else np.right_shift
    dtype, bits = instruction.dtype, instruction.bits

    def shifted(a, count):
        return shift(a, np.minimum(count, bits).astype(dtype))

    return instruction.elementwise(shifted, (instruction.type, "u32"))


@decodes("shf", "l r wrap clamp")
def _funnel_shift(instruction):
    left, wraps = instruction.has("l"), instruction.has("wrap")

    def shifted(low, high, count):
        count = count % 32 if wraps else np.minimum(count, 32)
        return _joined(low, high) << count >> 32 if left else _joined(low, high) >> count

    return instruction.elementwise(shifted)


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


@decodes("bfe")
def _extract_field(instruction):
    dtype, bits = instruction.dtype, instruction.bits

    def field(a, start, length):
        above = (bits - np.minimum(length & 0xFF, bits)).astype(dtype)
        extended = a >> (start & 0xFF).astype(dtype) << above >> above
        return np.where(above < bits, extended, 0)

    return instruction.elementwise(field, (instruction.type, "u32", "u32"))


@decodes("bfi")
def _insert_field(instruction):
    dtype = instruction.dtype

    def inserted(field, base, start, length):
        start, length = (start & 0xFF).astype(dtype), (length & 0xFF).astype(dtype)
        mask = ~(~dtype.type(0) << length) << start
        return base & ~mask | field << start & mask

    return instruction.elementwise(inserted, (instruction.type, instruction.type, "u32", "u32"))


@decodes("prmt")
def _permute_bytes(instruction):
    def permuted(low, high, selectors):
        result = 0
        for place in range(4):
            selector = selectors >> 4 * place
            byte = _joined(low, high) >> 8 * (selector & 7) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return instruction.elementwise(permuted)


@decodes("clz popc")
def _count_bits(instruction):
    bits = instruction.bits
    count = int.bit_count if instruction.name == "popc" else lambda a: bits - a.bit_length()
    return instruction.elementwise(lambda a: [count(each) for each in a.tolist()], result="u32")
