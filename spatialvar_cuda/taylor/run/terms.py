"""The engine's result, and how partial results add up to it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Terms(NamedTuple):
    """In float64: ``JCJᵀ`` and ``Tr(H_i C H_j C)``, each ``(B, n, n)``, and ``Tr(H_i C)``."""

    jacobian_gram: Tensor
    hessian_gram: Tensor
    hessian_trace: Tensor | None = None

    @classmethod
    def flat(cls, jacobian_gram: Tensor, trace: bool) -> "Terms":
        """The terms of a model with no curvature."""
        zeros = jacobian_gram.new_zeros(jacobian_gram.shape[:2]) if trace else None
        return cls(jacobian_gram, torch.zeros_like(jacobian_gram), zeros)

    @classmethod
    def empty(cls, outputs: int, x: Tensor, trace: bool) -> "Terms":
        """The terms of a batch with no rows."""
        return cls.flat(x.new_zeros((0, outputs, outputs), dtype=torch.float64), trace)


def in_chunks(compute: Callable[[slice], Terms], batch: int, rows: int) -> Terms:
    """``compute`` on at most ``rows`` samples at a time, in chunks of about equal size."""
    if rows >= batch:
        return compute(slice(None))
    chunks = -(-batch // rows)
    whole: list[Tensor] = []
    for chunk in range(chunks):
        span = slice(chunk * batch // chunks, (chunk + 1) * batch // chunks)
        parts = [part for part in compute(span) if part is not None]
        # Small results that outlive their chunk would pin the heap, so they are copied out.
        whole = whole or [part.new_empty((batch, *part.shape[1:])) for part in parts]
        for target, part in zip(whole, parts, strict=True):
            target[span] = part
    return Terms(*whole)
