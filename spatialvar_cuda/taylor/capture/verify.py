"""Checks a recording of one sample against the model on a real batch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import Mismatch
from ..graph.program import Program
from .problem import Problem
from .shield import Substitutes

# Of the largest output. This catches another function; rounding is far below it.
_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-3}
_HALF_TOLERANCE = 0.1
_SOLVER_TOLERANCE = 1e-2


def agree(got: Tensor, want: Tensor, precision: torch.dtype) -> bool:
    """Whether two outputs ``(B, n)`` are the same but for rounding."""
    if got.shape != want.shape:
        return False
    got, want = got.double(), want.double()
    scale = want.nan_to_num(0, 0, 0).abs().max().item()
    bound = _TOLERANCE.get(precision, _HALF_TOLERANCE) * scale
    return torch.allclose(got, want, rtol=0, atol=bound, equal_nan=True)


def quickly_agree(got: Tensor, want: Tensor, precision: torch.dtype) -> bool:
    """``agree``, in two small ops if the outputs are nearly equal."""
    if got.shape == want.shape:
        gap = torch.dist(got, want, math.inf).item()
        if gap <= _TOLERANCE.get(precision, 0) * abs(want.max().item()) < math.inf:
            return True
    return agree(got, want, precision)


def roughly_agree(got: Tensor, want: Tensor, batch: Tensor) -> bool:
    """Whether two outputs differ by no more than a solver's error, for rows of ``batch``."""
    size, spread = batch.abs().max(), (batch - batch[0]).abs().max()
    return bool((got - want).abs().max() <= _SOLVER_TOLERANCE * min(size, 10 * spread))


def _check_replay(got: Tensor, want: Tensor, precision: torch.dtype) -> None:
    """Like ``agree``, but an offset in the output cannot hide a difference in how it varies."""
    same = agree(got, want, precision)
    if same and precision in _TOLERANCE and (want != want[0]).any():
        got, want = (output.double().nan_to_num(0, 0, 0) for output in (got, want))
        spread, size = (want - want[0]).abs().max(), want.abs().amax(0)
        bound = 1e-3 * spread + 64 * torch.finfo(precision).eps * size
        same = bool(((got - want).abs() <= bound).all())
    if not same:
        raise Mismatch("replaying it sample by sample does not give its output")


def check_values(
    problem: Problem, program: Program, memory_limit: float, mean: Tensor | None = None
) -> bool:
    """Raise ``Mismatch`` unless the program runs, and gives the model's output, ``mean``.

    Returns False if that proves nothing, because the output does not vary with the input yet.
    """
    fitting = memory_limit / (2 * program.value_width * program.dtype.itemsize)
    head = problem.rows(slice(int(min(len(problem.x), max(2, fitting)))))
    try:
        with torch.no_grad():
            tensors = program.tensors(head.arguments)
            if mean is None:
                head, tensors = _opened(head, program, tensors)
                mean = head.mean()
            program.evaluate(program.rows(tensors, slice(1)))
            got, _ = program.evaluate(tensors, linearize=False)
    except Exception as error:
        raise Mismatch(f"replaying it on a batch raised {error!r}") from error
    want = mean[: len(head.x)]
    _check_replay(got, want, program.precision)
    return len(want) == 1 or bool((want != want[0]).any() or (head.x == head.x[0]).all())


def _opened(
    problem: Problem, program: Program, tensors: list[Tensor]
) -> tuple[Problem, list[Tensor]]:
    """Both with small numbers for each weight that is still zero, so that it hides nothing."""
    if not program.repeatable:
        return problem, tensors
    opened = Substitutes(first=problem.substitutes)
    for weight in program.weights:
        if weight.is_floating_point() and not weight.any():
            wave = torch.arange(weight.numel(), device=weight.device).sin().view(weight.shape)
            opened.add(weight, (0.02 + 0.01 * wave).to(weight.dtype))
    return replace(problem, substitutes=opened), list(map(opened.own, tensors))
