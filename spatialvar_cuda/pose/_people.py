"""A set of annotated people."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ._skeleton import Skeleton


class PoseDataError(ValueError):
    """An annotation file, an image or a saved model is missing or broken. The message names it."""


@dataclass(frozen=True, eq=False)
class People:
    """``N`` people. ``people[rows]`` selects some, and ``a + b`` merges sets with one skeleton.

    Attributes:
        images: Each person's image. Several people may share one.
        joints: ``(N, J, 2)`` as ``(x, y)`` in the image's pixels, NaN where unlabelled. A joint
            that is hidden but has a position counts as labelled.
    """

    skeleton: Skeleton
    images: Sequence[Path]
    joints: np.ndarray

    def __post_init__(self) -> None:
        shape = (len(self.images), len(self.skeleton.names), 2)
        if self.joints.shape != shape:
            raise ValueError(f"joints must have shape {shape}, got {self.joints.shape}.")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> "People":
        if isinstance(rows, int):
            raise TypeError(f"rows must select a set of people: use [[{rows}]], not [{rows}].")
        chosen = np.arange(len(self))[rows]
        return People(self.skeleton, [self.images[row] for row in chosen], self.joints[chosen])

    def __add__(self, other: "People") -> "People":
        if other.skeleton != self.skeleton:
            raise PoseDataError(
                "Only sets with the same joints can be merged, got "
                f"{len(self.skeleton.names)} joints from {self.skeleton.names[0]} on and "
                f"{len(other.skeleton.names)} from {other.skeleton.names[0]} on."
            )
        joints = np.concatenate((self.joints, other.joints))
        return People(self.skeleton, [*self.images, *other.images], joints)

    @property
    def boxes(self) -> np.ndarray:
        """``(N, 4)``: x, y, width and height of the tightest box around the labelled joints."""
        low, high = np.fmin.reduce(self.joints, axis=1), np.fmax.reduce(self.joints, axis=1)
        return np.concatenate((low, high - low), axis=1)
