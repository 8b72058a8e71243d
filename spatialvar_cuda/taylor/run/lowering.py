"""Lowers a recorded network of per-sample vectors to the steps of the fused executor."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...kernels._fused.packing import StepList
from ...kernels._fused.steps import BATCH, FUNCTIONS, Block, Network, Op
from ..graph.nodes import Call, Detach, Node, Source, Template
from ..graph.program import Program, ancestors, widen
from ..graph.rules.layers import Linear
from ..graph.rules.pointwise import BatchNorm, Pointwise
from ..graph.rules.product import Product
from ..graph.rules.shapes import Concatenate, Expand, Gather, Rearrange, Reshape, Sum

_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


class _NoStep(Exception):
    """The executor cannot run a node."""


class Fused:
    """A network whose operands are nodes, and the way to their values.

    Attributes:
        step_list: Gives the ``StepList`` of a strategy and an order.
        evaluated: The nodes that torch evaluates on each call, for the whole batch.
        context: Those of them that differ from sample to sample.
    """

    def __init__(self, network: Network) -> None:
        self.step_list = functools.cache(functools.partial(StepList, network))
        self._operands: list[Node] = network.operands
        self._as_rows = [shape[0] == BATCH for shape in network.shapes]
        self._weights: list[Any] = [  # None for an operand that has to be evaluated
            node.tensor if isinstance(node, Source) and not rows else None
            for node, rows in zip(self._operands, self._as_rows, strict=True)
        ]
        pairs = zip(self._operands, self._weights, strict=True)
        self.evaluated = ancestors(*(node for node, weight in pairs if weight is None))
        self.context = [node for node in self.evaluated if not node.constant]

    def tensors(self, arguments: list[Any]) -> list[Tensor]:
        """The value of each operand."""
        if not self.evaluated:
            return self._weights
        x = arguments[0]
        values: dict[Node, Tensor] = {}
        for node in self.evaluated:
            if isinstance(node, Source):
                values[node] = node.value(node.read(arguments))
            else:
                values[node] = widen(node.value(*(values[source] for source in node.inputs)), node)

        def read(node: Node, rows: bool, weight: Tensor | None) -> Tensor:
            if rows:
                return values[node].reshape(-1, node.size).to(x.dtype).expand(len(x), -1)
            return values[node][0] if weight is None else weight

        return list(map(read, self._operands, self._as_rows, self._weights))


def lower(program: Program) -> Fused | None:
    """The program as steps, or None if it needs one that the executor lacks."""
    source = program.point.inputs[0]
    floats = {node.dtype for node in program.nodes if node.dtype.is_floating_point}
    if not isinstance(source, Source) or source.position != 0 or floats != {program.dtype}:
        return None
    lowering = _Lowering(program)
    try:
        for node in program.section.nodes:
            if _unrepeated(node) is node:  # A repeated number is left for its readers to broadcast.
                lowering.block(node)
        lowering.net.finish(lowering.block(program.output))
    except _NoStep:
        return None
    return Fused(lowering.net)


class _Lowering:
    def __init__(self, program: Program) -> None:
        self.net = Network(program.point.size, program.dtype)
        self._blocks: dict[Node, Block] = {program.point: self.net.input}

    def block(self, node: Node) -> Block:
        """The node's features, flattened. The kernel trusts the sizes, so they are checked here."""
        if node.size and node not in self._blocks:
            self._blocks[node] = self._lower(node) if node.live else self._fixed(node)
        if not node.size or self._blocks[node].size != node.size:
            raise _NoStep
        return self._blocks[node]

    def _lower(self, node: Node) -> Block:
        net, (source, *others) = self.net, node.inputs
        match node:
            case Reshape():
                return self.block(source)
            case Linear() if node.shape[0] == 1:
                return net.linear(self.block(source), node.size, *map(_constant, others))
            case BatchNorm() if node.size == node.shape[1]:
                vectors = (_vector(constant, node.size) for constant in others)
                named: dict[str, Any] = dict(zip(node.names, vectors, strict=True))
                return net.scale(self.block(source), **named, eps=node.eps)
            case Pointwise():
                return self._pointwise(node)
            case Product() if node.size == node.units:
                return self._product(source, others[0], node.units)
            case Product() if node.size == 1:
                return net.sum(self._product(source, others[0], node.units))
            case Sum():
                return self._sum(node)
            case Concatenate() if node.size == node.shape[node.axis]:
                return net.concatenate([self.block(part) for part in node.inputs])
            case Rearrange():
                return self._moved(node)
            case Gather(inputs=(_, Source(literal=True) as index)):
                return self._moved(node, index.value(index.read([])).cpu())
        raise _NoStep

    def _moved(self, node: Node, *index: Tensor) -> Block:
        """Where a node moves features is found by letting it move their numbers."""
        source = node.inputs[0]
        numbers = torch.arange(source.size, device="cpu").view(1, *source.shape)
        return self.net.gather(self.block(source), node.value(numbers, *index).flatten().tolist())

    def _fixed(self, node: Node) -> Block:
        if not any(source.live for source in ancestors(node)):
            return self.net.rows(node.size, node)
        # Of fixed values that come from x, only the maximum that softmax subtracts is served.
        if isinstance(node, Call) and node.template.op is torch.ops.aten.amax.default:
            (source,) = node.inputs
            if node.size == 1 and isinstance(source, Detach) and source.inputs[0].live:
                return self.net.maximum(self.block(source.inputs[0]))
        raise _NoStep

    def _sum(self, node: Sum) -> Block:
        terms, last = self.block(node.source), self.net.steps[-1]
        if isinstance(node.source, Product) and last.op is Op.SUM and last.out is terms:
            # The product was made for this sum alone, so its own sum can take the scale.
            self.net.steps[-1] = last._replace(scalars=(node.scale,))
            return terms
        if node.size == terms.size:
            return self.net.scale(terms, factor=node.scale)
        if node.size == 1:
            return self.net.sum(terms, node.scale)
        raise _NoStep

    def _pointwise(self, node: Pointwise) -> Block:
        net, size = self.net, node.size
        call: Any = node.name, *node.template.fill(node.inputs).values()  # type: ignore[arg-type]
        match call:
            case "add", a, b, alpha:
                return self._add(a, b, alpha, size)
            case ("sub", a, b, alpha) | ("rsub", b, a, alpha):
                return self._add(a, b, -alpha, size)
            case "mul", Node() as a, Node() as b:
                return self._product(a, b, size)
            case "div", Node() as a, Node(live=False, dtype=node.dtype) as b:
                reciprocal = Template(torch.ops.aten.reciprocal.default, {"self": b})
                return self._product(a, Call(reciprocal, b.shape, b.dtype), size)
            case _ if len(node.inputs) > 1:
                pass  # All that follow take one tensor, and then numbers.
            case "mul", Node() as a, factor:
                return net.scale(self.block(a), factor=factor)
            case "div", Node() as a, divisor if divisor:
                return net.scale(self.block(a), factor=1 / divisor)
            case "neg", a:
                return net.scale(self.block(a), factor=-1)
            case "pow", Node() as a, exponent if exponent in _POWERS:
                return net.activate(self.block(a), _POWERS[exponent])
            case "gelu", a, "tanh":
                return net.activate(self.block(a), "gelu_tanh")
            case "gelu", a, "none":
                return net.activate(self.block(a), "gelu")
            case "celu", a, alpha:
                return net.activate(self.block(a), "elu", alpha, 1, 1 / alpha)
            case name, a, *scalars if name in FUNCTIONS:
                return net.activate(self.block(a), name, *scalars)
        raise _NoStep

    def _product(self, a: Node, b: Node, size: int) -> Block:
        if a is b:
            return self.net.activate(self.block(a), "square")
        for varying, weight in ((a, b), (b, a)):
            if weight.constant and varying.size == size:
                return self.net.scale(self.block(varying), _vector(weight, size))
        return self.net.multiply(*self._pair(a, b, size))

    def _add(self, a: Any, b: Any, alpha: float, size: int) -> Block:
        """``a + alpha·b``, where either may be a number or a constant."""
        if _varies(a) and _varies(b):
            return self.net.add(*self._pair(a, b, size), alpha)
        if _varies(a):
            varying, factor, bias, bias_factor = a, 1.0, b, alpha
        else:
            varying, factor, bias, bias_factor = b, alpha, a, 1.0
        scale = functools.partial(self.net.scale, self.block(varying), factor=factor)
        if isinstance(bias, Node):
            return scale(bias=_vector(bias, size), bias_factor=bias_factor)
        return scale(shift=bias_factor * bias)

    def _pair(self, a: Node, b: Node, size: int) -> tuple[Block, Block]:
        """Two operands of ``size`` features, of which one may be a single number instead."""
        if size in (_unrepeated(a).size, _unrepeated(b).size):
            a, b = _unrepeated(a), _unrepeated(b)
        if not {a.size, b.size} <= {1, size}:
            raise _NoStep
        return self.block(a), self.block(b)


def _varies(operand: Any) -> bool:
    return isinstance(operand, Node) and not operand.constant


def _unrepeated(node: Node) -> Node:
    return node.source if isinstance(node, Expand) and node.source.size == 1 else node


def _constant(node: Node) -> Node:
    if not (node.constant and node.dtype.is_floating_point):
        raise _NoStep
    return node


def _vector(node: Node, size: int) -> Node:
    """A constant for each of ``size`` features, or one for all. The kernel ignores its shape."""
    if node.size not in (1, size):
        raise _NoStep
    return _constant(node.source if isinstance(node, Reshape) else node)
