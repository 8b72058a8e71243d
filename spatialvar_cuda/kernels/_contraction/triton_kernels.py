"""The contraction in Triton, with grids and tiles. Importing this imports Triton."""
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _tiles
from .._tiles import ceil_div
from .._triton_launch import launch, span_of, strided


@triton.jit
def _load_rows(base, stride_i, stride_k, i, count, u, end):
    at = base + i[:, None] * stride_i + u.to(tl.int64)[None, :] * stride_k
    return tl.load(at, (i < count)[:, None] & (u < end)[None, :], 0.0)


# One program owns SIDE x SIDE pairs (a, c), for ROWS outputs of one sample, over one slice of the
# units. Writes (slices, B, n, P). It reads 2 SIDE tangents, makes their SIDE^2 products on chip
# and feeds them to the matrix unit. "tf32x3" splits each float32 in two, which keeps its accuracy.
@triton.jit(do_not_specialize=["batch", "n", "m"])
def contraction_kernel(
    out, cotangents, cotangents_i, cotangents_b, cotangents_k, weight, weight_b, weight_k,
    left, left_i, left_b, left_k, right, right_i, right_b, right_k, batch, n, m, units, span,
    PRECISION: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    squares, groups = tl.cdiv(m, SIDE), tl.cdiv(n, ROWS)
    triangle = squares * (squares + 1) // 2
    # Squares are taken along wrapped diagonals, which meets each unordered pair once.
    p = program % triangle % squares
    q = (p + program % triangle // squares) % squares
    a0, c0 = tl.minimum(p, q) * SIDE, tl.maximum(p, q) * SIDE
    a, c = a0 + tl.arange(0, SIDE), c0 + tl.arange(0, SIDE)
    i = program // triangle % groups * ROWS + tl.arange(0, ROWS)
    b = program // triangle // groups
    part = tl.program_id(1)
    end = tl.minimum(units, (part + 1) * span)

    total = tl.zeros((SIDE * SIDE, ROWS), out.dtype.element_ty)
    for u0 in range(part * span, end, STEP):
        u = u0 + tl.arange(0, STEP)
        scaled = _load_rows(cotangents + b * cotangents_b, cotangents_i, cotangents_k, i, n, u, end)
        if weight is not None:
            scaled *= tl.load(weight + b * weight_b + u.to(tl.int64) * weight_k, u < end, 0.0)[None]
        left_a = _load_rows(left + b * left_b, left_i, left_k, a, m, u, end)[:, None, :]
        left_c = _load_rows(left + b * left_b, left_i, left_k, c, m, u, end)[None, :, :]
        if right is not None:
            right_a = _load_rows(right + b * right_b, right_i, right_k, a, m, u, end)[:, None, :]
            right_c = _load_rows(right + b * right_b, right_i, right_k, c, m, u, end)[None, :, :]
            products = (left_a * right_c + left_c * right_a) * 0.5
        else:
            products = left_a * left_c
        flat = tl.reshape(products, (SIDE * SIDE, STEP))
        total = tl.dot(
            flat, tl.trans(scaled), total, input_precision=PRECISION, out_dtype=total.dtype
        )

    row = a0 + tl.arange(0, SIDE * SIDE) // SIDE
    column = c0 + tl.arange(0, SIDE * SIDE) % SIDE
    pair = row * (2 * m - row - 1) // 2 + column
    pairs = m.to(tl.int64) * (m + 1) // 2
    at = ((part.to(tl.int64) * batch + b) * n + i[None, :]) * pairs + pair[:, None]
    tl.store(out + at, total, ((row <= column) & (column < m))[:, None] & (i < n)[None, :])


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
    launch(
        contraction_kernel,
        (batch * ceil_div(n, tile.rows) * squares * (squares + 1) // 2, slices),
        tile,
        out.device,
        *(out, *strided(cotangents, 3), *strided(weight, 2), *strided(left, 3)),
        *(*strided(right, 3), batch, n, m, units, span_of(units, slices, tile)),
        PRECISION="tf32x3" if single else "ieee",
        SIDE=_tiles.PAIR_SIDE,
    )
