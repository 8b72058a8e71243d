"""Tells cheaply whether a model would still run the ops that were recorded.

Which ops run depends on Python state. While recording, a profile hook lists the code that runs.
A guard then pins every attribute, global, closure cell and container that this code could read,
and compares them by identity on each call. State that cannot be pinned (a NumPy array, a random
generator, a clock, an object written in C) makes ``Guard`` raise, and the model is then recorded
on every call.
"""

import collections
import dis
import enum
import functools
import gc
import logging
import pathlib
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Trace = dict[types.CodeType, dict[str, Any]]  # code that ran, and its globals

# These keep no state that steers a model, beyond the globals that they read.
_TRUSTED = frozenset(
    {"torch", "builtins", "math", "operator", "_operator", "itertools", "functools", "_functools"}
    | {"collections", "_collections_abc", "contextlib", "typing", "enum", "abc", "warnings"}
    | {"_warnings", "weakref", "logging", "copy", "inspect", "dataclasses"}
)
_IMPURE = frozenset({"open", "input", "eval", "exec", "globals", "id", "__import__"})
_REFLECTIVE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "__getattribute__"})
ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic, pathlib.PurePath),
)
_INERT = (
    *ATOMS,
    *(slice, np.ufunc, logging.Logger, torch._ops.OpOverload, torch._ops.OpOverloadPacket),
    *(types.GetSetDescriptorType, types.WrapperDescriptorType),
)
_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MAX_PINS = 200_000
_layout = attrgetter("shape", "dtype", "is_cpu", "is_meta", "requires_grad")


class Opaque(Exception):
    """The model can read state that a guard cannot watch."""


