"""The steps that the fused kernel runs. csrc/fused/steps.h says what each one computes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

Arena = IntEnum("Arena", "ZEROS JETS COTANGENTS TABLES", start=0)
Op = IntEnum(
    "Op",
    "SEED IDENTITY LINEAR TRANSPOSE SCALE ADD ACTIVATE MULTIPLY WEIGH SUM MAX ROUTE CONTRACT "
    "JACOBIAN FINISH",
    start=0,
)
# In the order of ``Function`` in the header. Their scalars are the arguments of the ATen ops.
_PIECEWISE_LINEAR = ("relu", "leaky_relu", "hardtanh")
FUNCTIONS = (
    *_PIECEWISE_LINEAR,
    *("elu", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus", "mish", "exp", "log"),
    *("sin", "cos", "sqrt", "rsqrt", "reciprocal", "square"),
)
# How a value depends on the input: not at all, with a zero Hessian, or in any way.
Degree = IntEnum("Degree", "CONSTANT FLAT CURVED", start=0)
ABSENT = -1  # for the position of a tensor
BATCH = -1  # in a shape


@dataclass(eq=False)
class Block:
    """Rows of scratch memory, one per feature, that one step writes. A lone row broadcasts."""

    arena: Arena
    size: int
    degree: Degree = Degree.CONSTANT


ZEROS = Block(Arena.ZEROS, 0)


class Coefficients(NamedTuple):
    """The recipe for a scale and a shift per feature. ``tensors`` are positions, as in a step."""

    size: int
    tensors: tuple[int, ...]  # weight, bias, mean, variance
    scalars: tuple[float, ...]  # the weight's factor, the bias's factor, a constant shift, eps


class Step(NamedTuple):
    op: Op
    out: Block = ZEROS
    a: Block = ZEROS
    b: Block = ZEROS
    c: Block = ZEROS
    addend: Block = ZEROS
    scalars: tuple[float, ...] = ()
    tensors: tuple[int, ...] = ()  # positions in the network's ``operands``
    function: str = ""
    coefficients: Coefficients | None = None
    routes: Sequence[tuple[int, int]] = ()  # from a row of ``a`` to a row of ``out``

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.out, self.a, self.b, self.c, self.addend

    @property
    def curves(self) -> bool:
        """Whether the step adds curvature of its own."""
        if self.op is Op.MULTIPLY:
            return Degree.CONSTANT not in (self.a.degree, self.b.degree)
        smooth = self.op is Op.ACTIVATE and self.function not in _PIECEWISE_LINEAR
        return smooth and self.a.degree is not Degree.CONSTANT


class Network:
    """Collects a forward pass. Each method appends steps, and returns the block of their result.

    Attributes:
        operands: Whatever the methods were given to stand for tensors, in the order in which
            ``launch`` takes the tensors.
        shapes: The shape in which the kernel reads each, and to which ``launch`` holds it.
    """

    def __init__(self, inputs: int, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.input = self.output = Block(Arena.JETS, inputs, Degree.FLAT)
        self.steps = [Step(Op.SEED, self.input, tensors=(ABSENT,))]
        self.operands: list[Any] = []
        self.shapes: list[tuple[int, ...]] = []

    def rows(self, size: int, operand: Any) -> Block:
        """Each sample's row of a ``(B, size)`` tensor, held fixed."""
        return self._emit(size, Step(Op.SEED, tensors=(self._read(operand, BATCH, size),)))

    def linear(self, a: Block, size: int, weight: Any, bias: Any = None) -> Block:
        tensors = self._read(weight, size, a.size), self._read(bias, size)
        return self._emit(size, Step(Op.LINEAR, a=a, tensors=tensors))

    def scale(
        self,
        a: Block,
        weight: Any = None,
        bias: Any = None,
        running_mean: Any = None,
        running_var: Any = None,
        *,
        factor: float = 1.0,
        bias_factor: float = 1.0,
        shift: float = 0.0,
        eps: float = 0.0,
    ) -> Block:
        """``factor·weight·(a - running_mean) / √(running_var + eps) + bias_factor·bias + shift``"""
        tensors = tuple(self._read(t, a.size) for t in (weight, bias, running_mean, running_var))
        recipe = Coefficients(a.size, tensors, (factor, bias_factor, shift, eps))
        return self._emit(a.size, Step(Op.SCALE, a=a, coefficients=recipe))

    def activate(self, a: Block, function: str, *scalars: float) -> Block:
        table = Block(Arena.TABLES, a.size)
        return self._emit(
            a.size, Step(Op.ACTIVATE, a=a, b=table, function=function, scalars=scalars)
        )

    def add(self, a: Block, b: Block, alpha: float = 1.0) -> Block:
        """``a + alpha·b``. As in ``multiply``, the sizes must be equal unless one is 1."""
        return self._emit(max(a.size, b.size), Step(Op.ADD, a=b, addend=a, scalars=(alpha,)))

    def multiply(self, a: Block, b: Block) -> Block:
        return self._emit(max(a.size, b.size), Step(Op.MULTIPLY, a=a, b=b))

    def sum(self, a: Block, factor: float = 1.0) -> Block:
        return self._emit(1, Step(Op.SUM, a=a, scalars=(factor,)))

    def maximum(self, a: Block) -> Block:
        """The largest feature, held fixed."""
        self.steps.append(Step(Op.MAX, Block(Arena.JETS, 1), a))
        return self.steps[-1].out

    def gather(self, a: Block, features: Sequence[int]) -> Block:
        """``a[features]``, each of which must lie in ``range(a.size)``."""
        routes = [(feature, row) for row, feature in enumerate(features)]
        return self._emit(len(routes), Step(Op.ROUTE, a=a, routes=routes))

    def concatenate(self, parts: Sequence[Block]) -> Block:
        joined = ZEROS
        size = start = sum(part.size for part in parts)
        for part in reversed(parts):  # so that the sweep takes them in order
            start -= part.size
            routes = [(row, start + row) for row in range(part.size)]
            joined = self._emit(size, Step(Op.ROUTE, a=part, addend=joined, routes=routes))
        return joined

    def finish(self, output: Block) -> None:
        """Name the output, and fold away the steps that a neighbour can do on its way."""
        self.output = output
        uses = Counter([output, *(block for step in self.steps for block in step.blocks[1:])])
        lone = {block for block, count in uses.items() if count == 1}
        self.steps = _fold_sums(_fold_scales(self.steps, lone), lone)

    def _read(self, operand: Any, *shape: int) -> int:
        if operand is None:
            return ABSENT
        self.operands.append(operand)
        self.shapes.append(shape)
        return len(self.operands) - 1

    def _emit(self, size: int, step: Step) -> Block:
        degree = Degree.CURVED if step.curves else max(block.degree for block in step.blocks)
        self.steps.append(step._replace(out=Block(Arena.JETS, size, degree)))
        return self.steps[-1].out


def _fold_scales(steps: list[Step], lone: set[Block]) -> list[Step]:
    """An activation applies the scale and shift before it, if nothing else reads their result."""
    by_result = {step.out: step for step in steps}
    for step in steps:
        if step.op is Op.ACTIVATE and step.a in lone and by_result[step.a].op is Op.SCALE:
            scale = by_result.pop(step.a)
            by_result[step.out] = step._replace(a=scale.a, coefficients=scale.coefficients)
    return list(by_result.values())


def _fold_sums(steps: list[Step], lone: set[Block]) -> list[Step]:
    """The step that has just made one term of a sum adds the other."""
    folded = steps[:1]
    for step in steps[1:]:
        last, terms = folded[-1], {step.a, step.addend}
        takes_addend = last.op not in (Op.SEED, Op.MAX) and last.addend is ZEROS
        is_term = step.op is Op.ADD and step.scalars == (1,) and last.out in terms & lone
        if takes_addend and is_term and last.out.size == step.out.size:
            (other,) = terms - {last.out}
            folded[-1] = last._replace(out=step.out, addend=other)
        else:
            folded.append(step)
    return folded
