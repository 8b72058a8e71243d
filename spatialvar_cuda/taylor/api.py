"""The engine's entry points."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._common.torch_private import (
    any_autocast,
    exporting,
    in_transform,
    saved_tensor_hooks,
    suspend_saved_tensor_hooks,
    version,
)
from ..kernels._backend import Backend
from ..kernels._ops import tracing
from ._options import CPU_MEMORY_LIMIT, Options, Strategy
from .capture.cache import Recording, canonical, memory_of
from .capture.problem import Problem
from .capture.stand_ins import Model
from .capture.switches import hold, restoring, rounding
from .capture.verify import agree, quickly_agree
from .errors import HiddenCurvature, ModelError, Unsupported
from .explanation import Explanation, explain_autodiff, explain_plan
from .export import exported_terms
from .graph.program import Program
from .run.autodiff import autodiff, survey
from .run.execute import execute
from .run.planner import Job, plan
from .run.seed import Seed
from .run.terms import Terms

T = TypeVar("T")

_TRIES = 3
_SLOW = (
    "spatialvar_cuda is using its exact but slow path because {}. register_rule can add a rule, "
    'and strategy="autodiff" accepts the slow path silently.'
)


class Curvature(NamedTuple):
    """``JJᵀ`` and ``Tr(H_i H_j)``, each ``(B, n, n)`` in float64."""

    jacobian_gram: Tensor
    hessian_gram: Tensor


def curvature(
    model: Model,
    x: Tensor,
    *context: Any,
    strategy: Strategy = "auto",
    backend: Backend = "auto",
    at: str | None = None,
    order: int = 2,
    input_covariance: Tensor | None = None,
    differentiable: bool = False,
    memory_limit: float | None = None,
    probes: int | None = None,
) -> Curvature:
    """The two terms of Spatial Variance for each sample: ``JJᵀ`` and ``G_ij = Tr(H_i H_j)``.

    ``J`` and ``H_i`` are the derivatives of the model in eval mode. The model is left as it is.

    Args:
        model: A module or function from ``(B, ...)`` to ``(B, ...)`` or to ``(mean, *extras)``.
            Trailing axes are flattened to ``m`` inputs and ``n`` outputs.
        x: ``(B, ...)``.
        context: Further arguments of the model, which are held fixed. A tensor whose first axis
            has ``B`` entries has one row per sample.
        strategy: ``"auto"`` takes the cheapest exact one. ``"sketch"`` estimates ``G`` without
            bias from torch's random generator. One that is named runs, or this raises.
        backend: The kernels to use, likewise.
        at: The name of a submodule. Derivatives are then taken in its output, and all that does
            not flow through it is held fixed.
        order: With 1, ``G`` is left at zero.
        input_covariance: ``C``, as ``(m,)`` variances, ``(m, m)`` or ``(B, m, m)``. The terms
            become ``JCJᵀ`` and ``Tr(H_i C H_j C)``.
        differentiable: Let gradients reach the weights, ``x`` and ``C`` through the terms.
        memory_limit: Bytes of working memory, beside the model, its inputs and the results. A job
            that cannot be cut to fit is refused. The default is 1 GiB or, on a GPU, about half of
            what is free.
        probes: The sketch's number of random pairs, 64 by default.
    Returns:
        Both terms, ``(B, n, n)``. They are float64, since rounding them to float32 can make them
        indefinite.
    """
    options = Options(strategy, backend, at, order, differentiable, memory_limit, probes)
    terms = taylor_terms(model, x, context, options, input_covariance)
    return Curvature(terms.jacobian_gram, terms.hessian_gram)


def explain(
    model: Model,
    x: Tensor,
    *context: Any,
    input_covariance: Tensor | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> Explanation:
    """Say how ``curvature`` would run with the same arguments, what it would cost, and why.

    With ``device``, the plan is the one that the arguments would get there. If that is ``"cuda"``
    and there is no GPU, it is an H100's.
    """
    settings = Options(**options)
    problem = Problem.of(model, x, context, settings.at)
    where = x.device if device is None else torch.device(device)

    def describe(graph: bool, exact: bool) -> Explanation:
        try:
            recording = _recording(problem, settings)
        except Unsupported as obstacle:
            return explain_autodiff(survey(problem, settings, graph), str(obstacle))
        program = recording.program
        seed = Seed.of(input_covariance, program.point.size, x, program.dtype)
        job = _job(x, seed, graph)._replace(device=where)
        return explain_plan(recording, plan(program, settings, job), seed, settings, job)

    return restoring(_in_plain_modes, describe, x, settings)


def taylor_terms(
    model: Model,
    x: Tensor,
    context: tuple[Any, ...],
    options: Options,
    input_covariance: Tensor | None = None,
    trace: bool = False,
    validate: bool = True,
    mean: Tensor | None = None,
) -> Terms:
    """``curvature`` with its options checked beforehand and, with ``trace``, ``Tr(H_i C)``.

    Without ``validate``, the values of ``x`` and ``input_covariance`` are trusted. ``mean`` is
    what the model has just returned, ``(B, n)``. A recording that does not give it is made again.
    """
    if exporting():
        problem = Problem.of(model, x, context, options.at)
        return exported_terms(problem, options, input_covariance, trace)
    run = torch.compiler.disable(_terms) if torch.compiler.is_compiling() else _terms
    return run(model, x, context, options, input_covariance, trace, validate, mean)


def _terms(
    model: Model, x: Tensor, context: tuple[Any, ...], options: Options, *rest: Any
) -> Terms:
    problem = Problem.of(canonical(model), x, context, options.at)
    return restoring(_in_plain_modes, _Request(problem, options, *rest).terms, x, options)


@dataclass
class _Request:
    problem: Problem
    options: Options
    covariance: Tensor | None
    trace: bool
    validate: bool
    mean: Tensor | None

    def terms(self, graph: bool, exact: bool) -> Terms:
        x = self.problem.x
        if self.validate and x.is_cpu and not (math.isfinite(x.sum().item()) or x.isfinite().all()):
            row = int((~x.isfinite()).nonzero()[0, 0])
            raise ValueError(f"x must be finite, but row {row} holds NaN or infinity.")
        try:
            return self._fast(graph, self.mean if exact else None)
        except Unsupported as error:
            obstacle = str(error)
        except HiddenCurvature:
            if self.options.strategy != "auto":
                raise
            obstacle = "a norm or abs is exactly 0 for some input, so a limit must be taken"
        terms = self._slow(graph)
        if obstacle:
            _warn_once(self.problem.model, _SLOW.format(obstacle))
        return terms

    def _fast(self, graph: bool, mean: Tensor | None) -> Terms:
        """``mean`` is the model's real output. If the replay differs, it is recorded again."""
        terms, program, output = self._replay(graph, mean is not None)
        if mean is None or output is None:
            return terms
        memory = memory_of(self.problem.model)
        if quickly_agree(output, mean, program.precision):
            memory.faithful.add(program.signature)
            return terms
        memory.forget()
        # Another thread may be loading weights. That is ruled out only if everything repeats.
        first, writes, precision = output, _writes(program), program.precision
        for _ in range(_TRIES):
            terms, program, output = self._replay(graph, True)
            if output is None or program.signature in memory.faithful:
                return terms
            repeats = (
                agree(output, first, precision)
                and agree(self.problem.real_mean(), mean, precision)
                and _writes(program) == writes
            )
            if not repeats:
                return terms
        raise ModelError(
            "A copy of the model does not give the model's output, so the terms would be wrong. "
            "The usual cause is code that compares one of the model's own objects with one that "
            "is kept on a class or a Python module. Keep that one on the model."
        )

    def _replay(self, graph: bool, check: bool) -> tuple[Terms, Program, Tensor | None]:
        """The terms and, with ``check``, the replay's output if the model's should be the same."""
        x, options = self.problem.x, self.options
        recording = _recording(self.problem, options)
        program, arguments = recording.program, recording.problem.arguments
        seed = Seed.of(self.covariance, program.point.size, x, program.dtype, self.validate)
        if not x.shape[0]:
            return Terms.empty(program.output.size, x, self.trace), program, None
        best, output = plan(program, options, _job(x, seed, graph)), None
        if check and recording.is_as_called:
            output = x.new_empty((x.shape[0], program.output.size), dtype=program.dtype)
        return execute(program, best, arguments, seed, options, self.trace, output), program, output

    def _slow(self, graph: bool) -> Terms:
        try:
            return autodiff(self.problem, self.options, self.covariance, self.trace, graph)
        except torch.OutOfMemoryError:
            raise
        except (ModelError, RuntimeError):  # Another thread may have been loading weights.
            pass
        return autodiff(self.problem.snapshot(), self.options, self.covariance, self.trace, graph)


