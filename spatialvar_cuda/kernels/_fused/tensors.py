"""Checks a network's live tensors, and lists their addresses and strides for the kernel."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import compress, count
from operator import attrgetter, mul, ne
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _native
from .steps import BATCH, Network

CPU = torch.device("cpu")
_SPAN = 2**31  # A GPU counts the elements of a weight in 32 bits.
_ABSENT = array("q", (0, 0, 0))


class TensorTable:
    """Makes the ``Strided`` array of csrc/fused/steps.h: ``x``, the scale, then the operands.

    The kernel runs without the GIL, so another thread may rebind ``weight.data`` at any moment.
    Each entry therefore lies in memory that the call itself holds. Checking every weight would
    outlast a small network, so an entry is reused while its tensor and storage stay where they are.
    """

    def __init__(self, network: Network) -> None:
        self._inputs, self.shapes, self._dtype = network.input.size, network.shapes, network.dtype
        self._last: dict[torch.device, tuple[list[Any], array[int]]] = {}  # places and entries

    def fill(
        self, device: torch.device, x: Tensor, scale: Tensor | None, tensors: Sequence[Tensor]
    ) -> "tuple[array[int], list[Any]]":
        """The table, and the memory that it points into, which must outlive its use."""
        if len(tensors) != len(self.shapes):
            raise ValueError(f"The network reads {len(self.shapes)} tensors, got {len(tensors)}.")
        held: list[Any] = list(map(Tensor.untyped_storage, tensors))
        batch, places = x.shape[0], _places(tensors, held)
        known, entries = self._last.get(device) or ([None] * len(places), _ABSENT * len(places))
        entry = partial(self._entry, device, held)
        if places != known:
            entries = entries[:]
            for k in compress(count(), map(ne, places, known)):
                rows = self.shapes[k][0] == BATCH
                shape = (batch, self.shapes[k][1]) if rows else self.shapes[k]
                entries[3 * k : 3 * k + 3] = entry("An operand", tensors[k], shape)
                # Check again next time whatever depends on the batch, was copied or has just moved.
                if rows or held[-1].untyped_storage() is not held[k]:
                    places[k] = None
            self._last[device] = places, entries
        seeds = _ABSENT if scale is None else entry("scale", scale, (self._inputs,))
        return entry("x", x, (batch, self._inputs)) + seeds + entries, held

    def _entry(
        self,
        device: torch.device,
        held: list[Any],
        name: str,
        tensor: Tensor,
        shape: tuple[int, ...],
    ) -> "array[int]":
        tensor = tensor.data  # Unlike ``detach``, this holds the GIL while it makes an alias.
        if len(shape) == 1 and tensor.shape != shape and tensor.numel() in (1, shape[0]):
            tensor = tensor.reshape(-1).expand(shape)
        if device != CPU and len(shape) == 2 and sum(map(mul, shape, tensor.stride())) >= _SPAN:
            tensor = tensor.contiguous()
        held.append(tensor)
        address = _native.pointer(name, tensor, shape, self._dtype, device, strided=True)
        return array("q", (address, *tensor.stride(), 0)[:3])


def _places(tensors: Sequence[Tensor], storages: list[UntypedStorage]) -> list[Any]:
    """Where each tensor lies. The held storage's extent alone keeps a reused entry in bounds."""
    extents = map(UntypedStorage.data_ptr, storages), map(UntypedStorage.nbytes, storages)
    layouts = map(Tensor.data_ptr, tensors), map(Tensor.stride, tensors)
    return list(zip(*extents, *layouts, map(attrgetter("nbytes"), tensors), strict=True))
