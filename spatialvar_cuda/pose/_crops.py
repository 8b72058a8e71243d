"""Batches of crops with their joints, plain or augmented."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ._hourglass import STRIDE
from ._images import ShrunkenImage, box_frame, grid_to_image, open_image, to_tensor
from ._people import People


@dataclass(frozen=True)
class Augmentation:
    """The limits of uniform random changes to a crop. The defaults are the paper's.

    Attributes:
        margin: The range of the crop's side, in extents of the joints.
        scale: The side is then multiplied by up to ``1 ± scale``.
        shift: Along each axis, in extents of the joints.
        rotation: In degrees, either way.
        flip: The probability of a mirror image, in which left and right joints swap.
    """

    margin: tuple[float, float] = (1.5, 2.0)
    scale: float = 0.25
    shift: float = 0.2
    rotation: float = 45.0
    flip: float = 0.5

    def __post_init__(self) -> None:
        if not (0 < self.margin[0] <= self.margin[1] and 0 <= self.scale < 1):
            raise ValueError(
                "margin must be a positive range and scale must lie in [0, 1), "
                f"got {self.margin} and {self.scale}."
            )

    def draw(self, box: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """A random frame around ``box``."""
        scale, across, down, angle = generator.uniform(-1, 1, 4)
        return box_frame(
            box,
            generator.uniform(*self.margin) * (1 + scale * self.scale),
            (across * self.shift, down * self.shift),
            angle * self.rotation,
            generator.random() < self.flip,
        )


class Crops:
    """Square crops around ``people``, with their joints in heatmap pixels.

    Args:
        heatmap_size: Crops are four times as large.
        margin: A plain crop's side, in extents of the person's labelled joints.
        cache_bytes: Decoded, shrunken images are kept in memory up to this size.
    """

    def __init__(
        self, people: People, heatmap_size: int = 64, margin: float = 1.75, cache_bytes: int = 2**29
    ) -> None:
        self._boxes = people.boxes
        usable = np.isfinite(self._boxes).all(1) & (self._boxes[:, 2:].max(1) > 0)
        if not usable.all():
            row = usable.argmin()
            raise ValueError(
                f"Each person needs two distinct, finite joints, but person {row} "
                f"in {people.images[row]} has {people.joints[row].tolist()}."
            )
        if not margin > 0:
            raise ValueError(f"margin must be positive, got {margin!r}.")
        self.people, self.heatmap_size, self.margin = people, heatmap_size, margin
        self._mirror = people.skeleton.mirror
        self._cache: dict[int, ShrunkenImage] = {}
        self._room = cache_bytes

    def __len__(self) -> int:
        return len(self.people)

    def batch(
        self,
        rows: Sequence[int],
        augmentation: Augmentation | None = None,
        seed: Sequence[int] = (0,),
    ) -> tuple[Tensor, Tensor]:
        """Crops ``(B, 3, size, size)`` in ``[-1, 1]``, and joints ``(B, J, 2)``.

        A joint is NaN if it is unlabelled or falls outside its crop. A person's augmentation
        depends on ``(*seed, row)`` alone, and not on the rest of the batch.
        """
        crops, joints = [], []
        for row in rows:
            frame = self._frame(row)
            if augmentation is not None:
                frame = augmentation.draw(self._boxes[row], np.random.default_rng([*seed, row]))
            crops.append(self._source(row).crop(frame, STRIDE * self.heatmap_size))
            joints.append(self._joints(row, frame))
        return to_tensor(crops), torch.from_numpy(np.stack(joints)).float()

    def joints(self) -> Tensor:
        """``(N, J, 2)``: everybody's joints in their plain crops. No image is read."""
        joints = [self._joints(row, self._frame(row)) for row in range(len(self))]
        return torch.from_numpy(np.stack(joints)).float()

    def read_images(self, rows: Sequence[int]) -> None:
        """Decode the images of ``rows`` now, which fills the cache and finds broken files."""
        for row in rows:
            self._source(row)

    def _frame(self, row: int) -> np.ndarray:
        return box_frame(self._boxes[row], self.margin)

    def _source(self, row: int) -> ShrunkenImage:
        source = self._cache.get(row)
        if source is None:
            image = open_image(self.people.images[row])
            source = ShrunkenImage.of(image, self._frame(row), STRIDE * self.heatmap_size)
            size = 4 * source.image.width * source.image.height
            if size <= self._room:
                self._cache[row], self._room = source, self._room - size
        return source

    def _joints(self, row: int, frame: np.ndarray) -> np.ndarray:
        to_grid = np.linalg.inv(grid_to_image(frame, self.heatmap_size))
        joints = self.people.joints[row] @ to_grid[:2, :2].T + to_grid[:2, 2]
        inside = ((joints >= -0.5) & (joints <= self.heatmap_size - 0.5)).all(1)
        joints[~inside] = np.nan
        return joints[self._mirror] if np.linalg.det(frame) < 0 else joints
