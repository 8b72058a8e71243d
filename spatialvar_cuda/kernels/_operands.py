"""Argument checks of the kernels' entry points."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_leading(name: str, tensor: Tensor, axes: str, hint: str = "") -> None:
    """Check the tensor that sets a call's dtype and device. ``axes`` has a letter for each axis."""
    if not isinstance(tensor, Tensor):
        raise _not_a_tensor(name, tensor)
    if tensor.dim() != len(axes):
        raise ValueError(
            f"{name} must have shape ({', '.join(axes)}), got {tuple(tensor.shape)}.{hint}"
        )
    if not tensor.dtype.is_floating_point:
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}.")


def check_like(
    name: str,
    tensor: Tensor,
    shape: Sequence[int] | None,
    leading: Tensor,
    dtype: torch.dtype | None = None,
) -> None:
    """Check that a further tensor has this shape, and the dtype and device of ``leading``."""
    if not isinstance(tensor, Tensor):
        raise _not_a_tensor(name, tensor)
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}.")
    dtype = dtype or leading.dtype
    if tensor.dtype != dtype:
        raise TypeError(
            f"{name} must have dtype {dtype}, got {tensor.dtype}. Pass {name}.to({dtype})."
        )
    if tensor.device != leading.device:
        raise ValueError(f"{name} must be on {leading.device}, got {tensor.device}.")


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}.")
