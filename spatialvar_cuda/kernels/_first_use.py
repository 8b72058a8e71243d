"""Checks a GPU kernel against its twin before ``backend="auto"`` first runs it.

The checks are those of the family's ``checks.py``. They run on a thread of their own, which has
none of the caller's grad mode, autocast, torch modes, hooks or stream.
"""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .._common.cuda_graphs import capturing

DEVICE_TYPES = frozenset({"cuda"})  # the test suite has run the CPU's kernels as they were built
_THREAD = "spatialvar_cuda first-use check"


class Kernel(NamedTuple):
    """What has one verdict. Triton compiles each ``variant`` apart."""

    family: str
    backend: str
    device: torch.device
    dtype: torch.dtype
    variant: tuple[Hashable, ...] = ()


class Postponed(Exception):
    """The kernel has no verdict, and cannot be checked now. A later call tries again."""


_faults: dict[Kernel, str | None] = {}
_reported: dict[tuple[str, str, torch.device], object] = {}
_one_at_a_time = threading.Lock()


def fault(kernel: Kernel) -> str | None:
    """Why ``kernel`` must not run, or None if it has given its twin's results in this process."""
    if kernel.device.type not in DEVICE_TYPES:
        return None
    if kernel not in _faults:
        if not (capturing(kernel.device) or threading.current_thread().name == _THREAD):
            thread = threading.Thread(target=_settle, args=(kernel,), name=_THREAD)
            thread.start()
            thread.join()
        if kernel not in _faults:
            raise Postponed(f"the {kernel.backend} kernel cannot be checked at this moment")
    if (reason := _faults[kernel]) is not None:
        _report(kernel, reason)
    return reason


def _settle(kernel: Kernel) -> None:
    # Autograd's own thread for the device may be the caller, which is waiting for this one.
    with _one_at_a_time, torch.autograd.set_multithreading_enabled(False), _free_to_wait():
        if kernel in _faults:
            return
        try:
            failure = _first_failure(kernel)
        except torch.OutOfMemoryError:  # says nothing about the kernel
            return
        except Exception as error:
            failure = f"raised {type(error).__name__} in its check ({error})"
        _faults[kernel] = failure and (
            f"the {kernel.backend} kernel for {kernel.family} in {kernel.dtype} on "
            f"{kernel.device} {failure}"
        )


def _first_failure(kernel: Kernel) -> str | None:
    from ._check import TOLERANCE, first_use_checks, relative_error  # checks run the ops

    checks = first_use_checks(*kernel)
    for check in checks:
        error = relative_error(check, kernel.backend)  # type: ignore[arg-type]
        if not error <= TOLERANCE[kernel.dtype]:
            return f"differs from its twin by {error:.0e} ({check.name})"
    return None if checks else "has no check"


@contextmanager
def _free_to_wait() -> Iterator[None]:
    """Lifts ``set_sync_debug_mode``, which holds for all threads."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode and not torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(mode)


def _report(kernel: Kernel, reason: str) -> None:
    """Warn once, however many of a family's dtypes and variants fail, on however many threads."""
    mine = object()
    if _reported.setdefault((kernel.family, kernel.backend, kernel.device), mine) is mine:
        warnings.warn(
            f"spatialvar_cuda is using another backend because {reason}. Results are not "
            "affected. `spatialvar doctor` checks every kernel.",
            RuntimeWarning,
            stacklevel=2,
        )
