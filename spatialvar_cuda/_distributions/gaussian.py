"""The predicted distribution: a batch of Gaussians whose covariance is assembled on demand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .._common.arguments import (
    as_mean,
    as_real,
    check_group_size,
    per_row,
    per_target,
    read_targets,
    reads_values,
    refuse_mps,
)
from ..kernels._gaussian.faults import first_row, refuse_infinite_targets, refuse_values
from ..kernels._gaussian.op import evaluate
from ..kernels._gaussian.twin import LOG_2PI, Parts, poison, summands
from .moments import Moments

# Two values of a known target agree if they differ by no more than float32 rounding explains.
_AGREEMENT = 1e-5
# Scoring many values per distribution repeats Σ for each. At most this many numbers at a time.
_REPEAT_LIMIT = 2**22

# backend, validate_args, output_shape
_Settings = tuple[str, bool | None, tuple[int, ...] | None]


class Shares(NamedTuple):
    """Each term's share of Σ. The three sum to 1."""

    jacobian: Tensor
    hessian: Tensor
    residual: Tensor


# A dataclass only so that DistributedDataParallel, which ignores pytrees, finds its tensors.
@dataclass(init=False, repr=False, eq=False)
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

    _moments: Moments
    extras: tuple[Any, ...]

    arg_constraints = {}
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
        mean = as_mean(mean)
        if mean.is_mps:
            refuse_mps("mean", mean.device)
        covariance = per_row("covariance", covariance, mean, (mean.shape[-1],) * 2)
        self._moments = Moments(mean, Parts(covariance), None, True)
        self._settings: _Settings = (backend, validate_args, None)
        self.extras = extras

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
        output_shape: tuple[int, ...] | None = None,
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
            output_shape: Another shape that one sample's targets may come in, such as ``(K, 2)``.
        """
        mean = as_mean(mean)
        if mean.is_mps:
            refuse_mps("mean", mean.device)
        k1, jacobian_gram = _term("k1", k1, "jacobian_gram", jacobian_gram, mean)
        k2, hessian_gram = _term("k2", k2, "hessian_gram", hessian_gram, mean)
        if factor is not None:
            columns = factor.shape[-1] if as_real("factor", factor).ndim else 1
            factor = per_row("factor", factor, mean, (mean.shape[-1], columns))
        elif k1 is None and k2 is None:
            raise ValueError("Σ needs at least one of jacobian_gram, hessian_gram and factor.")
        moments = Moments(mean, Parts(None, k1, jacobian_gram, k2, hessian_gram, factor))
        return _build(moments, (backend, validate_args, output_shape), extras)

    def __repr__(self) -> str:
        return f"Gaussian(mean: {tuple(self.mean.shape)}, {self.mean.dtype}, {self.mean.device})"

    @property
    def _batch_shape(self) -> torch.Size:  # type: ignore[override]
        return self.mean.shape[:-1]

    @property
    def _event_shape(self) -> torch.Size:  # type: ignore[override]
        return self.mean.shape[-1:]

    @property
    def mean(self) -> Tensor:
        """``(B, n)``."""
        return self._moments.mean

    @property
    def mode(self) -> Tensor:
        """``(B, n)``, the mean."""
        return self.mean

    @property
    def variance(self) -> Tensor:
        """``(B, n)``, the diagonal of Σ."""
        return self.covariance_float64.diagonal(dim1=-2, dim2=-1).to(self.mean.dtype)

    @property
    def covariance_matrix(self) -> Tensor:
        """``(B, n, n)``, Σ rounded to the mean's dtype."""
        return self.covariance_float64.to(self.mean.dtype)

    @property
    def covariance_float64(self) -> Tensor:
        """``(B, n, n)``, Σ before rounding. Use this one to factorise, invert or filter."""
        moments = self._moments
        if (matrix := moments.parts.covariance) is not None:
            return matrix if matrix.dtype is torch.float64 else matrix.double()
        return self._evaluate("assemble", moments, moments.mean, None)[0]

    @property
    def scale_tril(self) -> Tensor:
        """``(B, n, n)``, the lower Cholesky factor of Σ, rounded to the mean's dtype."""
        return self.scale_tril_float64.to(self.mean.dtype)

    @property
    def scale_tril_float64(self) -> Tensor:
        """``(B, n, n)``, the factor before rounding. A known target's row and column are 0."""
        lower, known = self._cholesky(), self._moments.known
        return lower if known is None else lower * ~known[..., None]

    @property
    def known(self) -> Tensor:
        """``(B, n)``, True for the targets that ``condition`` has fixed."""
        known = self._moments.known
        return torch.zeros_like(self.mean, dtype=torch.bool) if known is None else known

    def entropy(self) -> Tensor:
        """``(B,)``, the entropy of the targets that are not known."""
        half_log_det = self._cholesky().diagonal(dim1=-2, dim2=-1).log().sum(-1)
        free = (~self.known).sum(-1, dtype=torch.float64)
        return (half_log_det + free * (1 + LOG_2PI) / 2).to(self.mean.dtype)

    def shares(self) -> Shares:
        """Each term's share of Σ, ``Tr(Σ⁻¹·term) / n``, ``(B,)``. Units do not affect it.

        A Gaussian that was given a covariance, or conditioned, is all ``residual``.
        """
        lower = self._cholesky()
        jacobian, hessian = (
            0 * lower[..., 0, 0]
            if term is None
            else torch.cholesky_solve(term, lower).diagonal(dim1=-2, dim2=-1).mean(-1)
            for term in summands(self._moments.parts)[:2]
        )
        shares = (jacobian, hessian, 1 - jacobian - hessian)
        return Shares(*(share.to(self.mean.dtype) for share in shares))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """``(*sample_shape, B, n)``, differentiable. Known targets keep their value exactly."""
        lower = self.scale_tril_float64
        shape = (*self.mean.shape, math.prod(sample_shape))
        noise = torch.randn(shape, dtype=self.mean.dtype, device=lower.device)
        draws = self.mean + (lower @ noise.double()).movedim(-1, 0)
        return draws.reshape(*sample_shape, *self.mean.shape).to(self.mean.dtype)

    def log_prob(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Log density of the observed targets: ``(B,)``, and 0 for a row with none.

        Known targets add nothing, unless ``value`` contradicts one, which gives ``-inf``.

        Args:
            value: ``(B, n)`` or ``(..., B, n)``, or shaped like the model's output.
            mask: True where observed: one flag per target, or ``(B, K)`` for ``K`` equal groups.
                Whatever ``value`` holds elsewhere is ignored.
        """
        return self._score("log_prob", "value", self._targets("value", value, mask))

    def mahalanobis(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """``sqrt(rᵀΣ⁻¹r)`` over the observed targets, ``(B,)``. Arguments as for ``log_prob``."""
        return self._score("mahalanobis", "value", self._targets("value", value, mask))

    def conditional_errors(
        self, value: Tensor, group_size: int = 1, mask: Tensor | None = None
    ) -> Tensor:
        """Distance from each group of targets to its mean given all other observed targets.

        Returns:
            ``(B, n / group_size)``, NaN for a group with nothing to predict. CMAE is their mean.
        """
        check_group_size(group_size, self.mean.shape[-1])
        moments, target, _ = self._align("value", self._targets("value", value, mask))
        return self._evaluate("conditional_errors", moments, target, "value", group_size)[0]

    def condition(self, observed: Tensor, mask: Tensor | None = None) -> "Gaussian":
        """The Gaussian over all ``n`` targets given some of them, exact where they are known.

        Args:
            observed: ``(B, n)``, NaN where unknown. The pattern may differ from row to row.
            mask: As for ``log_prob``.
        """
        moments, target, clash = self._align("observed", self._targets("observed", observed, mask))
        known = target == target
        if clash is not None:
            if reads_values(clash, self._settings[1]) and clash.any():
                raise ValueError(
                    f"observed contradicts a target that is already known, in row "
                    f"{first_row(clash.reshape(-1))}. Condition the original distribution instead."
                )
            moments = moments._replace(mean=moments.mean.masked_fill(clash[..., None], math.nan))
            known = known | self.known
        mean, covariance = self._evaluate("condition", moments, target, "observed")
        return _build(Moments(mean, Parts(covariance), known), self._settings, self.extras)

    def marginal(self, indices: Sequence[int] | slice | Tensor) -> "Gaussian":
        """The Gaussian of the targets at ``indices``, in that order."""
        n = self.mean.shape[-1]
        try:
            index = torch.arange(n, device=self.mean.device)[
                indices if isinstance(indices, slice | Tensor) else list(indices)
            ].reshape(-1)
        except (IndexError, TypeError) as error:
            raise ValueError(f"indices must select among {n} targets, got {indices!r}.") from error
        if len(index) == 0:
            raise ValueError(f"indices must select at least one target, got {indices!r}.")
        return self._derive(self._vetted().marginal(index))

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
        mean, n = self.mean, self.mean.shape[-1]
        gains = per_target("scale", scale, mean, n)
        if matrix is None:
            linear = torch.diag_embed(gains)
        else:
            k = matrix.shape[-2] if as_real("matrix", matrix).ndim > 1 else 1
            linear = per_row("matrix", matrix, mean, (k, n)) * gains[..., None, :]
        offset = per_target("shift", shift, mean, linear.shape[-2])
        if reads_values(mean, self._settings[1]):
            for name, value in (("scale", gains), ("matrix", linear), ("shift", offset)):
                refuse_values(name, value, ~value.isfinite(), "finite")
        return self._derive(self._vetted().affine(linear, offset))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Gaussian":
        """The same distributions, broadcast to ``batch_shape``."""
        return self._derive(self._moments.expand(batch_shape))

    def __getitem__(self, rows: Any) -> "Gaussian":
        """The Gaussians of some rows of the batch. ``extras`` are not carried over."""
        return _build(self._moments.select(rows), self._settings, ())

    def _derive(self, moments: Moments) -> "Gaussian":
        same = moments.mean.shape[-1] == self.mean.shape[-1]
        return _build(moments, self._settings if same else (*self._settings[:2], None), self.extras)

    def _targets(self, name: str, value: Tensor, mask: Tensor | None) -> Tensor:
        return read_targets(name, value, mask, self._moments.mean, self._settings[2])

    def _align(self, name: str, target: Tensor) -> tuple[Moments, Tensor, Tensor | None]:
        """Broadcast with ``target``, hide what is known, and find the rows that contradict it."""
        moments = self._moments
        if target.shape != moments.mean.shape:
            shape = torch.broadcast_shapes(target.shape, moments.mean.shape)
            moments, target = moments.expand(shape[:-1]), target.expand(shape)
        if moments.known is None:
            return moments, target, None
        if reads_values(target, self._settings[1]):
            refuse_infinite_targets(name, target)
        differs = (target - moments.mean).abs() > _AGREEMENT * moments.mean.abs()
        return moments, moments.hide_known(target), (differs & moments.known).any(-1)

    def _evaluate(
        self, op: str, moments: Moments, target: Tensor, name: str | None, group_size: int = 1
    ) -> Sequence[Tensor]:
        """Run a kernel on aligned tensors. ``name`` is what an error calls ``target``."""
        mean, parts, _, given = moments
        if mean.ndim != 2:
            rows = target.reshape(-1, mean.shape[-1])
            results = self._evaluate(op, moments.flat(), rows, name, group_size)
            return [r.reshape((*mean.shape[:-1], *r.shape[1:])) if r.ndim else r for r in results]
        backend, validate, _ = self._settings
        check = name if (mean.is_cpu if validate is None else validate) else None
        return evaluate(op, mean, target, parts, given, backend, check, group_size)

    def _score(self, op: str, name: str, target: Tensor) -> Tensor:
        if target.ndim > self._moments.mean.ndim:
            repeated = max(target.shape[1:].numel(), self.mean.numel(), 1) * target.shape[-1]
            step = max(1, _REPEAT_LIMIT // repeated)
            if len(target) > step:
                return torch.cat([self._score(op, name, some) for some in target.split(step)])
        moments, target, clash = self._align(name, target)
        out = self._evaluate(op, moments, target, name)[0]
        if clash is None:
            return out
        return out + torch.where(clash, -math.inf if op == "log_prob" else math.inf, 0.0)

    def _cholesky(self) -> Tensor:
        """The float64 factor of each Σ, with the identity's rows at known targets."""
        moments = self._moments
        target = moments.hide_known(moments.mean.detach())
        return self._evaluate("cholesky", moments, target, "mean")[0]

    def _vetted(self) -> Moments:
        """The moments, with a caller's Σ checked before a map can hide what is wrong with it."""
        moments = self._moments
        if moments.parts.covariance is None or not moments.given:
            return moments
        with torch.no_grad():
            spoil = poison(self._cholesky()[..., :1, :1].isfinite())
        return Moments(moments.mean, Parts(moments.parts.covariance * spoil))


def as_gaussian(mean: Tensor, covariance: Tensor | Gaussian) -> Gaussian:
    """``Gaussian(mean, covariance)``. A Gaussian stands for its own Σ, unrounded."""
    if not isinstance(covariance, Gaussian):
        return Gaussian(mean, covariance)
    mean = covariance._targets("mean", mean, None).expand_as(covariance.mean)
    return covariance._derive(covariance._moments._replace(mean=mean))


def _build(moments: Moments, settings: _Settings, extras: tuple[Any, ...]) -> Gaussian:
    dist = object.__new__(Gaussian)
    dist._moments, dist._settings, dist.extras = moments, settings, extras
    return dist


def _term(
    k_name: str, k: Tensor | None, gram_name: str, gram: Tensor | None, mean: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    if k is None and gram is None:
        return None, None
    if k is None or gram is None:
        raise ValueError(f"{k_name} and {gram_name} must be given together, or both be None.")
    n = mean.shape[-1]
    return per_row(k_name, k, mean, ()), per_row(gram_name, gram, mean, (n, n))
