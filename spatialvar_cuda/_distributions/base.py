"""What ``Gaussian``, ``StudentT`` and ``Mixture`` share: their members and the checks on them."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .._common.arguments import (
    as_real,
    check_group_size,
    check_level,
    per_row,
    per_target,
    read_targets,
    reads_values,
    refuse_mps,
)
from ..kernels._gaussian.faults import refuse_values

if TYPE_CHECKING:
    from .gaussian import Gaussian

# Scoring many values per distribution repeats Σ for each. At most this many numbers at a time.
_REPEAT_LIMIT = 2**22

# backend, validate_args, output_shape
Settings = tuple[str, bool | None, tuple[int, ...] | None]


class Shares(NamedTuple):
    """Each term's share of Σ. The three sum to 1."""

    jacobian: Tensor
    hessian: Tensor
    residual: Tensor


class Predictive(Distribution):
    """A batch of distributions over ``n`` targets, computed in float64 whatever their dtype.

    Σ is always the covariance. Wherever a method takes targets, a NaN is an unobserved target and
    is marginalised exactly. The public methods check their arguments and call a private one of
    the same name. A member that a family has no exact form for is that of ``gaussian()``.
    """

    arg_constraints = {}
    support = constraints.real_vector
    has_rsample = True

    extras: tuple[Any, ...]
    _settings: Settings

    def __repr__(self) -> str:
        like = self._like
        return f"{type(self).__name__}(mean: {tuple(like.shape)}, {like.dtype}, {like.device})"

    @property
    def _like(self) -> Tensor:
        """A tensor with the mean's shape, dtype and device, that takes no arithmetic to get."""
        return self.mean

    @property
    def _batch_shape(self) -> torch.Size:  # type: ignore[override]
        return self._like.shape[:-1]

    @property
    def _event_shape(self) -> torch.Size:  # type: ignore[override]
        return self._like.shape[-1:]

    def gaussian(self) -> "Gaussian":
        """The Gaussian with the same mean and covariance, as a filter needs it."""
        raise NotImplementedError

    @property
    def mode(self) -> Tensor:
        """``(B, n)``, the mean."""
        return self.mean

    @property
    def variance(self) -> Tensor:
        """``(B, n)``, the diagonal of Σ."""
        return self.covariance_float64.diagonal(dim1=-2, dim2=-1).to(self._like.dtype)

    @property
    def covariance_matrix(self) -> Tensor:
        """``(B, n, n)``, Σ rounded to the mean's dtype."""
        return self.covariance_float64.to(self._like.dtype)

    @property
    def covariance_float64(self) -> Tensor:
        """``(B, n, n)``, Σ before rounding. Use this one to factorise, invert or filter."""
        return self.gaussian().covariance_float64

    @property
    def scale_tril(self) -> Tensor:
        """``(B, n, n)``, the lower Cholesky factor of Σ, rounded to the mean's dtype."""
        return self.scale_tril_float64.to(self._like.dtype)

    @property
    def scale_tril_float64(self) -> Tensor:
        """``(B, n, n)``, the factor before rounding. A known target's row and column are 0."""
        return self.gaussian()._cholesky() * ~self.known[..., None]

    @property
    def precision_matrix(self) -> Tensor:
        """``(B, n, n)``, Σ⁻¹ in the mean's dtype. A known target's row and column are 0."""
        inverse = invert_lower(self.gaussian()._cholesky()) * ~self.known[..., None]
        return (inverse.mT @ inverse).to(self._like.dtype)

    @property
    def known(self) -> Tensor:
        """``(B, n)``, True for the targets that ``condition`` has fixed."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """``(B,)``, the entropy of the targets that are not known."""
        return self.gaussian().entropy()

    def shares(self) -> Shares:
        """Each term's share of Σ, ``Tr(Σ⁻¹·term) / n``, ``(B,)``. Units do not affect it."""
        return self.gaussian().shares()

    def log_prob(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Log density of the observed targets: ``(B,)``, and 0 for a row with none.

        Known targets add nothing, unless ``value`` contradicts one, which gives ``-inf``.

        Args:
            value: ``(B, n)`` or ``(..., B, n)``, or shaped like the model's output.
            mask: True where observed: one flag per target, or ``(B, K)`` for ``K`` equal groups.
                Whatever ``value`` holds elsewhere is ignored.
        """
        return self._in_chunks(self._log_prob, "value", self._targets("value", value, mask))

    def mahalanobis(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """``sqrt(rᵀΣ⁻¹r)`` over the observed targets, ``(B,)``. Arguments as for ``log_prob``."""
        dist = self.gaussian()
        return dist._in_chunks(dist._mahalanobis, "value", self._targets("value", value, mask))

    def conditional_errors(
        self, value: Tensor, group_size: int = 1, mask: Tensor | None = None
    ) -> Tensor:
        """Distance from each group of targets to its mean given all other observed targets.

        Returns:
            ``(B, n / group_size)``, NaN for a group with nothing to predict. CMAE is their mean.
        """
        check_group_size(group_size, self._like.shape[-1])
        return self._conditional_errors("value", self._targets("value", value, mask), group_size)

    def quantile(self, probability: float | Sequence[float] | Tensor) -> Tensor:
        """The value that each target, taken alone, stays under with ``probability``.

        Returns:
            ``(B, n)`` for a number, and ``(Q, B, n)`` for ``Q`` of them. A known target gives its
            value. It is differentiable in the distribution's tensors.
        """
        if isinstance(probability, Tensor) or hasattr(probability, "tolist"):
            probability = probability.tolist()
        if isinstance(probability, Real):
            below = check_level(float(probability), "probability")
            return self._quantile(min(below, 1 - below), below > 0.5)
        if isinstance(probability, str) or not isinstance(probability, Sequence) or not probability:
            raise TypeError(
                f"probability must be a number or a sequence of some, got {probability!r}."
            )
        return torch.stack([self.quantile(each) for each in probability])

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """``(lower, upper)``, each ``(B, n)``: the central ``level`` of each target taken alone."""
        tail = (1 - check_level(level)) / 2
        return self._quantile(tail, False), self._quantile(tail, True)

    def condition(self, observed: Tensor, mask: Tensor | None = None) -> Self:
        """The distribution of all ``n`` targets given some of them, exact where they are known.

        Args:
            observed: ``(B, n)``, NaN where unknown. The pattern may differ from row to row.
            mask: As for ``log_prob``.
        """
        return self._condition(self._targets("observed", observed, mask))

    def marginal(self, indices: Sequence[int] | slice | Tensor) -> Self:
        """The distribution of the targets at ``indices``, in that order."""
        n = self._like.shape[-1]
        try:
            index = torch.arange(n, device=self._like.device)[
                indices if isinstance(indices, slice | Tensor) else list(indices)
            ].reshape(-1)
        except (IndexError, TypeError) as error:
            raise ValueError(f"indices must select among {n} targets, got {indices!r}.") from error
        if len(index) == 0:
            raise ValueError(f"indices must select at least one target, got {indices!r}.")
        return self._marginal(index)

    def affine(
        self,
        matrix: Tensor | None = None,
        shift: Tensor | float = 0.0,
        *,
        scale: Tensor | float = 1.0,
    ) -> Self:
        """The distribution of ``matrix @ (scale * y) + shift``.

        Args:
            matrix: ``(k, n)`` or ``(B, k, n)``; None is the identity.
            shift: A number, ``(k,)`` or ``(B, k)``.
            scale: A number, ``(n,)`` or ``(B, n)``, as for a change of units.
        """
        like, n = self._like, self._like.shape[-1]
        gains = per_target("scale", scale, like, n)
        if matrix is None:
            linear = torch.diag_embed(gains)
        else:
            k = matrix.shape[-2] if as_real("matrix", matrix).ndim > 1 else 1
            linear = per_row("matrix", matrix, like, (k, n)) * gains[..., None, :]
        offset = per_target("shift", shift, like, linear.shape[-2])
        if self._checks_values():
            for name, value in (("scale", gains), ("matrix", linear), ("shift", offset)):
                refuse_values(name, value, ~value.isfinite(), "finite")
        return self._affine(linear, offset)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The same on another device, or with a mean of another dtype. Arguments as for a tensor.

        Σ is moved and never rounded, and the mean stays float32 at least. ``extras`` are moved.
        """
        wanted = self._like.new_empty(0).to(*args, **kwargs)
        if wanted.is_mps:
            refuse_mps("The distribution", wanted.device)
        return self._to(wanted.device, as_real("The distribution", wanted).dtype)

    def _checks_values(self) -> bool:
        return reads_values(self._like, self._settings[1])

    def _targets(self, name: str, value: Tensor, mask: Tensor | None) -> Tensor:
        return read_targets(name, value, mask, self._like, self._settings[2])

    def _in_chunks(
        self, score: Callable[[str, Tensor], Tensor], name: str, target: Tensor, copies: int = 1
    ) -> Tensor:
        """``score(name, target)``, for a ``score`` that holds ``copies`` of Σ for each value."""
        like = self._like
        if target.ndim > like.ndim:
            repeated = max(target.shape[1:].numel(), like.numel(), 1) * target.shape[-1]
            step = max(1, _REPEAT_LIMIT // (copies * repeated))
            if len(target) > step:
                return torch.cat([score(name, some) for some in target.split(step)])
        return score(name, target)

    def _log_prob(self, name: str, target: Tensor) -> Tensor:
        """``name`` is what an error calls ``target``, which broadcasts with the mean."""
        raise NotImplementedError

    def _conditional_errors(self, name: str, target: Tensor, group_size: int) -> Tensor:
        raise NotImplementedError

    def _quantile(self, tail: float, upper: bool) -> Tensor:
        """The value that cuts off ``tail``, at most ½, of each target's upper or lower end."""
        raise NotImplementedError

    def _condition(self, observed: Tensor) -> Self:
        raise NotImplementedError

    def _marginal(self, index: Tensor) -> Self:
        raise NotImplementedError

    def _affine(self, matrix: Tensor, shift: Tensor) -> Self:
        raise NotImplementedError

    def _to(self, device: torch.device, dtype: torch.dtype) -> Self:
        raise NotImplementedError

    def __getitem__(self, rows: Any) -> Self:
        """The distributions of some rows of the batch. ``extras`` are not carried over."""
        raise NotImplementedError


def check_distribution(name: str, value: Any) -> None:
    if not isinstance(value, Predictive):
        raise TypeError(
            f"{name} must be a Gaussian, a StudentT or a Mixture, got {type(value).__name__}. "
            "For tensors, pass Gaussian(mean, covariance)."
        )


def invert_lower(lower: Tensor) -> Tensor:
    """``L⁻¹``. Unlike ``cholesky_inverse`` it reads no status back from the device."""
    eye = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, eye.expand_as(lower), upper=False)
