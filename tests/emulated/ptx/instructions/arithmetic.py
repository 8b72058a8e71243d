"""Arithmetic, comparisons and conversions.

The ``approx`` instructions are as accurate as NumPy's functions, and ``ftz`` keeps subnormal
numbers. A multiply-add is formed in the next wider type, and so is rounded twice.
"""

import operator

import numpy as np

from ..program import DTYPES
from .table import decodes

_ROUNDING = "r[nzmp] ftz sat"
_WIDER = {"f32": np.float64, "f64": np.longdouble}
_FUNCTIONS = {
    "abs": np.abs,
    "neg": np.negative,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_RELATIONS = {"eq": np.equal, "ne": np.not_equal}
_RELATIONS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
TF32_BITS = np.uint32(0xFFFFE000)


@decodes(" ".join(_FUNCTIONS), "rn approx ftz")
def _function(instruction):
    return instruction.elementwise(_FUNCTIONS[instruction.name])


@decodes("add sub", f"{_ROUNDING} cc")
def _add(instruction):
    if instruction.has("cc"):
        return _with_carry(instruction)
    operation = np.add if instruction.name == "add" else np.subtract
    if instruction.type in _WIDER:
        return _floating(instruction, operation)
    if instruction.has("sat"):
        raise NotImplementedError("the interpreter has no saturating integer sum")
    return instruction.elementwise(operation)


@decodes("mul mad fma", f"{_ROUNDING} lo hi wide cc")
def _multiply(instruction):
    type, adds = instruction.type, instruction.name != "mul"
    if type in _WIDER:
        return _floating(instruction, _multiply_add if adds else np.multiply, fused=adds)
    if instruction.has("cc"):
        return _with_carry(instruction)
    result = f"{type[0]}{2 * instruction.bits}" if instruction.has("wide") else type
    product = _integer_product(instruction)
    if adds:
        sources = type, type, result
        return instruction.elementwise(lambda a, b, c: product(a, b) + c, sources, result)
    return instruction.elementwise(product, result=result)


def _multiply_add(a, b, c):
    """``a`` has been widened. That makes a float32 product exact, but not a float64 one."""
    total = a * b + c
    if b.dtype == np.float64 and (cancelled := 16 * np.abs(total) < np.abs(c)).any():
        a_high, b_high = _high_half(a), _high_half(b)  # whose product is exact
        finer = (a_high * b_high + c) + (a_high * (b - b_high) + (a - a_high) * b)
        return np.where(cancelled, finer, total)
    return total


def _high_half(a):
    kept = a.astype(np.float64).view(np.uint64) >> 21 << 21  # 32 of the 53 bits
    return kept.view(np.float64).astype(np.longdouble)


def _integer_product(instruction):
    bits, dtype = instruction.bits, instruction.dtype
    double = DTYPES.get(f"{instruction.type[0]}{2 * bits}", object)
    if instruction.has("wide"):
        return lambda a, b: np.multiply(a, b, dtype=double)
    if instruction.has("hi"):
        return lambda a, b: (a.astype(double) * b.astype(double) >> bits).astype(dtype)
    return np.multiply


@decodes("addc subc madc", "cc lo hi")
def _with_carry(instruction):
    """Sums of many words, in Python's own integers. CUDA's sine uses them on huge arguments."""
    type, bits = f"u{instruction.bits}", instruction.bits
    target, *sources = instruction.operands
    readers = [instruction.full_reader(source, type) for source in sources]
    carries_in = instruction.name in ("addc", "subc", "madc")
    read_carry = instruction.reader("%carry" if carries_in else "0", "u32")
    write = instruction.writer(target, type)
    write_carry = instruction.writer("%carry" if instruction.has("cc") else "_", "u32")
    combine = operator.sub if instruction.name.startswith("sub") else operator.add
    product = _integer_product(instruction)

    def step(threads):
        *factors, last = (read(threads) for read in readers)
        first = product(*factors) if len(factors) == 2 else factors[0]
        total = combine(first.astype(object), last.astype(object) + read_carry(threads))
        write(threads, total % 2**bits)
        write_carry(threads, total >> bits != 0)

    return step


@decodes("div rem", f"{_ROUNDING} approx full")
def _divide(instruction):
    if instruction.type in _WIDER:
        return _floating(instruction, np.divide)
    if instruction.name == "rem":
        return instruction.elementwise(np.fmod)
    return instruction.elementwise(lambda a, b: (a - np.fmod(a, b)) // b)


def _floating(instruction, operation, fused=False):
    if not fused and set(instruction.modifiers) <= {"rn", "ftz", "approx", "full"}:
        return instruction.elementwise(operation)
    wider, narrow = _WIDER[instruction.type], _rounding(instruction, instruction.dtype)
    return instruction.elementwise(lambda a, *rest: narrow(operation(a.astype(wider), *rest)))


def _rounding(instruction, dtype):
    """A function that takes wider values to ``dtype``, as the instruction's modifiers say."""
    toward = instruction.choice({"rz": 0.0, "rm": -np.inf, "rp": np.inf})
    saturates = instruction.has("sat")

    def narrow(exact):
        rounded = exact.astype(dtype)
        if toward is not None:
            passed = np.where(exact > toward, rounded > exact, rounded < exact)
            rounded = np.where(passed, np.nextafter(rounded, dtype.type(toward)), rounded)
        return np.fmin(np.fmax(rounded, 0), 1) if saturates else rounded

    return narrow


@decodes("cvt", f"{_ROUNDING} r[nzmp]i rna")
def _convert(instruction):
    result, source = instruction.types
    dtype, whole = DTYPES[result], instruction.choice(_TO_INTEGER, lambda a: a)
    if result == "tf32" and instruction.has("rna"):
        return instruction.elementwise(_nearest_tf32, result=result)
    if result in _WIDER:
        narrow = _rounding(instruction, dtype)
        return instruction.elementwise(lambda a: narrow(whole(a)), result=result)
    if result == "tf32" or (source not in _WIDER and instruction.has("sat")):
        raise NotImplementedError(f"the interpreter has no such conversion to {result}")
    if source in _WIDER:
        return instruction.elementwise(lambda a: _clamped(whole(a), dtype), result=result)
    return instruction.elementwise(lambda a: a.astype(dtype), result=result)


def _nearest_tf32(a):
    half = np.uint32(0x1000)
    return np.where(np.isnan(a), 0x7FFFFFFF, a.view(np.uint32) + half) & TF32_BITS


def _clamped(a, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(a.astype(np.longdouble)).clip(limits.min, limits.max).astype(dtype)


@decodes("setp", "(eq|ne|lt|le|gt|ge)u? lo ls hi hs num nan ftz")
def _compare(instruction):
    name = _UNSIGNED_RELATIONS.get(instruction.modifiers[0], instruction.modifiers[0])
    relation = _float_relation(name) if instruction.type in _WIDER else _RELATIONS[name]
    return instruction.elementwise(relation, result="pred")


def _float_relation(name):
    """With a NaN, ``nan`` and the relations that end in ``u`` hold, and no others do."""

    def unordered(a, b):
        return np.isnan(a) | np.isnan(b)

    if name in ("nan", "num"):
        return unordered if name == "nan" else lambda a, b: ~unordered(a, b)
    relation = _RELATIONS[name[:2]]
    if name.endswith("u"):
        return lambda a, b: relation(a, b) | unordered(a, b)
    return (lambda a, b: (a < b) | (a > b)) if name == "ne" else relation


@decodes("selp")
def _select(instruction):
    sources = instruction.type, instruction.type, "pred"
    return instruction.elementwise(lambda a, b, first: np.where(first, a, b), sources)
