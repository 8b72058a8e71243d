"""The directions along which derivatives are taken: the columns of ``L``, for ``C = LLᵀ``."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels._ops import tracing

_BLOCK = 2**17  # numbers that are factorised at once, since that takes ten copies in float64


@dataclass(frozen=True)
class Seed:
    """``L`` is ``diag(scale)``, or ``factor`` ``(1 or B, m, m)``, or else the identity."""

    size: int
    scale: Tensor | None = None
    factor: Tensor | None = None

    @classmethod
    def of(
        cls,
        covariance: Tensor | None,
        size: int,
        x: Tensor,
        dtype: torch.dtype,
        validate: bool = True,
    ) -> "Seed":
        """Check and factorise ``input_covariance``. Values are read on the CPU alone."""
        if covariance is None:
            return cls(size)
        if not isinstance(covariance, Tensor) or not covariance.is_floating_point():
            found = getattr(covariance, "dtype", type(covariance).__name__)
            raise TypeError(f"input_covariance must be a floating-point tensor, got {found}.")
        if covariance.device != x.device:
            raise ValueError(f"input_covariance must be on {x.device}, got {covariance.device}.")
        shape = ((size,), (size, size), (x.shape[0], size, size))[min(covariance.ndim, 3) - 1]
        if covariance.shape != shape:
            raise ValueError(
                f"input_covariance must have shape (m,), (m, m) or (B, m, m) with m = {size} and "
                f"B = {x.shape[0]}, got {tuple(covariance.shape)}."
            )
        readable = validate and x.is_cpu and not tracing(covariance)
        if readable and covariance.requires_grad and torch.is_grad_enabled():
            variances = covariance if covariance.ndim == 1 else covariance.diagonal(0, -2, -1)
            if (variances == 0).any():
                raise ValueError("input_covariance must have no zero variance to get a gradient.")
        if covariance.ndim == 1:
            scale = covariance.sqrt().to(dtype)
            if readable and not scale.sum().item() < torch.inf:
                raise ValueError(
                    f"input_covariance must hold finite, non-negative variances, got {covariance}."
                )
            return cls(size, scale=scale)
        matrices = covariance if covariance.ndim == 3 else covariance[None]
        if tracing(covariance) or matrices.numel() <= _BLOCK:
            return cls(size, factor=_factor(matrices, readable, 0).to(dtype))
        factor, step = torch.empty_like(matrices, dtype=dtype), max(1, _BLOCK // size**2)
        for row in range(0, len(matrices), step):
            factor[row : row + step] = _factor(matrices[row : row + step], readable, row)
        return cls(size, factor=factor)

    def rows(self, rows: slice) -> "Seed":
        if self.factor is None or self.factor.shape[0] == 1:
            return self
        return Seed(self.size, factor=self.factor[rows])

    def columns(self, lanes: Tensor, like: Tensor) -> Tensor:
        """The columns ``lanes`` of ``L``, as ``(len(lanes), 1 or B, m)``."""
        if self.factor is not None:
            return self.factor.permute(2, 0, 1)[lanes]
        basis = (lanes[:, None, None] == torch.arange(self.size, device=like.device)).to(like.dtype)
        return basis if self.scale is None else basis * self.scale

    def apply(self, covectors: Tensor) -> Tensor:
        """``covectors @ L``, for ``covectors`` of shape ``(1 or B, k, m)``."""
        if self.factor is not None:
            return covectors @ self.factor
        return covectors if self.scale is None else covectors * self.scale

    def combine(self, weights: Tensor) -> Tensor:
        """``weights @ Lᵀ``: combinations of the columns, for ``weights`` of shape ``(B, k, m)``."""
        return self.apply(weights) if self.factor is None else weights @ self.factor.mT


def _factor(matrices: Tensor, check: bool, first_row: int) -> Tensor:
    factor = square_root(matrices)
    if check:
        spread = matrices.diagonal(dim1=1, dim2=2).sqrt()
        bound = torch.finfo(matrices.dtype).eps ** 0.5 * spread[:, :, None] * spread[:, None]
        good = ((factor @ factor.mT - matrices).abs() <= factor.shape[1] * bound).flatten(1).all(1)
        if not good.all():
            row = first_row + int(good.int().argmin())
            raise ValueError(
                "input_covariance must be finite, symmetric and positive semi-definite, but it is "
                f"not{f' in row {row}' if row or len(matrices) > 1 else ''}."
            )
    return factor


def square_root(matrices: Tensor) -> Tensor:
    """A float64 ``L`` with ``LLᵀ = matrices``, which may be singular; NaN if they are indefinite.

    Where rounding has left a matrix short of positive definite, its diagonal is raised by a few
    units of that rounding. Nothing is read back to the host.
    """
    size = matrices.shape[-1]
    rounding = 4 * size * torch.finfo(matrices.dtype).eps
    matrices = matrices.double()
    variance = matrices.diagonal(dim1=-2, dim2=-1)
    constant = variance == 0
    matrices = matrices + torch.diag_embed(constant.double())
    singular = torch.linalg.cholesky_ex(matrices.detach()).info > 0
    lift = torch.diag_embed(variance.detach() * rounding * singular[:, None])
    factor, info = torch.linalg.cholesky_ex(matrices + lift)
    return torch.where(info[:, None, None] > 0, torch.nan, factor * ~constant[:, :, None])
