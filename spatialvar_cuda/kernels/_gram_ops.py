"""The registered ops behind the Gram matrices and the assembly. They record no gradient."""

import torch
from torch import Tensor

from . import _native, _twins
from ._backend import Backend, choose_backend
from ._operands import strided
from ._ops import define_op

CUDA_ROWS = 56  # the most whose float64 sums and staged columns fit 48 KB of shared memory
CPU_ROWS = 512  # past this the sums leave L2, and a BLAS product is faster
_TOO_MANY_ROWS = f"the kernel takes n up to {CPU_ROWS} on the CPU and {CUDA_ROWS} on CUDA"


def _choose(backend: str, device: torch.device, dtype: torch.dtype, n: int, length: int) -> Backend:
    on_cpu = device.type == "cpu"
    return choose_backend(
        "gram",
        backend,
        device,
        dtype,
        beyond_native=_TOO_MANY_ROWS if n > (CPU_ROWS if on_cpu else CUDA_ROWS) else None,
        large=not on_cpu and (length >= 1024 or (n >= 16 and length >= 128)),
    ).name


def _empty_gram(rows: Tensor, wide: bool, backend: str) -> Tensor:
    batch, n, _ = rows.shape
    return rows.new_empty((batch, n, n), dtype=torch.float64 if wide else rows.dtype)


def _gram(rows: Tensor, wide: bool, backend: str) -> Tensor:
    dtype, device = rows.dtype, rows.device
    batch, n, length = shape = rows.shape
    chosen = _choose(backend, device, dtype, n, length)
    if chosen == "torch" or not (batch and n and length):
        return _twins.gram(rows).to(torch.float64 if wide else dtype)
    out = rows.new_empty((batch, n, n), dtype=torch.float64 if wide else dtype)
    if chosen == "triton":
        from ._triton_launch import launch_gram

        launch_gram(out, rows)
    else:
        operand = strided("rows", rows, shape, dtype, device)
        kernel = "gram_" + _native.SUFFIX[dtype]
        _native.launch(kernel, device, *operand, length, out.data_ptr(), wide, batch, n)
    return out


def _empty_assembly(x: Tensor, *_: object) -> Tensor:
    return _empty_gram(x, False, "auto")


def _assembly(x: Tensor, y: Tensor, k1: Tensor, k2: Tensor, k3: Tensor, backend: str) -> Tensor:
    dtype, device = x.dtype, x.device
    (batch, n, x_length), y_length = x.shape, y.shape[2]
    chosen = _choose(backend, device, dtype, n, y_length)
    if chosen == "torch" or not (batch and n and x_length and y_length):
        return _twins.assembly(x, y, k1, k2, k3).contiguous()
    out = x.new_empty((batch, n, n))
    if chosen == "triton":
        from ._triton_launch import launch_gram

        launch_gram(out, y, (x, k1, k2, k3))
    else:
        _native.launch(
            "assembly_" + _native.SUFFIX[dtype],
            device,
            *strided("jacobian", x, (batch, n, x_length), dtype, device),
            x_length,
            *strided("k1", k1, (batch,), dtype, device),
            *strided("hessian", y, (batch, n, y_length), dtype, device),
            y_length,
            *strided("k2", k2, (batch,), dtype, device),
            *strided("k3", k3, (batch, n, n), dtype, device),
            *(out.data_ptr(), batch, n),
        )
    return out


def _empty_backward(
    grad: Tensor, rows: Tensor, scale: Tensor | None, for_rows: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """The gradients of ``rows`` and of ``scale``. One that is not wanted has no elements."""
    scales = 0 if scale is None else rows.shape[0]
    return rows.new_empty(rows.shape if for_rows else 0), rows.new_empty(scales)


def _gram_backward(
    grad: Tensor, rows: Tensor, scale: Tensor | None, for_rows: bool, backend: str
) -> tuple[Tensor, Tensor]:
    dtype, device = rows.dtype, rows.device
    batch, n, length = shape = rows.shape
    chosen = _choose(backend, device, dtype, n, length)
    grad_rows, grad_scale = _empty_backward(grad, rows, scale, for_rows, backend)
    if chosen == "torch" or not (batch and n and length):
        twin_rows, twin_scale = _twins.gram_backward(grad, rows, scale)
        return (
            twin_rows.contiguous() if for_rows else grad_rows,
            grad_scale if scale is None else twin_scale,
        )
    rows = rows.contiguous()
    if chosen == "triton":
        from ._triton_launch import launch_gram_backward

        launch_gram_backward(grad, rows, scale, grad_rows if for_rows else None, grad_scale)
    else:
        _native.launch(
            "gram_backward_" + _native.SUFFIX[dtype],
            device,
            *strided("grad", grad, (batch, n, n), dtype, device),
            _native.pointer("rows", rows, shape, dtype, device),
            length,
            *((0, 0) if scale is None else strided("scale", scale, (batch,), dtype, device)),
            grad_rows.data_ptr() if for_rows else 0,
            0 if scale is None else grad_scale.data_ptr(),
            batch,
            n,
        )
    return grad_rows, grad_scale


gram = define_op("gram(Tensor rows, bool wide, str backend) -> Tensor", _gram, _empty_gram)
assembly = define_op(
    "assembly(Tensor x, Tensor y, Tensor k1, Tensor k2, Tensor k3, str backend) -> Tensor",
    _assembly,
    _empty_assembly,
)
gram_backward = define_op(
    "gram_backward(Tensor grad, Tensor rows, Tensor? scale, bool for_rows, str backend)"
    " -> (Tensor, Tensor)",
    _gram_backward,
    _empty_backward,
)
