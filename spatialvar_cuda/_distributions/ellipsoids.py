"""The mass that a distribution gives to the ellipsoids ``rᵀΣ⁻¹r <= d²`` of its own covariance."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .base import Predictive
from .mixture import Mixture
from .special import EXACT, mass_beyond
from .student import StudentT

# A mixture's mass has no closed form. This many draws for each row put it within about 0.01.
_DRAWS = 2048
_NUMBERS_AT_ONCE = 2**21


def mass_within(dist: Predictive, squared: Tensor, seen: Tensor) -> Tensor:
    """``(B,)``, for the ``squared`` distances ``(B,)`` over the targets ``seen`` ``(B, n)``."""
    count = seen.sum(-1, dtype=torch.float64)
    if isinstance(dist, StudentT):
        df, depth = dist._finite_df, EXACT + 4 * math.isqrt(seen.shape[-1])
        return 1 - mass_beyond((squared / (1 - 2 / df)).sqrt(), df, count, depth)
    if isinstance(dist, Mixture):
        limits = squared.reshape(-1, 1)
        masses = torch.empty_like(limits[:, 0])
        for rows, draws, weights in _simulate(dist, seen):
            masses[rows] = (weights * (draws <= limits[rows])).sum(1).clamp(max=1.0)
        return masses.reshape(squared.shape).masked_fill(squared.isnan(), math.nan)
    return torch.special.gammainc(count / 2, squared / 2)


def radius_in_the_plane(pair: Predictive, level: float) -> Tensor:
    """``(B,)``, the distance ``d`` that holds ``level`` of a distribution of two targets."""
    like, gaussian = pair._like, -2 * math.log1p(-level)
    if isinstance(pair, StudentT):
        df = pair._finite_df
        return ((df - 2) * (gaussian / df).expm1()).sqrt()
    squared = like.new_full((like.shape[:-1].numel(),), gaussian, dtype=torch.float64)
    if isinstance(pair, Mixture):
        for rows, draws, weights in _simulate(pair, ~pair.known):
            draws, order = draws.sort(1)
            rank = (weights.gather(1, order).cumsum(1)[:, :-1] < level).sum(1, keepdim=True)
            squared[rows] = draws.gather(1, rank)[:, 0]
    return squared.reshape(like.shape[:-1]).sqrt()


@torch.no_grad()
def _simulate(dist: Mixture, seen: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows of the flattened batch, the squared distances of their draws, and their weights.

    Each component gets as many draws. They come from a generator of their own, with a fixed seed.
    """
    batch, n, count = seen.shape[:-1], seen.shape[-1], dist._log_weights.shape[-1]
    flat, seen = dist.expand(batch)[None], seen.reshape(-1, n)
    each, random = -(-_DRAWS // count), np.random.default_rng(0)
    step = max(1, _NUMBERS_AT_ONCE // (count * n * max(each, n)))
    for start in range(0, len(seen), step):
        rows = slice(start, min(start + step, len(seen)))
        places = torch.arange(rows.start, rows.stop, device=seen.device)
        some = flat[torch.unravel_index(places, (1, *batch))]
        outer = some.gaussian()
        target = outer.mean.masked_fill(~seen[rows], math.nan)
        lower = outer._evaluate("cholesky", outer._moments, target, "mean")[0]
        half = some._df.nan_to_num(1.0).cpu().numpy()[..., None, None] / 2
        noise = random.standard_normal((len(lower), count, n, each))
        noise *= np.sqrt(half / random.standard_gamma(half, (len(lower), count, 1, each)))
        offsets = some.components.mean.double() - outer.mean.double()[:, None]
        residuals = some._core.scale_tril_float64 @ torch.from_numpy(noise).to(lower.device)
        residuals = (residuals + offsets[..., None]) * seen[rows, None, :, None]
        white = torch.linalg.solve_triangular(lower[:, None], residuals, upper=False)
        weights = (some._log_weights.exp() / each).repeat_interleave(each, 1)
        yield rows, white.square().sum(2).flatten(1), weights
