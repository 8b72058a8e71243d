"""Argument checks shared by the distribution, the losses and the metric."""

import math
from typing import Literal

import torch
from torch import Tensor

from .kernels._gaussian_faults import is_traced

Reduction = Literal["mean", "sum", "none"]


def as_real(name: str, value: Tensor, device: torch.device | None = None) -> Tensor:
    """``value`` as float32 or float64 (half precision is widened), checked to be on ``device``."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(value).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the mean's device, {device}, got {value.device}.")
    if value.dtype is torch.float32 or value.dtype is torch.float64:
        return value
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}.")
    return value.float()


def as_target(name: str, value: Tensor, mean: Tensor) -> Tensor:
    """``value``, checked to share the dtype and the device of ``mean``."""
    value = as_real(name, value, mean.device)
    if value.dtype is not mean.dtype:
        raise TypeError(
            f"{name} must have the mean's dtype, {mean.dtype}, got {value.dtype}. "
            f"Pass {name}.to({mean.dtype})."
        )
    return value


def apply_mask(target: Tensor, mask: Tensor | None) -> Tensor:
    """``target`` ``(..., n)`` with NaN wherever ``mask`` is False.

    ``mask`` has one flag per target, or one per group of consecutive targets.
    """
    if mask is None:
        return target
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor, True where observed, got {found}.")
    if mask.device != target.device:
        raise ValueError(f"mask must be on the mean's device, {target.device}, got {mask.device}.")
    *rows, n = target.shape
    groups = math.prod(mask.shape[len(rows) :])
    if list(mask.shape[: len(rows)]) != rows or groups == 0 or n % groups:
        raise ValueError(
            f"mask must have the target's shape, {tuple(target.shape)}, or one flag per group of "
            f"consecutive targets, got {tuple(mask.shape)}."
        )
    grouped = target.reshape(*rows, groups, n // groups)
    return torch.where(mask.reshape(*rows, groups, 1), grouped, math.nan).reshape(target.shape)


def reads_values(tensor: Tensor, validate_args: bool | None) -> bool:
    """Whether to check values here and now. By default only where that costs no device sync."""
    return (tensor.is_cpu if validate_args is None else validate_args) and not is_traced()


def reduce_rows(values: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    """Reduce one value per row, which is 0 for a row of ``target`` with nothing observed."""
    if reduction == "none":
        return values
    if reduction == "sum":
        return values.sum()
    if reduction == "mean":
        return values.sum() / (target == target).any(-1).sum().clamp(min=1)
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
