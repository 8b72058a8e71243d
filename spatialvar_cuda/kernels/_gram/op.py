"""The registered ops behind the Gram matrices and the assembly. They record no gradient.

Rows are ``(B, n, ...)`` and count as flattened to ``(B, n, K)``.
"""

from collections.abc import Hashable
from itertools import compress

import torch
from torch import Tensor

from .._backend import Backend, choose_backend
from .._native import SUFFIX, address, launch
from .._operands import check_like
from .._ops import define_op
from .._tiles import GRAM, shrunk
from . import twin

CUDA_ROWS = 56  # its float64 sums and staged columns take 40 KB; every GPU gives a block 48
CPU_ROWS = 512  # bounds each thread's float64 sums at 2 MB
_SEVERAL_TILES = GRAM[-1].rows + 1
_TOO_MANY_ROWS = f"the kernel takes n up to {CPU_ROWS} on the CPU and {CUDA_ROWS} on CUDA"


def _choose(backend: str, rows: Tensor, *form: Hashable) -> Backend:
    """The backend for flattened rows. The twin serves those that are empty.

    ``form`` is the op and its flags, as ``checks.miniature`` takes them.
    """
    (_, n, length), on_cpu = rows.shape, rows.is_cpu
    choice = choose_backend(
        "gram",
        backend,
        rows.device,
        rows.dtype,
        beyond_native=_TOO_MANY_ROWS if n > (CPU_ROWS if on_cpu else CUDA_ROWS) else None,
        large=not on_cpu and (length >= 1024 or (n >= 16 and length >= 128)),
        variant=(min(n, _SEVERAL_TILES), shrunk(length), *form),
    )
    return choice.name if rows.numel() else "torch"


def _strided(tensor: Tensor) -> tuple[int, ...]:
    return address(tensor), *tensor.stride()


def _empty_gram(rows: Tensor, wide: bool, backend: str) -> Tensor:
    batch, n = rows.shape[:2]
    return rows.new_empty(batch, n, n, dtype=torch.float64 if wide else rows.dtype)


def _gram(rows: Tensor, wide: bool, backend: str) -> Tensor:
    rows = rows.flatten(2)
    chosen = _choose(backend, rows, "gram", wide)
    if chosen == "torch":
        return twin.gram(rows).to(torch.float64 if wide else rows.dtype)
    out = _empty_gram(rows, wide, backend)
    if chosen == "triton":
        from .triton_kernels import launch_gram

        launch_gram(out, rows)
    else:
        (batch, n, length), kernel = rows.shape, "gram_" + SUFFIX[rows.dtype]
        launch(kernel, rows.device, *_strided(rows), length, out.data_ptr(), wide, batch, n)
    return out


def _check_assembly(x: Tensor, y: Tensor, k1: Tensor, k2: Tensor, k3: Tensor, backend: str) -> None:
    batch, n = x.shape[:2]
    check_like("y", y, (batch, n, *y.shape[2:]), x)
    check_like("k1", k1, (batch,), x)
    check_like("k2", k2, (batch,), x)
    check_like("k3", k3, (batch, n, n), x)


def _assembly(x: Tensor, y: Tensor, k1: Tensor, k2: Tensor, k3: Tensor, backend: str) -> Tensor:
    x, y = x.flatten(2), y.flatten(2)
    chosen = _choose(backend, y, "assembly", shrunk(x.shape[2]))
    if chosen == "torch" or not x.numel():
        return twin.assembly(x, y, k1, k2, k3).contiguous()
    batch, n, _ = x.shape
    out = x.new_empty(batch, n, n)
    if chosen == "triton":
        from .triton_kernels import launch_gram

        launch_gram(out, y, (x, k1, k2, k3))
    else:
        launch(
            "assembly_" + SUFFIX[x.dtype],
            x.device,
            *(*_strided(x), x.shape[2], *_strided(k1)),
            *(*_strided(y), y.shape[2], *_strided(k2)),
            *(*_strided(k3), out.data_ptr(), batch, n),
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
    shapes = compress([rows.shape, rows.shape[:1]], [for_rows, for_scale])
    return [rows.new_empty(shape) for shape in shapes]


def _gram_backward(
    grad: Tensor, rows: Tensor, scale: Tensor | None, for_rows: bool, for_scale: bool, backend: str
) -> list[Tensor]:
    """The gradient of ``rows`` if it is wanted, then that of ``scale`` if it is."""
    flat = rows.flatten(2).contiguous()
    chosen = _choose(backend, flat, "backward", scale is not None, for_rows, for_scale)
    if chosen == "torch":
        twin_rows, twin_scale = twin.gram_backward(grad, rows, scale)
        return list(compress([twin_rows.contiguous(), twin_scale], [for_rows, for_scale]))
    batch, n, length = flat.shape
    grad_rows = rows.new_empty(*rows.shape) if for_rows else None
    grad_scale = rows.new_empty(batch) if for_scale else None
    if chosen == "triton":
        from .triton_kernels import launch_gram_backward

        launch_gram_backward(grad, flat, scale, grad_rows, grad_scale)
    else:
        launch(
            "gram_backward_" + SUFFIX[rows.dtype],
            rows.device,
            *(*_strided(grad), address(flat), length),
            *((0, 0) if scale is None else _strided(scale)),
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
