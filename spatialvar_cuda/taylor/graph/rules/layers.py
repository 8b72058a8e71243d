"""Rules for ops that are linear in their live inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._common.torch_private import exact_convolution
from ..lanes import Lanes
from ..nodes import Node, Tangents, Template, per_sample


def _channels_last(tensor: Tensor) -> Tensor:
    """oneDNN and cuDNN reorder images in any other layout, on every call."""
    if tensor.ndim != 4 or tensor.dtype is not torch.float32:
        return tensor
    # Unlike ``contiguous``, this also sets the strides of axes of size 1, which torch goes by.
    rows, channels, height, width = tensor.shape
    flat = tensor.permute(0, 2, 3, 1).contiguous().view(-1)
    return flat.view(rows, height, width, channels).permute(0, 3, 1, 2)


class _Weighted(Node):
    """The inputs are the operand, a constant weight and perhaps a constant bias."""

    affine = True

    def forward(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def value(self, *inputs: Tensor) -> Tensor:
        return self.forward(inputs[0], *(constant[0] for constant in inputs[1:]))

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        return inputs[1][0]

    def push(self, state: Tensor, tangents: Tangents) -> Lanes:
        assert tangents[0] is not None
        return Lanes(self.forward(tangents[0].dense(), state))


class Linear(_Weighted):
    """``F.linear`` of a matrix."""

    def __init__(self, source: Node, weight: Node, *bias: Node) -> None:
        super().__init__((source, weight, *bias), (source.shape[0], weight.shape[0]), source.dtype)
        self.work = source.shape[0] * weight.size

    def forward(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = F.linear(tensor.flatten(0, -2), weight, bias)
        return rows.view(*tensor.shape[:-1], weight.shape[0])

    def pull(self, state: Tensor, cotangents: Lanes, index: int) -> Lanes:
        return Lanes(self.forward(cotangents.dense(), state.mT))


class Convolution(_Weighted):
    def __init__(self, named: dict[str, Any], result: Tensor) -> None:
        source, weight = named["input"], named["weight"]
        bias = [] if named["bias"] is None else [named["bias"]]
        super().__init__((source, weight, *bias), result.shape, result.dtype)
        axes = len(self.shape) - 2
        self.stride, self.padding, self.dilation, self.extra = (
            list(named[name]) * (axes // len(named[name]))
            for name in ("stride", "padding", "dilation", "output_padding")
        )
        self.transposed, self.groups = named["transposed"], named["groups"]
        self.work = (source if self.transposed else self).size * math.prod(weight.shape[1:])
        if self.dtype is torch.float64:  # torch's CPU kernel unfolds every image first
            self.scratch = self.work // weight.shape[0]

    def _convolve(
        self, tensor: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, extra: Any
    ) -> Tensor:
        leading = tensor.shape[: tensor.ndim - len(self.shape) + 1]
        images = tensor.flatten(0, len(leading) - 1)
        images, weight = _channels_last(images), _channels_last(weight)
        geometry = (self.stride, self.padding, self.dilation, transposed, extra, self.groups)
        return exact_convolution(images, weight, bias, *geometry).unflatten(0, leading)

    def forward(self, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._convolve(tensor, weight, bias, self.transposed, self.extra)

    def pull(self, state: Tensor, cotangents: Lanes, index: int) -> Lanes:
        sizes = self.inputs[0].shape[2:]
        geometry = zip(
            sizes, state.shape[2:], self.stride, self.padding, self.dilation, strict=True
        )
        # What the stride left over at the far edge.
        extra = [
            0 if self.transposed else (size + 2 * padding - dilation * (kernel - 1) - 1) % stride
            for size, kernel, stride, padding, dilation in geometry
        ]
        result = self._convolve(cotangents.dense(), state, None, not self.transposed, extra)
        return Lanes(result[tuple(map(slice, (*result.shape[:2], *self.inputs[0].shape)))])


class Mapped(Node):
    """Any op that is jointly linear in the arguments named ``operands``, up to a constant.

    The op itself is the linear map, and autograd gives the transpose. With ``batched``, it has
    one tensor argument and treats axis 0 as a batch, which spares ``vmap``.
    """

    uses_autograd = True

    def __init__(
        self, template: Template, operands: Sequence[str], batched: bool, result: Tensor
    ) -> None:
        super().__init__(template.nodes, result.shape, result.dtype)
        self.template, self.batched = template, batched
        self.is_operand = [name in operands for name in template.names]
        named = template.fill(self.inputs)  # type: ignore[arg-type]
        self.linear_part = Template(
            template.op, named | {"value": 0} if "value" in named else named
        )
        others = [n for n, linear in zip(self.inputs, self.is_operand, strict=True) if not linear]
        self.affine = all(node.constant for node in others)
        self.kept = sum(2 * node.size for node in others if not node.constant)

    def value(self, *inputs: Tensor) -> Tensor:
        if self.batched:
            return self.template(inputs[0].flatten(0, 1)).view(-1, *self.shape)
        return per_sample(self.template, [node.constant for node in self.inputs], inputs)

    def linearize(self, inputs: Sequence[Tensor], value: Tensor) -> list[Tensor | None]:
        return [None if linear else t for t, linear in zip(inputs, self.is_operand, strict=True)]

    def _map(self, state: Sequence[Tensor | None], tangents: Sequence[Tensor | None]) -> Tensor:
        like = next(tangent for tangent in tangents if tangent is not None)
        if self.batched:
            images = _channels_last(like.flatten(0, 2))
            return self.template(images).view(*like.shape[:2], *self.shape)

        def one_lane(*moving: Tensor) -> Tensor:
            given = iter(moving)
            tensors = [
                next(given)
                if tangent is not None
                else (like.new_zeros(1, *node.shape) if fixed is None else fixed)
                for node, fixed, tangent in zip(self.inputs, state, tangents, strict=True)
            ]
            return per_sample(self.linear_part, [t.shape[0] == 1 for t in tensors], tensors)

        return torch.vmap(one_lane)(*(tangent for tangent in tangents if tangent is not None))

    def push(self, state: Sequence[Tensor | None], tangents: Tangents) -> Lanes:
        return Lanes(self._map(state, [None if t is None else t.dense() for t in tangents]))

    def pull(self, state: Sequence[Tensor | None], cotangents: Lanes, index: int) -> Lanes:
        given = cotangents.dense()
        rows = max([given.shape[1], *(fixed.shape[0] for fixed in state if fixed is not None)])
        origin = given.new_zeros(given.shape[0], rows, *self.inputs[index].shape)

        def along(tangent: Tensor) -> Tensor:
            return self._map(state, [tangent if k == index else None for k in range(len(state))])

        image, transpose = torch.func.vjp(along, origin)[:2]
        return Lanes(transpose(given.expand_as(image))[0])
