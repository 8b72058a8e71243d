"""Runs a schedule on live tensors."""

import ctypes
import functools
import os
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._common.cuda_graphs import keep_if_captured
from .. import _native
from .gpu_schedule import GpuSchedule
from .schedule import Schedule
from .tensors import CPU

_KEPT_WORKSPACE_BYTES = 64 << 20
_OMP_PAUSE_SOFT = 1
_kept = threading.local()


def launch(
    schedule: Schedule | GpuSchedule,
    x: Tensor,
    tensors: Sequence[Tensor],
    scale: Tensor | None = None,
    trace: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """``JJᵀ`` and ``Tr(H_i H_j)``, each ``(B, n, n)``, and with ``trace``, ``Tr(H_i)`` ``(B, n)``.

    All are float64 and carry no gradient. A sample whose input or output is not finite gets NaN in
    all of them. The CPU flushes subnormal numbers to zero.

    Args:
        x: ``(B, m)``, with any strides. All tensors are on one device, in the network's dtype.
        tensors: One for each of the network's ``shapes``, with any strides. A vector may have any
            shape with that many elements, or one element, which is repeated.
        scale: ``(m,)``. Tangent ``a`` is seeded with ``scale[a]·e_a``.
        output: ``(B, n)``, contiguous. It receives the network's values.
    """
    steps, on_cpu = schedule.steps, isinstance(schedule, Schedule)
    batch, n, device = x.shape[0], steps.outputs, CPU if on_cpu else x.device
    table, _held = steps.table.fill(device, x, scale, tensors)
    jacobian = torch.empty(batch, n, n, dtype=torch.float64, device=device)
    hessian = torch.empty_like(jacobian)
    traces = jacobian.new_empty(batch, n) if trace else None
    results = (
        jacobian.data_ptr(),
        hessian.data_ptr(),
        0 if traces is None else traces.data_ptr(),
        _native.pointer("output", output, (batch, n), steps.dtype, device),
    )
    kernel, entries = f"fused_{_native.SUFFIX[steps.dtype]}", table.buffer_info()[0]
    if isinstance(schedule, Schedule):
        workspace = _workspace(schedule.workspace_bytes)
        for begin in range(0, batch, schedule.samples_per_call):
            _native.launch(
                kernel,
                CPU,
                *(steps.address, entries, begin, min(begin + schedule.samples_per_call, batch)),
                *(schedule.samples, schedule.threads, schedule.together),
                *(workspace.data_ptr(), schedule.workspace_bytes, *results),
            )
    else:
        mirror, size = _mirror(steps.packed, device), schedule.workspace_bytes
        keep_if_captured((mirror,))
        memory = x.new_empty(size, dtype=torch.uint8) if size else None
        _native.launch(
            kernel,
            device,
            *(steps.address, mirror.data_ptr(), entries, len(tensors), batch),
            *(schedule.samples, schedule.multiprocessors),
            *(0 if memory is None else memory.data_ptr(), size or schedule.shared_bytes, *results),
        )
    return jacobian, hessian, traces


@functools.lru_cache(maxsize=256)
def _mirror(packed: bytes, device: torch.device) -> Tensor:
    """A step list on a GPU. A model that is recorded again finds its list there already."""
    return torch.frombuffer(bytearray(packed), dtype=torch.int64).to(device, copy=True)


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
