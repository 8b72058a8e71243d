"""With ``at=``, lets the model itself run the part before the point, if that cannot be recorded.

What the rest of the model reads from that part, such as the point, masks and skip connections,
then reaches the recording as further arguments.

No guard can vouch for the rest, since a branch in the first part may set any local variable. But
the model runs on every call anyway, so a recording serves again whenever the rest ran the same ops.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._common.torch_private import OpOverload, in_custom_function
from ..errors import Unsupported
from ..graph.program import Program
from .problem import Problem
from .sandbox import Sandbox
from .user_rules import EQUIVALENTS
from .watch import Watch, map_nested, tensors_in


class Outsiders:
    """Tells which tensors an op is the first to read, of those made before the point."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def made(self, result: Any) -> None:
        for tensor in tensors_in(result):
            self._known[tensor] = True

    def among(
        self, watch: Watch, op: OpOverload, args: Any, kwargs: dict[str, Any]
    ) -> list[Tensor]:
        if op is torch.ops.aten.lift_fresh.default or op.namespace in ("prim", "profiler"):
            return []
        found = []
        for tensor in tensors_in([args, list(kwargs.values())]):
            if tensor not in self._known and watch.owns(tensor):
                self.made(tensor)
                found.append(tensor)
        return found


class Trail:
    """The ops that ran after the point.

    Attributes:
        steps: Equal for two runs that computed the same function of their outsiders and weights.
        weights: The user's tensors that they read, by id, which holding them keeps from reuse.
    """

    def __init__(self) -> None:
        self.steps: list[Any] = []
        self.is_whole = True
        self.weights: dict[int, Tensor] = {}
        self._origins = WeakIdKeyDictionary()  # the step that last gave each tensor

    def lose(self) -> None:
        """The ops do not tell all, as with an autograd Function or a rule. Equal no other trail."""
        self.is_whole = False
        self.steps.append(object())

    def note(self, watch: Watch, op: Any, operands: Any, result: Any) -> None:
        def name(tensor: Tensor) -> Any:
            if tensor not in self._origins:
                weight = None if watch.owns(tensor) else id(tensor)
                if weight is not None:
                    self.weights[weight] = tensor
                self._origins[tensor] = len(self.steps)
                self.steps.append((weight, tensor.shape, tensor.dtype, tensor.device))
            return {"step": self._origins[tensor]}

        if op is torch.ops.aten.lift_fresh.default:  # a recording holds its values
            call = repr((result.tolist(), result.dtype, result.device))
        else:  # As text, 1 differs from 1.0, and NaN is equal to itself.
            call = repr(map_nested(name, operands))
        self.steps.append((op, call))
        for tensor in tensors_in(result):
            self._origins[tensor] = len(self.steps)
            self.steps.append(tensor.shape)


class Frontier:
    """One run of the model on the whole batch.

    Attributes:
        problem: The problem, with each tensor that ``match`` has returned as a further argument.
        mean: The model's output, ``(B, n)``.
        trail: What ran after the point.
    """

    def __init__(self, problem: Problem) -> None:
        collector = _Collector()
        sandbox = Sandbox(collector)

        def begin(point: Tensor) -> Tensor:
            sandbox.applied = False
            return collector.begin(point)

        mean = problem.run(begin, sandbox)[1]
        if sandbox.applied or any(type(one) in EQUIVALENTS for one in sandbox.stand_ins.modules):
            collector.trail.lose()
        self.mean = mean.detach().reshape(len(problem.x), -1)
        self.problem = self._given = problem
        self.trail, self._all = collector.trail, collector.tensors
        self.trail.note(collector, "return", mean, None)
        self.trail.steps += [len(problem.arguments)]
        self._tensors = iter(self._all)

    def matched(self, per_sample: tuple[bool, ...]) -> Problem:
        """``problem`` for a recording that an earlier run with the same trail has matched."""
        arguments = [*self._given.arguments, *self._all]
        return replace(self._given, arguments=arguments, per_sample=per_sample)

    def can_serve_again(self, program: Program) -> bool:
        """Whether the one sample of ``program`` read all that the batch did, and nothing else."""
        matched = len(self.problem.arguments) - len(self._given.arguments)
        same_weights = all(id(weight) in self.trail.weights for weight in program.weights)
        whole = self.trail.is_whole and self._given.substitutes is None
        return matched == len(self._all) and same_weights and whole

    def match(self, tensor: Tensor) -> tuple[int, bool]:
        """For the next outsider of a run on one sample: its position, and whether it has rows."""
        batched, problem = next(self._tensors, None), self.problem
        rows = tensor.shape[:1] == (1,) and (len(problem.x), *tensor.shape[1:])
        if batched is None or batched.shape not in (rows, tensor.shape):
            raise Unsupported(
                "what follows at= reads other tensors for one sample than for a batch"
            )
        per_sample = batched.shape == rows
        self.problem = replace(
            problem,
            arguments=[*problem.arguments, batched],
            per_sample=(*problem.per_sample, per_sample),
        )
        return len(problem.arguments), per_sample


class _Collector(Watch):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.trail = Trail()
        self._outsiders: Outsiders | None = None

    def begin(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        point = tensor.clone()
        self._outsiders = Outsiders()
        self._outsiders.made(point)
        self.trail.note(self, "point", point, None)
        return point

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if self._outsiders is not None:
            self.tensors += self._outsiders.among(self, op, args, kwargs)
            self._outsiders.made(result)
            if op in EQUIVALENTS or in_custom_function():
                self.trail.lose()
            if op.namespace not in ("prim", "profiler"):
                self.trail.note(self, op, [args, list(kwargs.items())], result)
        return result
