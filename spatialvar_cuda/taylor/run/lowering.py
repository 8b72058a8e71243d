"""Translates a recorded network of per-sample vectors for the fused CPU executor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels._fused.executor import DENSE_FUNCTIONS, DenseProgram, Instruction
from ..graph.nodes import Call, Detach, Node, Point, Source, Template
from ..graph.program import Program, ancestors, widen
from ..graph.rules.layers import Linear
from ..graph.rules.pointwise import BatchNorm, Pointwise
from ..graph.rules.product import Product
from ..graph.rules.shapes import Concatenate, Expand, Gather, Rearrange, Reshape, Sum

_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


class _NoInstruction(Exception):
    pass


class Operand(NamedTuple):
    """A node that is held fixed. With ``rows``, it is read as one row per sample."""

    node: Node
    rows: bool = False


class Fused:
    """``program``, and the nodes whose values are its tensors.

    Attributes:
        steps: The nodes that torch evaluates on each call, for the whole batch.
        context: Those of them that differ from sample to sample.
    """

    def __init__(self, program: DenseProgram, operands: list[Operand]) -> None:
        self.program, self._operands = program, operands
        self._weights = [None if rows else getattr(node, "tensor", None) for node, rows in operands]
        pairs = zip(operands, self._weights, strict=True)
        self.steps = ancestors(*(operand.node for operand, weight in pairs if weight is None))
        self.context = [node for node in self.steps if not node.constant]
        self._width = 2 * sum(node.size for node in self.context)

    def context_bytes(self, batch: int, itemsize: int) -> int:
        """The memory that ``tensors`` takes, temporaries included."""
        return batch * self._width * itemsize

    def tensors(self, arguments: list[Any]) -> list[Tensor]:
        if not self.steps:
            return self._weights  # type: ignore[return-value]
        x = arguments[0]
        values: dict[Node, Tensor] = {}
        for node in self.steps:
            if isinstance(node, Source):
                values[node] = node.value(node.read(arguments))
            else:
                values[node] = widen(node.value(*(values[source] for source in node.inputs)), node)

        def read(node: Node, rows: bool) -> Tensor:
            if not rows:
                return values[node][0]
            return values[node].reshape(-1, node.size).to(x.dtype).expand(len(x), -1)

        pairs = zip(self._operands, self._weights, strict=True)
        return [read(*operand) if weight is None else weight for operand, weight in pairs]


def lower(program: Program) -> Fused | None:
    """The program as instructions, or None if it needs one that the executor lacks."""
    source = program.point.inputs[0]
    floats = {node.dtype for node in program.nodes if node.dtype.is_floating_point}
    if not isinstance(source, Source) or source.position != 0 or floats != {program.dtype}:
        return None
    lowering = _Lowering(program.point)
    try:
        for node in program.section.nodes[1:]:
            lowering.add(node)
        last = lowering.register(program.output)
    except _NoInstruction:
        return None
    if last != len(lowering.instructions) or last == 0:
        lowering.emit("affine", program.output.size, last)
    return Fused(DenseProgram(program.point.size, lowering.instructions), lowering.operands)


class _Lowering:
    def __init__(self, point: Point) -> None:
        self.instructions: list[Instruction] = []
        self.operands: list[Operand] = []
        self._registers: dict[Node, int] = {point: 0}

    def emit(self, op: str, size: int, *sources: int, **operands: Any) -> int:
        self.instructions.append(Instruction(op, size, sources, **operands))
        return len(self.instructions)

    def add(self, node: Node) -> None:
        # A repeated number is left for whichever instruction reads it to broadcast.
        if not (isinstance(node, Expand) and node.source.size == 1):
            self.register(node)

    def register(self, node: Node) -> int:
        if node not in self._registers:
            self._registers[node] = self._lower(node)
        return self._registers[node]

    def _operands(self, a: Node, b: Node, size: int) -> tuple[int, int]:
        """Two registers, of which one may hold a single number."""
        bare = [n.source if isinstance(n, Expand) and n.source.size == 1 else n for n in (a, b)]
        a, b = bare if any(node.size == size for node in bare) else (a, b)
        if not {a.size, b.size} <= {1, size}:
            raise _NoInstruction
        return self.register(a), self.register(b)

    def _tensor(self, node: Node | None, size: int | None = None) -> int:
        if node is None:
            return -1
        if size is not None:
            node = node.source if isinstance(node, Reshape) else node
        if (
            not node.constant
            or not node.dtype.is_floating_point
            or (size and node.size not in (1, size))
        ):
            raise _NoInstruction
        self.operands.append(Operand(node))
        return len(self.operands) - 1

    def _lower(self, node: Node) -> int:
        size, inputs = node.size, node.inputs
        if not node.live:
            return self._fixed(node)
        if isinstance(node, Reshape):
            return self.register(node.source)
        if isinstance(node, Linear) and node.shape[0] == 1:
            tensors = tuple(self._tensor(constant) for constant in inputs[1:])
            return self.emit("linear", size, self.register(inputs[0]), tensors=tensors)
        if isinstance(node, BatchNorm) and size == node.shape[1]:
            given = dict(zip(node.names, inputs[1:], strict=True))
            names = ("running_mean", "running_var", "weight", "bias")
            tensors = tuple(self._tensor(given.get(name), size) for name in names)
            source = self.register(inputs[0])
            return self.emit("batch_norm", size, source, tensors=tensors, scalars=(node.eps,))
        if isinstance(node, Pointwise):
            return self._pointwise(node)
        if isinstance(node, Product) and size in (1, node.units):
            product = self._product(inputs[0], inputs[1], node.units)
            return product if size == node.units else self.emit("sum", 1, product)
        if isinstance(node, Sum):
            return self._sum(node)
        if isinstance(node, Concatenate) and size == node.shape[node.axis]:
            return self.emit("concat", size, *map(self.register, inputs))
        places = torch.arange(inputs[0].size, device="cpu").view(1, *inputs[0].shape)
        if isinstance(node, Rearrange):
            index = node.value(places)
        elif isinstance(node, Gather) and isinstance(inputs[1], Source) and inputs[1].literal:
            index = node.value(places, inputs[1].value(inputs[1].read([])))
        else:
            raise _NoInstruction
        return self.emit(
            "gather", size, self.register(inputs[0]), index=tuple(index.flatten().tolist())
        )

    def _fixed(self, node: Node) -> int:
        if not any(source.live for source in ancestors(node)):
            self.operands.append(Operand(node, rows=True))
            return self.emit("fixed", node.size, tensors=(len(self.operands) - 1,))
        # Of fixed values that come from x, only the maximum that softmax subtracts is served.
        if isinstance(node, Call) and node.template.op is torch.ops.aten.amax.default:
            (source,) = node.inputs
            if node.size == 1 and isinstance(source, Detach) and source.inputs[0].live:
                return self.emit("max", 1, self.register(source.inputs[0]))
        raise _NoInstruction

    def _sum(self, node: Sum) -> int:
        source = self.register(node.source)
        if node.size == node.source.size:
            last = self.instructions[-1] if source == len(self.instructions) > 0 else None
            if isinstance(node.source, Product) and last is not None and last.op == "sum":
                # The product was made for this sum alone, so the scale can go into it.
                self.instructions.pop()
                return self.emit("sum", 1, *last.sources, scalars=(node.scale,))
            return self.emit("affine", node.size, source, scalars=(node.scale,))
        if node.size != 1:
            raise _NoInstruction
        return self.emit("sum", 1, source, scalars=(node.scale,))

    def _product(self, a: Node, b: Node, size: int) -> int:
        if a is b:
            return self.emit("square", size, self.register(a))
        a, b = (b, a) if a.constant else (a, b)
        if b.constant and a.size == size:
            return self.emit("affine", size, self.register(a), tensors=(self._tensor(b, size),))
        return self.emit("mul", size, *self._operands(a, b, size))

    def _pointwise(self, node: Pointwise) -> int:
        name, size = node.name, node.size
        a, *rest = node.template.fill(node.inputs).values()  # type: ignore[arg-type]
        if name in ("add", "sub", "rsub"):
            b, alpha = rest
            a, b = (b, a) if name == "rsub" else (a, b)
            return self._add(a, b, alpha if name == "add" else -alpha, size)
        if name == "mul" and isinstance(a, Node) and isinstance(rest[0], Node):
            return self._product(a, rest[0], size)
        if len(node.inputs) > 1 or not isinstance(a, Node):
            if name != "div" or len(rest) > 1 or rest[0].live or rest[0].dtype is not node.dtype:
                raise _NoInstruction
            inverse = Call(
                Template(torch.ops.aten.reciprocal.default, {"self": rest[0]}),
                rest[0].shape,
                rest[0].dtype,
            )
            return self._product(a, inverse, size)
        if name == "mul" or name == "neg" or (name == "div" and len(rest) == 1 and rest[0]):
            name, rest = (
                "affine",
                [-1 if name == "neg" else rest[0] ** (1 if name == "mul" else -1)],
            )
        elif name == "pow" and rest[0] in _POWERS:
            name, rest = _POWERS[rest[0]], []
        elif name == "gelu":
            name, rest = "gelu" if rest[0] == "none" else "gelu_tanh", []
        elif name == "celu":
            name, rest = "elu", [rest[0], 1, 1 / rest[0]]
        elif name not in DENSE_FUNCTIONS:
            raise _NoInstruction
        return self.emit(name, size, self.register(a), scalars=tuple(map(float, rest)))

    def _add(self, a: Any, b: Any, alpha: float, size: int) -> int:
        """``a + alpha·b``, where either may be a number or a constant."""

        def varies(operand: Any) -> bool:
            return isinstance(operand, Node) and not operand.constant

        if varies(a) and varies(b):
            sources = self._operands(a, b, size)
            return self.emit("add", size, *sources, scalars=(float(alpha),))
        (x, scale), (shift, weight) = (
            ((a, 1.0), (b, alpha)) if varies(a) else ((b, alpha), (a, 1.0))
        )
        source = self.register(x)
        if isinstance(shift, Node):
            tensors = (-1, self._tensor(shift, size))
            return self.emit("affine", size, source, tensors=tensors, scalars=(scale, weight))
        return self.emit("affine", size, source, scalars=(scale, 1.0, weight * shift))
