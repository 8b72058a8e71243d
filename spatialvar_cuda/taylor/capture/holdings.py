"""The Python state that a model can reach, as it was before the engine ran the model.

A forward pass or a hook may store activations in attributes, containers, closures and globals.
They must hold what the user's own pass put there, and not what the engine's passes did.
"""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

from torch import Tensor, nn

_CONTAINERS = (dict, list, set, collections.deque)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_MOST_FOLLOWED = 1000  # items of one container


class Holdings:
    """Follows only names that the model's code mentions, so unrelated objects are left alone.

    Attributes:
        tensors: The weights, buffers and other tensors that were found.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        self._names = {"forward", "__call__"}
        self._objects: list[Any] = []
        self._undo: list[Callable[[], None]] = []

    def add(self, root: Any) -> list[nn.Module]:
        """Note the state that ``root`` reaches. Returns the modules that are new."""
        modules, queue, known = [], [root], 0
        while queue:
            while queue:
                value = queue.pop()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    queue += self._visit(value)
                    modules += [value] * isinstance(value, nn.Module)
            if known < (known := len(self._names) + len(self._objects)):
                queue += [item for value in self._objects for item in self._named(value)]
        return modules

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, (*_CONTAINERS, tuple)):
            self._keep(value)
            items = value.values() if isinstance(value, dict) else value
            return list(items) if len(value) <= _MOST_FOLLOWED else []
        elif isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            return list(self._function(value))
        elif isinstance(value, nn.Module):
            state = vars(value)
            self._keep(state)
            self._objects += [value] * (not _is_library(type(value).__module__))
            weights = [*value.parameters(False), *value.buffers(False)]
            hooks = [hook for name in _HOOKS for hook in state[name].values()]
            plain = [state[name] for name in state.keys() - _TORCH_ATTRIBUTES]
            own = [item for item in plain if isinstance(item, (*_CONTAINERS, Tensor))]
            registries = [state["_buffers"], state["_parameters"]]
            return [*value.children(), *weights, *hooks, *own, *registries, state.get("forward")]
        elif _is_users_object(value):
            self._keep(vars(value))
            self._objects.append(value)
        return []

    def _named(self, value: Any) -> Iterator[Any]:
        for scope in (vars(value), *map(vars, type(value).__mro__[:-1])):
            yield from (scope[name] for name in scope.keys() & self._names)

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        scope = function.__globals__
        yield getattr(function, "__wrapped__", None)
        if _is_library(str(scope.get("__name__"))):
            return
        names = set(_names(function.__code__))
        self._names |= names
        for name in names & scope.keys():
            self._undo.append(functools.partial(scope.__setitem__, name, scope[name]))
            yield scope[name]
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # an empty one cannot be read
                self._undo.append(
                    functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
                )
                yield cell.cell_contents
        yield function.__defaults__

    def _keep(self, container: Any) -> None:
        if isinstance(container, _CONTAINERS):
            self._undo.append(functools.partial(_restore, container, _items(container)))


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _is_users_object(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type | types.ModuleType) or not kind.__dictoffset__:
        return False
    return kind is types.SimpleNamespace or not _is_library(kind.__module__)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore(container: Any, saved: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(saved) and all(map(is_, now, saved)):
        return
    if isinstance(container, dict):  # It is never empty meanwhile, as another thread may read it.
        entries = dict(zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True))
        for key in container.keys() - entries.keys():
            del container[key]
        for key, value in entries.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
