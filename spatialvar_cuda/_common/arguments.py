"""Argument checks shared by the distribution, the losses and the metric."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Literal, NoReturn

import torch
from torch import Tensor

from .torch_private import is_traced

Reduction = Literal["mean", "sum", "none"]
_REALS = (torch.float32, torch.float64)


def refuse_mps(name: str, device: torch.device) -> NoReturn:
    raise ValueError(
        f"{name} must be on the CPU or a CUDA GPU, got {device}. Covariances are held in float64, "
        'which Apple\'s MPS lacks. Move the model and the data with .to("cpu").'
    )


def as_real(name: str, value: Tensor, device: torch.device | None = None) -> Tensor:
    """``value`` as float32 or float64 (half precision is widened), checked to be on ``device``."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(value).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the mean's device, {device}, got {value.device}.")
    if value.dtype in _REALS:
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


def as_mean(mean: Tensor) -> Tensor:
    mean = as_real("mean", mean)
    if mean.ndim == 0 or mean.shape[-1] == 0:
        raise ValueError(f"mean must have shape (B, n) with n >= 1, got {tuple(mean.shape)}.")
    return mean


def per_row(name: str, value: Tensor, mean: Tensor, tail: tuple[int, ...]) -> Tensor:
    """``value`` broadcast to ``(*batch, *tail)``, where ``mean`` is ``(*batch, n)``."""
    value = as_real(name, value, mean.device)
    shape = (mean.shape[0], *tail) if mean.ndim == 2 else (*mean.shape[:-1], *tail)
    if value.shape == shape:
        return value
    batch = mean.shape[:-1]
    lead = value.ndim - len(tail)
    sizes = zip(value.shape[:lead][::-1], batch[::-1], strict=False)
    fits = 0 <= lead <= len(batch) and all(size in (1, full) for size, full in sizes)
    if not fits or value.shape[lead:] != tail:
        raise ValueError(
            f"{name} must have shape {shape} for a mean of shape {tuple(mean.shape)}, "
            f"got {tuple(value.shape)}."
        )
    return value.expand(shape)


def per_target(name: str, value: Tensor | float, mean: Tensor, size: int) -> Tensor:
    """A number or a tensor as float64 ``(*batch, size)``."""
    if isinstance(value, Real):
        value = mean.new_full((), float(value), dtype=torch.float64)
    value = as_real(name, value)  # type: ignore[arg-type]
    if value.ndim == 0 or value.shape[-1] == 1:
        value = value.expand(*value.shape[:-1], size)
    return per_row(name, value, mean, (size,)).double()


def read_targets(
    name: str, value: Tensor, mask: Tensor | None, mean: Tensor, output_shape: Sequence[int] | None
) -> Tensor:
    """``value`` as ``(..., n)``, which broadcasts with ``mean``, with NaN where it is unobserved.

    It may come with each sample shaped as ``output_shape``.
    """
    value = as_target(name, value, mean)
    if value.shape != mean.shape:
        *batch, n = mean.shape
        sizes = zip(value.shape[-2::-1], batch[::-1], strict=False)
        shaped = output_shape is not None and value.shape == (*batch, *output_shape)
        if shaped or (n == 1 and value.shape == tuple(batch)):
            value = value.reshape(mean.shape)
        elif value.shape[-1:] != (n,) or not all(a in (1, b) or b == 1 for a, b in sizes):
            raise ValueError(
                f"{name} must have the mean's shape, {tuple(mean.shape)}, got {tuple(value.shape)}."
            )
    return value if mask is None else apply_mask(value, mask)


def check_level(level: float, name: str = "level") -> float:
    if not 0 < level < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.9, got {level!r}.")
    return float(level)


def check_group_size(group_size: int, n: int) -> None:
    if not isinstance(group_size, int) or group_size < 1 or n % group_size:
        raise ValueError(f"group_size must be a divisor of n = {n}, got {group_size!r}.")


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


def check_reduction(reduction: Reduction) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
