"""The jet activation in Triton, with grids and tiles. Importing this imports Triton."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from .. import _tiles
from .._tiles import ceil_div
from .._triton_launch import launch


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
    launch(
        jet_kernel,
        (groups * ceil_div(size, tile.step),),
        tile,
        first.device,
        *(out_first, out_second, d1, d2, first, second, pairs, m, count, size),
    )
