"""Rules for ops that move or add up numbers, and multiply by nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..lanes import Lanes
from ..nodes import Node, Tangents


class Rearrange(Node):
    """A linear op of one input. ``value`` counts axes from the end, so it serves lanes too."""

    affine = True
    moves_data = False

    def __init__(self, source: Node, shape: Sequence[int]) -> None:
        super().__init__((source,), shape, source.dtype)
        self.source = source

    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        raise NotImplementedError

    def transpose(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def push(self, state: Any, tangents: Tangents) -> Lanes:
        assert tangents[0] is not None
        return Lanes(self.value(tangents[0].dense()))

    def pull(self, state: Any, cotangents: Lanes, index: int) -> Lanes:
        return Lanes(self.transpose(cotangents.dense()))


def _leading(tensor: Tensor, node: Node) -> torch.Size:
    return tensor.shape[: tensor.ndim - len(node.shape)]


class Reshape(Rearrange):
    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        return tensor.reshape(*_leading(tensor, self.source), *self.shape)

    def transpose(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*_leading(tensor, self), *self.source.shape)


class Permute(Rearrange):
    def __init__(self, source: Node, order: Sequence[int]) -> None:
        super().__init__(source, [source.shape[axis] for axis in order])
        self.origins = tuple(axis % len(order) - len(order) for axis in order)
        self.places = tuple(range(-len(order), 0))

    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        return tensor.movedim(self.origins, self.places)

    def transpose(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.places, self.origins)


class Expand(Rearrange):
    """Repeats axes of size 1."""

    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        return tensor.expand(*_leading(tensor, self), *self.shape)

    def transpose(self, tensor: Tensor) -> Tensor:
        return tensor.sum_to_size(*_leading(tensor, self), *self.source.shape)


class Sum(Rearrange):
    """Adds up the axes where ``shape`` has a 1, and multiplies by ``scale``."""

    moves_data = True

    def __init__(self, source: Node, shape: Sequence[int], scale: float) -> None:
        super().__init__(source, shape)
        self.scale = scale

    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        tensor = tensor.sum_to_size(*_leading(tensor, self), *self.shape)
        return tensor if self.scale == 1 else tensor * self.scale

    def transpose(self, tensor: Tensor) -> Tensor:
        return (tensor * self.scale).expand(*_leading(tensor, self), *self.source.shape)


class Slice(Rearrange):
    def __init__(self, source: Node, axis: int, span: slice) -> None:
        shape = list(source.shape)
        span = slice(*span.indices(shape[axis]))
        shape[axis] = len(range(shape[axis])[span])
        super().__init__(source, shape)
        self.axis, self.span = axis % len(shape) - len(shape), span

    def value(self, tensor: Tensor) -> Tensor:  # type: ignore[override]
        span = self.span
        return torch.ops.aten.slice.Tensor(tensor, self.axis, span.start, span.stop, span.step)

    def transpose(self, tensor: Tensor) -> Tensor:
        whole = tensor.new_zeros(*_leading(tensor, self), *self.source.shape)
        self.value(whole).copy_(tensor)
        return whole


class Concatenate(Node):
    affine = True

    def __init__(self, parts: Sequence[Node], axis: int, dtype: torch.dtype) -> None:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        super().__init__(parts, shape, dtype)
        self.axis = axis % len(shape) - len(shape)

    def value(self, *inputs: Tensor) -> Tensor:
        leading = common_leading(inputs, len(self.shape))
        parts = zip(inputs, self.inputs, strict=True)
        return torch.cat(
            [tensor.expand(*leading, *node.shape) for tensor, node in parts], self.axis
        )

    def push(self, state: Any, tangents: Tangents) -> Lanes:
        like = next(lanes.base for lanes in tangents if lanes is not None)
        zero = like.new_zeros([1] * like.ndim)
        return Lanes(self.value(*(zero if t is None else t.dense() for t in tangents)))

    def pull(self, state: Any, cotangents: Lanes, index: int) -> Lanes:
        sizes = [node.shape[self.axis] for node in self.inputs]
        return Lanes(cotangents.dense().narrow(self.axis, sum(sizes[:index]), sizes[index]))


class Gather(Node):
    """``torch.gather``, for an index that matches the source on all other axes."""

    def __init__(self, source: Node, axis: int, index: Node) -> None:
        super().__init__((source, index), index.shape, source.dtype)
        self.axis = axis % len(self.shape) - len(self.shape)
        self.affine = index.constant
        self.kept = 0 if index.constant else 2 * index.size

    def _aligned(self, tensor: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        rank = len(self.shape)
        leading = common_leading((tensor, index[None] if tensor.ndim > index.ndim else index), rank)
        return tensor.expand(*leading, *tensor.shape[-rank:]), index.expand(*leading, *self.shape)

    def value(self, *inputs: Tensor) -> Tensor:
        tensor, index = self._aligned(*inputs)
        return tensor.gather(self.axis, index)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        return inputs[1]

    def push(self, state: Tensor, tangents: Tangents) -> Lanes:
        assert tangents[0] is not None
        return Lanes(self.value(tangents[0].dense(), state))

    def pull(self, state: Tensor, cotangents: Lanes, index: int) -> Lanes:
        tensor, places = self._aligned(cotangents.dense(), state)
        whole = tensor.new_zeros(*tensor.shape[:2], *self.inputs[0].shape)
        return Lanes(whole.scatter_add_(self.axis, places, tensor))


def common_leading(tensors: Sequence[Tensor], rank: int) -> list[int]:
    """The broadcast size of the axes in front of the last ``rank``."""
    columns = zip(*(tensor.shape[: tensor.ndim - rank] for tensor in tensors), strict=True)
    return [next((size for size in sizes if size != 1), 1) for sizes in columns]


def reshape(node: Node, shape: Sequence[int]) -> Node:
    if isinstance(node, Reshape):
        node = node.source
    return node if node.shape == tuple(shape) else Reshape(node, shape)


def permute(node: Node, order: Sequence[int]) -> Node:
    order = [axis % len(order) for axis in order]
    moved = [axis for axis in order if node.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(node, [node.shape[axis] for axis in order])
    return Permute(node, order)


def with_rank(node: Node, rank: int) -> Node:
    return reshape(node, (1,) * (rank - len(node.shape)) + node.shape)


def expand(node: Node, shape: Sequence[int]) -> Node:
    node = with_rank(node, len(shape))
    return node if node.shape == tuple(shape) else Expand(node, shape)
