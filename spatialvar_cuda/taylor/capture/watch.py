"""Sees each op of a pass before it runs, and stops those that must not."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._common.autograd_graph import autograd_nodes
from ..._common.torch_private import DispatchMode, OpOverload, schema
from ..errors import ModelError
from .interrupts import raise_deferred

_ADVICE = (
    "If a module in train mode is called in a way that skips its hooks, pass the module itself "
    "as the model, or call .eval() on it."
)
# Ops that use nothing of their tensor argument but its shape, and what they fill the result with.
FILLS: dict[str, Any] = {
    **dict.fromkeys(("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("zero", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones_like", "new_ones"), 1),
    **dict.fromkeys(("full_like", "new_full"), "fill_value"),
    "fill": "value",
}
_SILENT = ("_assert", "_linalg_check_errors", "sym_", "is_same_size")


class ForeignWrite(ModelError):
    """An op was about to write to a tensor that the pass did not make."""

    def __init__(self, op: OpOverload, tensor: Tensor) -> None:
        super().__init__(
            f"The model writes to one of its own tensors ({op}) where the write cannot be "
            "redirected. Let it work on a copy in eval mode."
        )
        self.tensor = tensor


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an op's arguments by name, defaults included."""
    return {
        argument.name: args[index]
        if index < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema(op).arguments)
    }


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def map_nested(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([map_nested(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def storage_of(tensor: Tensor) -> Any:
    """The same object for all views of one piece of memory, or None if the tensor has none."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def written(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the op writes to."""
    if not schema(op).is_mutable:
        return []
    named = bind(op, args, kwargs)
    targets = [a.name for a in schema(op).arguments if a.alias_info and a.alias_info.is_write]
    return list(tensors_in([named[name] for name in targets]))


def reveals(op: OpOverload, result: Any) -> bool:
    """Whether the op hands values of its tensors to Python."""
    silent = op.__name__.startswith(_SILENT) or op.namespace in ("prim", "profiler")
    return not silent and next(tensors_in(result), None) is None


class Watch(DispatchMode):
    """Stops an op that draws random numbers, uses batch statistics or writes to the user's memory.

    A subclass overrides ``run`` to see the others.

    Attributes:
        made: The storages that this pass has made.
        steered: Whether values have reached Python, where they may steer the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()
        self.steered = False

    def owns(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is None or storage in self.made

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        raise_deferred()
        _screen(op, args, kwargs)
        for target in written(op, args, kwargs):
            if not self.owns(target):
                raise ForeignWrite(op, target)
        result = self.run(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            if storage_of(result).resizable():  # one from NumPy is not
                self.made.add(storage_of(result))
        elif not op.is_view:
            fresh = set(map(storage_of, tensors_in(result)))
            self.steered |= not fresh and reveals(op, result)
            self.made.update(fresh.difference([None], map(storage_of, tensors_in(args))))
        return result


def _screen(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        named = bind(op, args, kwargs)
        if all(named.get(switch, True) for switch in ("training", "train", "dropout_p")):
            raise ModelError(
                f"The model draws random numbers in eval mode ({op}), so it has no one "
                f"derivative. {_ADVICE}"
            )
    elif "batch_norm" in op.__name__:
        named = bind(op, args, kwargs)
        if named.get("training") and named.get("running_mean") is not None:
            raise ModelError(
                f"The model normalises by batch statistics in eval mode ({op}), which mixes "
                f"samples. {_ADVICE}"
            )


def custom_functions(output: Tensor) -> list[Any]:
    """The nodes that come from a ``torch.autograd.Function``."""
    return [node for node in autograd_nodes(output) if isinstance(node, BackwardCFunction)]


def function_name(node: Any) -> str:
    return type(node).__name__.removesuffix("Backward")
