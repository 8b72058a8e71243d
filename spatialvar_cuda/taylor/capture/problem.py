"""A model with its inputs, as a function of the point of expansion."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..._common.arguments import refuse_mps
from ..._common.rows import Nesting, flatten, has_rows
from ..._common.torch_private import is_fake
from .sandbox import Sandbox
from .shield import Substitutes
from .stand_ins import Model, StandIns, submodules, unwrap
from .switches import NO_CUDNN, hold
from .tap import tapped
from .watch import Watch

Swap = Callable[[Tensor], Tensor]


@dataclass
class Problem:
    """``arguments`` holds ``x`` and then the leaves of the context, which ``nesting`` nests.

    ``per_sample`` marks the tensors among them that have one row per sample. Any arguments after
    those are for a recording alone: see ``Frontier``.
    """

    model: Model
    at: str | None
    arguments: list[Any]
    per_sample: tuple[bool, ...]
    nesting: Nesting | None = None
    substitutes: Substitutes | None = None

    @classmethod
    def of(cls, model: Model, x: Tensor, context: tuple[Any, ...], at: str | None) -> "Problem":
        """Check the caller's arguments."""
        if not callable(model):
            raise TypeError(f"model must be a module or a function, got {type(model).__name__}.")
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}.")
        if x.is_mps:
            refuse_mps("x", x.device)
        if x.ndim == 0 or 0 in x.shape[1:]:
            raise ValueError(
                f"x must have shape (B, ...) with at least one input, got {tuple(x.shape)}."
            )
        if at is None and not x.is_floating_point():
            raise TypeError(
                f"x must have a floating-point dtype, got {x.dtype}. If it holds indices, pass "
                "at= to expand around the output of their embedding."
            )
        model = unwrap(model)
        if x.is_floating_point() and x.element_size() < 4:  # autocast may have made it so
            weights = (p for module in submodules(model)[:1] for p in module.parameters())
            weight = next(filter(torch.is_floating_point, weights), None)
            if weight is not None:
                x = x.to(weight.dtype)
            elif torch.is_autocast_enabled(x.device.type):
                x = x.float()
        if not context:
            return cls(model, at, [x], (True,))
        leaves, nesting = flatten(context)
        per_sample = [has_rows(leaf, x.shape[0]) for leaf in leaves]
        return cls(model, at, [x, *leaves], (True, *per_sample), nesting)

    @property
    def x(self) -> Tensor:
        return self.arguments[0]

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Problem":
        """The same problem with ``function`` applied to every per-sample tensor."""
        pairs = zip(self.arguments, self.per_sample, strict=True)
        arguments = [function(value) if per_sample else value for value, per_sample in pairs]
        return replace(self, arguments=arguments)

    def rows(self, rows: slice | Tensor) -> "Problem":
        return self.map_rows(lambda value: value[rows])

    def first_sample(self) -> "Problem":
        """Copies of the first row, or zeros if there is none, that autograd follows."""

        def copy(value: Any, per_sample: bool) -> Any:
            if not isinstance(value, Tensor) or value.layout is not torch.strided:
                return value
            if per_sample:
                empty = is_fake(value) or not value.shape[0]
                value = value.new_zeros(1, *value.shape[1:]) if empty else value[:1]
            value = value.detach().clone(memory_format=torch.contiguous_format)
            return value.requires_grad_(value.is_floating_point())

        return replace(self, arguments=list(map(copy, self.arguments, self.per_sample)))

    def snapshot(self) -> "Problem":
        """The same for a copy of the model and its weights, which no other thread can change."""
        return replace(
            self,
            model=StandIns(snapshot=True).of(self.model),
            substitutes=Substitutes(snapshot=True),
        )

    def _inputs(self) -> tuple[Any, ...]:
        """``x`` and the context. The model gets copies, since it may work in place."""
        given = (v.clone() if isinstance(v, Tensor) else v for v in self.arguments)
        return next(given), *(self.nesting.build(given) if self.nesting else ())

    def run(self, swap: Swap, sandbox: Sandbox | None = None) -> tuple[Tensor, Tensor]:
        """Call the model with ``swap(point)`` for the point. Returns that, and the mean."""
        sandbox, grad = sandbox or Sandbox(), torch.is_grad_enabled()

        def followed(output: Tensor) -> Tensor:
            """The submodule may run under ``no_grad``, where a leaf would be taken for a weight."""
            with torch.inference_mode(False), torch.set_grad_enabled(grad):
                return swap(output).clone()

        def prepare() -> Callable[[], tuple[Any, Tensor]]:
            if not self.x.is_cpu:
                hold(NO_CUDNN)
            x, *context = self._inputs()
            model, *context = sandbox.stand_in((self.model, *context))
            if (at := self.at) is not None:
                return lambda: tapped(model, at, lambda: model(x, *context), followed)
            point = swap(x)
            copy = point.clone()
            return lambda: (model(copy, *context), point)

        output, point = sandbox.run(prepare, self.substitutes)
        mean = output[0] if isinstance(output, tuple | list) and output else output
        if not isinstance(mean, Tensor) or not mean.is_floating_point():
            found = mean.dtype if isinstance(mean, Tensor) else type(mean).__name__
            raise TypeError(
                f"model must return a floating-point tensor or (mean, *extras), got {found}."
            )
        rows = self.x.shape[0]
        for name, value in (("The model's output", mean), (f"The output of {self.at!r}", point)):
            # A model that ends in squeeze() drops the batch axis of a single sample.
            if rows != 1 and value.shape[:1] != (rows,):
                raise ValueError(
                    f"{name} must have shape (B, ...) with B = {rows}, got {tuple(value.shape)}."
                )
        return point, mean

    def real_mean(self) -> Tensor:
        """What the user's own model gives, with all that it does on the way."""
        with torch.enable_grad():
            output = self.model(*self._inputs())
        mean = output[0] if isinstance(output, tuple | list) else output
        return mean.detach().reshape(len(self.x), -1)

    def mean(self, swap: Swap = lambda point: point, watch: Watch | None = None) -> Tensor:
        """The model's output, ``(B, n)``, for ``B`` of at least 1."""
        try:
            with torch.no_grad():
                mean = self.run(swap, Sandbox(watch, rewrite=False))[1]
        except RuntimeError:  # the model may use autograd itself
            with torch.enable_grad():
                mean = self.run(lambda p: swap(p).detach().requires_grad_(), Sandbox(watch))[1]
        return mean.detach().reshape(len(self.x), -1)
