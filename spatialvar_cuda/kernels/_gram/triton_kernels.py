"""The Gram kernels in Triton, with grids and tiles. Importing this imports Triton."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _tiles
from .._tiles import ceil_div
from .._triton_launch import launch, span_of, strided


@triton.jit
def _add_dots(
    total, rows, stride_i, stride_k, i, j, n, begin, end, ONE: tl.constexpr, STEP: tl.constexpr
):
    """``total`` plus the float64 dot products of rows ``i`` with rows ``j`` over [begin, end)."""
    for k0 in range(begin, end, STEP):
        k = k0 + tl.arange(0, STEP)
        at = rows + k.to(tl.int64)[None, :] * stride_k
        inside = (k < end)[None, :]
        x = tl.load(at + i[:, None] * stride_i, (i < n)[:, None] & inside, 0.0).to(tl.float64)
        if ONE:
            y = x
        else:
            y = tl.load(at + j[:, None] * stride_i, (j < n)[:, None] & inside, 0.0).to(tl.float64)
        total = tl.dot(x, tl.trans(y), total, input_precision="ieee", out_dtype=tl.float64)
    return total


# One program owns one ROWS x ROWS tile of one sample's output, over one slice of the columns of Y.
# Writes (slices, B, n, n). With X, it scales by k2, and slice 0 adds k1 X X^T + k3. ONE says that
# a single tile holds all rows, which are then read once.
@triton.jit(do_not_specialize=["batch", "n"])
def gram_kernel(
    out, y, y_b, y_i, y_k, y_length, span,
    x, x_b, x_i, x_k, x_length, k1, k1_b, k2, k2_b, k3, k3_b, k3_i, k3_k,
    batch, n, ONE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(n, ROWS)
    b = program // tiles // tiles
    i = program // tiles % tiles * ROWS + tl.arange(0, ROWS)
    j = program % tiles * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(1)
    inside = (i < n)[:, None] & (j < n)[None, :]
    zeros = tl.zeros((ROWS, ROWS), tl.float64)
    end = tl.minimum(y_length, (part + 1) * span)
    total = _add_dots(zeros, y + b * y_b, y_i, y_k, i, j, n, part * span, end, ONE, STEP)
    if x is not None:
        total *= tl.load(k2 + b * k2_b).to(tl.float64)
        if part == 0:
            slope = _add_dots(zeros, x + b * x_b, x_i, x_k, i, j, n, 0, x_length, ONE, 16)
            total += slope * tl.load(k1 + b * k1_b).to(tl.float64)
            offset = tl.load(k3 + b * k3_b + i[:, None] * k3_i + j[None, :] * k3_k, inside, 0.0)
            total += offset.to(tl.float64)
    at = ((part.to(tl.int64) * batch + b) * n + i[:, None]) * n + j[None, :]
    tl.store(out + at, total.to(out.dtype.element_ty), inside)


# One program owns ROWS x STEP entries of D = (grad + grad^T) X for one sample; X is contiguous.
# Writes scale * D if `grad_rows` is given, and its own share of <D, X> / 2 if `shares` is.
@triton.jit(do_not_specialize=["n"])
def gram_backward_kernel(
    grad_rows, shares, grad, grad_b, grad_i, grad_k, rows, length, scale, scale_b,
    n, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    tiles, strips = tl.cdiv(n, ROWS), tl.cdiv(length, STEP)
    b = program // tiles // strips
    k = program // tiles % strips * STEP + tl.arange(0, STEP)
    i = program % tiles * ROWS + tl.arange(0, ROWS)
    grad += b * grad_b
    pulled = tl.zeros((ROWS, STEP), rows.dtype.element_ty)
    for j0 in range(0, n, 16):
        j = j0 + tl.arange(0, 16).to(tl.int64)
        square = (i < n)[:, None] & (j < n)[None, :]
        symmetric = tl.load(grad + i[:, None] * grad_i + j[None, :] * grad_k, square, 0.0)
        symmetric += tl.load(grad + i[:, None] * grad_k + j[None, :] * grad_i, square, 0.0)
        strip = (j < n)[:, None] & (k < length)[None, :]
        values = tl.load(rows + (b * n + j[:, None]) * length + k[None, :], strip, 0.0)
        pulled = tl.dot(symmetric, values, pulled, input_precision="ieee", out_dtype=pulled.dtype)
    at = (b * n + i[:, None]) * length + k[None, :]
    inside = (i < n)[:, None] & (k < length)[None, :]
    if shares is not None:
        overlap = tl.where(inside, pulled * tl.load(rows + at, inside, 0.0), 0.0)
        tl.store(shares + program, tl.sum(overlap) / 2)
    if scale is not None:
        pulled *= tl.load(scale + b * scale_b)
    if grad_rows is not None:
        tl.store(grad_rows + at, pulled, inside)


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
    launch(
        gram_kernel,
        (programs, slices),
        tile,
        y.device,
        *(parts, y, *y.stride(), length, span_of(length, slices, tile)),
        *(*strided(x, 3), 0 if x is None else x.shape[2]),
        *(*strided(k1, 1), *strided(k2, 1), *strided(k3, 3), batch, n),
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
    launch(
        gram_backward_kernel,
        (batch * per_sample,),
        tile,
        rows.device,
        *(grad_rows, shares, *strided(grad, 3), rows, length, *strided(scale, 1), n),
    )
    if shares is not None:
        torch.sum(shares, 1, out=grad_scale)
