"""Checks a recording of one sample against the model on a real batch."""

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import Unsupported, mixes_samples
from ..graph.program import Program
from .problem import Problem
from .sandbox import sandbox

# Of the largest output. This catches another function; rounding is far below it.
_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-3}
_HALF_TOLERANCE = 0.1


def agree(got: Tensor, want: Tensor, precision: torch.dtype) -> bool:
    """Whether two outputs ``(B, n)`` are the same but for rounding."""
    if got.shape != want.shape:
        return False
    got, want = got.double(), want.double()
    tolerance = _TOLERANCE.get(precision, _HALF_TOLERANCE)
    if precision is torch.float32 and torch.get_float32_matmul_precision() != "highest":
        tolerance = _HALF_TOLERANCE
    scale = want.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)


def check_replay(got: Tensor, want: Tensor, precision: torch.dtype) -> None:
    """Like ``agree``, but an offset in the output cannot hide a difference in how it varies."""
    same = agree(got, want, precision)
    exact = precision is torch.float64 or torch.get_float32_matmul_precision() == "highest"
    if same and exact and precision in _TOLERANCE and (want != want[0]).any():
        got, want = (output.double().nan_to_num(0, 0, 0) for output in (got, want))
        spread, size = (want - want[0]).abs().max(), want.abs().amax(0)
        bound = 1e-3 * spread + 64 * torch.finfo(precision).eps * size
        same = bool(((got - want).abs() <= bound).all())
    if not same:
        raise Unsupported("replaying it sample by sample does not give its output")


def check_values(
    problem: Problem, program: Program, memory_limit: float, mean: Tensor | None = None
) -> bool:
    """Raise ``Unsupported`` unless the program runs, and gives the model's output, ``mean``.

    Returns False if that proves nothing, because the output does not vary with the input yet.
    """
    fitting = memory_limit / (2 * program.value_width * program.dtype.itemsize)
    head = problem.rows(slice(int(min(len(problem.x), max(2, fitting)))))
    try:
        if mean is None:
            with sandbox(problem.model):
                mean = head.mean()
        want = mean[: len(head.x)]
        with torch.no_grad():
            tensors = program.tensors(head.arguments)
            program.evaluate(program.rows(tensors, slice(1)))
            got, _ = program.evaluate(tensors, linearize=False)
    except Exception as error:
        raise Unsupported(f"replaying it on a batch raised {error!r}") from error
    check_replay(got, want, program.precision)
    return len(want) == 1 or bool((want != want[0]).any() or (head.x == head.x[0]).all())


def check_independence(problem: Problem, program: Program) -> None:
    """Refuse a model in which NaN spreads from one sample to another.

    Unlike a change of value, NaN gets through weights that are still zero.
    """
    # NaN cast to an integer could index out of bounds, which on a GPU is fatal.
    if not problem.x.is_cpu and any(
        not node.constant and not node.dtype.is_floating_point and node.dtype is not torch.bool
        for node in program.nodes
    ):
        return
    head = problem.rows(slice(4))
    rows = torch.arange(len(head.x), device=head.x.device)
    outer = (rows == 0) | (rows == 3)
    for spoiled in (outer, ~outer):

        def spoil(tensor: Tensor, spoiled: Tensor = spoiled) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            return tensor.masked_fill(spoiled.view(-1, *[1] * (tensor.ndim - 1)), torch.nan)

        everywhere = head.map_rows(spoil)
        only_x = replace(head, arguments=[everywhere.x, *head.arguments[1:]])
        try:
            with sandbox(problem.model):
                healthy = ~head.mean().isnan() & ~spoiled[:, None]
                spreads = (everywhere.mean(spoil).isnan() & healthy).any()
                through_x = spreads and (only_x.mean(spoil).isnan() & healthy).any()
        except Exception:  # the model may refuse NaN; the values are still compared
            return
        if through_x:
            raise mixes_samples()
        if spreads:
            raise Unsupported("a context tensor with B rows is shared by all samples")
