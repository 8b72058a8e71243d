"""Remembers each model's verified recordings for as long as their guards hold."""

import collections
import types
from itertools import chain, islice
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._common.cuda_graphs import keep_if_captured
from ..._common.torch_private import global_forward_hooks
from ..errors import Mismatch, Unsupported
from ..graph.program import Program
from .frontier import Frontier, Trail
from .guard import ATOMS, Guard, Opaque, pads_with_zeros, traced
from .mixing import ROWS, check_independence
from .problem import Problem
from .reach import Unwatched, cell_values, global_values
from .record import record
from .stand_ins import submodules
from .switches import cudnn_rounds
from .user_rules import EQUIVALENTS
from .verify import check_values

_ATTRIBUTE = "_curvature_cache"
_RECORDINGS = 8  # per model: train and eval mode, a few shapes of input
_CHECKS = 1024
_PATIENCE = 8  # guards in a row that served no later call, before they are built only rarely


class Recording(NamedTuple):
    """A program, the arguments that it reads, and what vouches for it if it is kept."""

    program: Program
    problem: Problem
    guard: Guard | Trail | None = None

    @property
    def is_as_called(self) -> bool:
        """Whether the model, in the mode that it is in, computes what the program does."""
        if self.program.uses_cudnn and self.program.precision is torch.float32 and cudnn_rounds():
            return False
        if isinstance(self.guard, Guard):
            return self.guard.mode_blind
        modules = submodules(self.problem.model)
        return bool(modules) and not any(m.training or pads_with_zeros(m) for m in modules)


class Memory(Unwatched):
    """What is known of one model, which owns it. A copy or a pickle of the model has none."""

    def __init__(self, owner: Any) -> None:
        self.owner_id = id(owner)
        self.warned: set[str] = set()
        self.faithful: set[int] = set()  # signatures that have given the model's real output
        self.functions: dict[types.CodeType, Any] = {}  # see ``canonical``
        self._recordings: list[tuple[Any, Guard, Program]] = []
        self._trails: list[tuple[Trail, tuple[bool, ...], Program]] = []
        self._checked: set[Any] = set()
        self._frontiers: set[str] = set()  # each ``at`` that has needed one
        self._misses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, ()

    def recording(self, problem: Problem, memory_limit: float) -> Recording:
        """One that is right for this call. Raises ``Unsupported`` if there is none."""
        try:
            found = self._recording(problem, memory_limit)
        except Mismatch:  # Another thread may have been loading weights.
            found = self._recording(problem.snapshot(), memory_limit)
        if found.program.gpu_literals:
            keep_if_captured(found.program.gpu_literals)
        return found

    def forget(self) -> None:
        self._recordings, self._trails, self._checked = [], [], set()

    def _recording(self, problem: Problem, memory_limit: float) -> Recording:
        at, rows = problem.at, len(problem.x)
        if at not in self._frontiers or not rows:
            try:
                return self._whole(problem, memory_limit)
            except Unsupported as obstacle:
                unconfirmed = isinstance(obstacle, Mismatch) and problem.substitutes is None
                if at is None or not rows or unconfirmed:
                    raise
        found = self._from_the_point(problem, memory_limit)
        self._frontiers.add(at)  # type: ignore[arg-type]
        return found

    def _from_the_point(self, problem: Problem, memory_limit: float) -> Recording:
        frontier = Frontier(problem)
        for trail, per_sample, program in self._trails:
            if trail.steps == frontier.trail.steps:
                return Recording(program, frontier.matched(per_sample), trail)
        program = record(problem, frontier)
        self._check_independence(problem, program)
        proven = check_values(frontier.problem, program, memory_limit, frontier.mean)
        if not (proven and frontier.can_serve_again(program)):
            return Recording(program, frontier.problem)
        kept = frontier.trail, frontier.problem.per_sample, program
        self._trails = [kept, *self._trails[: _RECORDINGS - 1]]
        return Recording(program, frontier.problem, frontier.trail)

    def _whole(self, problem: Problem, memory_limit: float) -> Recording:
        found = self._find(problem)
        check = found.program.signature, problem.x.shape[0]
        if check[1] and check not in self._checked:
            if len(self._checked) > _CHECKS:
                self._checked.clear()
                self.faithful.clear()
            self._check_independence(problem, found.program)
            if check_values(problem, found.program, memory_limit):
                self._checked.add(check)
        return found

    def _check_independence(self, problem: Problem, program: Program) -> None:
        check = program.signature, min(len(problem.x), ROWS), "independent"
        if len(problem.x) > 1 and check not in self._checked:
            check_independence(problem)
            self._checked.add(check)

    def _find(self, problem: Problem) -> Recording:
        key, owner = _key(problem), _owner(problem.model)
        if key is None or problem.substitutes is not None:
            return Recording(record(problem), problem)
        for known, guard, program in self._recordings:
            if known == key and guard.holds(owner):
                self._misses = 0
                return Recording(program, problem, guard)
        self._misses += 1
        if self._misses <= _PATIENCE or self._misses % 64 == 0:
            return self._guarded(problem, key)
        return Recording(record(problem), problem)

    def _guarded(self, problem: Problem, key: Any) -> Recording:
        """Record twice. The second is kept if all that it could read stayed as it was."""
        owner = _owner(problem.model)
        program, trace = traced(lambda: record(problem))
        if not program.repeatable or not hasattr(owner, "__dict__"):
            return Recording(program, problem)
        try:
            guard = Guard(owner, trace, [EQUIVALENTS, *global_forward_hooks(), key[0]])
        except (Opaque, ValueError):  # the latter for a closure cell that is still empty
            return Recording(program, problem)
        program, again = traced(lambda: record(problem))
        same_code = again.model.keys() <= trace.model.keys() and again.torch.keys() <= trace.ran
        if not (same_code and guard.holds(owner) and guard.covers(program.weights)):
            return Recording(program, problem)
        self._recordings = [(key, guard, program), *self._recordings[: _RECORDINGS - 1]]
        # What has changed may matter only to a batch.
        self._checked = {check for check in list(self._checked) if check[0] != program.signature}
        return Recording(program, problem, guard)


