"""Refuses a custom autograd Function whose backward pass autograd cannot differentiate.

One that is ``once_differentiable``, works in NumPy or saves an intermediate raises no error: its
share of the Hessian is silently missing. So each backward pass is compared with finite differences.
"""

from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import outside_modes
from ..capture.problem import Problem
from ..capture.watch import custom_functions, function_name
from ..errors import ModelError

_PROJECTIONS = 4


def check_custom_functions(problem: Problem, mean: Tensor) -> None:
    """``mean`` is the output for ``problem``, with its graph."""
    if not custom_functions(mean):
        return
    step = (
        max(1e-3, torch.finfo(mean.dtype).eps ** 0.5) if mean.dtype is not torch.float64 else 1e-6
    )
    knobs, results = _backward_passes(problem, 0.0)
    below, above = (_backward_passes(problem, shift)[1] for shift in (-step, step))
    generator = torch.Generator().manual_seed(0)
    for key in results.keys() & below.keys() & above.keys():
        result, low, high = results[key], below[key].detach(), above[key].detach()
        if not result.shape == low.shape == high.shape:
            continue
        value = result.detach()
        smooth = (high + low - 2 * value).abs() <= 0.1 * (high - low).abs()
        noise = 10 * torch.finfo(mean.dtype).eps / step * value.nan_to_num(0, 0, 0).norm()
        for _ in range(_PROJECTIONS):
            weights = _normal(value, generator) * (smooth & value.isfinite())
            got = torch.zeros_like(knobs)
            if result.requires_grad:
                (got,) = torch.autograd.grad(
                    result, knobs, weights, retain_graph=True, materialize_grads=True
                )
            for slope, exact in zip(got, ((high - low) / (2 * step), value), strict=True):
                want = (weights * exact).nan_to_num(0, 0, 0)
                if (slope - want.sum()).abs() > 0.05 * want.norm() + noise:
                    raise ModelError(
                        f"Autograd cannot differentiate the backward pass of {key[1]}, so the "
                        "Hessian would be wrong. Pass order=1, or give the Function an equivalent "
                        "with register_rule."
                    )


def _backward_passes(problem: Problem, shift: float) -> tuple[Tensor, dict[Any, Tensor]]:
    """What each Function's backward returns for fixed random gradients, near the point.

    ``knobs[0]`` moves the point along a fixed direction, and ``knobs[1]`` scales those gradients.
    """
    knobs = torch.tensor([shift, 1.0], dtype=torch.float64, device=problem.x.device)
    knobs.requires_grad_()
    generator = torch.Generator().manual_seed(1)

    def move(point: Tensor) -> Tensor:
        point = point.detach()
        size = point.abs() + point.abs().mean(0) + (point == 0)
        return point + knobs[0] * size * _normal(point, generator)

    _, mean = problem.run(move)
    results: dict[Any, Tensor] = {}

    def feed(grads: Any) -> Any:
        return tuple(g if g is None else knobs[1] * _normal(g, generator) for g in grads)

    for index, node in enumerate(custom_functions(mean)):
        key = index, function_name(node)

        def keep(grads: Any, _: Any, key: Any = key) -> None:
            if parts := [grad.flatten() for grad in grads if grad is not None]:
                results[key] = torch.cat(parts)

        node.register_prehook(feed)
        node.register_hook(keep)
    torch.autograd.grad(mean.sum(), knobs, create_graph=True)
    return knobs, results


def _normal(like: Tensor, generator: torch.Generator) -> Tensor:
    with outside_modes():  # or the sandbox would take it for noise in the model
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)
