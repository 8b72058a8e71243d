"""Stands between a running model and the tensors that it holds."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WRITERS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class Shield(TorchFunctionMode):
    """Undoes in-place writes to ``buffers`` and to counters, and thaws inference tensors.

    Autograd refuses to save a tensor that was made under ``inference_mode``, so ops get a copy.
    """

    def __init__(self) -> None:
        super().__init__()
        self.buffers: set[int] = set()
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args, **kwargs)
        args, kwargs = _thaw(args), {key: _thaw(value) for key, value in kwargs.items()}
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        if writes and args and isinstance(target := args[0], Tensor):
            # BatchNorm counts a batch before it is stopped, even if its module was never seen.
            counter = target.ndim == 0 and target.dtype is torch.int64
            if (counter or id(target) in self.buffers) and id(target) not in self._saved:
                self._saved[id(target)] = target, target.detach().clone()
        return func(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for target, value in self._saved.values():
            target.data.copy_(value)


def _thaw(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_thaw, value))
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value
