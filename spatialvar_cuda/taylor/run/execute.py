"""Carries out a plan."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import below_autograd
from ...kernels._fused.launch import launch
from .._options import DEFAULT_PROBES, Options
from ..graph.program import Program, Section
from . import strategies
from .passes import pull_back
from .planner import Plan
from .seed import Seed, square_root
from .terms import Terms, in_chunks


def execute(
    program: Program,
    plan: Plan,
    arguments: list[Any],
    seed: Seed,
    options: Options,
    trace: bool,
    output: Tensor | None = None,
) -> Terms:
    """The terms. ``output``, contiguous ``(B, n)`` of ``program.dtype``, receives the values."""
    x = arguments[0]
    if plan.fused is not None:
        fused, schedule = plan.fused
        rows = x if x.ndim == 2 else x.reshape(len(x), seed.size)
        return Terms(*launch(schedule, rows, fused.tensors(arguments), seed.scale, trace, output))
    tensors = program.tensors(arguments)
    # Even under no_grad, autograd's bookkeeping is a good part of the time of a small op.
    needed = torch.is_grad_enabled() or program.section.uses_autograd
    with nullcontext() if needed else below_autograd():
        return run_passes(program, plan, tensors, len(x), seed, options, trace, output)


def run_passes(
    program: Program,
    plan: Plan,
    tensors: list[Tensor],
    batch: int | None,
    seed: Seed,
    options: Options,
    trace: bool,
    output: Tensor | None = None,
) -> Terms:
    """Run the plan chunk by chunk, or at once if ``batch`` is None for a symbolic size."""
    curved = options.order == 2 and bool(program.section.curved)
    if plan.section is not program.section:
        seed = _seed_at_neck(program, plan.section, tensors, seed)

    def compute(
        into: Tensor | None, scale: Tensor | None, factor: Tensor | None, *tensors: Tensor
    ) -> Terms:
        values, states = program.evaluate(tensors, curved=curved)
        if into is not None:
            into.copy_(values.detach())
        start = Seed(seed.size, scale, factor)
        chunk = strategies.Chunk(
            plan.section, states, values, start, options.backend, curved, trace, plan.groups
        )
        if plan.strategy == "sketch":
            return strategies.sketch(chunk, options.probes or DEFAULT_PROBES)
        if plan.form == "units":
            return strategies.sweep_units(chunk)
        return strategies.jets(chunk) if plan.strategy == "jets" else strategies.sweep(chunk)

    if batch is None or plan.rows >= batch:
        return compute(output, seed.scale, seed.factor, *tensors)

    def chunk(rows: slice) -> Terms:
        inputs: Any = seed.scale, seed.rows(rows).factor, *program.rows(tensors, rows)
        into = None if output is None else output[rows]
        if torch.is_grad_enabled():
            return Terms(*_Recomputed.apply(compute, into, *inputs))
        return compute(into, *inputs)

    return in_chunks(chunk, batch, plan.rows)


def _seed_at_neck(program: Program, rest: Section, tensors: list[Tensor], seed: Seed) -> Seed:
    """Both terms see the input only through ``ACAᵀ``, for the linear map ``A`` to the neck."""
    output, states = program.evaluate(program.rows(tensors, slice(1)))
    matrix, _ = pull_back(Section(program.point, rest.start), states, output, keep=False)
    spread = seed.apply(matrix).double()
    return Seed(rest.start.size, factor=square_root(spread @ spread.mT).to(output.dtype))


class _Recomputed(torch.autograd.Function):
    """Keeps no graph for a chunk, and builds it again in the backward pass.

    ``torch.utils.checkpoint`` does this with hooks, under which ``torch.func`` does not run.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Terms], into: Any, *inputs: Tensor | None) -> Any:
        ctx.compute = compute
        ctx.device = inputs[-1].device  # type: ignore[union-attr]
        ctx.random = _generator(ctx.device).get_state()  # the sketch must draw the same signs
        ctx.save_for_backward(*inputs)
        return tuple(compute(into, *inputs))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        wanted = ctx.needs_input_grad[2:]
        pairs = zip(ctx.saved_tensors, wanted, strict=True)
        inputs = [
            tensor.detach().requires_grad_() if needed else tensor for tensor, needed in pairs
        ]
        generator = _generator(ctx.device)
        state = generator.get_state()
        generator.set_state(ctx.random)
        with torch.enable_grad(), torch.autocast(ctx.device.type, enabled=False):
            terms = zip(ctx.compute(None, *inputs), grads, strict=True)
            used = [
                (term * grad).sum()
                for term, grad in terms
                if term is not None and term.requires_grad
            ]
        generator.set_state(state)
        if not used:
            return [None] * (2 + len(inputs))
        moving = [tensor for tensor, needed in zip(inputs, wanted, strict=True) if needed]
        found = iter(torch.autograd.grad(used, moving, allow_unused=True))
        return None, None, *(next(found) if needed else None for needed in wanted)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
