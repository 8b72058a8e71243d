"""Counts the launches that a plan makes on a GPU, without one."""

from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import DispatchMode, OpOverload, pytree
from .._options import Options
from ..graph.program import Program
from .execute import run_passes
from .planner import Plan
from .seed import Seed

_ONLY_ALLOCATE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


class _Counter(DispatchMode):
    """Takes each op that computes for one launch."""

    count = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += not (op.is_view or op.__name__.startswith(_ONLY_ALLOCATE))
        return op(*args, **(kwargs or {}))


def count_launches(
    program: Program, plan: Plan, arguments: list[Any], seed: Seed, options: Options
) -> int:
    """The plan's first chunk runs on tensors with no memory, and stands for all of them."""
    with _Counter() as counter, torch.no_grad():
        if plan.fused is not None:
            fused, schedule = plan.fused
            fused.tensors(arguments)
            return counter.count + schedule.launches  # type: ignore[union-attr]
        batch = max(len(arguments[0]), 1)
        rows = slice(plan.rows)
        given = seed.scale, seed.rows(rows).factor, program.rows(program.tensors(arguments), rows)
        scale, factor, tensors = pytree.tree_map_only(Tensor, lambda t: t.to("meta"), given)
        counter.count = 0
        run_passes(program, plan, tensors, None, Seed(seed.size, scale, factor), options, False)
    chunks = -(-batch // plan.rows)
    return counter.count if chunks == 1 else chunks * (counter.count + 2)  # to gather both terms
