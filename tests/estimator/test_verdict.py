import numpy as np
import pytest
import torch
from scipy import stats

from spatialvar_cuda import Gaussian
from spatialvar_cuda.estimator import SpatialVarianceRegressor, Verdict, compare

QUICK = SpatialVarianceRegressor(hidden=(16,), max_epochs=15)


def table(rows, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    mixed = rng.normal(size=(rows, 3)) @ [[1, 0.8, 0], [0, 0.6, 0.5], [0, 0, 1]]
    return x, x @ rng.normal(size=(2, 3)) + noise(x) * mixed


def test_noise_that_does_not_depend_on_x_gains_nothing():
    verdict = compare(*table(600, lambda x: 1.0), QUICK)
    assert list(verdict.nll) == ["constant", "diagonal", "cholesky", "wasserstein", "spatial"]
    assert verdict.best == "constant"
    assert "Nothing was gained over a constant covariance" in str(verdict)
    assert abs(verdict.difference("spatial").mean) < 0.05


def test_every_head_finds_noise_that_grows_with_x_despite_gaps():
    x, y = table(1000, lambda x: np.exp(0.8 * x[:, :1]))
    y[np.random.default_rng(1).random(y.shape) < 0.15] = np.nan
    verdict = compare(x, y, QUICK)
    assert all(map(verdict.beats, ("diagonal", "cholesky", "wasserstein", "spatial")))
    assert verdict.beats("cholesky", "diagonal")
    assert "terms add nothing to a Cholesky head" in verdict.conclusion


def test_compare_gives_the_estimator_that_fit_would():
    x, y = table(100, lambda x: 1.0)
    settings = SpatialVarianceRegressor(hidden=(8,), max_epochs=2)
    verdict = compare(x[:80], y[:80], settings, test=(x[80:], y[80:]), methods=["spatial"])
    assert not hasattr(settings, "predictor_")
    alone = settings.fit(x[:80], y[:80]).log_likelihood(x[80:], y[80:])
    assert verdict.nll["spatial"] == pytest.approx(-alone.mean(), rel=1e-12)


def test_differences_are_paired():
    y = torch.randn(50, 1, dtype=torch.float64)
    dists = {"constant": Gaussian(0 * y, torch.eye(1)), "wide": Gaussian(0 * y, 4 * torch.eye(1))}
    paired = stats.norm.logpdf(y[:, 0]) - stats.norm.logpdf(y[:, 0], scale=2)
    verdict = Verdict(dists, y, unit=1.0)
    assert verdict.difference("wide") == pytest.approx((paired.mean(), stats.sem(paired)))
    assert verdict.cmae["wide"] == pytest.approx(y.abs().mean().item())
    assert verdict.coverage["constant"] == (y.abs() < stats.norm.ppf(0.95)).double().mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "spatial"}, "methods must be a list"),
        ({"level": 90}, "between 0 and 1"),
        ({"test": 0.05}, "at least 10 held-out rows"),
        ({"test": (np.zeros((20, 2)), np.zeros((20, 4)))}, "must have 3 targets"),
    ],
)
def test_bad_input_is_named_before_any_covariance_is_fitted(options, message, monkeypatch):
    monkeypatch.delattr(SpatialVarianceRegressor, "_fit_covariance")
    with pytest.raises(ValueError, match=message):
        compare(*table(60, lambda x: 1.0), QUICK, **options)
