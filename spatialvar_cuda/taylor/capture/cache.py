"""Remembers each model's verified recordings for as long as their guards hold."""

import collections
import types
import weakref
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as hooks

from ..graph.program import Program
from .frontier import Frontier
from .guard import ATOMS, Guard, Opaque, traced
from .problem import Problem
from .record import record
from .user_rules import EQUIVALENTS
from .verify import check_independence, check_values

_RECORDINGS = 8  # per model: train and eval mode, a few shapes of input
_CHECKS = 1024
_PATIENCE = 8  # guards in a row that served no later call, before they are built only rarely


@dataclass
class Memory:
    """What is known of one model."""

    recordings: list[tuple[Any, Guard, Program]] = field(default_factory=list)
    checked: set[Any] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    frontiers: set[str] = field(default_factory=set)  # each ``at`` that has needed one
    misses: int = 0

    def program(self, problem: Problem, memory_limit: float) -> Program:
        """A recording that is right for this call. Raises ``Unsupported`` if there is none."""
        key, owner = _key(problem), _owner(problem.model)
        for known, guard, recording in self.recordings:
            if known == key and guard.holds(owner):
                program, self.misses = recording, 0
                break
        else:
            self.misses += 1
            hopeful = self.misses <= _PATIENCE or self.misses % 64 == 0
            program = self._guarded(problem, key) if hopeful and key else record(problem)
        check = program.signature, problem.x.shape[0]
        if check not in self.checked and check[1] and self._check(problem, program, memory_limit):
            self.checked.add(check)
        return program

    def past_frontier(self, problem: Problem, memory_limit: float) -> tuple[Program, Problem]:
        """A recording of what follows ``at`` for this call alone, and its arguments."""
        frontier = Frontier(problem)
        program = record(problem, frontier)
        self._check_independence(problem, program)
        check_values(frontier.problem, program, memory_limit, frontier.mean)
        return program, frontier.problem

    def _check_independence(self, problem: Problem, program: Program) -> None:
        independent = program.signature, min(len(problem.x), 4), "independent"
        if len(problem.x) > 1 and independent not in self.checked:
            check_independence(problem, program)
            self.checked.add(independent)

    def _check(self, problem: Problem, program: Program, memory_limit: float) -> bool:
        if len(self.checked) > _CHECKS:
            self.checked.clear()
        self._check_independence(problem, program)
        return check_values(problem, program, memory_limit)

    def _guarded(self, problem: Problem, key: Any) -> Program:
        """Record twice. The second is kept if it left all that it could read as it was."""
        owner = _owner(problem.model)
        with traced() as trace:
            program = record(problem)
        if not program.repeatable:
            return program
        shared = [EQUIVALENTS, hooks._global_forward_hooks, hooks._global_forward_pre_hooks]
        try:
            guard = Guard(owner, trace, [*shared, key[0]])
        except (Opaque, ValueError):  # the latter for a closure cell that is still empty
            return program
        with traced() as again:
            program = record(problem)
        weights = (s.tensor for s in program.sources if s.tensor is not None and not s.literal)
        if again.keys() <= trace.keys() and guard.holds(owner) and guard.covers(weights):
            self.recordings = [(key, guard, program), *self.recordings[: _RECORDINGS - 1]]
            if guard.pins_model and not any(memory is self for memory in _PINNED):
                _PINNED.append(self)
                if len(_PINNED) > _RECORDINGS:
                    _PINNED.popleft().recordings = []
        return program


_MEMORIES: dict[int, Memory] = {}
# A guard keeps a model alive that refers to itself, so only the latest of those keep theirs.
_PINNED: collections.deque[Memory] = collections.deque()


def memory_of(model: Any) -> Memory:
    owner = _owner(model)
    if (memory := _MEMORIES.get(id(owner))) is None:
        memory = Memory()
        try:
            weakref.finalize(owner, _MEMORIES.pop, id(owner), None)
        except TypeError:  # there is no telling when this callable dies
            return memory
        _MEMORIES[id(owner)] = memory
    return memory


_LAMBDAS: dict[types.CodeType, Any] = {}


def canonical(model: Any) -> Any:
    """For a function that is made anew for each call, an earlier one that is just the same."""
    if not isinstance(model, types.FunctionType) or id(model) in _MEMORIES:
        return model
    code = model.__code__
    earlier = _LAMBDAS.pop(code, None)
    if isinstance(earlier, types.FunctionType) and _same_function(earlier, model):
        model = earlier
    # Holding a function keeps its model alive, so that waits until its code has come twice.
    _LAMBDAS[code] = model if earlier is not None else True
    if len(_LAMBDAS) > _RECORDINGS:
        del _LAMBDAS[next(iter(_LAMBDAS))]
    return model


def _same_function(a: types.FunctionType, b: types.FunctionType) -> bool:
    def parts(function: types.FunctionType) -> list[Any]:
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        defaults = *(function.__defaults__ or ()), function.__kwdefaults__
        return [function.__code__, function.__globals__, *cells, *defaults]

    try:
        return not (vars(a) or vars(b)) and all(map(is_, parts(a), parts(b)))
    except ValueError:  # an empty closure cell
        return False


def _owner(model: Any) -> Any:
    """A bound method is made anew on each access, so its object stands for it."""
    return model.__self__ if isinstance(model, types.MethodType) else model


def _key(problem: Problem) -> Any:
    """What a recording depends on beside the model, or None if that cannot be compared."""
    method = problem.model.__func__ if isinstance(problem.model, types.MethodType) else None
    key = [method, problem.at, problem.structure, torch.get_default_dtype()]
    for value, per_sample in zip(problem.arguments, problem.per_sample, strict=True):
        if isinstance(value, Tensor):
            key.append((per_sample, value.shape[per_sample:], value.dtype, value.device))
        elif isinstance(value, ATOMS):
            key.append((type(value), value))
        else:
            return None
    return key
