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

from ..._common.torch_private import (
    MODULE_TABLES,
    forget_parametrized,
    strip_for_evaluation,
    wrapped_module,
)
from .reach import CONTAINERS, Reach, cell_values, global_values, is_library, names_in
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
        self._copies: dict[int, Any] = {}  # by the id of an original, which ``reach`` holds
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

    def release(self) -> None:
        forget_parametrized(self._copies)

    def _keep(self, value: Any, stand_in: Any) -> Any:
        self._copies[id(value)] = self._copies[id(stand_in)] = stand_in
        return stand_in

    def _copy(self, value: Any) -> Any:
        if (known := self._copies.get(id(value))) is not None:
            return known
        if not self.reach.can_copy(value):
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
        stand_in = self._keep(value, _shallow(value))
        if isinstance(value, dict):
            entries = [(self._copy(k), self._copy(v)) for k, v in list(stand_in.items())]
            if not all(k in stand_in and stand_in[k] is v for k, v in entries):
                stand_in.clear()
                for key, item in entries:
                    stand_in[key] = item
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
            state[name] = part.copy() if _is_empty_table(name, part) else self._copy(part)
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
        if differs:
            return stand_in
        self._copies[id(function)] = function
        return function


def _is_empty_table(name: str, part: Any) -> bool:
    return name in MODULE_TABLES and not part


def _shallow(container: Any) -> Any:
    """A library's ``copy`` is one step, which another thread's write cannot split."""
    return container.copy() if is_library(type(container).__module__) else copy.copy(container)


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
