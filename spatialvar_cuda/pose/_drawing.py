"""Pictures of skeletons and their ellipses. Left is orange and right is blue."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ._hourglass import STRIDE
from ._images import ImageLike, open_image
from ._skeleton import Skeleton

_COLOURS = {"left": (255, 140, 0), "right": (40, 160, 255)}
_MIDDLE = (60, 200, 110)
_TILE = 256


def draw_pose(
    image: ImageLike,
    skeleton: Skeleton,
    joints: Tensor | np.ndarray,
    covariance: Tensor | np.ndarray | None = None,
    *,
    probability: float = 0.5,
    min_size: int = 512,
) -> Image.Image:
    """A copy of ``image`` with one person's skeleton, and an ellipse for each joint.

    Args:
        joints: ``(J, 2)`` or ``(2·J,)`` in the image's pixels. Those that are NaN are left out.
        covariance: ``(2·J, 2·J)``.
        probability: How much of a joint's distribution its ellipse holds.
        min_size: A smaller image is enlarged until its longer side has this many pixels.
    """
    count = len(skeleton.names)
    points = _array("joints", joints, (count, 2), (2 * count,)).reshape(count, 2)
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, got {probability!r}.")
    picture = open_image(image)
    zoom = max(1.0, min_size / max(picture.size))
    picture = picture.resize((round(picture.width * zoom), round(picture.height * zoom)))
    points = (points + 0.5) * zoom - 0.5
    shown = np.isfinite(points).all(1)
    colours = [_COLOURS.get(name.partition("_")[0], _MIDDLE) for name in skeleton.names]
    pen, width = ImageDraw.Draw(picture, "RGBA"), max(2, max(picture.size) // 200)
    if covariance is not None:
        blocks = _array("covariance", covariance, (2 * count, 2 * count)).reshape(count, 2, -1, 2)
        for joint in np.flatnonzero(shown):
            outline = points[joint] + zoom * _ellipse(blocks[joint, :, joint], probability)
            pen.polygon(outline.ravel().tolist(), (*colours[joint], 60), colours[joint])
    for start, end in skeleton.limbs:
        if shown[start] and shown[end]:
            colour = colours[start] if colours[start] == colours[end] else _MIDDLE
            pen.line(points[[start, end]].ravel().tolist(), colour, width)
    for joint in np.flatnonzero(shown):
        pen.circle(points[joint].tolist(), 1.5 * width, colours[joint], "white")
    return picture


def draw_crops(
    crops: Tensor, skeleton: Skeleton, joints: Tensor, covariance: Tensor | None = None
) -> Image.Image:
    """A sheet of ``draw_pose`` for a batch from ``Crops``, with joints in heatmap pixels."""
    columns = math.ceil(math.sqrt(len(crops)))
    sheet = Image.new("RGB", (columns * _TILE, math.ceil(len(crops) / columns) * _TILE), "white")
    images = ((crops + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    for row, image in enumerate(images):
        points = (joints[row] + 0.5) * STRIDE - 0.5
        spread = None if covariance is None else covariance[row] * STRIDE**2
        tile = draw_pose(image, skeleton, points, spread, min_size=_TILE).resize((_TILE, _TILE))
        sheet.paste(tile, (row % columns * _TILE, row // columns * _TILE))
    return sheet


def _ellipse(covariance: np.ndarray, probability: float) -> np.ndarray:
    """``(48, 2)`` points around the origin. A known joint's covariance is 0, so no Cholesky."""
    variances, axes = np.linalg.eigh(covariance)
    radii = np.sqrt(-2 * math.log1p(-probability) * variances.clip(min=0))
    angles = np.linspace(0, 2 * math.pi, 48, endpoint=False)
    return (np.column_stack((np.cos(angles), np.sin(angles))) * radii) @ axes.T


def _array(name: str, value: Tensor | np.ndarray, *shapes: tuple[int, ...]) -> np.ndarray:
    array = torch.as_tensor(value).detach().cpu().double().numpy()
    if array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, got {array.shape}."
        )
    return array
