"""Reads the output of the submodule that ``at`` names, during one call on one thread."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.torch_private import forward_hooks
from .stand_ins import Model, unwrap


class Tap:
    """A forward hook that does nothing on any other thread."""

    def __init__(self, at: str, swap: Callable[[Tensor], Tensor] | None) -> None:
        self.at, self.swap = at, swap
        self.point: Tensor | None = None
        self.thread = threading.local()
        self.thread.is_mine = True

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if not hasattr(self.thread, "is_mine"):
            return None
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(f"at={self.at!r} must return one floating-point tensor, got {found}.")
        if self.point is not None:
            raise ValueError(
                f"at={self.at!r} must run once per call of the model, but it ran again."
            )
        if self.swap is None:
            self.point = output.clone()
            return None
        self.point = self.swap(output)
        return self.point.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another thread may copy or save the model while this is on it. The copy does nothing."""
        return Tap, (self.at, None), {"thread": None}


def tapped(
    model: Model, at: str, call: Callable[[], Any], swap: Callable[[Tensor], Tensor] | None = None
) -> tuple[Any, Tensor]:
    """What ``call``, which runs ``model``, returns, and a copy of the output of submodule ``at``.

    With ``swap``, the point is ``swap(output)`` and the model goes on with a copy of that.
    """
    # The hook must be in place before ``call`` is compiled.
    compiling = torch.compiler.is_compiling()
    run = torch.compiler.disable(_tapped, recursive=False) if compiling else _tapped
    return run(model, at, call, swap)


def _tapped(
    model: Model, at: str, call: Callable[[], Any], swap: Callable[[Tensor], Tensor] | None
) -> tuple[Any, Tensor]:
    hooks, tap = forward_hooks(_find(model, at)), Tap(at, swap)
    key = id(tap)
    try:
        hooks[key] = tap
        output = call()
    finally:
        del tap.thread.is_mine
        hooks.pop(key, None)
    if tap.point is None:
        raise ValueError(f"at={at!r} must run once per call of the model, but it did not run.")
    return output, tap.point


def _find(model: Model, at: str) -> nn.Module:
    inner = unwrap(model)
    owner = getattr(inner, "__self__", inner)
    if not isinstance(owner, nn.Module):
        raise TypeError(f"at={at!r} names a submodule, so model must be a torch.nn.Module.")
    try:
        return owner.get_submodule(at)
    except AttributeError as error:
        raise ValueError(f"at={at!r} must name a submodule of the model: {error}.") from None
