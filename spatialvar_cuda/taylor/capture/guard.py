"""Tells cheaply whether a model would still run the ops that were recorded.

Which ops run depends on Python state. While recording, a profile hook lists the code that runs.
A guard then pins every attribute, global, closure cell and container that this code could read,
and compares them by identity on each call. It fails closed: state that it cannot pin (a NumPy
array, a clock, an object written in C) makes it raise, and the model is recorded on every call.
"""

import builtins
import collections
import enum
import functools
import logging
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..._common.torch_private import (
    PARAMETRIZATION_CACHE,
    OpOverload,
    OpOverloadPacket,
    forward_hooks,
)
from .reach import Names, Unwatched, is_library, is_plain, names_in, package_of
from .switches import NO_COLLECTION, hold, restoring
from .tap import Tap

T = TypeVar("T")

ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic, pathlib.PurePath),
)
_INERT = (
    *ATOMS,
    *(slice, np.ufunc, logging.Logger, OpOverload, OpOverloadPacket, types.GenericAlias),
    *(types.GetSetDescriptorType, types.WrapperDescriptorType, type(Names.globals)),
)
_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# The functions that these packages write in C depend on their arguments alone, but for _IMPURE.
_PURE = frozenset(
    {"torch", "builtins", "math", "_operator", "itertools", "_functools", "_abc", "_warnings"}
)
_IMPURE = frozenset({"open", "input", "eval", "exec", "globals", "id", "__import__"})
_LOGGERS = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log"})
_ENGINE = __name__.partition("capture")[0], "spatialvar_cuda._common."
_MAX_PINS = 200_000
_layout = attrgetter("shape", "dtype", "is_cpu", "is_meta", "requires_grad")


class Opaque(Exception):
    """The model can read state that a guard cannot watch."""


