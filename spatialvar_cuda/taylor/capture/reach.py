"""Finds the Python objects that a model's code can reach, by the names that the code mentions."""

import collections
import dis
import enum
import functools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._common.torch_private import MODULE_TABLES
from ..errors import ModelError

MAPPINGS = (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
CONTAINERS = (*MAPPINGS, list, set, collections.deque, tuple)
_LEAVES = frozenset({type(None), bool, int, float, str, Tensor, nn.Parameter})
_REFLECTIVE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "__getattribute__"})
_FEW = 64  # A module's longer containers are looked into only if some code names them.
_MOST_ITEMS = 1000  # A longer container holds data, and its items are not looked at.
_HEAP_TYPE = 1 << 9


class Unwatched:
    """The engine's own state on a model."""


class Names(NamedTuple):
    """What some code mentions. A string counts as an attribute."""

    attributes: frozenset[str]
    globals: frozenset[str]
    stored_globals: frozenset[str]
    imports: frozenset[str]

    @property
    def reflective(self) -> bool:
        """Whether it may read attributes that it does not mention."""
        return bool((self.attributes | self.globals) & _REFLECTIVE)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Those of ``code`` and of the functions that it defines."""
    attributes, variables, stored, imports = found = [set[str]() for _ in Names._fields]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            for names, inner in zip(found, names_in(step.argval), strict=True):
                names |= inner
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            stored.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.add(step.argval)
        elif step.opname == "MATCH_CLASS":  # It reads attributes that the class names.
            attributes.add("getattr")
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            continue
        elif step.opcode in dis.hasname or step.opcode in dis.hasconst:
            values = step.argval if isinstance(step.argval, tuple | frozenset) else [step.argval]
            attributes.update(value for value in values if isinstance(value, str))
    return Names(*map(frozenset, found))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_library(module: Any) -> bool:
    """Whether the module of this name is one whose globals no model keeps its state in."""
    package = package_of(module)
    return package in ("torch", "numpy", "spatialvar_cuda") or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def _is_installed(module: Any) -> bool:
    """Whether it belongs to an installed package. Those are too large to walk."""
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    return is_library(module) or "site-packages" in path or "dist-packages" in path


def is_plain(kind: type) -> bool:
    """Whether instances keep all their state in ``__dict__``."""
    for base in kind.__mro__[:-1] if kind is not types.SimpleNamespace else ():
        made_in_c = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if made_in_c or not base.__flags__ & _HEAP_TYPE or vars(base).get("__slots__"):
            return False
    return kind.__dictoffset__ != 0


def _is_record(kind: type) -> bool:
    """Whether instances are the user's, and can be copied attribute by attribute."""
    known = kind in (types.SimpleNamespace, collections.UserDict, collections.UserList)
    is_users = not _is_installed(kind.__module__) and not issubclass(kind, enum.Enum)
    return known or (is_users and is_plain(kind))


def _is_container(kind: type) -> bool:
    """Whether it is one that can be copied. Of the user's own, those are dicts and named tuples."""
    if is_library(kind.__module__):
        return issubclass(kind, CONTAINERS)
    return issubclass(kind, dict | tuple) and not issubclass(kind, collections.defaultdict)


