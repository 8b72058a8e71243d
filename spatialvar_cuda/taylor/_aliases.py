"""Which node each tensor of a running model stands for, through views and in-place ops."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ._errors import Unsupported
from .rules._node import Node, Source
from .rules._shapes import Concatenate, Gather, reshape

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass
class _Storage:
    """``content`` lies in the storage as ``geometry`` says. ``version`` counts writes."""

    content: Node
    geometry: Geometry
    owned: bool  # the model made it during this call
    version: int = 0


class Aliases:
    """A write gives a storage new content, and its other views are read afresh from that."""

    def __init__(self) -> None:
        # Holding each tensor keeps its id and its storage's address from being reused.
        self._bound: dict[int, tuple[Tensor, Node, int]] = {}
        self._storages: dict[int, _Storage] = {}

    def bind(self, tensor: Tensor, node: Node, owned: bool = True) -> None:
        """``tensor`` is new: a view, or the first tensor of its storage."""
        fresh = _Storage(node, _geometry(tensor), owned)
        storage = self._storages.setdefault(_address(tensor), fresh)
        self._bound[id(tensor)] = tensor, node, storage.version

    def read(self, tensor: Tensor) -> Node | None:
        """The node for what ``tensor`` holds now, or None if it comes from outside the model."""
        storage = self._storages.get(_address(tensor))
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
        storage = self._storages[_address(tensor)]
        if storage.geometry == _geometry(tensor):
            return storage.content
        with unset_fake_temporarily():
            index = _slots(storage, tensor).as_strided(*_geometry(tensor))
            if not storage.owned or (index < 0).any():
                raise Unsupported("it reads a tensor's memory past that tensor's own elements")
            return _take(storage.content, index, tensor.device)

    def write(self, tensor: Tensor, node: Node) -> None:
        """``tensor`` has been overwritten with ``node``."""
        storage = self._storages[_address(tensor)]
        if not storage.owned:
            raise Unsupported("it changes one of its own tensors in place, in eval mode")
        if storage.geometry == _geometry(tensor):
            storage.content = node
        else:
            old = storage.content
            with unset_fake_temporarily():
                slots = _slots(storage, tensor)
                written = torch.arange(old.size, old.size + node.size, device="cpu")
                slots.as_strided(*_geometry(tensor)).copy_(written.view(tensor.shape))
                both = [reshape(part, (part.size,)) for part in (old, node)]
                index = slots.as_strided(*storage.geometry)
                storage.content = _take(Concatenate(both, 0, old.dtype), index, tensor.device)
        storage.version += 1
        self.bind(tensor, node)

    def holds_live(self, tensor: Tensor) -> bool:
        return self._storages[_address(tensor)].content.live


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _slots(storage: _Storage, tensor: Tensor) -> Tensor:
    """For each element of the storage, its position in the flattened content, or -1."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    slots = torch.full((size,), -1, device="cpu")
    positions = torch.arange(storage.content.size, device="cpu")
    slots.as_strided(*storage.geometry).copy_(positions.view(storage.geometry[0]))
    return slots


def _take(source: Node, index: Tensor, device: torch.device) -> Node:
    places = Source(index.flatten().to(device), literal=True)
    return reshape(Gather(reshape(source, (source.size,)), 0, places), index.shape)
