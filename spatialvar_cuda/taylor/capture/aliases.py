"""Which node each tensor of a running model stands for, through views and in-place ops."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import real_tensors
from ..errors import Unsupported
from ..graph.nodes import Node, Source
from ..graph.rules.shapes import Concatenate, Gather, reshape
from .watch import storage_of

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass
class _Storage:
    """``parts[0]`` lies in the storage as ``geometry`` says. ``version`` counts writes.

    Later parts have overwritten some of it. ``slots`` then holds, for each element of the storage,
    its part and its position in that part.
    """

    parts: list[Node]
    geometry: Geometry
    owned: bool  # the model made it during this call
    version: int = 0
    slots: tuple[Tensor, Tensor] | None = None


class Aliases:
    """A write gives a storage new content, and its other views are read afresh from that."""

    def __init__(self) -> None:
        # Holding each tensor keeps its id from being reused.
        self._bound: dict[int, tuple[Tensor, Node, int]] = {}
        self._storages: dict[Any, _Storage] = {}

    def bind(self, tensor: Tensor, node: Node, owned: bool = True) -> None:
        """``tensor`` is new: a view, or the first tensor of its storage."""
        fresh = _Storage([node], _geometry(tensor), owned)
        storage = self._storages.setdefault(storage_of(tensor), fresh)
        self._bound[id(tensor)] = tensor, node, storage.version

    def read(self, tensor: Tensor) -> Node | None:
        """The node for what ``tensor`` holds now, or None if it comes from outside the model."""
        storage = self._storages.get(storage_of(tensor))
        if storage is None:
            return None
        _, node, version = self._bound.get(id(tensor), (None, None, -1))
        if version != storage.version:
            if not storage.owned:
                return None
            node = self.view(tensor)
            self.bind(tensor, node)
        return node

    def view(self, tensor: Tensor) -> Node:
        """A node that picks ``tensor`` out of its storage's content."""
        storage = self._storages[storage_of(tensor)]
        if storage.geometry == _geometry(tensor) and len(storage.parts) == 1:
            return storage.parts[0]
        with real_tensors():
            part, place = (s.as_strided(*_geometry(tensor)) for s in _slots(storage, tensor))
            if not storage.owned or (place < 0).any():
                raise Unsupported("it reads a tensor's memory past that tensor's own elements")
            used, which = part.unique(return_inverse=True)
            parts = [storage.parts[number] for number in used.tolist()] or storage.parts[:1]
            sizes = torch.tensor([node.size for node in parts], device="cpu")
            index = (place + (sizes.cumsum(0) - sizes)[which]).flatten()
            in_order = index.equal(torch.arange(sum(node.size for node in parts), device="cpu"))
        flat = [reshape(node, (node.size,)) for node in parts]
        joined = flat[0] if len(flat) == 1 else Concatenate(flat, 0, tensor.dtype)
        if not in_order:
            joined = Gather(joined, 0, Source(index.to(tensor.device), literal=True))
        return reshape(joined, tensor.shape)

    def write(self, tensor: Tensor, node: Node) -> None:
        """``tensor`` has been overwritten with ``node``."""
        storage = self._storages[storage_of(tensor)]
        if not storage.owned:
            raise Unsupported("it changes one of its own tensors in place, in eval mode")
        if storage.geometry == _geometry(tensor):
            storage.parts, storage.slots = [node], None
        else:
            with real_tensors():
                part, place = (s.as_strided(*_geometry(tensor)) for s in _slots(storage, tensor))
                part.fill_(len(storage.parts))
                place.copy_(torch.arange(node.size, device="cpu").view(tensor.shape))
            storage.parts.append(node)
        storage.version += 1
        self.bind(tensor, node)

    def holds_live(self, tensor: Tensor) -> bool:
        return any(part.live for part in self._storages[storage_of(tensor)].parts)

    def is_patched(self, tensor: Tensor) -> bool:
        """Whether some of its storage, but not all, has been overwritten."""
        storage = self._storages.get(storage_of(tensor))
        return storage is not None and len(storage.parts) > 1


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _slots(storage: _Storage, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """``storage.slots``. An element that belongs to no part has position -1."""
    if storage.slots is None:
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        place = torch.full((size,), -1, device="cpu")
        positions = torch.arange(storage.parts[0].size, device="cpu")
        place.as_strided(*storage.geometry).copy_(positions.view(storage.geometry[0]))
        storage.slots = torch.zeros_like(place), place
    return storage.slots
