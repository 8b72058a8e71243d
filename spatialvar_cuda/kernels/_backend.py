"""The one function that picks a backend."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Hashable
from typing import Literal, NamedTuple, get_args

import torch

from . import _first_use, _native

Backend = Literal["auto", "native", "triton", "torch"]
BACKENDS = get_args(Backend)
TRITON_OPS = frozenset({"gram", "contraction", "jet_activation"})


class Choice(NamedTuple):
    """The backend that will run, and why."""

    name: Backend
    reason: str


class _Provisional(Exception):
    """Carries a choice past the cache, since it holds only until a kernel can be checked."""


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}.")


def choose_backend(
    op: str,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    beyond_native: str | None = None,
    large: bool = False,
    variant: tuple[Hashable, ...] = (),
) -> Choice:
    """Say which backend runs ``op``. One that is requested by name runs, or this raises.

    On a GPU, ``"auto"`` takes only a kernel that has given its twin's results in this process,
    and checks one that has not been tried yet. During a graph capture it passes over that one.

    Args:
        op: the kernel family, such as ``"gram"``, ``"contraction"`` or ``"jet_activation"``.
        beyond_native: why this call is past the native kernel's limits, if it is.
        large: the call fills Triton's tiles, so on a GPU ``"auto"`` tries Triton first.
        variant: what Triton compiles this call for, as arguments of the family's ``miniature``.
    """
    check_backend(backend)
    try:
        return _choose(op, backend, device, dtype, beyond_native, large, variant)
    except _Provisional as provisional:
        return provisional.args[0]


@functools.lru_cache(maxsize=1024)
def _choose(
    op: str,
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    beyond_native: str | None,
    large: bool,
    variant: tuple[Hashable, ...],
) -> Choice:
    def obstacle(name: Backend) -> str | None:
        if name == "torch":
            return None
        if dtype not in _native.SUFFIX:
            return f"the kernels take float32 or float64, got {dtype}"
        if name == "triton":
            return why_no_triton(device) if op in TRITON_OPS else "it has no Triton kernel"
        return beyond_native or _native.why_not_on(device)

    if backend != "auto":
        if reason := obstacle(backend):
            raise RuntimeError(f'backend="{backend}" cannot run {op}: {reason}. Use "auto".')
        return Choice(backend, "requested")

    order: list[Backend] = ["native"]
    if device.type == "cuda" and op in TRITON_OPS:
        order.insert(0 if large or op == "contraction" else 1, "triton")
    passed_over: list[str] = []
    chosen: Backend = "torch"
    final = True
    for name in order:
        kernel = _first_use.Kernel(op, name, device, dtype, variant if name == "triton" else ())
        try:
            reason = obstacle(name) or _first_use.fault(kernel)
        except _first_use.Postponed as postponed:
            reason, final = str(postponed), False
        if reason is None:
            chosen = name
            break
        passed_over.append(reason)
    else:
        if device.type in ("cpu", "cuda") and (missing := _native.why_not_on(device)):
            _warn_once(missing)
    why = "; ".join(dict.fromkeys(passed_over)) or f"first choice on {device.type}"
    if not final:
        raise _Provisional(Choice(chosen, why))
    return Choice(chosen, why)


def why_no_triton(device: torch.device) -> str | None:
    """Why no Triton kernel can run on this device, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return "Triton needs CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set at start-up"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    try:  # Triton builds its launcher with a C compiler, which many machines lack
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton does not start ({error})"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"spatialvar_cuda is using its slower PyTorch kernels because {reason}. Results are the "
        "same. `spatialvar doctor` says what was built.",
        RuntimeWarning,
        stacklevel=2,
    )
