"""Peak memory, the machine's arithmetic rate, and its description."""

import contextlib
import ctypes
import functools
import gc
import importlib.metadata
import platform
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from spatialvar_cuda.kernels import _native
from spatialvar_cuda.kernels._fused.launch import release_workspace

_PROC = Path("/proc/self")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", (_PROC / "status").read_text())[0])


@contextlib.contextmanager
def peak_memory(device: torch.device) -> Iterator[SimpleNamespace]:
    """Sets ``.bytes`` to the peak above the level at entry, or None where that cannot be read.

    On CPU it is resident memory, so it counts what any library allocates. Memory that was only
    being kept for reuse is given back first.
    """
    peak = SimpleNamespace(bytes=None)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    release_workspace()
    gc.collect(1)
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        (_PROC / "clear_refs").write_text("5")  # Resets VmHWM.
    except OSError:
        yield peak
        return
    before = _status_bytes("VmRSS")
    yield peak
    peak.bytes = max(0, _status_bytes("VmHWM") - before)


def seconds_of(function: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    synchronize(device)
    start = time.perf_counter()
    result = function()
    synchronize(device)
    return time.perf_counter() - start, result


@functools.cache
def flops_per_second(device: torch.device) -> float:
    """The best rate of a large float32 matrix product, from torch's BLAS or from oneDNN."""
    size = 8192 if device.type == "cuda" else 1536
    square = torch.randn(size, size, device=device)
    products = [lambda: square @ square]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        blocked = square.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(blocked, blocked))
    return 2 * size**3 / min(seconds_of(product, device)[0] for product in products * 5)


def describe(device: torch.device, processor: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("jax", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "instruction_set": _native.extension().cpu_target,
        "threads": torch.get_num_threads(),
        "flops_per_second": flops_per_second(device),
        "versions": versions,
    }
