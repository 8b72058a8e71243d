"""The whole pose model: from an image and a box to a Gaussian over the joints."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn

from .._distributions.gaussian import Gaussian
from .._layer import SpatialVariance
from ..taylor import in_eval_mode
from ._head import Covariance, PoseHead
from ._hourglass import HourglassConfig, StackedHourglass
from ._images import ImageLike, ShrunkenImage, box_frame, grid_to_image, open_image, to_tensor
from ._people import PoseDataError
from ._skeleton import LSP_SKELETON, Skeleton

_FORMAT = "spatialvar_cuda.pose"
_FORMAT_VERSION = 1


class PoseModel(nn.Module):
    """A ``StackedHourglass`` and a ``PoseHead`` in an ordinary ``SpatialVariance`` layer.

    Args:
        config: The default is the paper's size, with the skeleton's joints.
        covariance: As for ``PoseHead``.
        margin: The side of the crops that it is trained for, in extents of a person's joints.
    """

    def __init__(
        self,
        config: HourglassConfig | None = None,
        covariance: Covariance = "spatial",
        skeleton: Skeleton = LSP_SKELETON,
        margin: float = 1.75,
    ) -> None:
        super().__init__()
        joints = len(skeleton.names)
        self.config = config = config or HourglassConfig(joints)
        if config.joints != joints:
            raise ValueError(f"config has {config.joints} joints, but skeleton has {joints}.")
        self.covariance, self.skeleton, self.margin = covariance, skeleton, margin
        hourglass, head = StackedHourglass(config), PoseHead(config, covariance)
        self.layer = SpatialVariance(
            hourglass, config.channels, 2 * joints, head=head, at=hourglass.point
        )

    @property
    def hourglass(self) -> nn.Module:
        """The network that gives the mean."""
        return self.layer.get_submodule("model")

    def forward(self, crops: Tensor) -> Gaussian:
        """The Gaussian over ``x₀, y₀, x₁, …`` in heatmap pixels. ``extras[0]`` has the heatmaps."""
        return self.layer(crops)

    @torch.no_grad()
    def predict(
        self,
        image: ImageLike,
        box: Sequence[float] | np.ndarray,
        known: Mapping[str, Sequence[float]] | None = None,
    ) -> Gaussian:
        """The Gaussian over one person's ``x₀, y₀, x₁, …`` in the image's pixels, in eval mode.

        Args:
            image: A file, a Pillow image or an ``(H, W, 3)`` uint8 array.
            box: x, y, width and height of a tight box around the person's joints.
            known: ``(x, y)`` of some joints by name. The others move through ``condition``.
        Returns:
            A mean ``(2·J,)`` and a covariance ``(2·J, 2·J)``.
        """
        picture = open_image(image)
        frame = box_frame(_checked_box(box, picture.size), self.margin)
        observed = self._observed(known or {})
        size, like = self.config.crop_size, next(self.parameters())
        crop = to_tensor([ShrunkenImage.of(picture, frame, size).crop(frame, size)]).to(like)
        head = in_eval_mode(self.layer.head)
        dist = self.layer._distribution(head, self.layer.precompute(crop))[0]
        to_image = grid_to_image(frame, self.config.heatmap_size)
        shift = dist.mean.new_tensor(to_image[:2, 2]).repeat(self.config.joints)
        dist = dist.affine(shift=shift, scale=float(to_image[0, 0]))
        return dist.condition(observed.to(dist.mean)) if known else dist

    def save(self, file: str | Path | IO[bytes]) -> None:
        """Write the sizes, the skeleton and the weights."""
        content = {
            "format": _FORMAT,
            "version": _FORMAT_VERSION,
            "config": asdict(self.config),
            "covariance": self.covariance,
            "skeleton": asdict(self.skeleton),
            "margin": float(self.margin),
            "weights": self.state_dict(),
        }
        torch.save(content, file)

    @classmethod
    def load(cls, path: str | Path) -> "PoseModel":
        """Read what ``save`` wrote, onto the CPU and in eval mode. No code from the file runs."""
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, LookupError, pickle.UnpicklingError) as error:
            cause = error if isinstance(error, OSError) else "it is damaged, or something else"
            raise PoseDataError(f"Cannot read {path} as a pose model: {cause}.") from error
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise PoseDataError(f"{path} is not a pose model. A run keeps those in models/.")
        if content["version"] != _FORMAT_VERSION:
            raise PoseDataError(
                f"{path} has format version {content['version']}, and this release reads "
                f"{_FORMAT_VERSION}. Upgrade spatialvar_cuda."
            )
        config, skeleton = HourglassConfig(**content["config"]), Skeleton(**content["skeleton"])
        with torch.device("meta"):
            model = cls(config, content["covariance"], skeleton, content["margin"])
        model.load_state_dict(content["weights"], assign=True)
        return model.eval()

    def _observed(self, known: Mapping[str, Sequence[float]]) -> Tensor:
        observed = np.full((self.config.joints, 2), np.nan)
        for name, position in known.items():
            if np.shape(position) != (2,) or not np.isfinite(np.asarray(position)).all():
                raise ValueError(f"{name} must be at a finite (x, y), got {position}.")
            observed[self.skeleton.index(name)] = position
        return torch.from_numpy(observed).flatten()


def _checked_box(box: Sequence[float] | np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    values = np.asarray(box, dtype=float)
    corner, sides = values.ravel()[:2], values.ravel()[2:]
    if values.shape != (4,) or not np.isfinite(values).all() or sides.min() < 0 or not sides.any():
        raise ValueError(
            f"box must be (x, y, width, height) with a positive size, got {values.tolist()}."
        )
    if (corner >= image_size).any() or (corner + sides < 0).any():
        raise ValueError(
            f"box {values.tolist()} lies outside the image of {image_size[0]}×{image_size[1]}."
        )
    return values
