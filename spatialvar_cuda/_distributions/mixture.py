"""A batch of mixtures. The components are one more batch axis, so a kernel takes all at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._common.arguments import per_row
from ..kernels._gaussian.faults import first_row, refuse_values
from ..kernels._gaussian.twin import poison, summands
from .base import Predictive, Settings, check_distribution
from .gaussian import Gaussian
from .mixture_math import leave_out_errors, lower_quantile, safe_log
from .moments import Moments, disagree, from_summands, join
from .student import GAUSSIAN_DF, StudentT

Component = Gaussian | StudentT
T = TypeVar("T")


# A dataclass only so that DistributedDataParallel, which ignores pytrees, finds its tensors.
@dataclass(init=False, repr=False, eq=False)
class Mixture(Predictive):
    """A batch of mixtures of Gaussians and Student-t, with the members of ``Gaussian``.

    ``mode``, ``entropy`` and ``shares`` have no exact form, and are those of ``gaussian()``.

    Args:
        components: ``K`` distributions of one shape. A ``Mixture`` among them brings its own
            components. Or one ``Gaussian`` or ``StudentT`` with a mean of shape ``(B, K, n)``,
            which is not copied. The first gives ``extras``, ``backend`` and ``validate_args``.
        weights: ``(K,)`` or ``(B, K)``, or a list with a tensor for each component, such as
            ``[p, 1 - p]``. They are not negative, and are divided by their sum.

    Attributes:
        components: All of them as one distribution, with a mean of shape ``(B, K, n)``.
    """

    components: Component
    _log_weights: Tensor  # float64, (B, K)

    has_rsample = False

    def __init__(
        self, components: Sequence[Predictive] | Component, weights: Tensor | Sequence[float]
    ) -> None:
        if isinstance(components, Gaussian | StudentT):
            if components.batch_shape[-1:] in ((), (0,)):
                raise ValueError(
                    "components must have a mean of shape (B, K, n) with K >= 1, got "
                    f"{tuple(components.mean.shape)}. Or pass a list of distributions."
                )
            self.components = components
            self._log_weights = self._read_weights(weights, components.batch_shape[-1])
        else:
            members = _as_mixtures(components)
            self.components = _join([member.components for member in members])
            outer = self._read_weights(weights, len(members)).split(1, -1)
            nested = [share + each._log_weights for share, each in zip(outer, members, strict=True)]
            self._log_weights = torch.cat(nested, -1)
        self._check_known()

    @classmethod
    def _of(cls, components: Component, log_weights: Tensor) -> Self:
        dist = object.__new__(cls)
        dist.components, dist._log_weights = components, log_weights
        return dist

    def _read_weights(self, weights: Any, count: int) -> Tensor:
        if isinstance(weights, list | tuple) and any(isinstance(w, Tensor) for w in weights):
            wide: Any = {"dtype": torch.float64, "device": self._like.device}
            each = torch.broadcast_tensors(*[torch.as_tensor(w, **wide) for w in weights])
            weights = torch.stack(each, -1)
        elif isinstance(weights, list | tuple | np.ndarray):
            weights = torch.tensor(weights, dtype=torch.float64, device=self._like.device)
        elif isinstance(weights, Tensor) and not weights.is_complex():
            weights = weights.double()
        weights = per_row("weights", weights, self._like, (count,))
        total = weights.sum(-1, keepdim=True)
        valid = (weights >= 0) & weights.isfinite()
        if self._checks_values():
            rows, sums = weights.reshape(-1, count), total.reshape(-1)
            refuse_values("weights", rows, ~valid.reshape(-1, count), "finite and not negative")
            refuse_values("The sum of weights", sums, sums == 0, "positive")
        return safe_log(weights / total * poison(valid.all(-1, keepdim=True)))

    def _check_known(self) -> None:
        """A target that only some components have fixed would leave the mixture no density."""
        mean, _, known, _ = self._core._moments
        if known is None:
            return
        differs = (known != known[..., :1, :]) | (known & disagree(mean, mean[..., :1, :]))
        clash = differs.flatten(-2).any(-1)
        if self._checks_values() and clash.any():
            raise ValueError(
                "components must be conditioned on the same values, but they differ in row "
                f"{first_row(clash.reshape(-1))}. Condition the mixture instead."
            )
        self._log_weights = self._log_weights.masked_fill(clash[..., None], math.nan)

    @property
    def _core(self) -> Gaussian:
        return _core_of(self.components)

    @property
    def _df(self) -> Tensor:
        return _df_of(self.components).clamp(max=GAUSSIAN_DF)

    @property
    def _like(self) -> Tensor:
        return self.components.mean[..., 0, :]

    @property
    def _settings(self) -> Settings:  # type: ignore[override]
        return self.components._settings

    @property
    def extras(self) -> tuple[Any, ...]:  # type: ignore[override]
        """Further outputs of the model."""
        return self.components.extras

    @property
    def weights(self) -> Tensor:
        """``(B, K)``. Each row sums to 1."""
        return self._log_weights.exp().to(self._like.dtype)

    @property
    def mean(self) -> Tensor:
        """``(B, n)``."""
        return self._mean_float64().to(self._like.dtype)

    @property
    def known(self) -> Tensor:
        """``(B, n)``, True for the targets that ``condition`` has fixed."""
        return self.components.known[..., 0, :]

    def gaussian(self) -> Gaussian:
        """The Gaussian with the same mean and covariance. The spread of the means is residual."""
        each = self._on_components(lambda dist: dist.gaussian()._vetted())
        weights, mean = self._log_weights.exp()[..., None], self._mean_float64()
        jacobian, hessian, rest = (
            None if term is None else (weights[..., None] * term).sum(-3)
            for term in summands(each.parts)
        )
        offsets = (each.mean - mean[..., None, :]).masked_fill(self.components.known, 0.0)
        spread = (weights * offsets).mT @ offsets
        spread = (spread + spread.mT) / 2
        parts = from_summands(jacobian, hessian, spread if rest is None else rest + spread)
        known = None if each.known is None else self.known
        return self._core._derive(Moments(mean.to(each.mean.dtype), parts, known))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """``(*sample_shape, B, n)``. Gradients reach the components, and not the weights."""
        draws = self._on_components(lambda dist: dist.rsample(sample_shape))
        edges = self._log_weights.detach().exp().cumsum(-1)
        uniform = torch.rand((*draws.shape[:-2], 1), dtype=edges.dtype, device=edges.device)
        choice = (edges[..., :-1] <= uniform * edges[..., -1:]).sum(-1)
        chosen = draws.gather(-2, choice[..., None, None].expand_as(draws[..., :1, :]))
        return chosen[..., 0, :].masked_fill(edges[..., -1:].isnan(), math.nan)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same distributions, broadcast to ``batch_shape``."""
        shape = (*batch_shape, self._log_weights.shape[-1])
        return self._of(self.components.expand(shape), self._log_weights.expand(shape))

    def __getitem__(self, rows: Any) -> Self:
        """The distributions of some rows of the batch. ``extras`` are not carried over."""
        index = (*(rows if isinstance(rows, tuple) else (rows,)), slice(None))
        return self._of(self.components[index], self._log_weights[index])

    def log_prob(self, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """As ``Gaussian.log_prob``."""
        target = self._targets("value", value, mask)
        return self._in_chunks(self._log_prob, "value", target, self._log_weights.shape[-1])

    def _log_prob(self, name: str, target: Tensor) -> Tensor:
        # The weights' own sum is 0 but for rounding. It makes a row with no target exactly 0.
        joint, prior = self._joint(name, target), self._log_weights
        return (joint.logsumexp(-1) - prior.logsumexp(-1)).to(target.dtype)

    def _joint(self, name: str, target: Tensor) -> Tensor:
        """``(B, K)``, the log of each component's weight times its density."""

        def score(dist: Component, value: Tensor) -> Tensor:
            return _with_mean(dist, dist.mean.double())._log_prob(name, value)

        return self._log_weights + self._on_components(score, target.double())

    def _conditional_errors(self, name: str, target: Tensor, group_size: int) -> Tensor:
        errors, present = self._errors_and_presence(name, target, group_size)
        return errors.masked_fill(~present, math.nan).to(target.dtype)

    def _errors_and_presence(
        self, name: str, target: Tensor, group_size: int
    ) -> tuple[Tensor, Tensor]:
        """The errors in float64, and whether each group has a target. If not, its error is 0."""

        def factorise(dist: Component, value: Tensor) -> tuple[Tensor, Tensor]:
            core = _core_of(dist)
            moments, value, _ = core._align(name, value)
            return core._evaluate("cholesky", moments, value, name)[0], value

        lower, each = self._on_components(factorise, target)
        seen = each == each
        residual = torch.where(seen, each.double() - self.components.mean.double(), 0.0)
        errors = leave_out_errors(lower, residual, seen, self._log_weights, self._df, group_size)
        present = seen[..., 0, :].unflatten(-1, (-1, group_size)).any(-1)
        return torch.linalg.vector_norm(errors, dim=-1), present

    def _quantile(self, tail: float, upper: bool) -> Tensor:
        widths = self._on_components(lambda dist: _core_of(dist)._deviation()).mT
        sign = -1.0 if upper else 1.0
        # Measured from the mean, so that a large offset costs no digits.
        mean = self._mean_float64()
        centres = sign * (self.components.mean.mT - mean[..., None])
        weights, df = self._log_weights.exp()[..., None, :], self._df[..., None, :]
        reach = lower_quantile(tail, weights, centres, widths, df).masked_fill(self.known, 0.0)
        return (mean + sign * reach).to(self._like.dtype)

    def _condition(self, observed: Tensor) -> Self:
        components = self._on_components(lambda dist, value: dist._condition(value), observed)
        return self._of(components, self._joint("observed", observed).log_softmax(-1))

    def _marginal(self, index: Tensor) -> Self:
        return self._of(self._on_components(lambda dist: dist._marginal(index)), self._log_weights)

    def _affine(self, matrix: Tensor, shift: Tensor) -> Self:
        core = self._core._derive(self._on_components(lambda dist: _core_of(dist)._vetted()))
        core = core._affine(matrix[..., None, :, :], shift[..., None, :])
        components = _with_core(self.components, core)
        return self._of(components, self._log_weights)

    def _to(self, device: torch.device, dtype: torch.dtype) -> Self:
        return self._of(self.components._to(device, dtype), self._log_weights.to(device))

    def _mean_float64(self) -> Tensor:
        means = self.components.mean.double()
        mean = (self._log_weights.exp()[..., None] * means).sum(-2)
        return torch.where(self.known, means[..., 0, :], mean)

    def _shifted(self, shift: Tensor) -> Self:
        means = self.components.mean + shift[..., None, :]
        return self._of(_with_mean(self.components, means), self._log_weights)

    def _on_components(self, action: Callable[..., T], *tensors: Tensor) -> T:
        """``action(components, *tensors)``. Each of ``tensors`` is ``(..., n)`` and serves all."""
        try:
            return action(self.components, *[tensor[..., None, :] for tensor in tensors])
        except ValueError:
            # That error counts components as rows. One component alone names the true row.
            for k in range(self._log_weights.shape[-1]):
                try:
                    action(self.components[..., k], *tensors)
                except ValueError as error:
                    raise ValueError(f"In component {k}, {error}") from None
            raise


def _with_mean(component: Component, mean: Tensor) -> Component:
    core = _core_of(component)
    return _with_core(component, core._derive(core._moments._replace(mean=mean)))


def _with_core(component: Component, core: Gaussian) -> Component:
    return StudentT._of(core, component._df) if isinstance(component, StudentT) else core


def _core_of(component: Component) -> Gaussian:
    return component._core if isinstance(component, StudentT) else component


def _df_of(component: Component) -> Tensor:
    if isinstance(component, StudentT):
        return component._df
    return component.mean.new_full(component.batch_shape, math.inf, dtype=torch.float64)


def _as_mixtures(components: Any) -> list[Mixture]:
    """Each of a list as a mixture, of one component if it is not one already."""
    if not isinstance(components, Sequence):
        raise TypeError(
            "components must be a list of distributions, or one Gaussian or StudentT with a mean "
            f"of shape (B, K, n), got {type(components).__name__}."
        )
    if not components:
        raise ValueError("components must hold at least one distribution, got none.")
    members = []
    for k, each in enumerate(components):
        check_distribution(f"components[{k}]", each)
        like, first = each._like, components[0]._like
        if (like.shape, like.dtype, like.device) != (first.shape, first.dtype, first.device):
            raise ValueError(
                "components must share one shape, dtype and device, but the first is "
                f"{components[0]} and number {k} is {each}."
            )
        if not isinstance(each, Mixture):
            alone = each[..., None]
            _core_of(alone).extras = each.extras
            each = Mixture._of(alone, like.new_zeros(alone.batch_shape, dtype=torch.float64))
        members.append(each)
    return members


def _join(batches: Sequence[Component]) -> Component:
    cores = [_core_of(batch) for batch in batches]
    core = cores[0]._derive(join([each._moments for each in cores]))
    if not any(isinstance(batch, StudentT) for batch in batches):
        return core
    return StudentT._of(core, torch.cat([_df_of(batch) for batch in batches], -1))
