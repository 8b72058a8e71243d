"""Gram matrices and the assembly of the covariance, differentiable in every tensor.

Long sums are kept in float64. For a float32 result the CPU adds short runs of products in float32,
so the error stays within a few roundings of ``|row i|·|row j|`` however long the rows are.
"""

from typing import Any

import torch
from torch import Tensor

from .._backend import Backend, check_backend
from .._operands import check_leading, check_like
from .._ops import backward_needs_twin, needs_grad, needs_twin
from . import op as _gram_ops
from . import twin


def gram(rows: Tensor, *, backend: Backend = "auto") -> Tensor:
    """``out[b] = rows[b] @ rows[b].T``, summed and returned in float64.

    Args:
        rows: ``(B, n, K)``, with any strides.
        backend: ``"auto"`` takes the first kernel that suits the device and shape.
    Returns:
        ``(B, n, n)`` float64, differentiable in ``rows``.
    """
    check_leading("rows", rows, "BnK")
    return _gram(rows, True, backend)


def jacobian_gram(jacobian: Tensor, *, backend: Backend = "auto") -> Tensor:
    """The slope term: ``out[b] = J[b] @ J[b].T``.

    Args:
        jacobian: ``(B, n, m)``.
        backend: ``"auto"`` takes the first kernel that suits the device and shape.
    Returns:
        ``(B, n, n)`` in the dtype of ``jacobian``, differentiable in it.
    """
    _check_jacobian(jacobian)
    return _gram(jacobian, False, backend)


def hessian_gram(hessian: Tensor, *, backend: Backend = "auto") -> Tensor:
    """The curvature term: ``out[b, i, j] = Tr(H[b, i] @ H[b, j])``.

    Args:
        hessian: ``(B, n, m, m)``, symmetric in the last two axes (not checked; otherwise the
            result is ``Tr(H[b, i] @ H[b, j].T)``).
        backend: ``"auto"`` takes the first kernel that suits the device and shape.
    Returns:
        ``(B, n, n)`` in the dtype of ``hessian``, differentiable in it.
    """
    check_leading("hessian", hessian, "Bnmm", " For a single sample, pass hessian[None].")
    if hessian.shape[2] != hessian.shape[3]:
        raise ValueError(f"hessian must have shape (B, n, m, m), got {tuple(hessian.shape)}.")
    return _gram(hessian, False, backend)


def spatial_covariance(
    jacobian: Tensor,
    hessian: Tensor,
    k1: Tensor | float,
    k2: Tensor | float,
    k3: Tensor,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """``k1·jacobian_gram(J) + k2·hessian_gram(H) + k3`` in one read.

    Args:
        jacobian: ``(B, n, m)``.
        hessian: ``(B, n, m, m)``, symmetric in the last two axes (not checked).
        k1, k2: one value per sample, as ``(B,)``, ``(B, 1)`` or ``(B, 1, 1)``, or one for all.
        k3: ``(B, n, n)``, or ``(n, n)`` for all samples.
        backend: ``"auto"`` takes the first kernel that suits the device and shape.
    Returns:
        ``(B, n, n)`` in the dtype of ``jacobian``, differentiable in every tensor.
    """
    _check_jacobian(jacobian)
    batch, n, m = jacobian.shape
    check_like("hessian", hessian, (batch, n, m, m), jacobian)
    k1, k2 = _per_sample("k1", k1, jacobian), _per_sample("k2", k2, jacobian)
    check_like("k3", k3, None, jacobian)
    if k3.shape != (batch, n, n):
        if k3.shape not in ((n, n), (1, n, n)):
            raise ValueError(
                f"k3 must have shape {(batch, n, n)} or {(n, n)}, got {tuple(k3.shape)}."
            )
        k3 = k3.expand(batch, n, n)
    if needs_twin():
        check_backend(backend)
        return twin.assembly(jacobian, hessian, k1, k2, k3)
    if needs_grad(jacobian, hessian, k1, k2, k3):
        return _Assembly.apply(jacobian, hessian, k1, k2, k3, backend)
    return _gram_ops.assembly(jacobian, hessian, k1, k2, k3, backend)


def _check_jacobian(jacobian: Tensor) -> None:
    check_leading("jacobian", jacobian, "Bnm", " For a single sample, pass jacobian[None].")


def _per_sample(name: str, scale: Tensor | float, jacobian: Tensor) -> Tensor:
    batch = jacobian.shape[0]
    if isinstance(scale, (int, float)):
        return jacobian.new_full((batch,), scale)
    check_like(name, scale, None, jacobian)
    if scale.shape == (batch,):
        return scale
    if scale.numel() != 1 and scale.shape not in ((batch, 1), (batch, 1, 1)):
        raise ValueError(
            f"{name} must have shape ({batch},) or hold one value, got {tuple(scale.shape)}."
        )
    return scale.reshape(-1).expand(batch)


def _gram(rows: Tensor, wide: bool, backend: Backend) -> Tensor:
    """The Gram matrix of ``rows``, whose trailing axes are flattened."""
    if needs_twin():
        check_backend(backend)
        return twin.gram(rows).to(torch.float64 if wide else rows.dtype)
    if needs_grad(rows):
        return _Gram.apply(rows, wide, backend)
    return _gram_ops.gram(rows, wide, backend)


def _term_backward(
    grad: Tensor,
    rows: Tensor,
    scale: Tensor | None,
    for_rows: bool,
    for_scale: bool,
    backend: Backend | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The wanted gradients of ``scale * gram(rows)``. With no backend, autograd can record them."""
    if not (for_rows or for_scale):
        return None, None
    if backend is None:
        grad_rows, grad_scale = twin.gram_backward(grad, rows, scale)
    else:
        found = _gram_ops.gram_backward(grad, rows, scale, for_rows, for_scale, backend)
        grad_rows, grad_scale = found[0], found[-1]
    return grad_rows if for_rows else None, grad_scale if for_scale else None


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, wide: bool, backend: Backend) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.backend = backend
        return _gram_ops.gram(rows, wide, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        grad = grad.to(rows.dtype)
        backend = None if backward_needs_twin(grad) else ctx.backend
        return _term_backward(grad, rows, None, True, False, backend)[0], None, None


class _Assembly(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        jacobian: Tensor,
        hessian: Tensor,
        k1: Tensor,
        k2: Tensor,
        k3: Tensor,
        backend: Backend,
    ) -> Tensor:
        ctx.save_for_backward(jacobian, hessian, k1, k2)
        ctx.backend = backend
        return _gram_ops.assembly(jacobian, hessian, k1, k2, k3, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        jacobian, hessian, k1, k2 = ctx.saved_tensors
        for_j, for_h, for_k1, for_k2, for_k3, _ = ctx.needs_input_grad
        backend = None if backward_needs_twin(grad) else ctx.backend
        grad_j, grad_k1 = _term_backward(grad, jacobian, k1, for_j, for_k1, backend)
        grad_h, grad_k2 = _term_backward(grad, hessian, k2, for_h, for_k2, backend)
        return grad_j, grad_h, grad_k1, grad_k2, grad if for_k3 else None, None
