"""The terms under ``torch.export``, as plain ATen ops on a batch of any size."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._common.torch_private import is_fake, outside_modes, trace_symbolically
from ._options import Options
from .capture.problem import Problem
from .capture.record import record
from .errors import ModelError, Unsupported
from .run.execute import run_passes
from .run.planner import Job, plan
from .run.seed import Seed
from .run.terms import Terms

_TYPICAL_BATCH = 32


def exported_terms(
    problem: Problem, options: Options, covariance: Tensor | None, trace: bool
) -> Terms:
    """Record and replay out of the exporter's sight, then show it the ops of that replay.

    Some rules use ``torch.func``, which the exporter cannot follow and ``make_fx`` can.
    """
    x = problem.x
    try:
        with outside_modes():
            program = record(problem)
    except Unsupported as obstacle:
        raise ModelError(f"This model's terms cannot be exported because {obstacle}.") from obstacle
    strategy = "auto" if options.strategy == "autodiff" else options.strategy
    options = dataclasses.replace(options, strategy=strategy, backend="torch")
    seed = Seed.of(covariance, program.point.size, x, program.dtype)
    best = plan(program, options, Job(_TYPICAL_BATCH, x.device, 1, False, False, True))

    # Real tensors stay constants, or make_fx would give them symbolic sizes.
    given = [seed.scale, seed.factor, *program.tensors(problem.arguments)]
    inputs = [tensor if is_fake(tensor) else None for tensor in given]

    def replay(*traced: Tensor | None) -> tuple:
        tensors: list[Any] = [a if b is None else b for a, b in zip(given, traced, strict=True)]
        start = Seed(seed.size, *tensors[:2])
        return tuple(run_passes(program, best, tensors[2:], None, start, options, trace))

    with outside_modes(), torch.no_grad():
        graph = trace_symbolically(replay, *inputs)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    first, second, traces = graph(*inputs)
    return Terms(first.detach(), second.detach(), None if traces is None else traces.detach())
