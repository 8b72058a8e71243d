"""Grids and tiles for the Triton kernels. Importing this imports Triton."""

from typing import Any

import torch
from torch import Tensor

from . import _tiles, _triton_kernels
from ._tiles import Tile, ceil_div


def launch_gram(
    out: Tensor, y: Tensor, rest: tuple[Tensor, Tensor, Tensor, Tensor] | None = None
) -> None:
    """Fill ``out`` with ``y yᵀ``, or given ``rest = (x, k1, k2, k3)`` with the assembly."""
    x, k1, k2, k3 = rest or (None,) * 4
    batch, n, length = y.shape
    tile = _tiles.pick(_tiles.GRAM, n)
    programs = batch * ceil_div(n, tile.rows) ** 2
    slices = _tiles.slices(programs, length, 1024, y.device)
    parts = out if slices == 1 else out.new_empty((slices, *out.shape), dtype=torch.float64)
    _launch(
        _triton_kernels.gram_kernel,
        (programs, slices),
        tile,
        y.device,
        *(parts, y, *y.stride(), length, _span(length, slices, tile)),
        *(*_strided(x, 3), 0 if x is None else x.shape[2]),
        *(*_strided(k1, 1), *_strided(k2, 1), *_strided(k3, 3), batch, n),
        ONE=n <= tile.rows,
    )
    if slices > 1:
        out.copy_(parts.sum(0))


def launch_gram_backward(
    grad: Tensor,
    rows: Tensor,
    scale: Tensor | None,
    grad_rows: Tensor | None,
    grad_scale: Tensor | None,
) -> None:
    batch, n, length = rows.shape
    tile = _tiles.pick(_tiles.GRAM_BACKWARD, n)
    per_sample = ceil_div(n, tile.rows) * ceil_div(length, tile.step)
    shares = None if grad_scale is None else rows.new_empty((batch, per_sample))
    _launch(
        _triton_kernels.gram_backward_kernel,
        (batch * per_sample,),
        tile,
        rows.device,
        *(grad_rows, shares, *_strided(grad, 3), rows, length, *_strided(scale, 1), n),
    )
    if shares is not None:
        torch.sum(shares, 1, out=grad_scale)


def launch_contraction(
    cotangents: Tensor,
    weight: Tensor | None,
    left: Tensor,
    right: Tensor | None,
    out: Tensor,
    slices: int,
) -> None:
    (n, batch, units), m = cotangents.shape, left.shape[0]
    single = out.dtype == torch.float32
    tile = _tiles.pick(_tiles.CONTRACTION if single else _tiles.CONTRACTION_FLOAT64, n)
    squares = ceil_div(m, _tiles.PAIR_SIDE)
    _launch(
        _triton_kernels.contraction_kernel,
        (batch * ceil_div(n, tile.rows) * squares * (squares + 1) // 2, slices),
        tile,
        out.device,
        *(out, *_strided(cotangents, 3), *_strided(weight, 2), *_strided(left, 3)),
        *(*_strided(right, 3), batch, n, m, units, _span(units, slices, tile)),
        PRECISION="tf32x3" if single else "ieee",
        SIDE=_tiles.PAIR_SIDE,
    )


def launch_jet(
    d1: Tensor,
    d2: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    pairs: Tensor,
    out_first: Tensor,
    out_second: Tensor,
) -> None:
    (m, size), count = first.shape, pairs.shape[1]
    tile = _tiles.pick(_tiles.JET, m)
    groups = ceil_div(m, tile.rows) + ceil_div(count, tile.rows)
    _launch(
        _triton_kernels.jet_kernel,
        (groups * ceil_div(size, tile.step),),
        tile,
        first.device,
        *(out_first, out_second, d1, d2, first, second, pairs, m, count, size),
    )


def _strided(tensor: Tensor | None, axes: int) -> tuple[Any, ...]:
    return (None, *(0,) * axes) if tensor is None else (tensor, *tensor.stride())


def _span(length: int, slices: int, tile: Tile) -> int:
    """The length of a slice: whole steps, which also keeps its loads aligned."""
    return ceil_div(length, slices * tile.step) * tile.step


def _launch(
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
