"""Watches the ops of a forward pass, and refuses those that no strategy can differentiate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import ModelError

_ADVICE = (
    "If a module in train mode is called in a way that skips its hooks, pass the module itself "
    "as the model, or call .eval() on it."
)


def bind(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an op's arguments by name, defaults included."""
    return {
        argument.name: args[index]
        if index < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(op._schema.arguments)
    }


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def storage_of(tensor: Tensor) -> int:
    """The same number for all views of one piece of memory."""
    return tensor.untyped_storage()._cdata


class Watch(TorchDispatchMode):
    """Stops an op that draws random numbers or uses batch statistics, before it has any effect."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0  # of all results
        self.work = 0  # multiply-adds, roughly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports TorchDynamo, which takes seconds

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.screen(op, args, kwargs or {})
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.bytes += sum(out.numel() * out.element_size() for out in tensors_in(result))
            if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
                self.work += result.numel() * args[-1].shape[-2]
            elif op is torch.ops.aten.convolution.default:
                self.work += result.numel() * args[1].shape[1:].numel()
        return result

    def screen(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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
    """The nodes of ``output``'s autograd graph that come from a ``torch.autograd.Function``."""
    found: list[Any] = []
    seen, stack = set(), [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if isinstance(node, BackwardCFunction):
                found.append(node)
            stack.extend(child for child, _ in node.next_functions)
    return found


def function_name(node: Any) -> str:
    return type(node).__name__.removesuffix("Backward")
