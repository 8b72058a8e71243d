"""Opening images, and cutting square crops out of them.

A crop is described by its *frame*, the 3×3 affine map from the square ``[-½, ½]²`` to the image's
pixels. As everywhere in this package, pixel centres are integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ._people import PoseDataError

ImageLike = str | Path | Image.Image | np.ndarray

_GREY = (128, 128, 128)


def open_image(image: ImageLike) -> Image.Image:
    """An RGB copy of a file, a Pillow image or a uint8 array, turned as a viewer would show it."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] not in ((), (3,), (4,)) or image.ndim < 2:
            raise ValueError(
                "An image array must be uint8 with shape (H, W) or (H, W, 3), "
                f"got {image.dtype} with shape {image.shape}."
            )
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
            raise ValueError(f"An image must have 8 bits a channel, got mode {image.mode}.")
        return ImageOps.exif_transpose(image).convert("RGB")
    try:
        with Image.open(Path(image)) as file:
            return open_image(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PoseDataError(f"Cannot read the image {image}: {error}") from error


def box_frame(
    box: Sequence[float] | np.ndarray,
    margin: float,
    shift: Sequence[float] = (0.0, 0.0),
    degrees: float = 0.0,
    flip: bool = False,
) -> np.ndarray:
    """The frame of a square around ``box``. ``margin`` and ``shift`` are in its longer side."""
    x, y, width, height = box
    extent = max(width, height)
    cos, sin = (margin * extent * f(math.radians(degrees)) for f in (math.cos, math.sin))
    sign = -1 if flip else 1
    return np.array(
        [
            [sign * cos, -sin, x + width / 2 + shift[0] * extent],
            [sign * sin, cos, y + height / 2 + shift[1] * extent],
            [0, 0, 1],
        ]
    )


def grid_to_image(frame: np.ndarray, size: int) -> np.ndarray:
    """The 3×3 map to image pixels from those of a ``size``×``size`` grid that fills ``frame``."""
    return frame @ _scaling(1 / size, 1 / size, 0.5 / size - 0.5)


@dataclass(frozen=True)
class ShrunkenImage:
    """An image that is shrunk until sampling a crop from it no longer aliases."""

    image: Image.Image
    from_original: np.ndarray

    @classmethod
    def of(cls, image: Image.Image, frame: np.ndarray, size: int) -> "ShrunkenImage":
        """Prepare ``image`` for crops of ``size`` pixels, in frames about as large as ``frame``."""
        factor = min(1.0, size / math.hypot(*frame[:2, 0]))
        width, height = (max(1, round(side * factor)) for side in image.size)
        # Pillow counts from a pixel's corner, hence the half.
        to_corners = _scaling(1, 1, 0.5)
        return cls(
            image.resize((width, height), Image.Resampling.BICUBIC),
            _scaling(width / image.width, height / image.height) @ to_corners,
        )

    def crop(self, frame: np.ndarray, size: int) -> np.ndarray:
        """``(size, size, 3)`` uint8, grey outside the image."""
        matrix = self.from_original @ frame @ _scaling(1 / size, 1 / size, -0.5)
        crop = self.image.transform(
            (size, size),
            Image.Transform.AFFINE,
            matrix[:2].ravel().tolist(),
            Image.Resampling.BILINEAR,
            fillcolor=_GREY,
        )
        return np.asarray(crop)


def to_tensor(crops: Sequence[np.ndarray]) -> Tensor:
    """``(B, 3, size, size)`` float32 in ``[-1, 1]``, channels last in memory."""
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def _scaling(across: float, down: float, shift: float = 0.0) -> np.ndarray:
    return np.array([[across, 0, shift], [0, down, shift], [0, 0, 1]])
