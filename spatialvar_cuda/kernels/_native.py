"""Loads the compiled extension and is the only way into it."""

import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.torch_private import current_stream

SUFFIX = {torch.float32: "f32", torch.float64: "f64"}
CPU_TARGETS = ("baseline", "avx2", "avx512")
Kernels = dict[str, Callable[..., int]]
_CPU = torch.device("cpu")


class Extension(NamedTuple):
    """What was built and runs here. ``problem`` says why all of it, or CUDA, is missing."""

    targets: dict[str, Kernels]
    cpu_target: str | None
    problem: str
    compiler: str = ""
    openmp: bool = False


@functools.cache
def extension() -> Extension:
    """Load the extension on first use. torch is loaded already, so its OpenMP runtime serves."""
    report = Path(__file__).parents[1] / "_build_report.txt"
    problem = report.read_text(encoding="utf-8") if report.exists() else ""
    try:
        module = importlib.import_module("spatialvar_cuda._C")
    except ModuleNotFoundError:
        cause = problem or f"{report.parent} is a source folder; run `pip install -e .` there"
        return Extension({}, None, f"the extension was not built: {cause}")
    except ImportError as error:
        return Extension({}, None, f"the extension failed to load: {error}")
    best = max(set(module.targets) - {"cuda"}, key=CPU_TARGETS.index, default=None)
    return Extension(module.targets, best, problem, module.compiler, module.openmp)


def why_unavailable(device_type: str) -> str | None:
    """Why no compiled kernel can run on this kind of device, or None if they can."""
    loaded = extension()
    if loaded.cpu_target is None:
        return loaded.problem or "the extension holds no kernels"
    if device_type == "cuda":
        if torch.version.hip:
            return "there are no native kernels for ROCm"
        if "cuda" not in loaded.targets:
            return f"the extension was built without CUDA: {loaded.problem}"
    elif device_type != "cpu":
        return f"there are no native kernels for {device_type} tensors"
    return None


def why_not_on(device: torch.device) -> str | None:
    """As :func:`why_unavailable`, and also whether this GPU and its driver can load the kernels."""
    if (reason := why_unavailable(device.type)) or device.type == "cpu":
        return reason
    try:
        launch("probe", device)
    except RuntimeError as error:
        return f"its CUDA kernels do not load on {device} ({error})"
    return None


def pointer(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strided: bool = False,
) -> int:
    """Check a tensor against what a kernel will assume, and return its address (0 for None).

    It must be contiguous unless ``strided``, in which case the kernel is given its strides. The
    caller keeps the tensor alive until :func:`launch` returns, so never pass a temporary.
    """
    if tensor is None:
        return 0
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}.")
    if tensor.dtype is not dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}.")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}.")
    if not (strided or tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}.")
    return address(tensor, name)


def address(tensor: Tensor, name: str = "a tensor") -> int:
    """The address of a tensor whose shape, dtype and device have been checked."""
    start = tensor.data_ptr()
    if tensor.is_neg() or (not start and tensor.numel()):
        raise ValueError(
            f"{name} must hold its values in memory, got a lazy or fake tensor. Pass its clone()."
        )
    return start


def launch(kernel: str, device: torch.device, *args: int | float) -> int:
    """Run an exported kernel on torch's threads, or on the device's current stream."""
    loaded = extension()
    if device == _CPU or device.type == "cpu":  # reading `type` costs as much as the call
        return loaded.targets[loaded.cpu_target or ""][kernel](torch.get_num_threads(), 0, 0, args)
    if (index := device.index) is not None and index == torch.cuda.current_device():
        return loaded.targets["cuda"][kernel](1, index, current_stream(index), args)
    with torch.cuda.device(device):
        return launch(kernel, torch.device("cuda", torch.cuda.current_device()), *args)
