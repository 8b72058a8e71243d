"""Stacks of tangents or cotangents, and the pairs of them that a Hessian is made of."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.cuda_graphs import capturing
from ...kernels._ops import tracing

Coefficient = Tensor | float


class Lanes:
    """``base * scale``, of shape ``(lanes, 1 or B, *shape)``, multiplied out only when needed.

    ``scale`` is shared by all lanes, so a run of elementwise ops costs one pass over ``base``.
    """

    __slots__ = ("base", "scale")

    def __init__(self, base: Tensor, scale: Coefficient | None = None) -> None:
        self.base, self.scale = base, scale

    def times(self, coefficient: Coefficient) -> "Lanes":
        return Lanes(self.base, product(self.scale, coefficient))

    def dense(self) -> Tensor:
        if self.scale is not None:
            self.base, self.scale = self.base * self.scale, None
        return self.base


def product(*factors: Coefficient | None) -> Coefficient | None:
    """The product of ``factors``, where None stands for 1."""
    result = None
    for factor in factors:
        if isinstance(factor, Tensor) or factor not in (None, 1):
            result = factor if result is None else result * factor
    return result


def total(terms: Sequence[Lanes]) -> Lanes:
    """The sum of ``terms``, with each scale fused into its addition."""
    if len(terms) == 1:
        return terms[0]
    first, *rest = sorted(terms, key=lambda term: term.scale is not None)
    result = first.dense()
    for term in rest:
        if isinstance(term.scale, Tensor):
            result = torch.addcmul(result, term.base, term.scale)
        else:
            result = torch.add(result, term.base, alpha=1 if term.scale is None else term.scale)
    return Lanes(result)


def triangle(lanes: int, like: Tensor) -> Tensor:
    """``(2, P)``: every pair ``a <= b`` of lanes, in the order of a packed Hessian."""
    device = like.device
    if tracing(like) or lanes > 512 or capturing(device):  # a graph must own what it reads
        return torch.triu_indices(lanes, lanes, device=device)
    return _triangle(lanes, device, torch.cuda.current_stream(device) if like.is_cuda else None)


@functools.lru_cache(maxsize=16)
def _triangle(lanes: int, device: torch.device, stream: object) -> Tensor:
    """Each stream has its own, since only that one waits for it to be filled or freed."""
    return torch.triu_indices(lanes, lanes, device=device)
