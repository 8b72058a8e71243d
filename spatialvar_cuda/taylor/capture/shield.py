"""Stands between a running model and the user's tensors, which it may read but not write."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._common.torch_private import outside_modes
from .switches import restoring
from .watch import ForeignWrite, Watch, storage_of

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def map_operands(function: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a torch function, with ``function`` applied to each tensor."""

    def visit(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(visit, value))
        return function(value) if isinstance(value, Tensor) else value

    return visit(args), {name: visit(value) for name, value in (kwargs or {}).items()}


class Substitutes:
    """Tensors that passes read in place of the user's.

    With ``snapshot``, each of the user's is copied when it is first read, so that all passes see
    the same values whatever another thread writes. Those of ``first`` are put in before these.
    """

    def __init__(self, snapshot: bool = False, first: "Substitutes | None" = None) -> None:
        self.snapshot, self.first = snapshot, first
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._storages: set[Any] = set()

    def add(self, tensor: Tensor, substitute: Tensor) -> None:
        self._tensors[id(tensor)] = tensor, substitute
        self._storages.add(storage_of(substitute))

    def get(self, tensor: Tensor) -> Tensor:
        tensor = tensor if self.first is None else self.first.get(tensor)
        is_new = id(tensor) not in self._tensors and storage_of(tensor) not in self._storages
        if self.snapshot and is_new:
            with outside_modes(), torch.enable_grad():
                self.add(tensor, tensor.clone())
        return self.own(tensor)

    def own(self, tensor: Tensor) -> Tensor:
        return self._tensors.get(id(tensor), (None, tensor))[1]


class Shield(TorchFunctionMode):
    """Copies a storage when ``watch`` stops a write to it, and leads all later ops to the copy.

    Attributes:
        shadows: The copy of each such storage.
    """

    def __init__(self, watch: Watch, substitutes: Substitutes | None = None) -> None:
        super().__init__()
        self.watch, self.substitutes = watch, substitutes
        self.shadows: dict[Any, Any] = {}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and not self.watch.owns(target := self._read(args[0])):
            self._shadow(target)
        while True:
            operands, keywords = map_operands(self._read, args, kwargs)
            try:
                result = func(*operands, **keywords)
            except ForeignWrite as write:
                if storage_of(write.tensor) in self.shadows:
                    raise
                self._shadow(write.tensor)
            else:
                # ``self.weight += 1`` assigns its result, which must stay a parameter.
                return args[0] if self.shadows and args and result is operands[0] else result

    def _read(self, tensor: Tensor) -> Tensor:
        if self.watch.owns(tensor):
            return tensor
        if self.substitutes is not None:
            tensor = self.substitutes.get(tensor)
        if storage_of(tensor) in self.shadows:
            return self._twin(tensor)
        return tensor

    def _shadow(self, tensor: Tensor) -> None:
        with outside_modes():
            self.shadows[storage_of(tensor)] = shadow = storage_of(tensor).clone()
        self.watch.made.add(shadow)

    def _twin(self, tensor: Tensor) -> Tensor:
        """``tensor`` in its storage's shadow. Gradients pass through it to the original."""
        if id(tensor) not in self._twins:
            shadow = self.shadows[storage_of(tensor)]
            with outside_modes(), torch.inference_mode(False):
                twin, place = tensor.clone(), (tensor.storage_offset(), tensor.shape)
                twin.data = twin.new_empty(0).set_(shadow, *place, tensor.stride())
            self._twins[id(tensor)] = tensor, twin
        return self._twins[id(tensor)][1]


def writes_tensors(function: Callable[[], object]) -> bool:
    """Call ``function``, which leaves the user's tensors alone, and say if it tried to write."""
    shield = Shield(Watch())

    def call() -> None:
        shield.watch.__enter__()
        shield.__enter__()
        with torch.no_grad(), contextlib.suppress(NotImplementedError):  # from an exported module
            function()

    with outside_modes():
        restoring(call)
    return bool(shield.shadows)
