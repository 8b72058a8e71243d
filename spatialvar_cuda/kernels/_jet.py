"""The chain rule of an elementwise function over all lanes of a jet."""

from torch import Tensor

from . import _twins
from ._backend import Backend


def jet_activation(
    d1: Tensor,
    d2: Tensor | None,
    first: Tensor,
    second: Tensor | None,
    pairs: Tensor,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    return _twins.jet_activation(d1, d2, first, second, pairs)
