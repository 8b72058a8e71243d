"""Plain PyTorch versions of the kernels: their specification, and their path of last resort."""

import torch
from torch import Tensor

_CONTRACTION_ELEMENTS = 2**24  # the most that the contraction's twin holds at once, past its result


def gram(rows: Tensor) -> Tensor:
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


def jet_activation(
    d1: Tensor, d2: Tensor | None, first: Tensor, second: Tensor | None, pairs: Tensor
) -> tuple[Tensor, Tensor]:
    out = first.new_zeros(pairs.shape[1], first.shape[1]) if second is None else d1 * second
    if d2 is not None:
        out = out + (d2 * first)[pairs[0]] * first[pairs[1]]
    return d1 * first, out


def contraction(
    cotangents: Tensor, weight: Tensor | None, left: Tensor, right: Tensor | None
) -> Tensor:
    n, batch, units = cotangents.shape
    m = len(left)
    scaled = (cotangents if weight is None else cotangents * weight).transpose(0, 1)
    other = (left if right is None else right).permute(1, 2, 0)
    left = left.transpose(0, 1)
    full = left.new_zeros(batch, n * m, m)
    samples = 32 if isinstance(batch, torch.SymInt) else batch  # or a trace would fix its batch
    step = max(m, 1, _CONTRACTION_ELEMENTS // max(1, samples * n * m))
    for start in range(0, units, step):
        part = slice(start, start + step)
        products = scaled[:, :, None, part] * left[:, None, :, part]
        full = torch.baddbmm(full, products.flatten(1, 2), other[:, part])
    full = full.view(batch, n, m, m)
    a, c = torch.triu_indices(m, m, device=left.device)
    return (full[:, :, a, c] + full[:, :, c, a]) / 2
