"""Registers kernels with ``torch.library``, and keeps the dispatcher off the eager path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._common.torch_private import exporting, in_forward_mode, in_transform, is_virtual, recording

_LIBRARY = torch.library.Library("spatialvar", "FRAGMENT")
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str})


def tracing(*args: object) -> bool:
    """Whether something is recording or faking this call, so that no pointer may be taken."""
    if is_compiling() or recording():
        return True
    for arg in args:  # noqa: SIM110 (a generator costs more than the checks)
        if type(arg) not in _PLAIN and isinstance(arg, Tensor):
            return True
    return False


def transforming() -> bool:
    """Whether ``torch.func`` or forward-mode autodiff is active. Only the twins serve those."""
    return in_transform() or in_forward_mode()


def needs_twin() -> bool:
    """As :func:`transforming`, or a program is being exported, to run without this package."""
    return transforming() or exporting()


def backward_needs_twin(grad: Tensor) -> bool:
    """Whether this backward pass is being differentiated or batched, or ``grad`` has no memory."""
    return torch.is_grad_enabled() or transforming() or (not is_compiling() and is_virtual(grad))


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd must record a call on these tensors."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def define_op(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    check: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Register ``run`` as ``torch.ops.spatialvar.<name>`` and return a function that calls it.

    That function takes positional arguments, and goes through the dispatcher only while
    something is tracing. ``run`` returns fresh contiguous tensors and picks its backend itself,
    so that a traced graph does not depend on the machine that traced it.

    A ``run`` that trusts its arguments comes with a ``check`` of them. The dispatcher runs that
    first; whoever calls the returned function has done so already.
    """

    def checked(*args: Any) -> Any:
        if check is not None:
            check(*args)
        return run(*args)

    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, checked, "CompositeExplicitAutograd")
    torch.library.register_fake(f"spatialvar::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.spatialvar, name).default

    def call(*args: Any) -> Any:
        return op(*args) if tracing(*args) else run(*args)

    return call
