"""The registered ops behind the Gram matrices and the assembly. They record no gradient.

Rows are ``(B, n, ...)`` and count as flattened to ``(B, n, K)``. A small call's time is mostly
this file's, which is why it avoids views and passes sizes one by one.
"""

import torch
from torch import Tensor

from .._backend import Backend, choose_backend
from .._native import SUFFIX, address, launch
from .._operands import check_like
from .._ops import define_op
from . import twin

CUDA_ROWS = 56  # its float64 sums and staged columns take 40 KB; every GPU gives a block 48
CPU_ROWS = 512  # bounds each thread's float64 sums at 2 MB
_TOO_MANY_ROWS = f"the kernel takes n up to {CPU_ROWS} on the CPU and {CUDA_ROWS} on CUDA"


def _choose(backend: str, rows: Tensor, n: int, length: int) -> Backend:
    on_cpu = rows.is_cpu
    return choose_backend(
        "gram",
        backend,
        rows.device,
        rows.dtype,
        beyond_native=_TOO_MANY_ROWS if n > (CPU_ROWS if on_cpu else CUDA_ROWS) else None,
        large=not on_cpu and (length >= 1024 or (n >= 16 and length >= 128)),
    ).name


def _layout(rows: Tensor) -> tuple[Tensor, int, int, int, tuple[int, ...]]:
    """``rows`` or a copy of it, then ``B``, ``n``, ``K`` and the strides of those axes."""
    shape = rows.shape
    if len(shape) == 3:
        return rows, shape[0], shape[1], shape[2], rows.stride()
    if len(shape) == 4 and rows.is_contiguous():
        batch, n, height, width = shape
        length = height * width
        return rows, batch, n, length, (n * length, length, 1)
    return _layout(rows.flatten(2))


def _empty_gram(rows: Tensor, wide: bool, backend: str) -> Tensor:
    batch, n = rows.shape[:2]
    return rows.new_empty(batch, n, n, dtype=torch.float64 if wide else rows.dtype)


def _gram(rows: Tensor, wide: bool, backend: str) -> Tensor:
    rows, batch, n, length, strides = _layout(rows)
    chosen = _choose(backend, rows, n, length)
    if chosen == "torch" or not (batch and n and length):
        return twin.gram(rows).to(torch.float64 if wide else rows.dtype)
    out = rows.new_empty(batch, n, n, dtype=torch.float64) if wide else rows.new_empty(batch, n, n)
    if chosen == "triton":
        from .triton_kernels import launch_gram

        launch_gram(out, rows.flatten(2))
    else:
        kernel = "gram_" + SUFFIX[rows.dtype]
        launch(kernel, rows.device, address(rows), *strides, length, out.data_ptr(), wide, batch, n)
    return out


def _check_assembly(x: Tensor, y: Tensor, k1: Tensor, k2: Tensor, k3: Tensor, backend: str) -> None:
    batch, n = x.shape[:2]
    check_like("y", y, (batch, n, *y.shape[2:]), x)
    check_like("k1", k1, (batch,), x)
    check_like("k2", k2, (batch,), x)
    check_like("k3", k3, (batch, n, n), x)


def _assembly(x: Tensor, y: Tensor, k1: Tensor, k2: Tensor, k3: Tensor, backend: str) -> Tensor:
    x, batch, n, x_length, x_strides = _layout(x)
    y, _, _, y_length, y_strides = _layout(y)
    chosen = _choose(backend, x, n, y_length)
    if chosen == "torch" or not (batch and n and x_length and y_length):
        return twin.assembly(x, y, k1, k2, k3).contiguous()
    out = x.new_empty(batch, n, n)
    if chosen == "triton":
        from .triton_kernels import launch_gram

        launch_gram(out, y.flatten(2), (x.flatten(2), k1, k2, k3))
    else:
        launch(
            "assembly_" + SUFFIX[x.dtype],
            x.device,
            *(address(x), *x_strides, x_length, address(k1), *k1.stride()),
            *(address(y), *y_strides, y_length, address(k2), *k2.stride()),
            *(address(k3), *k3.stride(), out.data_ptr(), batch, n),
        )
    return out


def _check_backward(grad: Tensor, rows: Tensor, scale: Tensor | None, *_: object) -> None:
    batch, n = rows.shape[:2]
    check_like("grad", grad, (batch, n, n), rows)
    if scale is not None:
        check_like("scale", scale, (batch,), rows)


def _empty_backward(
    grad: Tensor, rows: Tensor, scale: Tensor | None, for_rows: bool, for_scale: bool, backend: str
) -> list[Tensor]:
    shapes = [rows.shape] * for_rows + [rows.shape[:1]] * for_scale
    return [rows.new_empty(shape) for shape in shapes]


def _gram_backward(
    grad: Tensor, rows: Tensor, scale: Tensor | None, for_rows: bool, for_scale: bool, backend: str
) -> list[Tensor]:
    """The gradient of ``rows`` if it is wanted, then that of ``scale`` if it is."""
    rows, batch, n, length, _ = _layout(contiguous := rows.contiguous())
    chosen = _choose(backend, rows, n, length)
    if chosen == "torch" or not (batch and n and length):
        twin_rows, twin_scale = twin.gram_backward(grad, contiguous, scale)
        return [twin_rows.contiguous()] * for_rows + [twin_scale] * for_scale
    grad_rows = rows.new_empty(*contiguous.shape) if for_rows else None
    grad_scale = rows.new_empty(batch) if for_scale else None
    if chosen == "triton":
        from .triton_kernels import launch_gram_backward

        launch_gram_backward(grad, rows.flatten(2), scale, grad_rows, grad_scale)
    else:
        launch(
            "gram_backward_" + SUFFIX[rows.dtype],
            rows.device,
            *(address(grad), *grad.stride(), address(rows), length),
            *((0, 0) if scale is None else (address(scale), *scale.stride())),
            0 if grad_rows is None else grad_rows.data_ptr(),
            0 if grad_scale is None else grad_scale.data_ptr(),
            batch,
            n,
        )
    return [found for found in (grad_rows, grad_scale) if found is not None]


gram = define_op("gram(Tensor rows, bool wide, str backend) -> Tensor", _gram, _empty_gram)
assembly = define_op(
    "assembly(Tensor x, Tensor y, Tensor k1, Tensor k2, Tensor k3, str backend) -> Tensor",
    _assembly,
    lambda x, *_: _empty_gram(x, False, "auto"),
    _check_assembly,
)
gram_backward = define_op(
    "gram_backward(Tensor grad, Tensor rows, Tensor? scale, bool for_rows, bool for_scale,"
    " str backend) -> Tensor[]",
    _gram_backward,
    _empty_backward,
    _check_backward,
)
