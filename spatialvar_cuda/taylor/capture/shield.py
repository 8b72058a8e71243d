"""Stands between a running model and the user's tensors, which it may read but not write."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..._common.torch_private import outside_modes
from .switches import restoring
from .watch import ForeignWrite, Watch, map_nested, storage_of, tensors_in

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_SETTERS = _SET_DATA, _SET_GRAD, Tensor.requires_grad.__set__, Tensor.requires_grad_  # type: ignore[attr-defined]


def map_operands(function: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a torch function, with ``function`` applied to each tensor."""
    keywords = {name: map_nested(function, value) for name, value in (kwargs or {}).items()}
    return map_nested(function, args), keywords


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

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch
        self.substitutes: Substitutes | None = None
        self.shadows: dict[Any, Any] = {}
        self._followed: dict[int, tuple[Tensor, Tensor]] = {}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:  # It makes its storage with no op that could be seen.
            return self._read(args[0]).detach().clone().requires_grad_(args[0].requires_grad)
        if func is Tensor.register_hook:  # It is for training.
            return RemovableHandle(OrderedDict())
        if func in _SETTERS and not self.watch.owns(target := self._read(args[0])):
            if func != _SET_DATA:
                return self._set_flag(func, args[0], [*args[1:], *(kwargs or {}).values()])
            self._shadow(target)
        while True:
            operands, keywords = map_operands(self._read, args, kwargs)
            try:
                result = func(*operands, **keywords)
            except ForeignWrite as write:
                given = set(map(storage_of, tensors_in([operands, list(keywords.values())])))
                if storage_of(write.tensor) not in given:
                    raise
                self._shadow(write.tensor)
            else:
                # ``self.weight += 1`` assigns its result, which must stay a parameter.
                return args[0] if self.shadows and args and result is operands[0] else result

    def _set_flag(self, func: Any, tensor: Tensor, values: list[Any]) -> Tensor | None:
        """Gradients and flags are for training. Only a model that calls autograd needs one set."""
        if func != _SET_GRAD and all(values) and not self._read(tensor).requires_grad:
            self._followed[id(tensor)] = tensor, self._read(tensor).detach().requires_grad_()
        return tensor if func is Tensor.requires_grad_ else None

    def _read(self, tensor: Tensor) -> Tensor:
        tensor = self._followed.get(id(tensor), (None, tensor))[1]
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
        with contextlib.suppress(NotImplementedError):  # from an exported module
            function()

    with outside_modes():
        restoring(call)
    return bool(shield.shadows)
