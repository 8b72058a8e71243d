"""The percentage of correct keypoints."""

import torch
from torch import Tensor

from ._skeleton import LSP_SKELETON, Skeleton


def pck(
    predicted: Tensor, joints: Tensor, skeleton: Skeleton = LSP_SKELETON, threshold: float = 0.2
) -> Tensor:
    """Whether each joint lies within ``threshold`` torso diameters of its label.

    The torso runs from the left shoulder to the right hip, as in LSP's usual protocol.

    Args:
        predicted, joints: ``(B, J, 2)``. ``joints`` is NaN where unlabelled.
    Returns:
        ``(B, J)``: 1, 0, or NaN where the joint or the torso is unlabelled. PCK is its ``nanmean``.
    """
    if predicted.shape != joints.shape or joints.shape[1:] != (len(skeleton.names), 2):
        raise ValueError(
            f"predicted and joints must both have shape (B, {len(skeleton.names)}, 2), "
            f"got {tuple(predicted.shape)} and {tuple(joints.shape)}."
        )
    torso = joints[:, skeleton.index("left_shoulder")] - joints[:, skeleton.index("right_hip")]
    limit = threshold * torso.norm(dim=-1, keepdim=True)
    correct = ((predicted - joints).norm(dim=-1) <= limit).to(joints.dtype)
    return correct.masked_fill(limit.isnan() | joints.isnan().any(-1), torch.nan)