@contextmanager
def traced() -> Iterator[Trace]:
    """Collect the code that runs inside. It stays empty while a profiler has the hook."""
    trace: Trace = {}
    if sys.getprofile() is not None:
        yield trace
        return

    def note(frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call":
            trace[frame.f_code] = frame.f_globals

    collecting = gc.isenabled()
    gc.disable()  # a collection runs finalisers and callbacks that the model has no part in
    sys.setprofile(note)
    try:
        yield trace
    finally:
        sys.setprofile(None)
        if collecting:
            gc.enable()
        for code in [c for c, scope in trace.items() if _is_ours(scope)]:
            del trace[code]


def _is_ours(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).startswith(__package__.removesuffix("capture"))


def _is_trusted(module: Any) -> bool:
    return str(module).partition(".")[0] in _TRUSTED


@functools.lru_cache(maxsize=4096)
def _reads(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The attributes, globals and modules that ``code`` may read. Strings count as attributes."""
    found = collections.defaultdict(set)
    for step in dis.get_instructions(code):
        if isinstance(step.argval, str) and not step.opname.startswith(("STORE", "DELETE")):
            kind = {"LOAD_GLOBAL": 1, "LOAD_NAME": 1, "IMPORT_NAME": 2}.get(step.opname, 0)
            if kind or not any(word in step.opname for word in ("FAST", "DEREF", "CLOSURE")):
                found[kind].add(step.argval)
    return frozenset(found[0]), frozenset(found[1]), frozenset(found[2])


class Guard:
    """A snapshot of all that ``trace`` could read, starting from ``model``.

    It holds ``model`` itself only if ``pins_model``, which is when the model's state refers to it.
    """

    def __init__(self, model: Any, trace: Trace, extra: Iterable[Any]) -> None:
        if not trace:
            raise Opaque
        walk = _Walk(model, trace, extra)
        self.pins_model = walk.pins_model
        self._tensors = walk.tensors
        self._sized, self._views = walk.sized, walk.views
        self._scopes, self._keys = (list(column) for column in zip(*walk.entries, strict=True))
        self._own = [name for owner, name in walk.attributes if owner is model]
        others = [pair for pair in walk.attributes if pair[0] is not model]
        self._owners, self._names = [pair[0] for pair in others], [pair[1] for pair in others]
        self._objects, self._sizes = list(self._identities(model)), self._measures()

    def _identities(self, model: Any) -> Iterator[Any]:
        return chain(
            [getattr(model, name) for name in self._own],
            map(dict.get, self._scopes, self._keys),
            map(getattr, self._owners, self._names),
            chain.from_iterable(self._views),
        )

    def _measures(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._sized)), list(map(_layout, self._tensors))

    def holds(self, model: Any) -> bool:
        try:
            same = all(map(is_, self._identities(model), self._objects))
        except ValueError:  # a closure cell was emptied
            return False
        return same and self._measures() == self._sizes

    def covers(self, tensors: Iterable[Tensor]) -> bool:
        """Whether the snapshot says where each of ``tensors`` came from."""
        return set(map(id, tensors)) <= set(map(id, self._tensors))


class _Walk:
    def __init__(self, model: Any, trace: Trace, extra: Iterable[Any]) -> None:
        self.model, self.trace = model, trace
        self.entries: list[tuple[dict[str, Any], str]] = []
        self.attributes: list[tuple[Any, str]] = []
        self.sized: list[Any] = []
        self.views: list[Iterable[Any]] = []
        self.tensors: list[Tensor] = []
        self.pins_model = False
        self._names: set[str] = set()
        self._user_names: set[str] = set()
        self._reflective = False
        self._pinned: set[tuple[int, str]] = set()
        self._queue: list[Any] = [*extra]
        for code, scope in trace.items():
            self._code(code, scope)
        self._names |= self._user_names
        self._visit(model)
        seen: dict[int, Any] = {}
        while self._queue:
            value = self._queue.pop()
            if value is model:
                self.pins_model = True
            elif id(value) not in seen and not isinstance(value, _INERT):
                seen[id(value)] = value
                self._visit(value)
            if len(self._queue) + len(self.entries) > _MAX_PINS:
                raise Opaque

    def _pin(self, scope: dict[str, Any], name: str) -> Any:
        if (id(scope), name) not in self._pinned:
            self._pinned.add((id(scope), name))
            self.entries.append((scope, name))
        return scope.get(name)

    def _follow(self, owner: Any, *names: str) -> None:
        for name in names:
            self.attributes.append((owner, name))
            self._queue.append(getattr(owner, name))

    def _code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        if _is_trusted(scope.get("__name__")):
            if code.co_name == "__getattr__" or scope["__name__"].startswith("torch.nn."):
                self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            if scope["__name__"].startswith("torch.nn.modules."):
                # Someone may patch what torch's layers call, such as F.gelu.
                functional = vars(nn.functional)
                for name in functional.keys() & code.co_names:
                    self._queue.append(self._pin(functional, name))
            elif scope["__name__"] == "torch.nn.utils.parametrize":
                self._pin(scope, "_cache_enabled")
            return
        attributes, variables, imports = _reads(code)
        if (variables - scope.keys()) & _IMPURE:
            raise Opaque
        self._reflective |= bool((attributes | variables) & _REFLECTIVE)
        self._user_names |= attributes
        self._queue += [self._pin(scope, name) for name in variables]
        self._queue += [
            sys.modules.get(part) for name in imports for part in (name, name.split(".")[0])
        ]

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if type(value) not in (Tensor, nn.Parameter) or isinstance(
                value, nn.UninitializedParameter
            ):
                raise Opaque
            self._queue += [
                self._pin(vars(value), k) for k in vars(value).keys() & self._user_names
            ]
        elif isinstance(value, types.ModuleType):
            self._queue += [
                self._pin(vars(value), k) for k in vars(value).keys() & self._user_names
            ]
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.FunctionType):
            if value.__code__ in self.trace:
                self.attributes.append((value, "__code__"))
                self._follow(value, "__defaults__", "__kwdefaults__")
                for cell in value.__closure__ or ():
                    self._follow(cell, "cell_contents")
                self._instance(vars(value))
        elif isinstance(value, types.BuiltinFunctionType):
            if not isinstance(value.__self__, types.ModuleType | None):
                self._queue.append(value.__self__)
            elif not _is_trusted(value.__module__):
                raise Opaque
        elif isinstance(value, types.MethodDescriptorType):
            if not _is_trusted(value.__objclass__.__module__):
                raise Opaque
        elif isinstance(value, weakref.ref):
            self._queue.append(value())
        elif type(value) in _PARTS:
            self._queue += [getattr(value, name) for name in _PARTS[type(value)]]
        else:
            self._object(value)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, dict | list | set | collections.deque):
            self.sized.append(value)
            if len(value) > _MAX_PINS:
                raise Opaque
            for view in (value.keys(), value.values()) if isinstance(value, dict) else (value,):
                self.views += [view] * bool(len(view))
                self._queue += view
        elif isinstance(value, tuple | frozenset):
            self._queue += value
        elif not isinstance(value, types.SimpleNamespace) and not _is_plain(kind):
            raise Opaque
        if kind.__module__ not in ("builtins", "collections"):
            self._follow(value, "__class__")
            if hasattr(value, "__dict__"):
                self.attributes.append((value, "__dict__"))
                self._instance(vars(value))

    def _instance(self, state: dict[str, Any]) -> None:
        self.sized.append(state)
        names = state.keys() if self._reflective else state.keys() & self._names
        self._queue += [self._pin(state, name) for name in names]

    def _class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            members = vars(base)
            if base.__module__ == "builtins" or base is Tensor or base.__module__ == "torch._C":
                continue
            if ("class", id(base)) not in self._pinned:  # type: ignore[comparison-overlap]
                self._pinned.add(("class", id(base)))  # type: ignore[arg-type]
                self.sized.append(members)
                self.views.append(members.values())
            trusted = _is_trusted(base.__module__)
            for name, member in members.items():
                named = name in self._names or (self._reflective and not name.startswith("_"))
                runs = isinstance(
                    member, types.FunctionType | property | staticmethod | classmethod
                )
                if runs or (named and not trusted and not name.startswith("__")):
                    self._queue.append(member)


def _is_plain(kind: type) -> bool:
    """Whether instances keep all their state in ``__dict__``."""
    for base in kind.__mro__[:-1]:
        made_in_c = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if made_in_c or not base.__flags__ & (1 << 9) or vars(base).get("__slots__"):
            return False
    return kind.__dictoffset__ != 0 or kind is object
