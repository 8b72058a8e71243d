"""What a head needs to know of a model at some inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._common.rows import Rows, join_rows, map_tensors, take_rows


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

    def __getitem__(self, rows: Rows) -> "Expansion":
        if isinstance(rows, int):
            raise TypeError(f"rows must keep the batch axis: use [[{rows}]], not [{rows}].")
        return self._map(lambda value: take_rows(value, rows, len(self)))

    def to(self, device: torch.device | str) -> "Expansion":
        """The same on ``device``."""
        return self._map(lambda value: map_tensors(lambda tensor: tensor.to(device), value))

    def _parts(self) -> tuple[Any, ...]:
        return self.mean, self.point, self.jacobian_gram, self.hessian_gram, *self.extras

    def _with(self, values: Sequence[Any]) -> "Expansion":
        mean, point, jacobian_gram, hessian_gram, *extras = values
        return Expansion(mean, point, jacobian_gram, hessian_gram, tuple(extras), self.output_shape)

    def _map(self, function: Callable[[Any], Any]) -> "Expansion":
        return self._with([function(value) for value in self._parts()])


def concatenate(chunks: Sequence[Expansion]) -> Expansion:
    """The rows of all ``chunks``, in order."""
    values = [chunk._parts() for chunk in chunks]
    return chunks[0]._with(join_rows(values, list(map(len, chunks))))
