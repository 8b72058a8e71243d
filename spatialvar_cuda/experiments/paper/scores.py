"""Score a fitted method on a trial's rows."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

from ..._distributions.cmae import cmae
from ..._distributions.losses import gaussian_nll
from ..common.results import Record
from .problems import Problem, Truth

#: Maps ``x`` ``(B, m)`` on the CPU to a mean ``(B, n)`` and a float64 covariance ``(B, n, n)``.
Predictor = Callable[[Tensor], tuple[Tensor, Tensor]]

_ROWS_AT_ONCE = 256


def evaluate(predict: Predictor, problem: Problem) -> Record:
    """A record's ``scores`` for each part of the rows, or why the method ``diverged``."""
    try:
        scores = {
            part: _score(predict, x, y, problem.truth) for part, (x, y) in problem.rows.items()
        }
        record: Record = {"diverged": None, "scores": scores}
        if problem.grid is not None:
            mean, covariance = _predict(predict, problem.grid)
            curves = {"x": problem.grid, "mean": mean, "deviation": covariance.sqrt()}
            record["curve"] = {
                name: [round(value, 4) for value in curve.flatten().tolist()]
                for name, curve in curves.items()
            }
    except (ValueError, torch.linalg.LinAlgError) as error:
        return {"diverged": f"the prediction cannot be scored: {error}"}
    if not all(math.isfinite(value) for part in scores.values() for value in part.values()):
        return {"diverged": "a score is not finite"}
    return record


def true_prediction(truth: Truth, x: Tensor) -> tuple[Tensor, Tensor]:
    points = x.double().numpy()
    return torch.from_numpy(truth.mean(points)), torch.from_numpy(truth.covariance(points))


def _predict(predict: Predictor, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        means, covariances = zip(*map(predict, x.split(_ROWS_AT_ONCE)), strict=True)
    return torch.cat(means).cpu().double(), torch.cat(covariances).cpu()


def _score(predict: Predictor, x: Tensor, y: Tensor, truth: Truth | None) -> dict[str, float]:
    mean, covariance = _predict(predict, x)
    y = y.double()
    scores = {
        "cmae": cmae(mean, covariance, y),
        "nll": gaussian_nll(mean, covariance, y),
        "mae": (mean - y).abs().mean(),
    }
    if truth is not None:
        true_mean, true_covariance = true_prediction(truth, x)
        norm = torch.linalg.matrix_norm
        scores |= {
            "mean_error": (mean - true_mean).square().mean().sqrt(),
            "covariance_error": norm(covariance - true_covariance).sum()
            / norm(true_covariance).sum(),
            "kl": kl_divergence(
                _normal(true_mean, true_covariance), _normal(mean, covariance)
            ).mean(),
        }
    return {name: float(value) for name, value in scores.items()}


def _normal(mean: Tensor, covariance: Tensor) -> MultivariateNormal:
    return MultivariateNormal(mean, covariance, validate_args=False)
