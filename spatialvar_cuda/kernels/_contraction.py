"""Packed Hessians from tangents and cotangents."""

from torch import Tensor

from . import _twins
from ._backend import Backend


def contraction(
    cotangents: Tensor,
    weight: Tensor | None,
    left: Tensor,
    right: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    return _twins.contraction(cotangents, weight, left, right)
