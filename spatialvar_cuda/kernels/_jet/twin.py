"""The jet activation in plain PyTorch: its specification, and its path of last resort."""

from torch import Tensor


def jet_activation(
    d1: Tensor, d2: Tensor | None, first: Tensor, second: Tensor | None, pairs: Tensor
) -> tuple[Tensor, Tensor]:
    out = first.new_zeros(pairs.shape[1], first.shape[1]) if second is None else d1 * second
    if d2 is not None:
        out = out + (d2 * first)[pairs[0]] * first[pairs[1]]
    return d1 * first, out
