"""What a head needs to know of a model at some inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Expansion:
    """A model's outputs and both terms at ``B`` inputs. ``expansion[rows]`` selects rows.

    Attributes:
        mean: ``(B, n)``.
        point: ``(B, m)``, the point of expansion.
        jacobian_gram, hessian_gram: ``(B, n, n)`` in float64; None if the head has no use for it.
        extras: The model's further outputs.
        output_shape: The shape of one sample's output before it was flattened.
    """

    mean: Tensor
    point: Tensor
    jacobian_gram: Tensor | None = None
    hessian_gram: Tensor | None = None
    extras: tuple[Any, ...] = ()
    output_shape: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, rows: slice | Sequence[int] | Tensor) -> "Expansion":
        if isinstance(rows, int):
            raise TypeError(f"rows must keep the batch axis: use [[{rows}]], not [{rows}].")
        return self._map(lambda value: take_rows(value, rows, len(self)))

    def to(self, device: torch.device | str) -> "Expansion":
        """The same on ``device``."""
        return self._map(lambda value: value.to(device) if isinstance(value, Tensor) else value)

    def _values(self) -> tuple[Any, ...]:
        return self.mean, self.point, self.jacobian_gram, self.hessian_gram, *self.extras

    def _with(self, values: Sequence[Any]) -> "Expansion":
        mean, point, jacobian_gram, hessian_gram, *extras = values
        return Expansion(mean, point, jacobian_gram, hessian_gram, tuple(extras), self.output_shape)

    def _map(self, function: Callable[[Any], Any]) -> "Expansion":
        return self._with([function(value) for value in self._values()])


def _is_per_row(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) == count


def take_rows(value: Any, rows: slice | Sequence[int] | Tensor, count: int) -> Any:
    """``value[rows]`` if it is a tensor of ``count`` rows. Anything else is shared by all rows."""
    return value[rows] if _is_per_row(value, count) else value


def concatenate(chunks: Sequence[Expansion]) -> Expansion:
    """The rows of all ``chunks``, in order."""

    def join(values: tuple[Any, ...]) -> Any:
        per_row = all(map(_is_per_row, values, map(len, chunks)))
        return torch.cat(values) if per_row else values[0]

    columns = zip(*(chunk._values() for chunk in chunks), strict=True)
    return chunks[0]._with([join(values) for values in columns])
