"""The contraction in plain PyTorch: its specification, and its path of last resort."""

import torch
from torch import Tensor

_ELEMENTS = 2**24  # the most that it holds at once, past its result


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
    step = max(m, 1, _ELEMENTS // max(1, samples * n * m))
    for start in range(0, units, step):
        part = slice(start, start + step)
        products = scaled[:, :, None, part] * left[:, None, :, part]
        full = torch.baddbmm(full, products.flatten(1, 2), other[:, part])
    full = full.view(batch, n, m, m)
    a, c = torch.triu_indices(m, m, device=left.device)
    return (full[:, :, a, c] + full[:, :, c, a]) / 2
