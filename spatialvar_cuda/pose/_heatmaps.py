"""Between heatmaps and coordinates. Coordinates are ``(x, y)``, and pixel centres are integers."""

import torch
from torch import Tensor


def soft_argmax(heatmaps: Tensor) -> Tensor:
    """The expected position under the softmax of each heatmap.

    Args:
        heatmaps: ``(..., H, W)`` logits.
    Returns:
        ``(..., 2)`` as ``(x, y)``, differentiable. It is at least float32, under autocast too,
        since bfloat16 would round it to a quarter of a pixel.
    """
    if heatmaps.ndim < 2:
        raise ValueError(f"heatmaps must have shape (..., H, W), got {tuple(heatmaps.shape)}.")
    device, dtype = heatmaps.device, torch.promote_types(heatmaps.dtype, torch.float32)
    ys, xs = (torch.arange(size, device=device, dtype=dtype) for size in heatmaps.shape[-2:])
    positions = torch.cartesian_prod(ys, xs).flip(1)
    with torch.autocast(device.type, enabled=False):
        return heatmaps.flatten(-2).to(dtype).softmax(-1) @ positions


def heatmap_targets(joints: Tensor, size: int, sigma: float = 1.75, peak: float = 30.0) -> Tensor:
    """A Gaussian bump at each joint's exact position, and zeros for a joint that is NaN.

    Args:
        joints: ``(..., 2)`` in heatmap pixels.
        peak: The bump's height. It is a logit: at 1, ``soft_argmax`` collapses to the centre.
    Returns:
        ``(..., size, size)``.
    """
    if joints.shape[-1:] != (2,):
        raise ValueError(f"joints must have shape (..., 2), got {tuple(joints.shape)}.")
    if not sigma > 0:
        raise ValueError(f"sigma must be positive, got {sigma!r}.")
    offsets = torch.arange(size, device=joints.device) - joints[..., None]
    # The clamp keeps the products clear of subnormal numbers, on which CPUs are slow.
    exponents = (-0.5 * (offsets / sigma).square()).clamp(min=-30)
    across, down = exponents.exp().nan_to_num(0.0).unbind(-2)
    return peak * down[..., :, None] * across[..., None, :]


def heatmap_loss(
    heatmaps: Tensor,
    joints: Tensor,
    *,
    mask: Tensor | None = None,
    sigma: float = 1.75,
    peak: float = 30.0,
) -> Tensor:
    """Squared error from ``heatmap_targets``: the mean over pixels and joints, summed over stacks.

    Args:
        heatmaps: ``(B, stacks, J, size, size)``.
        joints: ``(B, J, 2)``. A joint that is NaN is unlabelled, and adds nothing.
        mask: ``(B, J)``, True where labelled. Whatever ``joints`` holds elsewhere is ignored.
    Returns:
        ``(B,)``.
    """
    shape = heatmaps.shape
    if len(shape) != 5 or shape[3] != shape[4] or joints.shape != (shape[0], shape[2], 2):
        raise ValueError(
            "heatmaps and joints must have shapes (B, stacks, J, size, size) and (B, J, 2), "
            f"got {tuple(shape)} and {tuple(joints.shape)}."
        )
    labelled = ~joints.isnan().any(-1)
    if mask is not None:
        if mask.shape != labelled.shape or mask.dtype != torch.bool:
            raise ValueError(
                f"mask must be boolean with shape {tuple(labelled.shape)}, "
                f"got {mask.dtype} with shape {tuple(mask.shape)}."
            )
        labelled = labelled & mask
    targets = heatmap_targets(joints, shape[-1], sigma, peak)
    errors = (heatmaps - targets[:, None]).square().mean((-2, -1)).sum(1)
    return errors.where(labelled, 0.0).mean(1)
