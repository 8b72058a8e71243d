"""The drop-in layer."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._common.arguments import apply_mask, as_real, as_target, reads_values
from .._common.precision import WideBuffers
from .._common.progress import ProgressBar
from .._common.rows import Rows, flatten, has_rows, map_tensors, take_rows
from .._common.torch_private import PreparesLoading
from .._distributions.gaussian import Gaussian
from .._distributions.statistics import centre_and_spread
from .._distributions.student import StudentT
from .._heads.expansion import Expansion, concatenate
from .._heads.learned import SpatialVarianceHead
from ..kernels._gaussian.faults import refuse_infinite_targets, refuse_values
from ..taylor import Options, in_eval_mode, taylor_terms
from .fitting import START_ROWS, Schedule, check_trains_alone, fit_head
from .folds import assign_folds, read_groups, rows_within, spread_rows
from .model import (
    Model,
    call_and_capture,
    call_model,
    check_batch,
    flatten_rows,
    refuse_recomputation,
)

Family = Literal["gaussian", "student"]

# df = _LEAST_DF + exp(tail). Near 2 the likelihood would say nothing about the covariance's size.
_LEAST_DF = 3.0
_FIRST_TAIL = math.log(8.0 - _LEAST_DF)
_LARGEST_TAIL = 20.0


class SpatialVariance(WideBuffers, PreparesLoading):
    """Gives a regression model a covariance per sample, ``Σ = k1·JJᵀ + k2·Tr(H_i H_j) + k3``.

    The mean is the model's output in whatever mode the model is in. ``J`` and ``H`` are those of
    the model in eval mode, and carry no gradient unless ``differentiable=True``.

    Args:
        model: A module or function from ``(B, ...)`` to ``(B, ...)`` or to ``(mean, *extras)``.
        in_features: ``m``, the size of one sample of ``x``, or of the output of submodule ``at``.
        out_features: ``n``, the size of one sample of the mean.
        head: Maps ``(point, *extras)`` to ``(k1, k2, factor)``, with ``k3 = factor·factorᵀ``.
            The default is a ``SpatialVarianceHead``.
        family: ``"student"`` predicts a ``StudentT`` with the same covariance. Its degrees of
            freedom are one more parameter of the layer, ``tail``: ``df = 3 + exp(tail)``.
        proxy: A smaller model with the same inputs and outputs, from which the derivatives are
            taken. ``at`` then names one of its submodules.
        input_covariance: The known covariance ``C`` of noise on the point, ``(m, m)``, or ``(m,)``
            for a diagonal. The terms become ``JCJᵀ`` and ``Tr(H_i C H_j C)``, and the mean moves
            by ``Tr(H_i C) / 2``.
        validate_args: As for ``Gaussian``.
        options: Those of ``curvature``: ``at``, ``order``, ``differentiable``, ``strategy``,
            ``backend``, ``memory_limit`` and ``probes``.
    """

    _version = 1
    input_covariance: Tensor | None
    input_variance: Tensor | None
    inflation: Tensor | None  # the factor on Σ that `fit` has measured
    family: Family = "gaussian"

    def __init__(
        self,
        model: Model,
        in_features: int,
        out_features: int,
        *,
        head: nn.Module | None = None,
        family: Family = "gaussian",
        proxy: Model | None = None,
        input_covariance: Tensor | None = None,
        validate_args: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
        if family not in ("gaussian", "student"):
            raise ValueError(f"family must be 'gaussian' or 'student', got {family!r}.")
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}.")
            if getattr(head, name, size) != size:
                raise ValueError(f"{name} is {size}, but the head's is {getattr(head, name)}.")
        self.in_features, self.out_features = in_features, out_features
        self.options = Options(**options)
        self.validate_args = validate_args
        self.model, self.proxy = model, proxy
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        dtype = torch.promote_types(like.dtype, torch.float32)
        if head is None:
            head = SpatialVarianceHead(in_features, out_features).to(like.device, dtype)
        self.head, self.family = head, family
        if family == "student":
            self.tail = nn.Parameter(torch.full((), _FIRST_TAIL, device=like.device, dtype=dtype))
        self._order = min(self.options.order, getattr(head, "order", 2))
        if self._order == 1:
            self.options = dataclasses.replace(self.options, order=1)

        # JJᵀ adds up derivatives along different inputs, so it depends on their units. Taking
        # them per standard deviation, which `initialize` measures, removes that.
        variance = None
        if input_covariance is not None:
            shapes = (in_features,), (in_features, in_features)
            if as_real("input_covariance", input_covariance).shape not in shapes:
                raise ValueError(
                    f"input_covariance must have shape {shapes[0]} or {shapes[1]}, "
                    f"got {tuple(input_covariance.shape)}. Pass one per sample to the call."
                )
            input_covariance = input_covariance.detach().to(like.device, copy=True)
        elif self._order and hasattr(head, "initialize"):
            variance = torch.ones(in_features, device=like.device, dtype=dtype)
        self.register_buffer("input_covariance", input_covariance)
        self.register_buffer("input_variance", variance)
        self.register_buffer("inflation", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "inflation"):
            self.register_buffer("inflation", None)

    def _prepare_loading(self, state: dict[str, Any], prefix: str) -> None:
        """``inflation`` exists only after ``fit``, so it comes and goes with the head's weights."""
        if f"{prefix}inflation" in state:
            saved = state[f"{prefix}inflation"]
            device = next(chain(self.parameters(), self.buffers()), saved).device
            self.inflation = torch.ones((), dtype=saved.dtype, device=device)
        elif any(key.startswith(f"{prefix}head.") for key in state):
            self.inflation = None

    def extra_repr(self) -> str:
        family = "" if self.family == "gaussian" else f", family={self.family!r}"
        return f"in_features={self.in_features}, out_features={self.out_features}{family}"

    def forward(
        self, x: Tensor | Expansion, *context: Any, input_covariance: Tensor | None = None
    ) -> Gaussian | StudentT:
        """The predicted distribution, with a mean of shape ``(B, n)``.

        Args:
            x: ``(B, ...)``, or rows of what ``precompute`` gave, in which case only the head runs.
            context: Further inputs of the model. They are not differentiated.
            input_covariance: Replaces the layer's for this call. It may be ``(B, m, m)`` too.
        """
        if not isinstance(x, Expansion):
            x = self._expand(self.model, x, context, input_covariance)
        elif context or input_covariance is not None:
            raise ValueError("With an Expansion, pass context and input_covariance to precompute.")
        tail = self.tail if self.family == "student" else None
        return self._predict(self.head, tail, x, self.inflation)

    def _predict(
        self, head: Model, tail: Tensor | None, x: Expansion, inflation: Tensor | None = None
    ) -> Gaussian | StudentT:
        dist = self._distribution(head, x)
        if inflation is not None:
            dist = dist._derive(dist._moments.scaled(inflation.double()))
        if tail is None:
            return dist
        return StudentT._matching(dist, _LEAST_DF + tail.double().clamp(max=_LARGEST_TAIL).exp())

    def _distribution(self, head: Model, x: Expansion) -> Gaussian:
        coefficients = head(x.point, *x.extras)
        if not isinstance(coefficients, tuple | list) or len(coefficients) != 3:
            raise TypeError(
                f"head must return (k1, k2, factor), got {type(coefficients).__name__}."
            )
        k1, k2, factor = coefficients
        if self._order < 2:
            k2 = None
        if (k1 is not None and x.jacobian_gram is None) or (
            k2 is not None and x.hessian_gram is None
        ):
            raise ValueError(
                "The head weighs a term that was not computed. Check the head's `order`, and "
                "that an Expansion comes from a layer of the same order."
            )
        return Gaussian.from_terms(
            x.mean,
            k1,
            None if k1 is None else x.jacobian_gram,
            k2,
            None if k2 is None else x.hessian_gram,
            factor,
            extras=x.extras,
            output_shape=x.output_shape,
            # The Gaussian has no Triton kernel, so that choice concerns the terms alone.
            backend="auto" if self.options.backend == "triton" else self.options.backend,
            validate_args=self.validate_args,
        )

    @torch.no_grad()
    def precompute(
        self,
        x: Tensor,
        *context: Any,
        input_covariance: Tensor | None = None,
        batch_size: int = 1024,
    ) -> Expansion:
        """Run the model in eval mode once, so that ``layer(expansion[rows])`` need not.

        The result holds for as long as the model does not change. Call ``initialize`` first: it
        sets the units in which the derivatives are taken. Context tensors with as many rows as
        ``x`` are split along with it.
        """
        return self._precompute(x, context, input_covariance, _batches(x, batch_size))

    @torch.no_grad()
    def initialize(
        self,
        x: Tensor | Expansion,
        y: Tensor,
        *context: Any,
        mask: Tensor | None = None,
        max_rows: int = START_ROWS,
        batch_size: int = 1024,
    ) -> "SpatialVariance":
        """Restart the head from the model's residual covariance on ``(x, y)``, in their units.

        From here on, derivatives are taken per standard deviation of each input, unless the layer
        has an ``input_covariance`` or ``x`` is an ``Expansion``. The model is left as it is.

        Args:
            x: ``(B, ...)``, or what ``precompute`` gave.
            y: ``(B, n)``, or shaped like the model's output. NaN is unobserved.
            mask: As for ``Gaussian.log_prob``.
            max_rows: A larger table is represented by a fixed random choice of this many rows.
        """
        start = getattr(self.head, "initialize", None)
        if start is None:
            raise TypeError(f"The head, a {type(self.head).__name__}, has no initialize method.")
        if not isinstance(x, Expansion):
            check_batch(x)
        y = self._check_targets(y, len(x), mask)
        if len(y) > max_rows:
            rows = spread_rows(len(y), max_rows)
            x, y, context = x[rows], y[rows], take_rows(context, rows, len(y))
        _refuse_unseen_targets(y)
        if not isinstance(x, Expansion):
            if self.input_variance is not None:
                self._measure_inputs(x, context, _batches(x, batch_size))
            x = self.precompute(x, *context, batch_size=batch_size)
        refuse_values("The model's output", x.mean, ~x.mean.isfinite(), "finite")
        start(x, as_target("y", y, x.mean))
        self.inflation = None
        if self.family == "student":
            self.tail.fill_(_FIRST_TAIL)
        return self

    @torch.inference_mode(False)
    @torch.no_grad()
    def fit(
        self,
        x: Tensor | Expansion,
        y: Tensor,
        *context: Any,
        groups: Any = None,
        mask: Tensor | None = None,
        input_covariance: Tensor | None = None,
        max_epochs: int = 200,
        patience: int = 10,
        learning_rate: float = 3e-3,
        batch_size: int = 1024,
        cache_limit: int = 2**30,
        seed: int = 0,
        progress: bool = True,
    ) -> "SpatialVariance":
        """Train the head alone, on rows that the model has not seen, and return the layer.

        The model runs once over the rows, in eval mode, and is left as it is. The head restarts
        as in ``initialize``. Cross-validation chooses how long it trains, and measures a factor on
        Σ, kept as ``inflation``, that gives it the right size on rows that the head has not seen.
        If this raises or is interrupted, the layer is as it was.

        Args:
            x: ``(B, ...)``, or what ``precompute`` gave.
            y: ``(B, n)``, or shaped like the model's output. NaN is unobserved.
            context: Further inputs of the model.
            groups: ``(B,)`` labels, such as the flight or the patient of each row. Validation then
                holds out whole groups, and otherwise blocks of consecutive rows.
            mask: As for ``Gaussian.log_prob``.
            input_covariance: As for a call of the layer.
            patience: Stop after this many epochs without a better held-out likelihood.
            batch_size: The most rows that the model runs on at once.
            cache_limit: Bytes for the model's outputs and terms. If the rows need more, a fixed
                random choice of them is used, with a warning.
            seed: For the order of the batches.
            progress: Show a progress bar on ``stderr``.
        """
        schedule = Schedule(max_epochs, patience, learning_rate, seed, progress)
        tail = self.tail if self.family == "student" else None
        check_trains_alone(self.head, tail, {"model": self.model, "proxy": self.proxy})
        if tail is not None and tail.requires_grad:
            tail = nn.Parameter(torch.full_like(tail, _FIRST_TAIL))
        if not isinstance(x, Expansion):
            _batches(x, batch_size)
        elif context or input_covariance is not None:
            raise ValueError("With an Expansion, pass context and input_covariance to precompute.")
        y = self._check_targets(y, len(x), mask).detach()
        labels = read_groups(groups, len(y))
        rows = self._rows_to_fit(x, y, context, cache_limit)
        _refuse_unseen_targets(y[rows])
        folds = assign_folds(len(rows), None if labels is None else labels[rows])

        variance = None if self.input_variance is None else self.input_variance.clone()
        try:
            if isinstance(x, Expansion):
                cache = x._map(lambda part: map_tensors(Tensor.detach, part))
                cache = cache if len(rows) == len(x) else cache[rows]
            else:
                cache = self._cache(x, rows, context, input_covariance, batch_size, progress)
            refuse_values("The model's output", cache.mean, ~cache.mean.isfinite(), "finite")
            y = as_target("y", y[rows], cache.mean)
            fitted, inflation = fit_head(self._predict, self.head, tail, cache, y, folds, schedule)
        except BaseException:
            if self.input_variance is not None and variance is not None:
                self.input_variance.copy_(variance)
            raise
        self.head.load_state_dict(fitted.head.state_dict())
        if fitted.tail is not None:
            self.tail.copy_(fitted.tail)
        self.inflation = y.new_full((), inflation)
        return self

    def _rows_to_fit(
        self, x: Tensor | Expansion, y: Tensor, context: tuple[Any, ...], cache_limit: int
    ) -> Tensor:
        """The indices, on the CPU, of the rows with a target, or of as many as the cache holds."""
        rows = (~y.isnan()).any(1).nonzero().flatten().cpu()
        if isinstance(x, Expansion):
            return rows
        if x.is_floating_point() and not math.isfinite(x.sum()):
            refuse_values("x", x, ~x.isfinite(), "finite")
        few = self._run(in_eval_mode(self.model), x[:2], take_rows(context, slice(2), len(x)))
        as_target("y", y, few.mean)
        kept = [leaf[0].nbytes for leaf in flatten(few._parts())[0] if has_rows(leaf, len(few))]
        row_bytes = sum(kept) + 8 * self._order * self.out_features**2
        return rows_within(rows, row_bytes, cache_limit)

    def _cache(
        self,
        x: Tensor,
        rows: Tensor,
        context: tuple[Any, ...],
        noise: Tensor | None,
        batch_size: int,
        progress: bool,
    ) -> Expansion:
        """``precompute`` at ``rows``, in the units of these inputs, with no copy of ``x``."""
        if self.input_variance is not None:
            sample = rows[spread_rows(len(rows), START_ROWS)]
            self._measure_inputs(x, context, sample.split(batch_size))
        return self._precompute(x, context, noise, rows.split(batch_size), progress)

    def _precompute(
        self,
        x: Tensor,
        context: tuple[Any, ...],
        noise: Tensor | None,
        batches: Sequence[Rows],
        progress: bool = False,
    ) -> Expansion:
        model, chunks = in_eval_mode(self.model), []
        with ProgressBar("terms", len(batches), progress) as bar:
            for rows in batches:
                some = noise if noise is None or noise.ndim != 3 else take_rows(noise, rows, len(x))
                chunks.append(self._expand(model, x[rows], take_rows(context, rows, len(x)), some))
                bar.show(len(chunks))
        return concatenate(chunks)

    def _measure_inputs(self, x: Tensor, context: tuple[Any, ...], batches: Sequence[Rows]) -> None:
        model = in_eval_mode(self.model)
        points = [
            self._run(model, x[rows], take_rows(context, rows, len(x))).point for rows in batches
        ]
        spread = centre_and_spread(torch.cat(points))[1]
        if self.input_variance is not None:
            self.input_variance.copy_(spread.square() if spread.any() else torch.ones_like(spread))

    def _run(self, model: Model, x: Tensor, context: tuple[Any, ...]) -> Expansion:
        """One call of the model or its stand-in: the mean, the extras and the point."""
        check_batch(x)
        rows, at = x.shape[0], self.options.at
        name = "x" if at is None else f"The output of {at!r}"
        if at is None:
            point = flatten_rows(name, x, rows, "in_features", self.in_features)
            output = call_model(model, x, context)
        else:
            output, point = call_and_capture(model, self.proxy, at, x, context)
            point = flatten_rows(name, point, rows, "in_features", self.in_features)
        mean, *extras = output if isinstance(output, tuple | list) else (output,)
        if not isinstance(mean, Tensor):
            raise TypeError(
                f"model must return a tensor or (mean, *extras), got {type(mean).__name__}."
            )
        if rows == 1 and mean.shape[:1] != (1,):  # squeeze() has dropped the batch axis
            mean = mean[None]
        flat = flatten_rows("The model's output", mean, rows, "out_features", self.out_features)
        if reads_values(x, self.validate_args) and not math.isfinite(point.detach().sum()):
            if at is not None:
                refuse_values("x", x, ~x.isfinite(), "finite")
            refuse_values(name, point, ~point.isfinite(), "finite")
        flat = as_real("The model's output", flat)
        return Expansion(flat, point, None, None, tuple(extras), tuple(mean.shape[1:]))

    def _expand(
        self, model: Model, x: Tensor, context: tuple[Any, ...], noise: Tensor | None
    ) -> Expansion:
        if self._order == 0:
            return self._run(model, x, context)
        source = self.model if self.proxy is None else self.proxy
        refuse_recomputation(source)
        run = self._run(model, x, context)
        if noise is None:
            noise = self.input_covariance
        metric = self.input_variance if noise is None else noise
        shifts = self._order == 2 and noise is not None
        checked = self.proxy is None and reads_values(x, self.validate_args)
        jacobian_gram, hessian_gram, trace = taylor_terms(
            source,
            x,
            context,
            self.options,
            metric,
            shifts,
            validate=self.validate_args is not False,
            mean=run.mean if checked else None,
        )
        if jacobian_gram.shape[1] != self.out_features:
            raise ValueError(
                f"proxy must have the model's {self.out_features} outputs, "
                f"got {jacobian_gram.shape[1]}."
            )
        mean = run.mean if trace is None else (run.mean + trace / 2).to(run.mean.dtype)
        second = hessian_gram if self._order == 2 else None
        return Expansion(mean, run.point, jacobian_gram, second, run.extras, run.output_shape)

    def _check_targets(self, y: Tensor, rows: int, mask: Tensor | None) -> Tensor:
        y = flatten_rows("y", as_real("y", y), rows, "out_features", self.out_features)
        if rows == 0:
            raise ValueError("x and y must hold at least one row, got none.")
        y = apply_mask(y, mask)
        refuse_infinite_targets("y", y)
        return y


def _refuse_unseen_targets(y: Tensor) -> None:
    unseen = y.isnan().all(0).nonzero().flatten().tolist()
    if unseen:
        raise ValueError(f"y must have a value for every target, but {unseen} have none.")


def _batches(x: Tensor, batch_size: int) -> list[slice]:
    check_batch(x)
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer, got {batch_size!r}.")
    return [slice(start, start + batch_size) for start in range(0, max(len(x), 1), batch_size)]
