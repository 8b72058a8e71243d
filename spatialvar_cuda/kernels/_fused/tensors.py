"""Checks a program's live tensors, and lists their addresses and strides for the kernel."""

import operator
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .instructions import BATCH

CPU = torch.device("cpu")
_ABSENT_WORDS = (0, 0, 0)
_describe = operator.attrgetter("shape", "dtype", "is_cpu")


class TensorTable:
    """Makes the ``Strided`` array of csrc/fused/plan.h: ``x``, the scale, then the tensors."""

    def __init__(self, in_features: int, shapes: dict[int, tuple[int, ...]]) -> None:
        self._in_features = in_features
        self._shapes = [shapes.get(position) for position in range(max(shapes, default=-1) + 1)]
        self._usual = {
            dtype: [(shape, dtype, True) for shape in self._shapes] for dtype in _native.SUFFIX
        }
        steps = [shape[1] if shape and len(shape) == 2 else 1 for shape in self._shapes]
        self._contiguous = array("q", [word for step in steps for word in (0, step, 1)])

    def fill(
        self, x: Tensor, scale: Tensor | None, tensors: Sequence[Tensor], copies: list[Tensor]
    ) -> "array[int]":
        """The caller keeps ``copies``, which gains any reshaped tensor, alive during the call."""
        m, dtype = self._in_features, x.dtype
        table = array("q", _words("x", x, (x.shape[0], m), dtype, copies))
        table.extend(
            _ABSENT_WORDS if scale is None else _words("scale", scale, (m,), dtype, copies)
        )
        if addresses := self._usual_addresses(tensors, dtype):
            table += self._contiguous
            table[6::3] = addresses
            return table
        if len(tensors) < len(self._shapes):
            raise ValueError(f"The program reads {len(self._shapes)} tensors, got {len(tensors)}.")
        for position, shape in enumerate(self._shapes):
            if shape and shape[0] == BATCH:
                shape = (x.shape[0], shape[1])
            table.extend(_words(f"tensor {position}", tensors[position], shape, dtype, copies))
        return table

    def _usual_addresses(
        self, tensors: Sequence[Tensor], dtype: torch.dtype
    ) -> "array[int] | None":
        """``_native.pointer``'s checks in bulk: one by one, they outlast a small network."""
        if (
            list(map(_describe, tensors)) != self._usual[dtype]
            or not all(map(Tensor.is_contiguous, tensors))
            or any(map(Tensor.is_neg, tensors))
        ):
            return None
        addresses = list(map(Tensor.data_ptr, tensors))
        return array("q", addresses) if all(addresses) else None


def _words(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...] | None,
    dtype: torch.dtype,
    copies: list[Tensor],
) -> tuple[int, ...]:
    if shape is None:
        return _ABSENT_WORDS
    if tensor.shape != shape and len(shape) == 1 and tensor.numel() in (1, shape[0]):
        tensor = tensor.detach().reshape(-1).expand(shape)
        copies.append(tensor)
    address = _native.pointer(name, tensor, shape, dtype, CPU, strided=True)
    return (address, *tensor.stride(), 0)[:3]
