"""Starts a Triton kernel on a grid, with a tile from ``_tiles``.

In every kernel masked lanes load 0 and nothing uses atomics, so reruns agree bit for bit. Strides
are named after their tensor and axis: ``b`` the sample, ``i`` the row, ``k`` the column.
"""

from typing import Any

import torch
from torch import Tensor

from ._tiles import Tile, ceil_div


def strided(tensor: Tensor | None, axes: int) -> tuple[Any, ...]:
    return (None, *(0,) * axes) if tensor is None else (tensor, *tensor.stride())


def span_of(length: int, slices: int, tile: Tile) -> int:
    """The length of a slice: whole steps, which also keeps its loads aligned."""
    return ceil_div(length, slices * tile.step) * tile.step


def launch(
    kernel: Any, grid: tuple[int, ...], tile: Tile, device: torch.device, *args: Any, **flags: Any
) -> None:
    sizes = {"ROWS": tile.rows, "STEP": tile.step}
    schedule = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    fused = {"enable_fp_fusion": True}  # Triton 3.10 stops making multiply-adds unless asked
    _start(kernel, grid, device, args, flags | sizes | schedule | fused)


def _start(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[grid](*args, **options)
