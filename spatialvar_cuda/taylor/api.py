"""The engine's entry points."""

import math
import warnings
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.torch_private import exporting
from ..kernels._backend import Backend
from ..kernels._ops import tracing
from ._options import DEFAULT_MEMORY_LIMIT, Options, Strategy
from .capture.cache import canonical, memory_of
from .capture.problem import Problem
from .capture.sandbox import Model
from .errors import ModelError, Unsupported
from .explanation import Explanation, explain_autodiff, explain_plan
from .export import exported_terms
from .graph.program import Program
from .run.autodiff import autodiff, survey
from .run.execute import execute
from .run.planner import Job, plan
from .run.seed import Seed
from .run.terms import Terms

_SLOW = (
    "spatialvar_cuda is using its exact but slow path because {}. register_rule can add a rule, "
    'and strategy="autodiff" accepts the slow path silently.'
)
_CUT = (
    "Part of the model runs under no_grad. As in autograd, its output is held fixed and adds "
    "nothing to the terms. To include it, freeze its weights with requires_grad_(False) instead. "
    "If that is what you want, call detach() on its input."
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
    memory_limit: float = DEFAULT_MEMORY_LIMIT,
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
            that cannot be cut to fit is refused.
        probes: The sketch's number of random pairs, 64 by default.
    Returns:
        Both terms, ``(B, n, n)``. They are float64, since rounding them to float32 can make them
        indefinite.
    """
    options = Options(strategy, backend, at, order, differentiable, memory_limit, probes)
    terms = taylor_terms(model, x, context, options, input_covariance)
    return Curvature(terms.jacobian_gram, terms.hessian_gram)


def explain(
    model: Model, x: Tensor, *context: Any, input_covariance: Tensor | None = None, **options: Any
) -> Explanation:
    """Say how ``curvature`` would run with the same arguments, what it would cost, and why."""
    settings = Options(**options)
    problem = Problem.of(model, x, context, settings.at)
    graph = settings.differentiable and torch.is_grad_enabled()
    with _plain_modes(x, graph):
        program, problem, obstacle = _program(problem, settings)
        if program is None:
            return explain_autodiff(survey(problem, settings, graph), obstacle)
        seed = Seed.of(input_covariance, program.point.size, x, program.dtype)
        job = _job(problem, seed, graph)
        cached = any(known is program for *_, known in memory_of(problem.model).recordings)
        return explain_plan(program, plan(program, settings, job), settings, job, cached)


def taylor_terms(
    model: Model,
    x: Tensor,
    context: tuple[Any, ...],
    options: Options,
    input_covariance: Tensor | None = None,
    trace: bool = False,
    validate: bool = True,
) -> Terms:
    """``curvature`` with its options checked beforehand and, with ``trace``, ``Tr(H_i C)``.

    Without ``validate``, the values of ``x`` and ``input_covariance`` are trusted.
    """
    if exporting():
        problem = Problem.of(model, x, context, options.at)
        return exported_terms(problem, options, input_covariance, trace)
    run = torch.compiler.disable(_terms) if torch.compiler.is_compiling() else _terms
    return run(model, x, context, options, input_covariance, trace, validate)


def _terms(
    model: Model,
    x: Tensor,
    context: tuple[Any, ...],
    options: Options,
    covariance: Tensor | None,
    trace: bool,
    validate: bool,
) -> Terms:
    problem = Problem.of(canonical(model), x, context, options.at)
    graph = options.differentiable and torch.is_grad_enabled()
    with _plain_modes(x, graph):
        if validate and x.is_cpu and not (math.isfinite(x.sum().item()) or x.isfinite().all()):
            row = int((~x.isfinite()).nonzero()[0, 0])
            raise ValueError(f"x must be finite, but row {row} holds NaN or infinity.")
        program, problem, obstacle = _program(problem, options)
        if program is None:
            terms = autodiff(problem, options, covariance, trace, graph)
            if obstacle is not None:
                _warn_once(problem.model, _SLOW.format(obstacle))
            return terms
        if program.cut_by_mode:
            _warn_once(problem.model, _CUT)
        seed = Seed.of(covariance, program.point.size, x, program.dtype, validate)
        if not x.shape[0]:
            return Terms.empty(program.output.size, x, trace)
        best = plan(program, options, _job(problem, seed, graph))
        return execute(program, best, problem.arguments, seed, options, trace)


def _plain_modes(x: Tensor, graph: bool) -> AbstractContextManager[Any]:
    """Leave the caller's modes and hooks. With ``graph``, autograd records the terms."""
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "The terms cannot be computed inside a torch.func transform such as grad or vmap. Use "
            "backward(), with differentiable=True if gradients must pass through the terms."
        )
    top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    inference, autocast = torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled()
    if not (inference or autocast or top_hooks(True)):
        return torch.set_grad_enabled(graph)  # A stack would cost a tenth of a small call.
    with ExitStack() as stack:
        # Checkpointing counts the tensors that are saved, and recording saves some only once.
        while hooks := top_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        if inference:
            stack.enter_context(torch.inference_mode(False))
        if autocast:
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
        stack.enter_context(torch.set_grad_enabled(graph))
        return stack.pop_all()


def _program(problem: Problem, options: Options) -> tuple[Program | None, Problem, str | None]:
    """The model's recording and the arguments that it reads, or else why there is none."""
    if options.strategy == "autodiff":
        return None, problem, None
    memory, at = memory_of(problem.model), problem.at
    try:
        if at not in memory.frontiers or not len(problem.x):
            try:
                return memory.program(problem, options.memory_limit), problem, None
            except Unsupported:
                if at is None or not len(problem.x):
                    raise
        program, problem = memory.past_frontier(problem, options.memory_limit)
        memory.frontiers.add(at)
        return program, problem, None
    except Unsupported as obstacle:
        if options.strategy == "auto":
            return None, problem, str(obstacle)
        raise ModelError(
            f'strategy="{options.strategy}" cannot serve this model because {obstacle}. '
            'Use "auto", which falls back to autograd.'
        ) from obstacle


def _job(problem: Problem, seed: Seed, graph: bool) -> Job:
    x = problem.x
    diagonal = seed.factor is None
    return Job(max(x.shape[0], 1), x.device, torch.get_num_threads(), diagonal, graph, tracing(x))


def _warn_once(model: Model, message: str) -> None:
    warned = memory_of(model).warned
    if message not in warned:
        warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)
