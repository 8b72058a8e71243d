"""One instruction taken apart, with functions that read and write its operands."""

import re

import numpy as np

from .program import DTYPES, Register, Variable

_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")
_SPACES = {"global": "global", "const": "global", "shared": "shared", "local": "local"}


class Instruction:
    """``cvt.rn.f32.f64`` has the name ``cvt``, the modifier ``rn`` and two types.

    A reader takes the threads and returns a value for each running one, or a single value if the
    operand is a constant. A writer takes the threads and such values.
    """

    def __init__(self, statement):
        self.name, *suffixes = statement.opcode.replace("::cta", "").split(".")
        self.types = [suffix for suffix in suffixes if suffix in DTYPES]
        self.modifiers = [suffix for suffix in suffixes if suffix not in DTYPES]
        self.operands = _OPERAND.findall("".join(statement.operands.split()))
        self.scope = statement.scope

    @property
    def type(self):
        return self.types[-1]

    @property
    def dtype(self):
        return DTYPES[self.type]

    @property
    def bits(self):
        return 8 * self.dtype.itemsize

    @property
    def space(self):
        """The state space that it names, or None for a generic address."""
        return self.choice(_SPACES | {"param": "param"})

    def has(self, modifier):
        return modifier in self.modifiers

    def choice(self, options, default=None):
        """The value in ``options`` of the first modifier that is one of its keys."""
        return next((options[each] for each in self.modifiers if each in options), default)

    def reader(self, operand, type):
        if operand.startswith("!"):
            read = self.reader(operand[1:], type)
            return lambda threads: ~read(threads)
        meaning = self._meaning(operand, type)
        if isinstance(meaning, Register):
            key = meaning, type
            return lambda threads: threads.registers[key][threads.running]
        dtype = DTYPES[type]
        bits = bool(meaning) if type == "pred" else meaning % 256**dtype.itemsize
        constant = np.array([bits], f"u{dtype.itemsize}").view(dtype)
        return lambda threads: constant

    def full_reader(self, operand, type):
        """As ``reader``, but a constant is repeated for each thread."""
        read = self.reader(operand, type)
        if isinstance(self._meaning(operand.lstrip("!"), type), Register):
            return read
        return lambda threads: read(threads).repeat(len(threads.ids))

    def writer(self, operand, type):
        if operand == "_":
            return lambda threads, values: None
        register = self.scope[operand]
        stored_bytes = DTYPES[register.type].itemsize
        if stored_bytes > DTYPES[type].itemsize:  # the value is extended to fill the register
            type = f"{type[0]}{8 * stored_bytes}"
        key = register, type

        def write(threads, values):
            threads.registers[key][threads.running] = values

        return write

    def address_reader(self, operand):
        """For ``[base+offset]``. It returns int64."""
        base, _, offset = operand.strip("[]").partition("+")
        meaning, offset = self._meaning(base, "s64"), np.int64(int(offset or "0", 0))
        narrow = isinstance(meaning, Register) and DTYPES[meaning.type].itemsize == 4
        read = self.full_reader(base, "s32" if narrow else "s64")
        return lambda threads: read(threads) + offset

    def space_of(self, address):
        """As ``space``, except that a device function's parameters lie in local memory."""
        base = address.strip("[]").partition("+")[0]
        if self.space == "param" and isinstance(variable := self.scope[base], Variable):
            return variable.space
        return self.space

    def elementwise(self, function, sources=None, result=None):
        """The step ``d = function(a, b, ...)``. Types default to the instruction's own."""
        target, *operands = self.operands
        sources = sources or [self.type] * len(operands)
        readers = [self.reader(*each) for each in zip(operands, sources, strict=True)]
        write = self.writer(target, result or self.type)
        if len(readers) == 2:  # the commonest case, spared a loop
            first, second = readers
            return lambda threads: write(threads, function(first(threads), second(threads)))
        return lambda threads: write(threads, function(*[read(threads) for read in readers]))

    def _meaning(self, operand, type):
        """A register, or else the bits of a constant."""
        if operand[:2].lower() in ("0f", "0d"):
            return int(operand[2:], 16)
        if operand[0] in "-0123456789":
            if type[0] == "f":
                raise NotImplementedError(f"the decimal constant {operand}")
            return int(operand.rstrip("U"), 0)
        name, _, offset = operand.partition("+")
        meaning = self.scope[name]
        return meaning.address + int(offset or "0") if isinstance(meaning, Variable) else meaning


def elements(operand):
    """The members of a vector operand ``{a,b}``, or the one operand that is no vector."""
    return operand.strip("{}").split(",")
