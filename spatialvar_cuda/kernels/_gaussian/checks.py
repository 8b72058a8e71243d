"""The checks of the Gaussian kernels: a shape for every size of team."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .._backend import Backend
from .._check import Check
from .launch import OPS
from .op import evaluate
from .twin import Parts


def example(
    batch: int, n: int, r: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Parts]:
    """A mean, a target with a third missing, and Σ from all three terms, or given if ``r`` is 0."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator, dtype=torch.float64, device="cpu")

    def gram(columns: int) -> Tensor:
        rows = draw(n, columns)
        return rows @ rows.mT / columns

    mean, target = draw(n).to(dtype), draw(n).masked_fill(draw(n) > 0.43, math.nan).to(dtype)
    if r == 0:
        return _on(device, mean, target, Parts(gram(2 * n + 3).to(dtype)))
    k1, k2 = (draw().exp().to(dtype) for _ in range(2))
    parts = Parts(None, k1, gram(3), k2, gram(2 * n + 3), draw(n, r).to(dtype))
    return _on(device, mean, target, parts)


def _on(
    device: torch.device | str, mean: Tensor, target: Tensor, parts: Parts
) -> tuple[Tensor, Tensor, Parts]:
    moved = Parts(*(None if part is None else part.to(device) for part in parts))
    return mean.to(device), target.to(device), moved


def checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    for n, r, group_size in ((3, 0, 1), (14, 28, 2), (33, 5, 3)):
        problem = example(19, n, r, device, dtype)
        yield Check(f"gaussian forward, n={n}", partial(_forward, *problem, group_size))
        yield Check(f"gaussian backward, n={n}", partial(_backward, *problem))


def _forward(
    mean: Tensor, target: Tensor, parts: Parts, group_size: int, backend: Backend
) -> list[Tensor]:
    if backend == "torch":  # on a GPU it would first load the solver libraries
        mean, target, parts = _on("cpu", mean, target, parts)
    results = (evaluate(op, mean, target, parts, True, backend, None, group_size) for op in OPS)
    # A group with nothing observed is NaN, and must be so on both sides.
    return [result.nan_to_num(-1.0) for each in results for result in each]


def _backward(mean: Tensor, target: Tensor, parts: Parts, backend: Backend) -> list[Tensor]:
    def leaf(value: Tensor) -> Tensor:
        return value.detach().requires_grad_()

    if backend == "torch":
        mean, target, parts = _on("cpu", mean, target, parts)
    mean, target = leaf(mean), leaf(target)
    parts = Parts(*(None if part is None else leaf(part) for part in parts))
    with torch.enable_grad():
        (out,) = evaluate("log_prob", mean, target, parts, False, backend, None)
    weights = torch.linspace(-1, 2, len(out), dtype=out.dtype, device=out.device)
    leaves = [value for value in (mean, target, *parts) if value is not None]
    return list(torch.autograd.grad(out, leaves, weights))
