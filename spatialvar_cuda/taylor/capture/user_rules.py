"""Rules that users add: an equivalent of an op, a module class or an autograd Function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._common.torch_private import OpOverload, OpOverloadPacket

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
    if isinstance(target, OpOverloadPacket):
        targets = [target, *(getattr(target, name) for name in target.overloads())]
    elif isinstance(target, OpOverload) or _is_class(target, nn.Module | torch.autograd.Function):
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
