"""Calls the user's model for the layer, and says what is wrong with what goes in or comes out."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common.arguments import refuse_mps
from .._common.torch_private import backward_pass
from ..taylor import in_eval_mode, tapped

Model = Callable[..., Any]


def check_batch(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"x must be a torch.Tensor, got {type(x).__name__}. Convert it with torch.as_tensor."
        )
    if x.ndim == 0:
        raise ValueError("x must have shape (B, ...), got a scalar.")
    if x.is_mps:
        refuse_mps("x", x.device)


def flatten_rows(what: str, value: Tensor, rows: int, size_name: str, size: int) -> Tensor:
    """``value`` as ``(rows, size)``."""
    shape = value.shape
    if shape == (rows, size):
        return value
    if not shape or shape[0] != rows or math.prod(shape[1:]) != size:
        raise ValueError(
            f"{what} must have shape (B, ...) with {size_name} = {size} numbers per sample, "
            f"got {tuple(shape)} for B = {rows}."
        )
    return value.reshape(rows, size)


def refuse_recomputation(model: Model) -> None:
    """A checkpoint's second run would move the running statistics, and the terms with them."""
    if torch.compiler.is_compiling() or backward_pass() == -1:
        return
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if module.training and getattr(module, "track_running_stats", False):
            raise RuntimeError(
                f"The layer cannot be checkpointed while {name!r} updates running statistics, "
                "since the backward pass would see other terms. Checkpoint inside the model."
            )


def call_model(model: Model, x: Tensor, context: tuple[Any, ...]) -> Any:
    """``model`` on a copy of ``x``, since it may work in place on its input."""
    try:
        return model(x.clone(), *context)
    except RuntimeError as error:
        # A model may convert its input itself, so a mismatch counts only once it has failed.
        weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        if weight is not None and x.device != weight.device and "device" in str(error):
            raise ValueError(
                f"x must be on the model's device, {weight.device}, got {x.device}."
            ) from error
        if weight is not None and x.dtype != weight.dtype and "type" in str(error):
            raise TypeError(
                f"x must have the model's dtype, {weight.dtype}, got {x.dtype}."
            ) from error
        raise


def call_and_capture(
    model: Model, proxy: Model | None, at: str, x: Tensor, context: tuple[Any, ...]
) -> tuple[Any, Tensor]:
    """The output of ``model``, and that of submodule ``at``, which is the proxy's if any."""
    if proxy is None:
        return tapped(model, at, lambda: call_model(model, x, context))
    output, proxy = call_model(model, x, context), in_eval_mode(proxy)
    return output, tapped(proxy, at, lambda: call_model(proxy, x, context))[1]
