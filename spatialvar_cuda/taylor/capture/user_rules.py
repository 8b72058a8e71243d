"""Rules that users add: an equivalent of an op, a module class or an autograd Function."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

EQUIVALENTS: dict[Any, Callable[..., Any]] = {}


def register_rule(target: Any, equivalent: Callable[..., Any] | None) -> None:
    """Put ``target`` on the fast path, by saying what it computes in ops that have rules.

    The model itself goes on calling ``target``. Only the derivatives come from ``equivalent``,
    whose values are checked against the model's.

    Args:
        target: An op such as ``torch.ops.mylib.swish``, a subclass of ``torch.autograd.Function``,
            or a subclass of ``torch.nn.Module``.
        equivalent: Takes the arguments of the op, of ``apply``, or of ``forward`` with the module
            first. None removes the rule.
    """
    if isinstance(target, torch._ops.OpOverloadPacket):
        targets = [target, *(getattr(target, name) for name in target.overloads())]
    elif isinstance(target, torch._ops.OpOverload) or _is_class(
        target, nn.Module | torch.autograd.Function
    ):
        targets = [target]
    else:
        raise TypeError(
            "target must be an op from torch.ops, or a subclass of torch.autograd.Function or "
            f"torch.nn.Module, got {target!r}."
        )
    if equivalent is not None and not callable(equivalent):
        raise TypeError(f"equivalent must be a function, got {type(equivalent).__name__}.")
    for key in targets:
        if equivalent is None:
            EQUIVALENTS.pop(key, None)
        else:
            EQUIVALENTS[key] = equivalent


def _is_class(target: Any, bases: Any) -> bool:
    return isinstance(target, type) and issubclass(target, bases)


def substitute_forward(module: nn.Module) -> None:
    """Make a module run its equivalent. The sandbox undoes this."""
    if (equivalent := EQUIVALENTS.get(type(module))) is not None:
        vars(module)["forward"] = functools.partial(equivalent, module)


@contextmanager
def substituted_functions() -> Iterator[None]:
    """Make each registered autograd Function run its equivalent, on this thread."""
    thread = threading.get_ident()

    def redirect(function: type, original: Any, equivalent: Callable[..., Any]) -> Any:
        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            if cls is function and threading.get_ident() == thread:
                return equivalent(*args, **kwargs)
            return original.__get__(None, cls)(*args, **kwargs)

        return classmethod(apply)

    with ExitStack() as stack:
        for target, equivalent in EQUIVALENTS.items():
            if _is_class(target, torch.autograd.Function):
                if "apply" in vars(target):
                    stack.callback(setattr, target, "apply", vars(target)["apply"])
                else:
                    stack.callback(delattr, target, "apply")
                target.apply = redirect(target, inspect.getattr_static(target, "apply"), equivalent)
        yield
