"""Sees what a recording cannot see below autograd: values that reach Python with no op."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._common.torch_private import OpOverload, OpOverloadPacket
from .user_rules import EQUIVALENTS
from .watch import tensors_in

_EXPORTS = frozenset(
    {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__"}
    | {"__float__", "__int__", "__index__", "__complex__"}
)
# These read the numbers of tensors that they are given in a list.
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXERS = frozenset({"__getitem__", "__setitem__"})


class Escapes(TorchFunctionMode):
    """Calls ``reveal(tensor, how)`` for each. It also swaps in the equivalents of custom ops."""

    def __init__(self, reveal: Callable[[Tensor, object], None]) -> None:
        super().__init__()
        self.reveal = reveal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        given = [*args, *kwargs.values()]
        if name in _EXPORTS:
            self.reveal(args[0], f"Tensor.{name}")
        elif name in _CONSTRUCTORS or name in _INDEXERS:
            for part in args[1] if name in _INDEXERS and isinstance(args[1], tuple) else given:
                for tensor in tensors_in(part) if isinstance(part, list | tuple) else ():
                    self.reveal(tensor, "a list of tensors")
        elif name == "one_hot" and len(given) == 2 and given[1] != -1:
            labels, classes = given  # torch's own reads the labels, to check their range
            return (labels[..., None] == torch.arange(classes, device=labels.device)).long()
        if isinstance(func, OpOverload | OpOverloadPacket) and func in EQUIVALENTS:
            with self:
                return EQUIVALENTS[func](*args, **kwargs)
        return func(*args, **kwargs)


def current_line() -> str:
    """The innermost line of the model's own code that is running."""
    for frame, line in traceback.walk_stack(None):
        if not str(frame.f_globals.get("__name__")).startswith(
            ("torch.", "spatialvar_cuda.taylor.")
        ):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "an unknown line"
