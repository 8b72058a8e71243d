"""Checks a network's live tensors, and lists their addresses and strides for the kernel."""

from array import array
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _native
from .steps import BATCH, Network

CPU = torch.device("cpu")
_ABSENT = array("q", (0, 0, 0))


class TensorTable:
    """Makes the ``Strided`` array of csrc/fused/steps.h: ``x``, the scale, then the operands.

    The kernel runs without the GIL, so another thread may rebind ``weight.data`` at any moment.
    Each entry therefore lies in memory that the call itself holds. Checking every weight would
    outlast a small network, so an entry is reused while its tensor and storage stay where they are.
    """

    def __init__(self, network: Network) -> None:
        self._inputs, self._shapes, self._dtype = network.input.size, network.shapes, network.dtype
        self._last: tuple[list[Any], array[int]]  # the operands' places, and their entries
        self._last = [None] * len(self._shapes), _ABSENT * len(self._shapes)

    def fill(
        self, batch: int, x: Tensor, scale: Tensor | None, tensors: Sequence[Tensor]
    ) -> "tuple[array[int], list[Any]]":
        """The table, and the memory that it points into, which must outlive its use."""
        if len(tensors) != len(self._shapes):
            raise ValueError(f"The network reads {len(self._shapes)} tensors, got {len(tensors)}.")
        held: list[Any] = list(map(Tensor.untyped_storage, tensors))
        places, (known, entries) = _places(tensors, held), self._last
        if places != known:
            entries = entries[:]
            for k in compress(count(), map(ne, places, known)):
                rows = self._shapes[k][0] == BATCH
                shape = (batch, self._shapes[k][1]) if rows else self._shapes[k]
                entries[3 * k : 3 * k + 3] = self._entry("An operand", tensors[k], shape, held)
                # Check again next time whatever depends on the batch, was copied or has just moved.
                if rows or held[-1].untyped_storage() is not held[k]:
                    places[k] = None
            self._last = places, entries
        seeds = _ABSENT if scale is None else self._entry("scale", scale, (self._inputs,), held)
        return self._entry("x", x, (batch, self._inputs), held) + seeds + entries, held

    def _entry(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], held: list[Any]
    ) -> "array[int]":
        tensor = tensor.data  # Unlike ``detach``, this holds the GIL while it makes an alias.
        if len(shape) == 1 and tensor.shape != shape and tensor.numel() in (1, shape[0]):
            tensor = tensor.reshape(-1).expand(shape)
        held.append(tensor)
        address = _native.pointer(name, tensor, shape, self._dtype, CPU, strided=True)
        return array("q", (address, *tensor.stride(), 0)[:3])


def _places(tensors: Sequence[Tensor], storages: list[UntypedStorage]) -> list[Any]:
    """Where each tensor lies. The held storage's extent alone keeps a reused entry in bounds."""
    extents = map(UntypedStorage.data_ptr, storages), map(UntypedStorage.nbytes, storages)
    layouts = map(Tensor.data_ptr, tensors), map(Tensor.stride, tensors)
    return list(zip(*extents, *layouts, map(attrgetter("nbytes"), tensors), strict=True))
