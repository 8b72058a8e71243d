"""The nodes of a recorded model, and those among them that carry no derivative.

A node's ``shape`` is that of its tensor when the model runs on one sample. Its value has one more
axis in front, of size ``B``, or 1 if it is the same for all samples. Tangents and cotangents have
the lanes in front of that.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common.torch_private import OpOverload, schema
from ...kernels._backend import Backend
from .lanes import Coefficient, Lanes

Shape = tuple[int, ...]
Tangents = Sequence[Lanes | None]


class Level(IntEnum):
    """What a value varies with."""

    CONSTANT = 0  # the weights alone
    SAMPLE = 1  # the sample, but it is held fixed
    LIVE = 2  # the point of expansion


class OuterProducts(NamedTuple):
    """Curvature as ``H_i = Σ_u cotangents_iu·weight_u·(left_u right_uᵀ + right_u left_uᵀ) / 2``.

    It has one term for each unit ``u``, to which all four broadcast. ``right`` is None
    where it equals ``left``.
    """

    cotangents: Tensor
    weight: Coefficient | None
    left: Tensor
    right: Tensor | None


class Node:
    """One op. A live node's tangents are None for its inputs that are not live."""

    affine = False  # its linear map is the same for all samples
    curved = False  # it has a second derivative
    uses_autograd = False  # its rule calls torch.func.vjp
    moves_data = True  # pushing lanes through it reads and writes them
    work = 0  # multiply-adds per lane
    scratch = 0  # numbers per lane that its op needs while it runs
    kept = 0  # numbers per sample in its state

    def __init__(self, inputs: Sequence["Node"], shape: Sequence[int], dtype: torch.dtype) -> None:
        self.inputs = tuple(inputs)
        self.shape: Shape = tuple(shape)
        self.size = math.prod(shape)
        self.dtype = dtype
        self.level: Level = max((node.level for node in inputs), default=Level.CONSTANT)

    @property
    def live(self) -> bool:
        return self.level is Level.LIVE

    @property
    def constant(self) -> bool:
        return self.level is Level.CONSTANT

    def value(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Any:
        """The state that the methods below need: local derivatives, weights or indices."""
        return None

    def push(self, state: Any, tangents: Tangents) -> Lanes:
        """The linear map."""
        raise NotImplementedError

    def pull(self, state: Any, cotangents: Lanes, index: int) -> Lanes:
        """Its transpose, for one input."""
        raise NotImplementedError


class Curved(Node):
    """A node that may have a second derivative."""

    units = 0  # terms of its curvature
    crossed = False  # some of them pair two different tangents

    def second_order(
        self, state: Any, first: Tangents, second: Tangents, pairs: Tensor, backend: Backend
    ) -> tuple[Lanes, Lanes]:
        """Push a jet: ``first`` as ``push`` does, and ``second``, one lane for each pair."""
        raise NotImplementedError

    def as_units(self, state: Any, cotangents: Lanes, tangents: Tangents) -> list[OuterProducts]:
        raise NotImplementedError

    def contract(
        self, state: Any, cotangents: Lanes, tangents: Tangents, backend: Backend
    ) -> Tensor:
        """This node's share of the Hessians, in fresh memory.

        It is packed, ``(B, n, P)``, or else ``A`` of ``A + Aᵀ``, ``(1 or B, n, lanes, lanes)``.
        """
        raise NotImplementedError

    def contraction_cost(self, lanes: int, outputs: int) -> tuple[int, int]:
        """The multiply-adds of ``contract`` and the numbers that it stores, per sample."""
        pairs = lanes * (lanes + 1) // 2
        return (1 + self.crossed) * self.units * outputs * pairs, 2 * outputs * pairs


class Source(Node):
    """A tensor from outside: a weight, read live, or else the caller's argument ``position``.

    A ``literal`` was made while recording, and belongs to the graph.
    """

    def __init__(
        self,
        tensor: Tensor,
        position: int | None = None,
        per_sample: bool = False,
        literal: bool = False,
    ) -> None:
        super().__init__((), tensor.shape, tensor.dtype)
        self.tensor = tensor if position is None else None
        self.position, self.literal = position, literal
        self.level = Level.SAMPLE if per_sample else Level.CONSTANT

    def read(self, arguments: Sequence[Any]) -> Any:
        return self.tensor if self.position is None else arguments[self.position]

    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        return tensor.unsqueeze(0 if self.constant else 1)


class Point(Node):
    """The point of expansion: the one live node with no live input."""

    affine = True
    moves_data = False

    def __init__(self, source: Node) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.level = Level.LIVE

    def value(self, *inputs: Tensor) -> Tensor:
        return inputs[0]


class Detach(Node):
    def __init__(self, source: Node) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.level = min(source.level, Level.SAMPLE)

    def value(self, *inputs: Tensor) -> Tensor:
        return inputs[0].detach()


class Upload(Node):
    """A value that the model holds on the CPU, on the device where an op reads it."""

    def __init__(self, source: Node, device: torch.device) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.device = device

    def value(self, *inputs: Tensor) -> Tensor:
        (tensor,) = inputs
        if self.constant and self.size == 1:  # one number travels as a kernel's argument
            return torch.empty_like(tensor, device=self.device).fill_(tensor.reshape(()))
        return tensor.to(self.device)


class Missing(Node):
    """The output of an op without a rule. It does no harm unless the mean depends on it."""

    def __init__(self, op: OpOverload, result: Tensor) -> None:
        super().__init__((), result.shape, result.dtype)
        self.op, self.level = op, Level.LIVE


class Template:
    """An op's arguments by name, with a slot in place of each node."""

    def __init__(self, op: OpOverload, named: dict[str, Any]) -> None:
        self.op = op
        self.nodes: list[Node] = []
        self.names: list[str] = []
        self.named = {name: self._extract(name, value) for name, value in named.items()}
        self._keywords = [a.name for a in schema(op).arguments if a.kwarg_only]

    def _extract(self, name: str, value: Any) -> Any:
        if isinstance(value, Node):
            self.nodes.append(value)
            self.names.append(name)
            return _Slot(len(self.nodes) - 1)
        return [self._extract(name, item) for item in value] if type(value) is list else value

    def fill(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        return {name: _fill(value, tensors) for name, value in self.named.items()}

    def __call__(self, *tensors: Tensor) -> Any:
        named = self.fill(tensors)
        keywords = {name: named.pop(name) for name in self._keywords}
        return self.op(*named.values(), **keywords)


class _Slot(int):
    pass


def _fill(value: Any, tensors: Sequence[Tensor]) -> Any:
    if type(value) is _Slot:
        return tensors[value]
    return [_fill(item, tensors) for item in value] if type(value) is list else value


def per_sample(template: Template, constant: Sequence[bool], tensors: Sequence[Tensor]) -> Any:
    """Run an op on each sample of ``tensors``."""
    tensors = [t[0] if shared else t for t, shared in zip(tensors, constant, strict=True)]
    if not all(constant):
        return torch.vmap(template, tuple(None if shared else 0 for shared in constant))(*tensors)
    result = template(*tensors)
    return result[None] if isinstance(result, Tensor) else [item[None] for item in result]


class Call(Node):
    """Any op whose output is held fixed. With several outputs, each has its ``Pick``."""

    def __init__(self, template: Template, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(template.nodes, shape, dtype)
        self.template = template
        self.level = min(self.level, Level.SAMPLE)

    def value(self, *inputs: Tensor) -> Any:
        return per_sample(self.template, [node.constant for node in self.inputs], inputs)


class Pick(Node):
    def __init__(self, call: Call, index: int, result: Tensor) -> None:
        super().__init__((call,), result.shape, result.dtype)
        self.index = index

    def value(self, *inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0][self.index]
