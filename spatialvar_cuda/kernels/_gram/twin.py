"""The Gram kernels in plain PyTorch: their specification, and their path of last resort."""

import torch
from torch import Tensor

from ..._common.arguments import refuse_mps


def gram(rows: Tensor) -> Tensor:
    if rows.is_mps:
        refuse_mps("A Gram matrix's input", rows.device)
    rows = rows.flatten(2).double()
    return rows @ rows.mT


def assembly(x: Tensor, y: Tensor, k1: Tensor, k2: Tensor, k3: Tensor) -> Tensor:
    return (k1[:, None, None] * gram(x) + k2[:, None, None] * gram(y) + k3).to(x.dtype)


def gram_backward(grad: Tensor, rows: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of ``scale * gram(rows)`` for ``rows`` and for ``scale``."""
    flat = rows.flatten(2)
    with torch.autocast(rows.device.type, enabled=False):
        pulled = (grad + grad.mT) @ flat
    grad_rows = pulled if scale is None else scale[:, None, None] * pulled
    return grad_rows.reshape(rows.shape), (pulled * flat).sum((1, 2)) / 2
