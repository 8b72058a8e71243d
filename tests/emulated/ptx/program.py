"""A parsed kernel: its basic blocks, and what the names in them stand for."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (32, 64)},
    "tf32": np.dtype("uint32"),
    "pred": np.dtype("bool"),
}
JUMPS = {"bra", "brx", "call", "ret", "exit"}
COLLECTIVES = {"bar", "barrier", "shfl", "vote", "mma", "wgmma", "ldmatrix", "stmatrix"}


class Register(NamedTuple):
    name: str  # unique in its kernel
    type: str


class Variable(NamedTuple):
    space: str
    address: int
    size: int


class Scope:
    """The names declared between a pair of braces: registers, variables and labels."""

    _numbers = itertools.count()

    def __init__(self, parent=None):
        self.parent, self.number = parent, next(self._numbers)
        self.names = {}
        self.families = {}  # `.reg .f32 %f<9>` declares %f0 to %f8

    def declare_register(self, name, type):
        if name.endswith(">"):
            self.families[name.partition("<")[0]] = type
        else:
            self.names[name] = Register(f"{name}/{self.number}", type)

    def __getitem__(self, name):
        if name in self.names:
            return self.names[name]
        if type := self.families.get(name.rstrip("0123456789")):
            return Register(f"{name}/{self.number}", type)
        if self.parent is None:
            raise NotImplementedError(f"the PTX names {name}, which the interpreter does not know")
        return self.parent[name]


class Statement(NamedTuple):
    """``@guard opcode operands;`` as text. It is decoded only if a thread reaches it."""

    guard: str | None
    opcode: str
    operands: str
    scope: Scope

    def __str__(self):
        return " ".join(f"{self.opcode} {self.operands}".split())


@dataclass(eq=False)
class BasicBlock:
    """Only the first statement can wait for other threads, and only the last can jump."""

    index: int
    statements: list[Statement] = field(default_factory=list)
    code: object = None  # what `instructions.decoded` has made of them


class Function(NamedTuple):
    """A device function. None is recursive, so its parameters and registers have fixed places."""

    start: BasicBlock
    results: list[Variable]
    parameters: list[Variable]
    return_to: Register


@dataclass(eq=False)
class Kernel:
    """An ``.entry`` and all that it calls. ``sizes`` has the static bytes of each state space."""

    name: str
    blocks: list[BasicBlock] = field(default_factory=list)
    start: int = 0
    parameters: list[Variable] = field(default_factory=list)
    sizes: Counter = field(default_factory=Counter)
    tables: list[np.ndarray] = field(default_factory=list)  # its initialised global variables
    most_threads: int = 1024
    required_threads: int | None = None
