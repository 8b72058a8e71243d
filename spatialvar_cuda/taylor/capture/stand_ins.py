"""Copies of a model's Python objects, in eval mode, that share its tensors.

The engine runs these, so it has nothing to undo, and other threads may go on using the model.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._common.rows import dict_attributes, fill_dict, make_dict
from ..._common.torch_private import (
    MODULE_TABLES,
    forget_parametrized,
    strip_for_evaluation,
    wrapped_module,
)
from .reach import CONTAINERS, MAPPINGS, Reach, cell_values, global_values, is_library, names_in
from .shield import writes_tensors

Model = Callable[..., Any]


def unwrap(model: Model) -> Model:
    """The module inside ``torch.compile`` and data-parallel wrappers."""
    while isinstance(model, nn.Module) and (inner := wrapped_module(model)) is not None:
        model = inner
    return model


def submodules(model: Model) -> list[nn.Module]:
    """All modules of a module, or of the module that a bound method belongs to."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


def in_eval_mode(model: Model) -> Model:
    """``model`` if it is in eval mode, and else a stand-in that is."""
    if isinstance(model, nn.Module) and not any(module.training for module in model.modules()):
        return model
    switch = torch.compiler.disable(_switched) if torch.compiler.is_compiling() else _switched
    return switch(model)


def _switched(model: Model) -> Model:
    stand_ins = StandIns()
    stand_in = stand_ins.of(model)
    return stand_in if any(module.training for module in stand_ins.reach.modules) else model


