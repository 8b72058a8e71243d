"""The tensors behind a batch of Gaussians, and the maps that need no factorisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels._gaussian.twin import Parts


class Moments(NamedTuple):
    """All tensors start with the same batch axes, of which there may be any number.

    Attributes:
        mean: ``(..., n)``.
        parts: What Σ is summed from.
        known: ``(..., n)``, True where conditioning has fixed a target; None if it has fixed none.
        given: Σ is the caller's own matrix, so it may fail to be positive definite anywhere.
    """

    mean: Tensor
    parts: Parts
    known: Tensor | None = None
    given: bool = False

    def flat(self) -> "Moments":
        """With one batch axis, as the kernels take it."""
        rows = math.prod(self.mean.shape[:-1])
        return self._map(lambda value, tail: value.reshape(rows, *tail))

    def expand(self, batch_shape: Sequence[int]) -> "Moments":
        return self._map(lambda value, tail: value.expand((*batch_shape, *tail)))

    def select(self, rows: Any) -> "Moments":
        """``rows`` indexes the batch axes alone."""
        index = rows if isinstance(rows, tuple) else (rows,)
        return self._map(lambda value, tail: value[(*index, *[slice(None)] * len(tail))])

    def marginal(self, index: Tensor) -> "Moments":
        """The targets at ``index`` ``(k,)``."""
        parts = self._map_parts(
            lambda matrix: matrix[..., index[:, None], index], lambda factor: factor[..., index, :]
        )
        known = None if self.known is None else self.known[..., index]
        return Moments(self.mean[..., index], parts, known)

    def affine(self, matrix: Tensor, shift: Tensor) -> "Moments":
        """``matrix @ y + shift``, for float64 ``(..., k, n)`` and ``(..., k)``."""

        def sandwich(term: Tensor) -> Tensor:
            product = matrix @ term.double() @ matrix.mT
            return (product + product.mT) / 2

        mean = (matrix @ self.mean.double()[..., None])[..., 0] + shift
        parts = self._map_parts(sandwich, lambda factor: matrix @ factor.double())
        known = None if self.known is None else ((matrix == 0) | self.known[..., None, :]).all(-1)
        return Moments(mean.to(self.mean.dtype), parts, known)

    def hide_known(self, target: Tensor) -> Tensor:
        """``target`` with NaN at the known targets, which have no density."""
        return target if self.known is None else torch.where(self.known, math.nan, target)

    def _map(self, function: Callable[[Tensor, torch.Size], Tensor]) -> "Moments":
        """Apply ``function(tensor, shape of one sample)`` to every tensor."""
        axes = self.mean.ndim - 1

        def apply(value: Tensor | None) -> Any:
            return None if value is None else function(value, value.shape[axes:])

        parts = Parts(*[apply(part) for part in self.parts])
        return Moments(apply(self.mean), parts, apply(self.known), self.given)

    def _map_parts(
        self, on_matrix: Callable[[Tensor], Tensor], on_factor: Callable[[Tensor], Tensor]
    ) -> Parts:
        covariance, k1, jacobian, k2, hessian, factor = self.parts
        covariance, jacobian, hessian = (
            None if term is None else on_matrix(term) for term in (covariance, jacobian, hessian)
        )
        factor = None if factor is None else on_factor(factor)
        return Parts(covariance, k1, jacobian, k2, hessian, factor)
