"""Every use of a private part of torch.

Functions are looked up when they are called, so one that a release drops cannot break the import.
Where there is a public or a slower route, it is taken then.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

__all__ = ["OpOverload", "OpOverloadPacket", "pytree"]

# What is watching this thread


def recording() -> bool:
    """Whether a dispatch mode or ``jit.trace`` may be watching the ops."""
    try:
        return bool(_C._len_torch_dispatch_stack() or _C._get_tracing_state())
    except AttributeError:
        return True


def exporting() -> bool:
    """Like ``is_exporting``, which in torch 2.11 is also true under ``torch.compile``."""
    try:
        return torch.compiler._is_exporting_flag
    except AttributeError:
        return torch.compiler.is_exporting()


def in_transform() -> bool:
    """Whether a transform of ``torch.func`` is active."""
    try:
        return _C._are_functorch_transforms_active()
    except AttributeError:  # a kernel then fails on a tensor that has no memory
        return False


def is_traced() -> bool:
    """Whether tensors may have no values to read: under a compiler or ``torch.func``."""
    return torch.compiler.is_compiling() or in_transform()


def in_forward_mode() -> bool:
    """Whether forward-mode autodiff may be active."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_virtual(grad: Tensor) -> bool:
    """Whether a gradient may have no plain memory behind it: a batch, or a lazy zero."""
    try:
        return _C._functorch.is_legacy_batchedtensor(grad) or grad._is_zerotensor()
    except AttributeError:
        return True


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its wrapper, which takes 5 µs and serves only ``torch.func``."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Ops


def schema(op: OpOverload) -> Any:
    """The op's ``arguments``, ``returns``, ``overload_name`` and ``is_mutable``."""
    return op._schema


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """``torch.einsum`` without its Python wrapper."""
    return getattr(torch, "_VF", torch).einsum(equation, operands)


def safe_softmax(x: Tensor, axis: int) -> Tensor:
    """Gives zeros for a row that is all masked."""
    return torch.ops.aten._safe_softmax.default(x, axis)


def exact_convolution(
    images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any
) -> Tensor:
    """``torch.convolution``, which lets cuDNN round to TF32, in full precision."""
    if not images.is_cuda:
        return torch.convolution(images, weight, bias, *geometry)
    cudnn = (False, torch.are_deterministic_algorithms_enabled(), True, False)
    return torch._convolution(images, weight, bias, *geometry, *cudnn)


def below_autograd() -> Any:
    """A context that skips the bookkeeping of views and in-place ops."""
    return getattr(_C, "_AutoDispatchBelowADInplaceOrView", torch.no_grad)()
