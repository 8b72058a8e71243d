"""Tells when a model computes a value for the second time.

The slow path takes a limit at the zero of a root, so two calls of ``norm(x - c)`` must be one root.
"""

import itertools
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._common.torch_private import version

_NUMBERS = (type(None), bool, int, float, str, type(...))


class Repeats:
    """Gives tensors the same number if the same calls made them from the same tensors."""

    def __init__(self) -> None:
        self._fresh = itertools.count()
        self._calls: dict[Hashable, int] = {}
        self._tensors = WeakIdKeyDictionary()  # the number of each, and its version then

    def number(self, func: Any, args: Any, kwargs: dict[str, Any]) -> int:
        """That of the call's result. Ask before the call, which may write to its arguments."""
        call = func, self._key(args), self._key(sorted(kwargs.items()))
        return self._calls.setdefault(call, next(self._fresh))

    def note(self, result: Any, number: int) -> None:
        if isinstance(result, Tensor):
            self._tensors[result] = number, version(result)

    def _key(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self._tensors.get(value, (None, None))[1] != version(value):
                self.note(value, next(self._fresh))
            return self._tensors[value][0]
        if isinstance(value, slice):
            return slice, self._key((value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            return type(value), *map(self._key, value)
        return (type(value), value) if type(value) in _NUMBERS else next(self._fresh)
