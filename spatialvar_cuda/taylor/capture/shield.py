"""Stands between a running model and the tensors that it holds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graph.rules.rewrites import REWRITES
from .watch import storage_of, tensors_in

_WRITERS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
_SMALL_BUFFER = 4096  # numbers


class Shield(TorchFunctionMode):
    """Undoes writes to the tensors that it protects, and thaws inference tensors.

    Autograd refuses to save a tensor that was made under ``inference_mode``, so ops get a copy.

    Attributes:
        writes: How many writes to protected tensors it has seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.writes = 0
        self._protected: dict[int, Tensor] = {}
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}
        self._rebound: list[tuple[Tensor, Tensor]] = []

    def protect(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(_is_ordinary, tensors):
            self._protected[storage_of(tensor)] = tensor
            # Fused ops update statistics with no sign of it in their names.
            if not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL_BUFFER:
                self._save(tensor)

    def undo(self) -> None:
        with torch._C.DisableTorchFunction():
            while self._rebound:
                target, data = self._rebound.pop()
                target.data = data
            for target, value in self._saved.values():
                if target.shape != value.shape:
                    target.data = value.clone()
                else:
                    target.data.copy_(value)

    def _save(self, tensor: Tensor) -> None:
        # An expanded tensor cannot be written to, by the model or by ``undo``.
        if id(tensor) not in self._saved and all(tensor.stride()):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self._saved[id(tensor)] = tensor, tensor.detach().clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args, **kwargs)
        if func == Tensor.data.__set__ and storage_of(args[0]) in self._protected:  # type: ignore[attr-defined]
            self.writes += 1
            self._rebound.append((args[0], args[0].data))
        args, kwargs = _thaw(args), {key: _thaw(value) for key, value in kwargs.items()}
        in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        targets = [*args[:1], kwargs.get("tensor")] if in_place else kwargs.get("out")
        for target in filter(_is_ordinary, tensors_in(targets)):
            if (held := self._protected.get(storage_of(target))) is not None:
                self.writes += 1
                self._save(held)
        if func in REWRITES and (result := REWRITES[func](*args, **kwargs)) is not NotImplemented:
            return result
        return func(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.undo()


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor)
    return plain and not tensor.is_inference()


def _thaw(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_thaw, value))
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value