def _writes(program: Program) -> list[tuple[int, int]]:
    return [(id(weight), version(weight)) for weight in program.weights]


def _in_plain_modes(function: Callable[[bool, bool], T], x: Tensor, options: Options) -> T:
    """Call ``function(graph, exact)`` outside the caller's modes and hooks.

    With ``graph``, autograd records the terms. ``exact`` says that those modes round nothing.
    """
    if in_transform():
        raise RuntimeError(
            "The terms cannot be computed inside a torch.func transform such as grad or vmap. Use "
            "backward(), with differentiable=True if gradients must pass through the terms."
        )
    graph = options.differentiable and torch.is_grad_enabled()
    if switches := rounding(x):
        hold(*switches)
    inference, autocast = torch.is_inference_mode_enabled(), any_autocast()
    if not (inference or autocast or saved_tensor_hooks()):
        torch.set_grad_enabled(graph)
        return function(graph, not switches)  # A stack would cost a tenth of a small call.
    with ExitStack() as stack:
        # Checkpointing counts the tensors that are saved, and recording saves some only once.
        suspend_saved_tensor_hooks(stack)
        if inference:
            stack.enter_context(torch.inference_mode(False))
        if autocast:
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
        torch.set_grad_enabled(graph)
        return function(graph, not (switches or autocast))


def _recording(problem: Problem, options: Options) -> Recording:
    """Raises ``Unsupported`` for the slow path, with no message if that was asked for."""
    if options.strategy == "autodiff":
        raise Unsupported
    limit = options.memory_limit or CPU_MEMORY_LIMIT  # for its checks, which take few rows
    try:
        return memory_of(problem.model).recording(problem, limit)
    except Unsupported as obstacle:
        if options.strategy == "auto":
            raise
        raise ModelError(
            f'strategy="{options.strategy}" cannot serve this model because {obstacle}. '
            'Use "auto", which falls back to autograd.'
        ) from obstacle


def _job(x: Tensor, seed: Seed, graph: bool) -> Job:
    diagonal = seed.factor is None
    return Job(max(x.shape[0], 1), x.device, torch.get_num_threads(), diagonal, graph, tracing(x))


def _warn_once(model: Model, message: str) -> None:
    warned = memory_of(model).warned
    if message not in warned:
        warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=8)
