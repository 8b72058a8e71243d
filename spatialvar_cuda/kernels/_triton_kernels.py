"""The Triton kernels. ``_triton_launch`` gives them their grids and tiles.

Masked lanes load 0, no kernel uses atomics, and so reruns agree bit for bit. Strides are named
after their tensor and axis: ``b`` the sample, ``i`` the row, ``k`` the column.
"""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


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


# One program owns STEP columns of ROWS lanes: first-order lanes for the first programs of each
# strip of columns, second-order lanes for the rest. All tensors are contiguous.
@triton.jit(do_not_specialize=["m", "count"])
def jet_kernel(
    out_first, out_second, d1, d2, first, second, pairs, m, count, size,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    first_groups = tl.cdiv(m, ROWS)
    groups = first_groups + tl.cdiv(count, ROWS)
    group = program % groups
    r = (program // groups * STEP + tl.arange(0, STEP))[None, :]
    slope = tl.load(d1 + r, r < size, 0.0)
    lane = tl.where(group < first_groups, group, group - first_groups) * ROWS
    lane = lane + tl.arange(0, ROWS)[:, None]
    at = lane * size + r
    if group < first_groups:
        inside = (lane < m) & (r < size)
        tl.store(out_first + at, slope * tl.load(first + at, inside, 0.0), inside)
    else:
        inside = (lane < count) & (r < size)
        total = tl.zeros((ROWS, STEP), slope.dtype)
        if second is not None:
            total = slope * tl.load(second + at, inside, 0.0)
        if d2 is not None:
            a = tl.load(pairs + lane, lane < count, 0)
            c = tl.load(pairs + count + lane, lane < count, 0)
            x = tl.load(first + a * size + r, inside & (a >= 0) & (a < m), float("nan"))
            y = tl.load(first + c * size + r, inside & (c >= 0) & (c < m), float("nan"))
            total += tl.load(d2 + r, r < size, 0.0) * x * y
        tl.store(out_second + at, total, inside)
