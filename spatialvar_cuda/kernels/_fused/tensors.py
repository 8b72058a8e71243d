"""Checks a network's live tensors, and lists their addresses and strides for the kernel."""

from array import array
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from .. import _native
from .steps import BATCH, Network

CPU = torch.device("cpu")
_describe = attrgetter("shape", "dtype", "is_cpu")
# The kernel runs without the GIL, so another thread may rebind ``weight.data`` meanwhile. An alias
# keeps the old shape and memory. Unlike ``detach``, ``data`` holds the GIL while it makes one.
_alias = attrgetter("data")


class TensorTable:
    """Makes the ``Strided`` array of csrc/fused/steps.h: ``x``, the scale, then the operands."""

    def __init__(self, network: Network) -> None:
        self._inputs, self._shapes, self._dtype = network.input.size, network.shapes, network.dtype
        self._usual = [(shape, self._dtype, True) for shape in self._shapes]
        pitches = [shape[1] if len(shape) == 2 else 1 for shape in self._shapes]
        self._contiguous = array("q", [word for pitch in pitches for word in (0, pitch, 1)])

    def fill(
        self, batch: int, x: Tensor, scale: Tensor | None, tensors: Sequence[Tensor]
    ) -> "tuple[array[int], list[Tensor]]":
        """The table, and the tensors that it points into, which must outlive its use."""
        held: list[Tensor] = []

        def entry(name: str, tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
            if len(shape) == 1 and tensor.shape != shape and tensor.numel() in (1, shape[0]):
                tensor = tensor.reshape(-1).expand(shape)
            held.append(tensor)
            address = _native.pointer(name, tensor, shape, self._dtype, CPU, strided=True)
            return (address, *tensor.stride(), 0)[:3]

        table = array("q", entry("x", x.data, (batch, self._inputs)))
        table.extend((0, 0, 0) if scale is None else entry("scale", scale.data, (self._inputs,)))
        operands = list(map(_alias, tensors))
        if addresses := self._usual_addresses(operands):
            table += self._contiguous
            table[6::3] = addresses
            return table, held + operands
        for tensor, shape in zip(operands, self._shapes, strict=True):
            shape = (batch, shape[1]) if shape[0] == BATCH else shape
            table.extend(entry("A tensor that the model reads", tensor, shape))
        return table, held

    def _usual_addresses(self, tensors: list[Tensor]) -> "array[int] | None":
        """``_native.pointer``'s checks in bulk: one by one, they outlast a small network."""
        if (
            list(map(_describe, tensors)) != self._usual
            or not all(map(Tensor.is_contiguous, tensors))
            or any(map(Tensor.is_neg, tensors))
        ):
            return None
        addresses = list(map(Tensor.data_ptr, tensors))
        return array("q", addresses) if all(addresses) else None
