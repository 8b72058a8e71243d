"""The rows of nested values: a model's context, and its extras."""

import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .torch_private import pytree

Rows = slice | Sequence[int] | Tensor


class Nesting(NamedTuple):
    """Where the leaves of a value lie. ``records`` has an entry for each leaf of ``tree``."""

    tree: Any
    records: tuple["tuple[type, Nesting] | None", ...]

    def build(self, leaves: Iterator[Any]) -> Any:
        def part(kind: type, nesting: Nesting) -> Any:
            if issubclass(kind, dict):
                return make_dict(kind, **nesting.build(leaves))
            record: Any = kind.__new__(kind)  # type: ignore[call-overload]
            for name, value in nesting.build(leaves).items():
                object.__setattr__(record, name, value)
            return record

        parts = [part(*record) if record else next(leaves) for record in self.records]
        return pytree.tree_unflatten(parts, self.tree)


def flatten(value: Any) -> tuple[list[Any], Nesting]:
    """The leaves in torch's containers, and in dataclasses and other plain records."""
    parts, tree = pytree.tree_flatten(value)
    leaves: list[Any] = []
    records = []
    for part in parts:
        fields = _fields(part)
        inner, nesting = ([part], None) if fields is None else flatten(fields)
        leaves += inner
        records.append(nesting and (type(part), nesting))
    return leaves, Nesting(tree, tuple(records))


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) and not isinstance(value, defaultdict):  # of the user's own class
        return {"items": dict(value), "attributes": dict_attributes(value)}
    if dataclasses.is_dataclass(type(value)):
        declared = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return getattr(value, "__dict__", {}) | declared
    return vars(value) if isinstance(value, SimpleNamespace | UserDict | UserList) else None


def dict_attributes(value: dict[Any, Any]) -> dict[str, Any] | None:
    """Those of an instance of a subclass of dict, or None if its items serve as them."""
    attributes = getattr(value, "__dict__", {})
    return None if attributes is value else dict(attributes)


def make_dict(kind: Any, items: dict[Any, Any], attributes: dict[str, Any] | None) -> Any:
    """An instance of a subclass of dict, with no call of the methods that it overrides."""
    made = dict.__new__(kind)
    fill_dict(made, items)
    for name, value in ({"__dict__": made} if attributes is None else attributes).items():
        object.__setattr__(made, name, value)
    return made


def fill_dict(target: Any, items: dict[Any, Any]) -> None:
    """Replace the items of a mapping, by the methods of its built-in base."""
    base: Any = next((b for b in (OrderedDict, dict) if isinstance(target, b)), type(target))
    base.clear(target)
    for key, value in items.items():
        base.__setitem__(target, key, value)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    leaves, nesting = flatten(value)
    return nesting.build(function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def has_rows(value: Any, count: int) -> bool:
    """Whether ``value`` holds a row for each of ``count`` samples. If not, they all share it."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return value.shape[:1] == (count,)


def take_rows(value: Any, rows: Rows, count: int) -> Any:
    """``value`` with only ``rows`` of each tensor in it that has ``count`` rows."""

    def take(leaf: Any) -> Any:
        return leaf[rows] if has_rows(leaf, count) else leaf

    return take(value) if value is None or isinstance(value, Tensor) else map_tensors(take, value)


def join_rows(chunks: Sequence[Any], counts: Sequence[int]) -> Any:
    """The inverse of ``take_rows``, for ``chunks`` of ``counts`` rows."""
    columns, nestings = zip(*map(flatten, chunks), strict=True)
    if any(nesting != nestings[0] for nesting in nestings):
        raise ValueError(
            "The model's extras must be nested alike for every batch, but they are not. Return "
            "what belongs to each sample as a tensor with B rows."
        )
    return nestings[0].build(
        torch.cat(leaves) if all(map(has_rows, leaves, counts)) else leaves[0]
        for leaves in zip(*columns, strict=True)
    )
