"""With ``at=``, lets the model itself run the part before the point, if that cannot be recorded.

What the rest of the model reads from that part, such as the point, masks and skip connections,
then reaches the recording as further arguments.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._common.torch_private import OpOverload
from ..errors import Unsupported
from .problem import Problem
from .sandbox import Sandbox
from .watch import Watch, tensors_in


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


class Frontier:
    """One run of the model on the whole batch.

    Attributes:
        problem: The problem, with each tensor that ``match`` has returned as a further argument.
        mean: The model's output, ``(B, n)``.
    """

    def __init__(self, problem: Problem) -> None:
        collector = _Collector()
        mean = problem.run(collector.begin, Sandbox(collector))[1]
        self.mean = mean.detach().reshape(len(problem.x), -1)
        self.problem = problem
        self._tensors = iter(collector.tensors)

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
        self._outsiders: Outsiders | None = None

    def begin(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        point = tensor.clone()
        self._outsiders = Outsiders()
        self._outsiders.made(point)
        return point

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if self._outsiders is not None:
            self.tensors += self._outsiders.among(self, op, args, kwargs)
            self._outsiders.made(result)
        return result
