"""The tensors behind a batch of Gaussians, and the maps that need no factorisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels._gaussian.twin import Parts, summands

# Two values of a known target agree if they differ by no more than float32 rounding explains.
_AGREEMENT = 1e-5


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

    def scaled(self, gain: Tensor) -> "Moments":
        """With Σ times ``gain``, which is float64, positive and broadcasts to the batch."""
        covariance, k1, jacobian, k2, hessian, factor = self.parts
        wide = gain[..., None, None]
        parts = Parts(
            None if covariance is None else wide * covariance.double(),
            None if k1 is None else gain * k1.double(),
            jacobian,
            None if k2 is None else gain * k2.double(),
            hessian,
            None if factor is None else wide.sqrt() * factor.double(),
        )
        return self._replace(parts=parts)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Moments":
        """``dtype`` is the mean's alone."""
        moved = self._map(lambda value, _: value.to(device))
        return moved._replace(mean=moved.mean.to(dtype))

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


def disagree(value: Tensor, known: Tensor) -> Tensor:
    """Where ``value`` is not the ``known`` one. False for NaN."""
    return (value - known).abs() > _AGREEMENT * known.abs()


def from_summands(jacobian: Tensor | None, hessian: Tensor | None, rest: Tensor) -> Parts:
    """The inverse of ``summands``."""
    ones = torch.ones_like(rest[..., 0, 0])
    k1, k2 = (None if term is None else ones for term in (jacobian, hessian))
    return Parts(rest, k1, jacobian, k2, hessian)


def join(batches: Sequence[Moments]) -> Moments:
    """Concatenate along the last batch axis. Each term of Σ stays a term."""
    axis = batches[0].mean.ndim - 2
    parts = [each.parts for each in batches]
    layouts = [[None if p is None else p.shape[axis + 1 :] for p in each] for each in parts]
    if any(layout != layouts[0] for layout in layouts):
        parts = [_with_every_term(each) for each in batches]
    columns: Any = zip(*parts, strict=True)
    joined = Parts(*[None if column[0] is None else torch.cat(column, axis) for column in columns])
    known = None
    if any(each.known is not None for each in batches):
        flags = [
            torch.zeros_like(each.mean, dtype=torch.bool) if each.known is None else each.known
            for each in batches
        ]
        known = torch.cat(flags, axis)
    mean = torch.cat([each.mean for each in batches], axis)
    return Moments(mean, joined, known, known is None and any(each.given for each in batches))


def _with_every_term(moments: Moments) -> Parts:
    mean = moments.mean
    zero = mean.new_zeros((), dtype=torch.float64).expand(*mean.shape, mean.shape[-1])
    return from_summands(*[zero if term is None else term for term in summands(moments.parts)])