@dataclass
class Trace:
    """The code that ran, with its globals: the model's and torch's.

    The standard library's code is the model's, unless torch called it.
    """

    # The same code may run with several sets of globals, which are kept by their id.
    model: dict[types.CodeType, dict[int, dict[str, Any]]] = field(default_factory=dict)
    torch: dict[types.CodeType, dict[str, Any]] = field(default_factory=dict)
    ran: set[types.CodeType] = field(default_factory=set)
    _report: types.FrameType | None = None  # a call that the model learns nothing from

    def note(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "return" and frame is self._report:
            self._report = None
        if event != "call" or self._report is not None:
            return
        code, scope = frame.f_code, getattr(frame.f_globals, "real", frame.f_globals)
        module = str(scope.get("__name__"))
        package = package_of(module)
        if module.startswith(_ENGINE):
            return
        self.ran.add(code)
        by_model = frame.f_back is not None and frame.f_back.f_code in self.model
        if package == "warnings" or (package == "logging" and code.co_name in _LOGGERS):
            self._report = frame
        elif package == "torch":
            self.torch[code] = scope
        elif package not in sys.stdlib_module_names or by_model:
            self.model.setdefault(code, {})[id(scope)] = scope


def traced(function: Callable[[], T]) -> tuple[T, Trace]:
    """Call ``function``. The trace stays empty while a profiler has the hook."""
    trace = Trace()

    def call() -> T:
        hold(NO_COLLECTION)  # a collection runs finalisers that the model has no part in
        try:
            sys.setprofile(trace.note)
            return function()
        finally:
            sys.setprofile(None)

    return restoring(call) if sys.getprofile() is None else function(), trace


class Guard:
    """A snapshot of all that ``trace`` could read, starting from ``model`` and ``extra``.

    It holds neither ``model`` nor its ``__dict__``, so the model can own it without a cycle.

    Attributes:
        mode_blind: Whether the model, in the mode that it is in, computes what was recorded.
    """

    def __init__(self, model: Any, trace: Trace, extra: Iterable[Any]) -> None:
        if not trace.ran:
            raise Opaque
        walk, state = _Walk(model, trace, extra), vars(model)
        self.mode_blind = walk.mode_blind()
        self._own_keys, own_entries = walk.entries.split(state)
        self._own_names, own_attributes = walk.attributes.split(model)
        self._entries, self._attributes = walk.entries, walk.attributes
        self._views, self._tensors = walk.views, walk.tensors
        pinned = own_entries, own_attributes, walk.entries.values, walk.attributes.values
        self._objects = [*chain(*pinned), *walk.items]
        self._sized = [value for value, _ in walk.sizes if value is not state]
        self._sizes = [size for value, size in walk.sizes if value is not state]
        self._own_size, self._layouts = len(state), list(map(_layout, walk.tensors))
        self._hook_tables, self._hooks = list(map(forward_hooks, walk.modules)), walk.hooks

    def holds(self, model: Any) -> bool:
        state, entries, attributes = vars(model), self._entries, self._attributes
        objects = chain(
            map(state.get, self._own_keys),
            map(getattr, repeat(model), self._own_names),
            map(dict.get, entries.holders, entries.names),
            map(getattr, attributes.holders, attributes.names),
            chain.from_iterable(self._views),
        )
        try:
            same = all(map(is_, objects, self._objects))
        except ValueError:  # a closure cell was emptied
            return False
        return (
            same
            and len(state) == self._own_size
            and list(map(len, self._sized)) == self._sizes
            and list(map(_layout, self._tensors)) == self._layouts
            and _hooks_in(self._hook_tables) == self._hooks
        )

    def covers(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the snapshot says where each of ``tensors`` came from."""
        return set(map(id, tensors)) <= set(map(id, self._tensors))


def pads_with_zeros(module: nn.Module) -> bool:
    """Under ``no_grad`` such an encoder gives zeros for padding, unlike its recording."""
    return bool(vars(module).get("use_nested_tensor"))


def _hooks_in(tables: Iterable[dict[Any, Any]]) -> list[tuple[int, Any]]:
    """The user's forward hooks. Another thread's call with ``at`` adds one of the engine's."""
    return [
        (id(table), hook)
        for table in filter(None, tables)
        for hook in tuple(table.values())
        if type(hook) is not Tap
    ]


@dataclass
class _Pins:
    """``values[k]`` was found under ``names[k]`` in ``holders[k]``."""

    holders: list[Any] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def add(self, holder: Any, name: str, value: Any) -> Any:
        self.holders.append(holder)
        self.names.append(name)
        self.values.append(value)
        return value

    def split(self, holder: Any) -> tuple[list[str], list[Any]]:
        """Take out the names and values of one holder."""
        taken, pins = _Pins(), list(zip(self.holders, self.names, self.values, strict=True))
        self.holders, self.names, self.values = [], [], []
        for pin in pins:
            (taken if pin[0] is holder else self).add(*pin)
        return taken.names, taken.values


class _Walk:
    """Keeps each value as it found it, since another thread may be changing them."""

    def __init__(self, model: Any, trace: Trace, extra: Iterable[Any]) -> None:
        self.model, self.trace = model, trace
        self.entries, self.attributes = _Pins(), _Pins()
        self.sizes: list[tuple[Any, int]] = []
        self.views: list[Iterable[Any]] = []
        self.items: list[Any] = []  # of all views
        self.hooks: list[tuple[int, Any]] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self._names: set[str] = set()  # that any code mentions
        self._model_names: set[str] = set()
        self._reflective = False
        self._pinned: set[tuple[int, str]] = set()
        self._classes: set[type] = set()
        self._closed: set[types.CodeType] = set()  # code whose closure cells are accounted for
        self._queue: list[Any] = [*extra, model]
        for code, scope in trace.torch.items():
            self._torch_code(code, scope)
        for code, scopes in trace.model.items():
            for scope in scopes.values():
                self._model_code(code, scope)
        self._names |= self._model_names
        seen: dict[int, Any] = {}
        while self._queue:
            value = self._queue.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
            if len(self._queue) + len(self._pinned) > _MAX_PINS:
                raise Opaque
        if any(set(code.co_freevars) - {"__class__"} for code in trace.model.keys() - self._closed):
            raise Opaque

    def mode_blind(self) -> bool:
        if any(map(pads_with_zeros, self.modules)):
            return False
        kinds = {type(module) for module in self.modules if vars(module).get("training", True)}
        reads = "training" in self._names or self._reflective
        return not any(reads or kind.train is not nn.Module.train for kind in kinds)

    def _pin(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if (id(scope), name) not in self._pinned:
                self._pinned.add((id(scope), name))
                self._queue.append(self.entries.add(scope, name, scope.get(name)))

    def _follow(self, owner: Any, *names: str) -> None:
        for name in names:
            self._queue.append(self.attributes.add(owner, name, getattr(owner, name)))

    def _view(self, view: Iterable[Any]) -> list[Any]:
        if items := list(view):
            self.views.append(view)
            self.items += items
        return items

    def _measure(self, value: Any) -> None:
        self.sizes.append((value, len(value)))

    def _torch_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        module = scope["__name__"]
        if code.co_name == "__getattr__" or module.startswith("torch.nn."):
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        if module.startswith("torch.nn.modules."):  # Someone may patch F.gelu, for example.
            self._pin(vars(nn.functional), vars(nn.functional).keys() & code.co_names)
        elif module == "torch.nn.utils.parametrize":
            self._pin(scope, [PARAMETRIZATION_CACHE])

    def _model_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = names_in(code)
        built_in = names.globals - scope.keys()
        if built_in & _IMPURE or "grad" in names.attributes:
            raise Opaque
        self._reflective |= names.reflective
        self._model_names |= names.attributes
        self._closed.update(c for c in code.co_consts if isinstance(c, types.CodeType))
        self._pin(scope, names.globals)
        self._pin(vars(builtins), built_in)
        self._pin(
            sys.modules, {part for name in names.imports for part in (name, package_of(name))}
        )

    def _visit(self, value: Any) -> None:
        if isinstance(value, Unwatched):
            return
        if isinstance(value, _INERT):
            if isinstance(getattr(value, "__dict__", None), dict):
                self._pin(vars(value), vars(value).keys() & self._model_names)
        elif isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter):
                raise Opaque
            self.tensors.append(value)
            self._namespace(vars(value), whole=False)
        elif isinstance(value, types.ModuleType):
            self._namespace(vars(value), self._reflective and not is_library(value.__name__))
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.BuiltinFunctionType):
            if not isinstance(value.__self__, types.ModuleType | None):
                self._queue.append(value.__self__)
            elif package_of(value.__module__) not in _PURE:
                raise Opaque
        elif isinstance(value, types.MethodDescriptorType):
            if package_of(value.__objclass__.__module__) not in _PURE:
                raise Opaque
        elif isinstance(value, weakref.ref):
            self._queue.append(value())
        elif type(value) in _PARTS:
            self._queue += [getattr(value, name) for name in _PARTS[type(value)]]
        else:
            self._object(value)

    def _namespace(self, scope: dict[str, Any], whole: bool) -> None:
        """Attributes that only the model's own code reads. It may ask for one that is missing."""
        if self._model_names:
            self._measure(scope)
            present = [name for name in list(scope) if not name.startswith("__")]
            self._pin(scope, present if whole else scope.keys() & self._model_names)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if code in self.trace.ran:
            self._closed.add(code)
            self.attributes.add(function, "__code__", code)
            self._follow(function, "__defaults__", "__kwdefaults__")
            for cell in function.__closure__ or ():
                self._follow(cell, "cell_contents")
        if not is_library(function.__module__):
            self._namespace(vars(function), self._reflective)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, dict | list | set | collections.deque):
            self._measure(value)
            if len(value) > _MAX_PINS:
                raise Opaque
            for view in (value.keys(), value.values()) if isinstance(value, dict) else (value,):
                self._queue += self._view(view)
        elif isinstance(value, tuple | frozenset):
            self._queue += value
        elif kind is not object and not is_plain(kind):
            raise Opaque
        if not is_library(kind.__module__) or is_plain(kind):
            self._follow(value, "__class__")
            if hasattr(value, "__dict__"):
                self._instance(value)

    def _instance(self, value: Any) -> None:
        state = vars(value)
        self._measure(state)
        if value is not self.model:
            self.attributes.add(value, "__dict__", state)
            if not is_library(type(value).__module__):
                self._view(state.keys())
        # A library's code may have run with no trace, so there is no telling what it read.
        is_module = isinstance(value, nn.Module)
        whole = self._reflective or (is_library(type(value).__module__) and not is_module)
        present = state.copy()
        names = set(present) if whole else present.keys() & self._names
        if is_module:
            self.modules.append(value)
            hooks = forward_hooks(value)
            self.hooks += (found := _hooks_in([hooks]))
            self._queue += [hook for _, hook in found]
            names = {name for name in {*names, "training"} if present.get(name) is not hooks}
        self._pin(state, names)

    def _class(self, kind: type) -> None:
        if type(kind) is not type and not is_library(type(kind).__module__):
            self._queue.append(type(kind))
        for base in kind.__mro__[:-1]:
            in_torch = package_of(base.__module__) == "torch"
            if base in self._classes or base.__module__ == "builtins" or issubclass(Tensor, base):
                continue
            self._classes.add(base)
            # The sandbox replaces one method of each of these.
            if base not in (nn.Module, torch.autograd.Function):
                self._measure(vars(base))
                self._view(vars(base).values())
            for name, member in list(vars(base).items()):
                named = name in self._names or self._reflective
                runs = isinstance(member, (types.FunctionType, *_PARTS))
                if runs or (named and not in_torch and not name.startswith(("__", "_abc_"))):
                    self._queue.append(member)
