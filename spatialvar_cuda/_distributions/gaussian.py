"""The predicted distribution: a batch of Gaussians whose covariance is assembled on demand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from .._common.arguments import as_mean, as_real, per_row, reads_values, refuse_mps
from .._common.rows import map_tensors
from ..kernels._gaussian.faults import first_row, refuse_infinite_targets
from ..kernels._gaussian.op import evaluate
from ..kernels._gaussian.twin import LOG_2PI, Parts, poison, summands
from .base import Predictive, Settings, Shares
from .moments import Moments, disagree

# Residuals are scaled down to this size for `_peak_and_distance`, so that their squares fit.
_LARGEST_RESIDUAL = 1e120


# A dataclass only so that DistributedDataParallel, which ignores pytrees, finds its tensors.
@dataclass(init=False, repr=False, eq=False)
class Gaussian(Predictive):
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
        self._settings = (backend, validate_args, None)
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

    @property
    def mean(self) -> Tensor:
        """``(B, n)``."""
        return self._moments.mean

    _like = mean

    def gaussian(self) -> "Gaussian":
        """Itself."""
        return self

    @property
    def covariance_float64(self) -> Tensor:
        """``(B, n, n)``, Σ before rounding. Use this one to factorise, invert or filter."""
        moments = self._moments
        matrix, *terms = moments.parts
        if matrix is not None and all(term is None for term in terms):
            return matrix if matrix.dtype is torch.float64 else matrix.double()
        return self._evaluate("assemble", moments, moments.mean, None)[0]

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

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same distributions, broadcast to ``batch_shape``."""
        return self._derive(self._moments.expand(batch_shape))

    def __getitem__(self, rows: Any) -> Self:
        """The Gaussians of some rows of the batch. ``extras`` are not carried over."""
        return _build(self._moments.select(rows), self._settings, ())

    def _log_prob(self, name: str, target: Tensor) -> Tensor:
        moments, target, clash = self._align(name, target)
        out = self._evaluate("log_prob", moments, target, name)[0]
        return out if clash is None else out + torch.where(clash, -math.inf, 0.0)

    def _mahalanobis(self, name: str, target: Tensor) -> Tensor:
        moments, target, clash = self._align(name, target)
        out = self._evaluate("mahalanobis", moments, target, name)[0]
        return out if clash is None else out + torch.where(clash, math.inf, 0.0)

    def _conditional_errors(self, name: str, target: Tensor, group_size: int) -> Tensor:
        moments, target, _ = self._align(name, target)
        return self._evaluate("conditional_errors", moments, target, name, group_size)[0]

    def _quantile(self, tail: float, upper: bool) -> Tensor:
        reach = NormalDist().inv_cdf(tail) * self._deviation()
        return (self.mean - reach if upper else self.mean + reach).to(self.mean.dtype)

    def _condition(self, observed: Tensor) -> Self:
        moments, target, clash = self._align("observed", observed)
        known = target == target
        if clash is not None:
            if self._checks_values() and clash.any():
                raise ValueError(
                    f"observed contradicts a target that is already known, in row "
                    f"{first_row(clash.reshape(-1))}. Condition the original distribution instead."
                )
            moments = moments._replace(mean=moments.mean.masked_fill(clash[..., None], math.nan))
            known = known | self.known
        mean, covariance = self._evaluate("condition", moments, target, "observed")
        return self._derive(Moments(mean, Parts(covariance), known))

    def _marginal(self, index: Tensor) -> Self:
        return self._derive(self._vetted().marginal(index))

    def _affine(self, matrix: Tensor, shift: Tensor) -> Self:
        return self._derive(self._vetted().affine(matrix, shift))

    def _to(self, device: torch.device, dtype: torch.dtype) -> Self:
        extras = map_tensors(lambda tensor: tensor.to(device), self.extras)
        return _build(self._moments.to(device, dtype), self._settings, extras)

    def _derive(self, moments: Moments) -> Self:
        same = moments.mean.shape[-1] == self.mean.shape[-1]
        return _build(moments, self._settings if same else (*self._settings[:2], None), self.extras)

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
        clash = (disagree(target, moments.mean) & moments.known).any(-1)
        return moments, moments.hide_known(target), clash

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

    def _peak_and_distance(
        self, name: str, moments: Moments, target: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What any elliptical density is made of, in float64, for aligned tensors.

        One call of the kernel scores the target and the mean, and its backward pass serves both.

        Returns:
            The log density at the mean, ``rᵀΣ⁻¹r·shrink²``, and ``shrink``. That is 1 unless the
            square would overflow.
        """
        mean, target = moments.mean.double(), target.double()
        size = (target.detach() - mean.detach()).nan_to_num(0.0, 0.0, 0.0).abs().amax(-1)
        shrink = (_LARGEST_RESIDUAL / size).clamp(max=1.0)
        gains = torch.stack((shrink, torch.zeros_like(shrink)))[..., None]
        both = moments.expand(gains.shape[:-1])._replace(mean=gains * mean)
        density, peak = self._evaluate("log_prob", both, gains * target, name)[0].unbind()
        return peak, 2 * (peak - density), shrink

    def _deviation(self) -> Tensor:
        """``(B, n)`` in float64, with a finite gradient where it is 0."""
        variance = self._derive(self._vetted()).covariance_float64.diagonal(dim1=-2, dim2=-1)
        return variance.masked_fill(variance == 0, 1.0).sqrt() * (variance != 0)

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
        covariance = moments.parts.covariance * spoil
        return Moments(moments.mean, moments.parts._replace(covariance=covariance))


def as_gaussian(mean: Tensor, covariance: Tensor | Predictive) -> Gaussian:
    """``Gaussian(mean, covariance)``. A distribution stands for its own Σ, unrounded."""
    if not isinstance(covariance, Predictive):
        return Gaussian(mean, covariance)
    covariance = covariance.gaussian()
    mean = covariance._targets("mean", mean, None).expand_as(covariance.mean)
    return covariance._derive(covariance._moments._replace(mean=mean))


def _build(moments: Moments, settings: Settings, extras: tuple[Any, ...]) -> Any:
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