def memory_of(model: Any) -> Memory:
    owner = _owner(model)
    state = getattr(owner, "__dict__", None)
    if not isinstance(state, dict):
        return Memory(owner)
    memory = state.get(_ATTRIBUTE)
    if type(memory) is not Memory or memory.owner_id != id(owner):  # as in a shallow copy
        memory = state[_ATTRIBUTE] = Memory(owner)
    return memory


_NO_HOST = Memory(None)


def canonical(model: Any) -> Any:
    """For a function that is made anew for each call, an earlier one that is just the same.

    A module that it names keeps that one, so that it keeps no model alive.
    """
    if not isinstance(model, types.FunctionType) or _ATTRIBUTE in vars(model):
        return model
    parts, code = _parts(model), model.__code__
    named = [_owner(part) for part in (*parts[1:], *dict(global_values(model)).values())]
    nearby = chain(named, chain.from_iterable(map(_contents, named)))
    host = next((part for part in nearby if isinstance(part, nn.Module)), None)
    functions = (_NO_HOST if host is None else memory_of(host)).functions
    earlier = functions.pop(code, None)
    if callable(earlier) and not vars(model) and all(map(is_, parts, _parts(earlier))):
        model = earlier
    # Holding a function keeps all that it names alive, so that waits until its code has come twice.
    functions[code] = model if earlier is not None else True
    for stale in list(functions)[:-_RECORDINGS]:
        functions.pop(stale, None)
    return model


def _contents(value: Any) -> list[Any]:
    if isinstance(value, types.ModuleType | type):
        return []
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return list(islice(value, 64))


def _parts(function: Any) -> list[Any]:
    cells = [next(iter(cell_values(cell)), cell) for cell in function.__closure__ or ()]
    return [function.__globals__, *cells, function.__kwdefaults__, *(function.__defaults__ or ())]


def _owner(model: Any) -> Any:
    """A bound method is made anew on each access, so its object stands for it."""
    return model.__self__ if isinstance(model, types.MethodType) else model


def _key(problem: Problem) -> Any:
    """What a recording depends on beside the model, or None if that cannot be compared."""
    method = problem.model.__func__ if isinstance(problem.model, types.MethodType) else None
    key: list[Any] = [method, problem.at, problem.nesting, torch.get_default_dtype()]
    for value, per_sample in zip(problem.arguments, problem.per_sample, strict=True):
        if isinstance(value, Tensor):
            key.append((per_sample, value.shape[per_sample:], value.dtype, value.device))
        elif isinstance(value, ATOMS):
            key.append((type(value), value))
        else:
            return None
    return key