class Scope(dict[str, Any]):
    """The globals of a function's copy. Those that have no copy are read from ``real``."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({k: v for k, v in list(real.items()) if k.startswith("__")})
        self.real = real

    def __missing__(self, name: str) -> Any:
        return self.real[name]

    def keep_ids(self, originals: dict[int, Any]) -> bool:
        """Let ``id`` give that of the original, unless the name means something else here."""
        usual = self.real.get("id", id)
        if callable(usual):
            self["id"] = lambda value: usual(originals.get(id(value), value))
        return callable(usual)


class StandIns:
    """Gives each object one stand-in.

    Args:
        snapshot: Let copies of functions keep each global as it is now.
    Attributes:
        modules: The stand-ins of modules.
    """

    def __init__(self, snapshot: bool = False) -> None:
        self.snapshot, self.reach = snapshot, Reach()
        self.modules: list[nn.Module] = []
        self._copies: dict[int, Any] = {}  # by the id of an original
        self._originals: dict[int, Any] = {}
        self._scopes: dict[int, Scope] = {}
        self._methods: dict[type, dict[str, Any]] = {}
        self._in_training: list[nn.Module] = []

    def of(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self.reach.add(value)
        stand_in = self._copy(value)
        while self._in_training:
            _call_train(self._in_training.pop())
        return stand_in

    def of_stray(self, module: nn.Module) -> nn.Module:
        """For a module that the model calls by a path that leads to the original.

        The model may change it by that path too, so each call gets a new stand-in.
        """
        known = len(self.modules)
        stand_in = self.of(module)
        for made in self.modules[known:]:
            self._copies.pop(id(self._originals.get(id(made))), None)
        return stand_in

    def release(self) -> None:
        forget_parametrized(self._copies)

    def _keep(self, value: Any, stand_in: Any) -> Any:
        self._copies[id(value)] = self._copies[id(stand_in)] = stand_in
        self._originals[id(stand_in)] = value
        return stand_in

    def _copy(self, value: Any) -> Any:
        if (known := self._copies.get(id(value))) is not None:
            return known
        if not self.reach.can_copy(value):
            self.reach.check_shared(value)
            return value
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            return self._container(value)
        if issubclass(kind, nn.Module):
            return self._module(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            cell = self._keep(value, types.CellType())
            for content in cell_values(value):
                cell.cell_contents = self._copy(content)
            return cell
        if _is_apply(value):  # As in ``swish = Swish.apply``, which the sandbox must see called.
            return self._keep(value, functools.partial(_apply, value.__self__))
        if kind is types.MethodType:
            return self._keep(value, kind(self._copy(value.__func__), self._copy(value.__self__)))
        if kind is types.BuiltinMethodType:
            owner = self._copy(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is functools.partial:
            function, args, keywords = map(self._copy, (value.func, value.args, value.keywords))
            return self._keep(value, kind(function, *args, **keywords))
        return self._object(value)

    def _container(self, value: Any) -> Any:
        if isinstance(value, tuple):
            items = list(map(self._copy, value))
            same = all(a is b for a, b in zip(items, value, strict=True))
            return value if same else self._keep(value, tuple.__new__(type(value), items))
        if not is_library(type(value).__module__):
            stand_in = self._keep(value, make_dict(type(value), value, dict_attributes(value)))
        else:  # One step, which another thread's write cannot split.
            stand_in = self._keep(value, value.copy())
        if isinstance(value, MAPPINGS):
            entries = {self._copy(key): self._copy(item) for key, item in list(stand_in.items())}
            fill_dict(stand_in, entries)
        elif stand_in:
            items = list(map(self._copy, stand_in))
            stand_in.clear()
            (stand_in.update if isinstance(value, set) else stand_in.extend)(items)
        return stand_in

    def _object(self, value: Any) -> Any:
        kind = type(value)
        blank = kind() if kind is types.SimpleNamespace else object.__new__(_undying(kind))
        state = vars(self._keep(value, blank))
        state.update(vars(value))
        for name, part in state.items():
            if name not in MODULE_TABLES or not isinstance(value, nn.Module):
                state[name] = self._copy(part)
            else:
                state[name] = self._container(part) if part else part.copy()
        if kind not in self._methods:
            copies = {name: self._copy(method) for name, method in self.reach.methods(kind)}
            self._methods[kind] = {k: v for k, v in copies.items() if v is not getattr(kind, k)}
        for name, method in self._methods[kind].items():
            state.setdefault(name, types.MethodType(method, blank))
        return blank

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            stand_in = self._keep(module, self._script(module))
        else:
            stand_in = self._object(module)
            state = vars(stand_in)
            strip_for_evaluation(state)
            if (inner := wrapped_module(module)) is not None:
                state["forward"] = self._copy(inner)
            elif state.get("training") and type(module).train is not nn.Module.train:
                self._in_training.append(stand_in)
            state["training"] = False
        self.modules.append(stand_in)
        return stand_in

    def _script(self, module: nn.Module) -> nn.Module:
        """Its state lies in C++, where writes cannot be redirected, so it gets its own buffers."""
        stand_in = copy.copy(module)
        stand_in.training = False
        for name, child in module.named_children():
            setattr(stand_in, name, self._script(child))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(stand_in, name, buffer.clone())
        return stand_in

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """A copy that reads stand-ins, or the function itself if it would read the same."""
        scope = function.__globals__
        if not is_library(scope.get("__name__")):
            if id(scope) not in self._scopes:
                self._scopes[id(scope)] = Scope(scope)
            scope = self._scopes[id(scope)]
        cells = tuple(map(self._copy, function.__closure__ or ()))
        if id(function) in self._copies:  # one of its cells holds it
            return self._copy(function)
        stand_in = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._keep(function, stand_in)
        stand_in.__defaults__ = self._copy(function.__defaults__)
        stand_in.__kwdefaults__ = self._copy(function.__kwdefaults__)
        vars(stand_in).update({k: self._copy(v) for k, v in list(vars(function).items())})
        differs = (
            any(a is not b for a, b in zip(cells, function.__closure__ or (), strict=True))
            or stand_in.__defaults__ is not function.__defaults__
            or bool(function.__kwdefaults__ or names_in(function.__code__).stored_globals)
        )
        for name, value in global_values(function):
            replaced, stored = self._copy(value), self.reach.is_stored(name)
            if replaced is not value or (self.snapshot and not stored):
                scope[name] = replaced
            differs = differs or stored or name in scope
        if isinstance(scope, Scope) and "id" in names_in(function.__code__).globals:
            differs = scope.keep_ids(self._originals) or differs
        if differs:
            return stand_in
        self._copies[id(function)] = function
        return function


def _is_apply(value: Any) -> bool:
    if type(value) not in (types.MethodType, types.BuiltinMethodType):
        return False
    return isinstance(value.__self__, type(torch.autograd.Function)) and value.__name__ == "apply"


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def _undying(kind: type) -> type:
    """The end of a stand-in must not close what the original still uses."""
    if not hasattr(kind, "__del__"):
        return kind
    return type(kind.__name__, (kind,), {"__del__": lambda self: None})


def _call_train(module: nn.Module) -> None:
    """Let a module that overrides ``train`` switch itself, unless it would write to its weights.

    Layers that merge a low-rank update do so. They give the same output unmerged.
    """
    before = [(vars(part), dict(vars(part))) for part in module.modules()]
    if writes_tensors(lambda: module.train(False)):
        for state, saved in before:
            state.clear()
            state.update(saved)
