"""The predicted distribution: a batch of Gaussians whose covariance is assembled on demand."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ._arguments import apply_mask, as_real, as_target, reads_values
from .kernels import _gaussian as ops
from .kernels import _gaussian_twin as twin
from .kernels._gaussian_faults import first_row, raise_fault, refuse_values
from .kernels._gaussian_twin import Parts

# Two values of a known target agree if they differ by no more than float32 rounding explains.
_AGREEMENT = 1e-5


class Shares(NamedTuple):
    """Each term's share of Σ. The three sum to 1."""

    jacobian: Tensor
    hessian: Tensor
    residual: Tensor


class Gaussian(Distribution):
    """A batch of multivariate normal distributions, computed in float64 whatever their dtype.

    Wherever a method takes targets, a NaN is an unobserved target and is marginalised exactly.

    Args:
        mean: ``(B, n)``, or any ``(..., n)``. Results have its dtype, float32 at least.
        covariance: ``(B, n, n)``, or anything that broadcasts to it, such as one ``(n, n)``.
            It may be float64 beside a float32 mean.
        extras: Further outputs of the model, kept as ``self.extras``.
        backend: ``"native"`` insists on the fused kernel and ``"torch"`` on plain PyTorch.
        validate_args: What a non-finite input or a covariance that is not positive definite gives
            when it is used: ``True`` an error that names the row, ``False`` NaN for that row.
            The default is the error on CPU, and NaN on devices where checking would synchronise.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        mean: Tensor,
        covariance: Tensor,
        *,
        extras: tuple[Any, ...] = (),
        backend: str = "auto",
        validate_args: bool | None = None,
    ) -> None:
        mean = _as_mean(mean)
        n = mean.shape[-1]
        parts = Parts(_per_row("covariance", covariance, mean, (n, n)))
        self._set(mean, parts, extras, backend, validate_args)

    @classmethod
    def from_terms(
        cls,
        mean: Tensor,
        k1: Tensor | None = None,
        jacobian_gram: Tensor | None = None,
        k2: Tensor | None = None,
        hessian_gram: Tensor | None = None,
        factor: Tensor | None = None,
        *,
        extras: tuple[Any, ...] = (),
        backend: str = "auto",
        validate_args: bool | None = None,
    ) -> "Gaussian":
        """The Gaussian with ``Σ = k1·jacobian_gram + k2·hessian_gram + factor·factorᵀ``.

        Σ is summed in float64 inside each op, and never rounded to the mean's dtype on the way.
        A term is left out by passing None. Every tensor receives gradients.

        Args:
            mean: ``(B, n)``.
            k1, k2: ``(B,)``, not negative.
            jacobian_gram, hessian_gram: ``(B, n, n)``, best in float64.
            factor: ``(B, n, r)`` for any ``r``.
        """
        mean = _as_mean(mean)
        n = mean.shape[-1]
        k1, jacobian_gram = _term("k1", k1, "jacobian_gram", jacobian_gram, mean)
        k2, hessian_gram = _term("k2", k2, "hessian_gram", hessian_gram, mean)
        if factor is not None:
            factor = as_real("factor", factor)
            factor = _per_row("factor", factor, mean, (n, factor.shape[-1] if factor.ndim else 1))
        elif k1 is None and k2 is None:
            raise ValueError("Σ needs at least one of jacobian_gram, hessian_gram and factor.")
        self = cls.__new__(cls)
        parts = Parts(None, k1, jacobian_gram, k2, hessian_gram, factor)
        self._set(mean, parts, extras, backend, validate_args)
        return self

    def _set(
        self,
        mean: Tensor,
        parts: Parts,
        extras: tuple[Any, ...],
        backend: str,
        validate_args: bool | None,
        known: Tensor | None = None,
    ) -> None:
        # The parts, `_rows` and `_known` have their batch axes flattened to one.
        shape = mean.shape
        self._batch_shape, self._event_shape = shape[:-1], shape[-1:]
        self._mean, self._parts, self._known = mean, parts, known
        self._rows = mean if len(shape) == 2 else mean.reshape(-1, shape[-1])
        self._backend, self._validate = backend, validate_args
        self._validate_args = mean.is_cpu if validate_args is None else validate_args
        self._output_shape: tuple[int, ...] = self._event_shape
        self.extras = extras

    def _derive(self, mean: Tensor, parts: Parts, known: Tensor | None) -> "Gaussian":
        other = Gaussian.__new__(Gaussian)
        other._set(mean, parts, self.extras, self._backend, self._validate, known)
        if other._event_shape == self._event_shape:
            other._output_shape = self._output_shape
        return other

    def __repr__(self) -> str:
        return f"Gaussian(mean: {tuple(self._mean.shape)}, {self._mean.dtype}, {self._mean.device})"

    # Moments

    @property
    def mean(self) -> Tensor:
        """``(B, n)``."""
        return self._mean

    @property
    def mode(self) -> Tensor:
        """``(B, n)``, the mean."""
        return self._mean

    @property
    def variance(self) -> Tensor:
        """``(B, n)``, the diagonal of Σ."""
        return self.covariance_float64.diagonal(dim1=-2, dim2=-1).to(self._mean.dtype)

    @property
    def covariance_matrix(self) -> Tensor:
        """``(B, n, n)``, Σ rounded to the mean's dtype."""
        return self.covariance_float64.to(self._mean.dtype)

    @property
    def covariance_float64(self) -> Tensor:
        """``(B, n, n)``, Σ before rounding. Use this one to factorise, invert or filter."""
        return self._unflatten(twin.assemble(self._parts))

    @property
    def scale_tril(self) -> Tensor:
        """``(B, n, n)``, the lower Cholesky factor of Σ, rounded to the mean's dtype."""
        return self.scale_tril_float64.to(self._mean.dtype)

    @property
    def scale_tril_float64(self) -> Tensor:
        """``(B, n, n)``, the factor before rounding. A known target's row and column are 0."""
        lower = self._cholesky()
        if self._known is not None:
            lower = lower * ~self._known[:, :, None]
        return self._unflatten(lower)

    @property
    def known(self) -> Tensor:
        """``(B, n)``, True for the targets that ``condition`` has fixed."""
        if self._known is None:
            return torch.zeros_like(self._mean, dtype=torch.bool)
        return self._unflatten(self._known)

    def entropy(self) -> Tensor:
        """``(B,)``, the entropy of the targets that are not known."""
        half_log_det = self._cholesky().diagonal(dim1=1, dim2=2).log().sum(1)
        free = (~self.known).sum(-1, dtype=torch.float64)
        return (self._unflatten(half_log_det) + free * (1 + twin.LOG_2PI) / 2).to(self._mean.dtype)

    def shares(self) -> Shares:
        """Each term's share of Σ, ``Tr(Σ⁻¹·term) / n``, ``(B,)``. Units do not affect it.

        A Gaussian that was given a covariance, or conditioned, is all ``residual``.
        """
        lower = self._cholesky()
        jacobian, hessian = (
            lower.new_zeros(len(lower))
            if term is None
            else torch.cholesky_solve(term, lower).diagonal(dim1=1, dim2=2).mean(1)
            for term in twin.summands(self._parts)[:2]
        )
        shares = (jacobian, hessian, 1 - jacobian - hessian)
        return Shares(*(self._unflatten(share).to(self._mean.dtype) for share in shares))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """``(*sample_shape, B, n)``, differentiable. Known targets keep their value exactly."""
        lower = self.scale_tril_float64
        noise = torch.randn(*self._mean.shape, math.prod(sample_shape), device=lower.device)
        draws = self._mean + (lower @ noise.double()).movedim(-1, 0)
        return draws.reshape(*sample_shape, *self._mean.shape).to(self._mean.dtype)

    # Scores

    def log_prob(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Log density of the observed targets: ``(B,)``, and 0 for a row with none.

        Known targets add nothing, unless ``value`` contradicts one, which gives ``-inf``.

        Args:
            value: ``(B, n)`` or ``(..., B, n)``, or shaped like the model's output.
            mask: True where observed: one flag per target, or ``(B, K)`` for ``K`` equal groups.
                Whatever ``value`` holds elsewhere is ignored.
        """
        dist, target, clash = self._align("value", value, mask)
        out = ops.log_prob(dist._rows, target, dist._parts, self._backend, self._validate_args)
        return dist._unflatten(out if clash is None else out.masked_fill(clash, -math.inf))

    def mahalanobis(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """``sqrt(rᵀΣ⁻¹r)`` over the observed targets, ``(B,)``. Arguments as for ``log_prob``."""
        dist, target, clash = self._align("value", value, mask)
        white = twin.whiten(dist._rows, target, twin.assemble(dist._parts))[2]
        dist._refuse_nan(white, target)
        out = torch.linalg.vector_norm(white, dim=(1, 2)).to(target.dtype)
        return dist._unflatten(out if clash is None else out.masked_fill(clash, math.inf))

    def conditional_errors(
        self, value: Tensor, group_size: int = 1, mask: Tensor | None = None
    ) -> Tensor:
        """Distance from each group of targets to its mean given all other observed targets.

        Returns:
            ``(B, n / group_size)``, NaN for a group with nothing to predict. CMAE is their mean.
        """
        n = self._event_shape[0]
        if not isinstance(group_size, int) or group_size < 1 or n % group_size:
            raise ValueError(f"group_size must be a divisor of n = {n}, got {group_size!r}.")
        dist, target, _ = self._align("value", value, mask)
        errors = ops.conditional_errors(
            dist._rows, target, dist._parts, group_size, self._backend, self._validate_args
        )
        return dist._unflatten(errors)

    # Other Gaussians

    def condition(self, observed: Tensor, mask: Tensor | None = None) -> "Gaussian":
        """The Gaussian over all ``n`` targets given some of them, exact where they are known.

        Args:
            observed: ``(B, n)``, NaN where unknown. The pattern may differ from row to row.
            mask: As for ``log_prob``.
        """
        dist, target, clash = self._align("observed", observed, mask)
        rows = dist._rows
        if clash is not None:
            if reads_values(clash, self._validate) and clash.any():
                raise ValueError(
                    f"observed contradicts a target that is already known, in row "
                    f"{first_row(clash)}. Condition the original distribution instead."
                )
            rows = rows.masked_fill(clash[:, None], math.nan)
        mean, covariance = ops.condition(
            rows, target, dist._parts, self._backend, self._validate_args
        )
        known = target == target
        if dist._known is not None:
            known = known | dist._known
        return dist._derive(dist._unflatten(mean), Parts(covariance), known)

    def marginal(self, indices: Sequence[int] | slice | Tensor) -> "Gaussian":
        """The Gaussian of the targets at ``indices``, in that order."""
        n = self._event_shape[0]
        try:
            index = torch.arange(n, device=self._mean.device)[
                indices if isinstance(indices, slice | Tensor) else list(indices)
            ].reshape(-1)
        except (IndexError, TypeError) as error:
            raise ValueError(f"indices must select among {n} targets, got {indices!r}.") from error
        if len(index) == 0:
            raise ValueError(f"indices must select at least one target, got {indices!r}.")
        covariance, k1, jacobian, k2, hessian, factor = self._parts
        covariance, jacobian, hessian = (
            None if matrix is None else matrix[:, index[:, None], index]
            for matrix in (covariance, jacobian, hessian)
        )
        factor = None if factor is None else factor[:, index]
        known = None if self._known is None else self._known[:, index]
        parts = Parts(covariance, k1, jacobian, k2, hessian, factor)
        return self._derive(self._mean[..., index], parts, known)

    def affine(
        self,
        matrix: Tensor | None = None,
        shift: Tensor | float = 0.0,
        *,
        scale: Tensor | float = 1.0,
    ) -> "Gaussian":
        """The Gaussian of ``matrix @ (scale * y) + shift``.

        Args:
            matrix: ``(k, n)`` or ``(B, k, n)``; None is the identity.
            shift: A number, ``(k,)`` or ``(B, k)``.
            scale: A number, ``(n,)`` or ``(B, n)``, as for a change of units.
        """
        n = self._event_shape[0]
        gains = self._vector("scale", scale, n)
        if matrix is None:
            linear = torch.diag_embed(gains)
        else:
            matrix = as_real("matrix", matrix)
            k = matrix.shape[-2] if matrix.ndim > 1 else 1
            linear = _per_row("matrix", matrix, self._mean, (k, n)).double() * gains[:, None, :]
        mean = (linear @ self._rows.double()[..., None])[..., 0]
        mean = (mean + self._vector("shift", shift, linear.shape[1])).to(self._mean.dtype)
        covariance, k1, jacobian, k2, hessian, factor = self._parts
        covariance, jacobian, hessian = (
            None if term is None else linear @ term.double() @ linear.mT
            for term in (covariance, jacobian, hessian)
        )
        factor = None if factor is None else linear @ factor.double()
        known = None if self._known is None else ((linear == 0) | self._known[:, None, :]).all(2)
        parts = Parts(covariance, k1, jacobian, k2, hessian, factor)
        return self._derive(self._unflatten(mean), parts, known)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Gaussian":
        """The same distributions, broadcast to ``batch_shape``."""

        def spread(rows: Tensor | None) -> Tensor | None:
            if rows is None:
                return None
            wide = self._unflatten(rows).expand((*batch_shape, *rows.shape[1:]))
            return wide.reshape(math.prod(batch_shape), *rows.shape[1:])

        mean = self._mean.expand(*batch_shape, -1)
        return self._derive(mean, Parts(*map(spread, self._parts)), spread(self._known))

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "Gaussian":
        """The Gaussians of some rows of the batch. ``extras`` are not carried over."""
        index = self._unflatten(torch.arange(len(self._rows), device=self._mean.device))[rows]
        flat = index.reshape(-1)
        parts = Parts(*(None if part is None else part[flat] for part in self._parts))
        known = None if self._known is None else self._known[flat]
        other = self._derive(self._rows[index], parts, known)
        other.extras = ()
        return other

    # Helpers

    def _unflatten(self, rows: Tensor) -> Tensor:
        if len(self._batch_shape) == 1:
            return rows
        return rows.reshape((*self._batch_shape, *rows.shape[1:]))

    def _vector(self, name: str, value: Tensor | float, size: int) -> Tensor:
        if isinstance(value, int | float):
            value = self._mean.new_full((), value, dtype=torch.float64)
        value = as_real(name, value)
        if value.ndim == 0 or value.shape[-1] == 1:
            value = value.expand(*value.shape[:-1], size)
        return _per_row(name, value, self._mean, (size,)).double()

    def _cholesky(self) -> Tensor:
        """The float64 factor of each Σ, with the identity's rows at known targets."""
        covariance = twin.assemble(self._parts)
        if self._known is not None:
            covariance = twin.restrict(covariance, ~self._known)
        lower = twin.cholesky(covariance)
        self._refuse_nan(lower, None)
        return lower

    def _refuse_nan(self, result: Tensor, target: Tensor | None) -> None:
        if reads_values(result, self._validate) and result.isnan().any():
            raise_fault(self._rows, target, self._parts, first_row(result.isnan()))

    def _target(self, name: str, value: Tensor, mask: Tensor | None) -> Tensor:
        """``value`` as ``(..., n)``, with NaN wherever it is unobserved."""
        value = as_target(name, value, self._mean)
        if value.shape != self._mean.shape:
            n = self._event_shape[0]
            batch = self._batch_shape
            if value.shape == (*batch, *self._output_shape) or (n == 1 and value.shape == batch):
                value = value.reshape(self._mean.shape)
            elif value.shape[-1:] != (n,) or not _broadcastable(value.shape[:-1], batch):
                raise ValueError(
                    f"{name} must have the mean's shape, {tuple(self._mean.shape)}, "
                    f"got {tuple(value.shape)}."
                )
        return apply_mask(value, mask)

    def _align(
        self, name: str, value: Tensor, mask: Tensor | None
    ) -> tuple["Gaussian", Tensor, Tensor | None]:
        """Broadcast against ``value``.

        Returns the broadcast distribution, the flat targets with the known ones hidden, and which
        rows contradict a known target (None if nothing is known).
        """
        dist, target = self, self._target(name, value, mask)
        if target.shape != self._mean.shape:
            shape = torch.broadcast_shapes(target.shape, self._mean.shape)
            dist, target = self.expand(shape[:-1]), target.expand(shape)
        if target.ndim != 2:
            target = target.reshape(dist._rows.shape)
        if dist._known is None:
            return dist, target, None
        if reads_values(target, self._validate):
            refuse_values(name, target, target.isinf(), "finite, or NaN where unobserved")
        differs = (target - dist._rows).abs() > _AGREEMENT * dist._rows.abs()
        return dist, target.masked_fill(dist._known, math.nan), (differs & dist._known).any(1)


def as_gaussian(mean: Tensor, covariance: Tensor | Gaussian) -> Gaussian:
    """``Gaussian(mean, covariance)``. A Gaussian stands for its own Σ, unrounded."""
    if not isinstance(covariance, Gaussian):
        return Gaussian(mean, covariance)
    return covariance._derive(
        covariance._target("mean", mean, None).expand_as(covariance.mean),
        covariance._parts,
        covariance._known,
    )


def _broadcastable(left: Sequence[int], right: Sequence[int]) -> bool:
    return all(a in (1, b) or b == 1 for a, b in zip(left[::-1], right[::-1], strict=False))


def _as_mean(mean: Tensor) -> Tensor:
    mean = as_real("mean", mean)
    if mean.ndim == 0 or mean.shape[-1] == 0:
        raise ValueError(f"mean must have shape (B, n) with n >= 1, got {tuple(mean.shape)}.")
    return mean


def _per_row(name: str, value: Tensor, mean: Tensor, tail: tuple[int, ...]) -> Tensor:
    """``value`` broadcast to ``(*batch, *tail)``, with the batch axes flattened to one."""
    value = as_real(name, value, mean.device)
    batch = mean.shape[:-1]
    shape = (*batch, *tail)
    if value.shape != shape:
        lead = value.ndim - len(tail)
        sizes = zip(value.shape[:lead][::-1], batch[::-1], strict=False)
        fits = 0 <= lead <= len(batch) and all(size in (1, full) for size, full in sizes)
        if not fits or value.shape[lead:] != tail:
            raise ValueError(
                f"{name} must have shape {shape} for a mean of shape {tuple(mean.shape)}, "
                f"got {tuple(value.shape)}."
            )
        value = value.expand(shape)
    return value if len(batch) == 1 else value.reshape(math.prod(batch), *tail)


def _term(
    k_name: str, k: Tensor | None, gram_name: str, gram: Tensor | None, mean: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    if k is None and gram is None:
        return None, None
    if k is None or gram is None:
        raise ValueError(f"{k_name} and {gram_name} must be given together, or both be None.")
    n = mean.shape[-1]
    return _per_row(k_name, k, mean, ()), _per_row(gram_name, gram, mean, (n, n))
