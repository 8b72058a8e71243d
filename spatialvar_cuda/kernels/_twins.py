"""Plain PyTorch versions of the kernels: their specification, and their path of last resort."""

import torch
from torch import Tensor


def gram(rows: Tensor) -> Tensor:
    rows = rows.double()
    return rows @ rows.mT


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
    scaled = cotangents if weight is None else cotangents * weight
    other = left if right is None else right
    full = torch.einsum("iabu,cbu->biac", scaled[:, None] * left, other)
    a, c = torch.triu_indices(len(left), len(left), device=left.device)
    return (full[:, :, a, c] + full[:, :, c, a]) / 2
