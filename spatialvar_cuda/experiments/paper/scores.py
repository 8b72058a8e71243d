"""Score a fitted method on a trial's rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

from ..._distributions.cmae import cmae
from ..._distributions.gaussian import Gaussian
from ..._distributions.losses import gaussian_nll
from ..common.results import TrialRecord
from .protocol import TrialData, Truth

_ROWS_AT_ONCE = 256


@torch.no_grad()
def evaluate(
    model: Callable[[Tensor], Gaussian], trial: TrialData, device: torch.device | str = "cpu"
) -> TrialRecord:
    """A record's ``scores`` for each part of the rows, or why the method ``diverged``."""

    def predict(x: Tensor) -> tuple[Tensor, Tensor]:
        chunks = (model(rows.to(device)) for rows in x.split(_ROWS_AT_ONCE))
        means, covariances = zip(*((d.mean, d.covariance_float64) for d in chunks), strict=True)
        return torch.cat(means).cpu().double(), torch.cat(covariances).cpu()

    try:
        scores = {
            part: _score(*predict(x), x, y, trial.truth) for part, (x, y) in trial.rows.items()
        }
        record: TrialRecord = {"diverged": None, "scores": scores}
        if trial.grid is not None:
            mean, covariance = predict(trial.grid)
            curves = {"x": trial.grid, "mean": mean, "deviation": covariance.sqrt()}
            record["curve"] = {
                name: [round(value, 4) for value in curve.flatten().tolist()]
                for name, curve in curves.items()
            }
    except (ValueError, torch.linalg.LinAlgError) as error:
        return {"diverged": f"the prediction cannot be scored: {error}"}
    if not all(math.isfinite(value) for part in scores.values() for value in part.values()):
        return {"diverged": "a score is not finite"}
    return record


def true_prediction(truth: Truth, x: Tensor) -> Gaussian:
    points = x.double().numpy()
    mean, covariance = map(torch.from_numpy, (truth.mean(points), truth.covariance(points)))
    return Gaussian(mean, covariance, validate_args=False)


def _score(
    mean: Tensor, covariance: Tensor, x: Tensor, y: Tensor, truth: Truth | None
) -> dict[str, float]:
    y = y.double()
    scores = {
        "cmae": cmae(mean, covariance, y),
        "nll": gaussian_nll(mean, covariance, y),
        "mae": (mean - y).abs().mean(),
    }
    if truth is not None:
        true = true_prediction(truth, x)
        sizes = torch.linalg.matrix_norm(true.covariance_float64)
        errors = torch.linalg.matrix_norm(covariance - true.covariance_float64)
        scores |= {
            "mean_error": (mean - true.mean).square().mean().sqrt(),
            "covariance_error": errors.sum() / sizes.sum(),
            "kl": kl_divergence(
                MultivariateNormal(true.mean, true.covariance_float64, validate_args=False),
                MultivariateNormal(mean, covariance, validate_args=False),
            ).mean(),
        }
    return {name: float(value) for name, value in scores.items()}
