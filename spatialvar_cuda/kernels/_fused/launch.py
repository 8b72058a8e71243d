"""Runs a schedule on live tensors."""

import ctypes
import os
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .schedule import Schedule
from .tensors import CPU

_KEPT_WORKSPACE_BYTES = 64 << 20
_OMP_PAUSE_SOFT = 1
_kept = threading.local()


def launch(
    schedule: Schedule,
    x: Tensor,
    tensors: Sequence[Tensor],
    scale: Tensor | None = None,
    trace: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """``JJᵀ`` and ``Tr(H_i H_j)``, each ``(B, n, n)``, and with ``trace``, ``Tr(H_i)`` ``(B, n)``.

    All are float64 and carry no gradient. A sample whose input or output is not finite gets NaN in
    all of them. Subnormal numbers are flushed to zero.

    Args:
        x: ``(B, m)``, with any strides. All tensors are on the CPU, in the network's dtype.
        tensors: One for each of the network's ``shapes``, with any strides. A vector may have any
            shape with that many elements, or one element, which is repeated.
        scale: ``(m,)``. Tangent ``a`` is seeded with ``scale[a]·e_a``.
        output: ``(B, n)``, contiguous. It receives the network's values.
    """
    steps = schedule.steps
    batch, n = x.shape[0], steps.outputs
    table, _held = steps.table.fill(batch, x, scale, tensors)
    jacobian = torch.empty(batch, n, n, dtype=torch.float64, device=CPU)
    hessian = torch.empty_like(jacobian)
    traces = jacobian.new_empty(batch, n) if trace else None
    workspace = _workspace(schedule.workspace_bytes)
    for begin in range(0, batch, schedule.samples_per_call):
        _native.launch(
            f"fused_{_native.SUFFIX[steps.dtype]}",
            CPU,
            steps.address,
            table.buffer_info()[0],
            begin,
            min(begin + schedule.samples_per_call, batch),
            schedule.samples,
            schedule.threads,
            schedule.together,
            workspace.data_ptr(),
            schedule.workspace_bytes,
            jacobian.data_ptr(),
            hessian.data_ptr(),
            0 if traces is None else traces.data_ptr(),
            _native.pointer("output", output, (batch, n), steps.dtype, CPU),
        )
    return jacobian, hessian, traces


def release_workspace() -> None:
    """Free the scratch memory that this thread keeps between calls."""
    _kept.workspace = None


def _workspace(size: int) -> Tensor:
    """Scratch memory, kept for the thread's next call because fresh pages are slow to touch."""
    workspace = getattr(_kept, "workspace", None)
    if workspace is None or workspace.numel() < size:
        del workspace
        release_workspace()
        workspace = torch.empty(size, dtype=torch.uint8, device=CPU)
        if size <= _KEPT_WORKSPACE_BYTES:
            _kept.workspace = workspace
    return workspace


def _dismiss_team() -> None:
    """End this thread's idle OpenMP workers, which the next parallel region starts again.

    A forked child lacks them, and GNU OpenMP would wait for them for ever. The kernel starts them
    on models so small that torch would not.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_team)
