"""Counts the launches that a plan makes on a GPU, without one."""

from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import DispatchMode, OpOverload, pytree
from ...kernels._fused.gpu_schedule import GpuSchedule
from .._options import Options
from ..graph.program import Program
from .execute import run_passes
from .planner import Plan
from .seed import Seed

_META = torch.device("meta")
_CHANNELS_LAST = {"memory_format": torch.channels_last}
_ONLY_ALLOCATE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


class _Counter(DispatchMode):
    """Runs each op on tensors with no memory, and takes each that computes for one launch."""

    count = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += not (op.is_view or op.__name__.startswith(_ONLY_ALLOCATE))
        args, kwargs = pytree.tree_map(_on_meta, (args, kwargs or {}))
        result = op(*args, **kwargs)
        if op is torch.ops.aten.convolution.default and args[0].is_contiguous(**_CHANNELS_LAST):
            return result.contiguous(**_CHANNELS_LAST)  # as on a real device, which saves copies
        return result


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _META
    return value.to(_META) if isinstance(value, Tensor) else value


def count_launches(
    program: Program, plan: Plan, arguments: list[Any], seed: Seed, options: Options
) -> int | None:
    """The plan's first chunk stands for all. None if an op of the model needs values to run."""
    rows = slice(plan.rows)
    given = seed.scale, seed.rows(rows).factor, program.rows(program.tensors(arguments), rows)
    scale, factor, tensors = pytree.tree_map(_on_meta, given)
    try:
        with _Counter() as counter, torch.no_grad():
            if plan.fused is not None:
                fused, schedule = plan.fused
                fused.tensors(arguments)
                assert isinstance(schedule, GpuSchedule)
                return counter.count + schedule.launches
            run_passes(program, plan, tensors, None, Seed(seed.size, scale, factor), options, False)
    except RuntimeError:
        return None
    chunks = -(-max(len(arguments[0]), 1) // plan.rows)
    return counter.count if chunks == 1 else chunks * (counter.count + 2)  # to gather both terms
