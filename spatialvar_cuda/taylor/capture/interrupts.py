"""Holds Ctrl-C back until the next op, while the engine or torch is busy with its modes.

An exception at just any line there can leave torch's dispatcher in a state that nothing restores.
"""

import signal
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_DELICATE = ("spatialvar_cuda", "torch", "contextlib", "weakref", "_weakrefset")
_waiting: list[int] = []  # the main thread, once it has been interrupted


def deferring_interrupts(function: Callable[..., T], *args: Any) -> T:
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return function(*args)
    try:
        signal.signal(signal.SIGINT, _defer)
        return function(*args)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise_deferred()


def raise_deferred() -> None:
    if _waiting and _waiting[0] == threading.get_ident():
        _waiting.clear()
        raise KeyboardInterrupt


def _defer(number: int, frame: types.FrameType | None) -> None:
    """A second Ctrl-C, or one in the user's own code, stops the pass at once."""
    module = str(frame and frame.f_globals.get("__name__"))
    delicate = module.partition(".")[0] in _DELICATE and not _waiting
    _waiting.append(threading.get_ident())
    if not delicate:
        raise_deferred()
