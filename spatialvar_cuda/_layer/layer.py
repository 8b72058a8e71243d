"""The drop-in layer."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._common.arguments import apply_mask, as_real, as_target, reads_values
from .._common.precision import WideBuffers
from .._common.rows import take_rows
from .._distributions.gaussian import Gaussian
from .._distributions.statistics import centre_and_spread
from .._heads.expansion import Expansion, concatenate
from .._heads.learned import SpatialVarianceHead
from ..kernels._gaussian.faults import refuse_infinite_targets, refuse_values
from ..taylor import Options, in_eval_mode, taylor_terms
from .model import (
    Model,
    call_and_capture,
    call_model,
    check_batch,
    flatten_rows,
    refuse_recomputation,
)


class SpatialVariance(WideBuffers):
    """Gives a regression model a covariance per sample, ``Σ = k1·JJᵀ + k2·Tr(H_i H_j) + k3``.

    The mean is the model's output in whatever mode the model is in. ``J`` and ``H`` are those of
    the model in eval mode, and carry no gradient unless ``differentiable=True``.

    Args:
        model: A module or function from ``(B, ...)`` to ``(B, ...)`` or to ``(mean, *extras)``.
        in_features: ``m``, the size of one sample of ``x``, or of the output of submodule ``at``.
        out_features: ``n``, the size of one sample of the mean.
        head: Maps ``(point, *extras)`` to ``(k1, k2, factor)``, with ``k3 = factor·factorᵀ``.
            The default is a ``SpatialVarianceHead``.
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

    def __init__(
        self,
        model: Model,
        in_features: int,
        out_features: int,
        *,
        head: nn.Module | None = None,
        proxy: Model | None = None,
        input_covariance: Tensor | None = None,
        validate_args: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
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
        self.head = head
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

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def forward(
        self, x: Tensor | Expansion, *context: Any, input_covariance: Tensor | None = None
    ) -> Gaussian:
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
        return self._distribution(self.head, x)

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
        model, chunks = in_eval_mode(self.model), []
        for rows in _batches(x, batch_size):
            noise = input_covariance
            if noise is not None and noise.ndim == 3:
                noise = take_rows(noise, rows, len(x))
            chunks.append(self._expand(model, x[rows], take_rows(context, rows, len(x)), noise))
        return concatenate(chunks)

    @torch.no_grad()
    def initialize(
        self,
        x: Tensor | Expansion,
        y: Tensor,
        *context: Any,
        mask: Tensor | None = None,
        max_rows: int = 8192,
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
            order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0), device="cpu")
            rows = order[:max_rows]
            x, y, context = x[rows], y[rows], take_rows(context, rows, len(y))
        unseen = y.isnan().all(0).nonzero().flatten().tolist()
        if unseen:
            raise ValueError(f"y must have a value for every target, but {unseen} have none.")
        if not isinstance(x, Expansion):
            if self.input_variance is not None:
                self._measure_inputs(x, context, batch_size)
            x = self.precompute(x, *context, batch_size=batch_size)
        refuse_values("The model's output", x.mean, ~x.mean.isfinite(), "finite")
        start(x, as_target("y", y, x.mean))
        return self

    def _measure_inputs(self, x: Tensor, context: tuple[Any, ...], batch_size: int) -> None:
        model = in_eval_mode(self.model)
        points = [
            self._run(model, x[rows], take_rows(context, rows, len(x))).point
            for rows in _batches(x, batch_size)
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
            raise ValueError("initialize needs at least one row, got none.")
        y = apply_mask(y, mask)
        refuse_infinite_targets("y", y)
        return y


def _batches(x: Tensor, batch_size: int) -> list[slice]:
    check_batch(x)
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer, got {batch_size!r}.")
    return [slice(start, start + batch_size) for start in range(0, max(len(x), 1), batch_size)]