def global_values(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals that ``function`` reads, unless it belongs to a library."""
    scope = function.__globals__
    for name in () if is_library(scope.get("__name__")) else names_in(function.__code__).globals:
        try:
            yield name, scope[name]
        except KeyError:
            continue


def cell_values(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # it is empty
        return []


def _users_bases(kind: type) -> list[type]:
    is_foreign = is_library if issubclass(kind, nn.Module) else _is_installed
    return [base for base in kind.__mro__ if not is_foreign(base.__module__)]


class Reach:
    """The objects that can be copied, with every path to them led to the copy.

    Some paths cannot be led anywhere else, such as a class attribute or a global that a property
    reads. What lies on those is shared, or the model would write one object and read another.
    A module is copied all the same, since the sandbox can redirect calls of it, unless a shared
    table is keyed by it.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._found: dict[int, tuple[Any, bool]] = {}  # each object, and whether it is shared
        self._queue: list[tuple[Any, bool]] = []
        self._names = {"forward", "train", "data"}
        self._unnamed: dict[str, list[tuple[Any, bool]]] = collections.defaultdict(list)
        self._globals: dict[str, list[tuple[Any, bool]]] = collections.defaultdict(list)
        self._keys: set[int] = set()  # of shared tables
        self._reflective = False
        self._classes: set[tuple[type, bool]] = set()
        self._shared_globals: set[str] = set()
        self._writers: list[types.FunctionType] = []  # of globals

    def add(self, root: Any) -> None:
        self._queue.append((root, False))
        while self._queue:
            while self._queue:
                value, shared = self._queue.pop()
                shared = shared and (id(value) in self._keys or not isinstance(value, nn.Module))
                known = self._found.get(id(value))
                if known is None or (shared and not known[1]):
                    self._found[id(value)] = value, shared
                    self._visit(value, shared)
            for writer in filter(self.can_copy, self._writers):
                if names_in(writer.__code__).stored_globals & (self._shared_globals | self._names):
                    self._queue.append((writer, True))

    def can_copy(self, value: Any) -> bool:
        known = self._found.get(id(value))
        return known is not None and not known[1]

    def check_shared(self, module: Any) -> None:
        """Refuse a module that cannot be copied, if it may compute something else in eval mode."""
        if id(module) not in self._keys or not isinstance(module, nn.Module) or not module.training:
            return
        code = getattr(type(module).forward, "__code__", None)
        reads = "training" in self._names or code is None or "training" in names_in(code).attributes
        if reads or type(module).train is not nn.Module.train:
            raise ModelError(
                f"The model's {type(module).__name__} is a key in a table on a class or a Python "
                "module, so no copy in eval mode can stand in for it. Call .eval() on it, or keep "
                "the table on the model."
            )

    def is_stored(self, name: str) -> bool:
        """Whether the model may assign a global of this name."""
        return any(name in names_in(writer.__code__).stored_globals for writer in self._writers)

    def methods(self, kind: type) -> Iterator[tuple[str, types.FunctionType]]:
        """The user's methods of ``kind`` that an instance can be given a copy of."""
        for base in _users_bases(kind):
            for name, member in list(vars(base).items()):
                if self.can_copy(member) and _is_replaceable(kind, name, member):
                    yield name, member

    def _follow(self, values: Iterable[Any], shared: bool) -> None:
        self._queue += [(value, shared) for value in values if type(value) not in _LEAVES]

    def _follow_named(self, name: str, value: Any, shared: bool) -> None:
        if name in self._names or self._reflective:
            self._follow([value], shared)
        elif type(value) not in _LEAVES:
            self._unnamed[name].append((value, shared))

    def _visit(self, value: Any, shared: bool) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module):
            self.modules.append(value)
            for name, part in list(vars(value).items()):
                if name not in MODULE_TABLES and type(part) in CONTAINERS and len(part) > _FEW:
                    self._follow_named(name, part, shared)
                elif name not in MODULE_TABLES or part:
                    self._follow([part], shared)
            self._members(kind, shared)
        elif _is_container(kind):
            self._items(value, shared)
        elif kind is types.FunctionType:
            self._function(value, shared)
        elif kind is types.CellType:
            self._follow(cell_values(value), shared)
        elif kind is types.MethodType:
            self._follow([value.__self__, value.__func__], shared)
        elif kind is types.BuiltinMethodType:
            self._follow([value.__self__], shared)
        elif kind is functools.partial:
            self._follow([value.func, value.args, value.keywords], shared)
        elif _is_record(kind):
            for name, part in list(vars(value).items()):
                self._follow_named(name, part, shared)
            self._members(kind, shared)
        else:
            self._found[id(value)] = value, True
            self._share_parts(value)

    def _items(self, container: Any, shared: bool) -> None:
        if len(container) <= _MOST_ITEMS:
            if shared and isinstance(container, (*MAPPINGS, set)):
                self._keys.update(map(id, list(container)))
            self._follow(list(container), shared)
            self._follow(
                list(container.values()) if isinstance(container, MAPPINGS) else (), shared
            )
        if not is_library(type(container).__module__):
            self._follow(getattr(container, "__dict__", {}).values(), True)
            self._members(type(container), True)

    def _share_parts(self, value: Any) -> None:
        """``value`` cannot be copied."""
        kind = type(value)
        if issubclass(kind, type):
            self._members(value, True)
        elif kind is weakref.ref:
            self._follow([value()], True)
        elif kind in (staticmethod, classmethod):
            self._follow([value.__func__], True)
        elif kind is property:
            self._follow([value.fget, value.fset], True)
        elif issubclass(kind, CONTAINERS):
            self._items(value, True)
        elif kind.__dictoffset__ and not issubclass(kind, Unwatched):
            is_module = issubclass(kind, types.ModuleType)
            installed = _is_installed(value.__name__ if is_module else kind.__module__)
            for name, part in () if installed and is_module else list(vars(value).items()):
                if not installed:
                    self._follow_named(name, part, True)
                elif isinstance(part, (*CONTAINERS, nn.Module)):
                    self._follow([part], True)
            self._members(kind, True)

    def _members(self, kind: type, shared: bool) -> None:
        if (kind, shared) in self._classes:
            return
        self._classes.add((kind, shared))
        for base in _users_bases(kind):
            for name, member in list(vars(base).items()):
                if not name.startswith("__"):
                    replaceable = _is_replaceable(kind, name, member)
                    self._follow_named(name, member, shared or not replaceable)
                elif type(member) is types.FunctionType and name != "__init__":
                    self._follow([member], True)

    def _function(self, function: types.FunctionType, shared: bool) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        parts: list[Any] = [cell for name, cell in cells if name != "__class__"]
        module = function.__globals__.get("__name__")
        if not is_library(module):
            names = names_in(code)
            self._learn(names.attributes, names.reflective and not _is_installed(module))
            if shared:
                self._shared_globals |= names.globals
            if names.stored_globals:
                self._writers.append(function)
            parts += [function.__defaults__, function.__kwdefaults__, *vars(function).values()]
            for name, value in global_values(function):
                if not _is_installed(module) or isinstance(value, nn.Module):
                    parts.append(value)
                    if name in self._names:  # as in ``from settings import name``
                        self._follow([value], True)
                    self._globals[name].append((value, True))
        elif not parts:
            self._found[id(function)] = function, True
        self._follow(parts, shared)

    def _learn(self, names: frozenset[str], reflective: bool) -> None:
        """Some code mentions these attributes or, if it is ``reflective``, may read any."""
        for name in names - self._names:
            self._names.add(name)
            self._queue += self._unnamed.pop(name, []) + self._globals.pop(name, [])
        self._reflective |= reflective
        while self._reflective and self._unnamed:
            self._queue += self._unnamed.popitem()[1]


def _is_replaceable(kind: type, name: str, member: Any) -> bool:
    """Whether an attribute of the instance would take this member's place, in every call of it."""
    is_method = type(member) is types.FunctionType and not name.startswith("__")
    return is_method and getattr(kind, name, None) is member
