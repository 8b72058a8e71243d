"""Torch functions whose derivatives autograd gets wrong, written in ops where it does not.

The engine calls these in their place, on the fast path and on the slow one. Each takes the
function's arguments, and may return ``NotImplemented`` to let the function itself run.
"""

from collections.abc import Callable
from typing import Any

REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {}
