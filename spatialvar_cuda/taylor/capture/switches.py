"""Changes the state of the thread or the process for a while, safely among threads and Ctrl-C.

Code that runs inside ``restoring`` may enter modes and hold switches, and need not undo that.
"""

import gc
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from ..._common.torch_private import compiler_stance, float32_precision, leave_modes, mode_depths

T = TypeVar("T")


class Switch(NamedTuple):
    """A setting of the whole process. It is ``change(usual)`` while any thread holds it.

    Other threads see it too, so it may only make their work slower or more precise.
    """

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    change: Callable[[Any], Any]


_lock = threading.RLock()
_holds: dict[int, tuple[Switch, ...]] = {}  # by thread
_changed: dict[str, tuple[Switch, Any, Any]] = {}  # each with its usual value and ours


def hold(*switches: Switch) -> None:
    """Until the innermost ``restoring`` ends."""
    thread = threading.get_ident()
    _settle(thread, (*_holds.get(thread, ()), *switches))


def restoring(function: Callable[..., T], *args: Any) -> T:
    """Call ``function``, and then put back this thread's grad mode, torch modes and switches."""
    thread = threading.get_ident()
    state = thread, torch.is_grad_enabled(), mode_depths(), _holds.get(thread, ())
    try:
        return function(*args)
    finally:
        try:
            _restore(*state)
        except KeyboardInterrupt:
            _restore(*state)
            raise


def _restore(thread: int, grad: bool, depths: tuple[int, int], holds: tuple[Switch, ...]) -> None:
    if mode_depths() != depths:
        leave_modes(*depths)
    if torch.is_grad_enabled() is not grad:
        torch.set_grad_enabled(grad)
    if _holds or _changed:
        _settle(thread, holds)


def _settle(thread: int, holds: tuple[Switch, ...]) -> None:
    """Make ``holds`` those of ``thread``. If this is cut short, the next call finishes it."""
    with _lock:
        _holds[thread] = holds
        if not holds:
            del _holds[thread]
        wanted = {switch.name: switch for held in _holds.values() for switch in held}
        for name in _changed.keys() - wanted.keys():
            switch, usual, ours = _changed[name]
            if switch.read() == ours:  # or someone has set it since
                switch.write(usual)
            del _changed[name]
        for name in wanted.keys() - _changed.keys():
            switch = wanted[name]
            usual = switch.read()
            _changed[name] = switch, usual, (ours := switch.change(usual))
            switch.write(ours)


def _after_fork() -> None:
    """Only the thread that forked lives on."""
    global _lock
    _lock, thread = threading.RLock(), threading.get_ident()
    holds = _holds.get(thread, ())
    _holds.clear()
    _settle(thread, holds)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def attribute(owner: Any, name: str, change: Callable[[Any], Any]) -> Switch:
    return Switch(
        name,
        lambda: inspect.getattr_static(owner, name),
        lambda value: setattr(owner, name, value),
        change,
    )


NO_COLLECTION = Switch(
    "gc", gc.isenabled, lambda on: (gc.disable, gc.enable)[on](), lambda _: False
)
# Its convolutions round to TF32, and its recurrent kernels have no second derivative.
NO_CUDNN = Switch(
    "cudnn",
    lambda: torch.backends.cudnn.enabled,
    lambda on: setattr(torch.backends.cudnn, "enabled", on),
    lambda _: False,
)


def eager() -> list[Switch]:
    """Keeps ``torch.compile`` from compiling the engine's passes."""
    if (stance := compiler_stance()) is None:
        return []
    owner, name, value = stance
    return [attribute(owner, name, lambda _: value)]


def _full_float32(backend: str, op: str) -> Switch:
    def write(precision: str) -> None:
        setting = getattr(getattr(torch.backends, backend), op)
        if precision != "ieee":  # it may have been inherited
            setting.fp32_precision = "none"
        if setting.fp32_precision != precision:
            setting.fp32_precision = precision

    return Switch(
        f"{backend}.{op}", lambda: float32_precision(backend, op), write, lambda _: "ieee"
    )


_ON_CPU = [_full_float32("mkldnn", op) for op in ("matmul", "conv", "rnn")]
_ON_GPU = [_full_float32("cuda", "matmul")]


def cudnn_rounds() -> bool:
    """Whether cuDNN may round float32 to TF32, as it does by default."""
    rounds = (float32_precision("cuda", op) == "tf32" for op in ("conv", "rnn"))
    return (torch.backends.cudnn.enabled or NO_CUDNN.name in _changed) and any(rounds)


def rounding(x: torch.Tensor) -> list[Switch]:
    """The switches that keep float32 products on the device of ``x`` from being rounded."""
    return [
        switch
        for switch in (_ON_CPU if x.is_cpu else _ON_GPU)
        if switch.read() not in ("none", "ieee") or switch.name in _changed
    ]
