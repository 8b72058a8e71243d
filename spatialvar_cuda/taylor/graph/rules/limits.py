"""Roots at 0 on the slow path, by l'Hôpital's rule.

For ``r = √s`` the gradient in ``s`` is ``(∂f/∂r) / 2r``. If ``∂f/∂r`` vanishes with ``r``, as for
``r²`` or ``cos(r)``, its limit is ``(∂²f/∂r²) / 2``. If not, ``f`` has a kink and the gradient
is 0, as in autograd.
"""

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...._common.autograd_graph import autograd_nodes
from ...._common.torch_private import is_virtual
from ...errors import HiddenCurvature

_ZEROS = "spatialvar_cuda.zeros"  # in the metadata of the autograd node that a root's zeros pass
_SPELLINGS = {
    "norm": "a norm (norm, vector_norm, cdist, dist, pairwise_distance or std)",
    "pow": "a square root (pow)",
}


def hidden_curvature(*names: str, slow: bool = True) -> HiddenCurvature:
    ops = " or ".join(dict.fromkeys(_SPELLINGS.get(name, name) for name in names))
    return HiddenCurvature(
        f"For some input, {ops} is exactly 0, where it has no derivative, and the model's Hessian "
        "depends on its square. Write that part of the model in terms of the sum of squares, add "
        "a small number under the root, or pass order=1."
        + ("" if slow else ' With strategy="auto", the limit is taken where there is one.')
    )


def root(square: Tensor, name: str) -> Tensor:
    """``√square``, for a ``square`` whose gradient is 0 wherever it is."""
    zero = square == 0
    at_zero = square.masked_fill(~zero, 0)
    if (step := at_zero.grad_fn) is not None and (not zero.is_cpu or zero.any()):
        step.metadata[_ZEROS] = zero  # type: ignore[index]
        step.register_prehook(lambda grads: (_limit(grads[0], square, zero, name),))
    return (square + zero).sqrt().masked_fill(zero, 0) + at_zero


def is_stationary(values: Tensor, where: Tensor, order: int = 1) -> bool:
    """Whether the derivatives of ``values[where]`` of this ``order`` are 0 in every leaf."""
    leaves = [step.variable for step in autograd_nodes(values) if hasattr(step, "variable")]
    parts = [values * where]
    for _ in range(order):
        total = sum((part * _uneven(part, 2)).real.sum() for part in parts)
        if not (isinstance(total, Tensor) and total.requires_grad):
            return True
        slopes = torch.autograd.grad(total, leaves, create_graph=True, allow_unused=True)
        parts = [slope for slope in slopes if slope is not None]
    return not any(part.any() for part in parts)


def _limit(slope: Tensor | None, square: Tensor, zero: Tensor, name: str) -> Tensor | None:
    if slope is None:
        return None
    # In a pass that is not differentiated again, the limit would only multiply a gradient of 0.
    if not (torch.is_grad_enabled() and slope.requires_grad) or is_virtual(slope):
        return torch.zeros_like(slope)
    roots = [step for step in autograd_nodes(slope) if _ZEROS in step.metadata]
    if not roots:
        return torch.zeros_like(slope)
    eps = torch.finfo(slope.dtype).eps

    def bends(weights: Tensor, graph: bool) -> list[Tensor]:
        edges = [GradientEdge(step, 0) for step in roots]
        found = torch.autograd.grad(slope, edges, weights, True, graph, allow_unused=True)
        masks = [step.metadata[_ZEROS] for step in roots]
        pairs = zip(found, masks, strict=True)
        return [slope.new_zeros(m.shape) if b is None else b.masked_fill(~m, 0) for b, m in pairs]

    own = [step.metadata[_ZEROS] is zero for step in roots]
    bend = torch.zeros_like(slope)
    if any(own):
        bend = bends(zero.to(slope.dtype), True)[own.index(True)]
    # A slope that cancels, as that of (1 + r)·exp(-r) does, is 0 but for rounding.
    level = zero & (slope.abs() <= eps**0.5 * bend.abs())
    # The product of two different roots has no such limit. Uneven weights bring it out.
    weights = _uneven(slope, 2) * level
    faulty = level.new_zeros(())
    for is_own, found in zip(own, bends(weights, False), strict=True):
        alone = bend.detach() * weights if is_own else torch.zeros_like(found)
        faulty = faulty | ((found - alone).abs() > eps**0.5 * alone.abs()).any()
    limit = (bend / 2).masked_fill(~level, 0)
    if not faulty.is_cpu:
        return limit.masked_fill(faulty & level, torch.nan)
    if faulty and not is_stationary(square, level, 2):  # as it is behind a ReLU that is off
        raise hidden_curvature(name)
    return limit


def _uneven(like: Tensor, mean: float) -> Tensor:
    """Numbers with no pattern, within 1 of ``mean``."""
    places = torch.arange(1, like.numel() + 1, device=like.device)
    return (places.cos() + mean).to(like.dtype).view(like.shape)
