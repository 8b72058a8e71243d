import numpy as np
import pytest
from scipy import stats

from spatialvar_cuda.experiments.data.synthetic import (
    Multivariate,
    Sinusoid,
    copula_correlation,
    random_correlation,
)

ROWS = 200_000


@pytest.mark.parametrize(
    ("name", "amplitude"),
    [("constant", lambda x: 5), ("growing", abs), ("shrinking", lambda x: 5 - abs(x))],
)
def test_sinusoids_have_the_stated_moments(name, amplitude):
    truth = Sinusoid(name)
    x, y = truth.sample(ROWS, np.random.default_rng(0))
    mean = amplitude(x) * np.sin(2 * np.pi * x)
    assert stats.kstest(x[:, 0], stats.uniform(-5, 10).cdf).statistic < 0.005
    assert stats.kstest(((y - mean) / abs(x))[:, 0], "norm").statistic < 0.005
    np.testing.assert_allclose(truth.mean(x), mean)
    np.testing.assert_allclose(truth.covariance(x)[:, 0], x**2)


def test_multivariate_inputs_are_uniform_with_the_drawn_moments():
    rng = np.random.default_rng(0)
    truth = Multivariate.draw(6, rng)
    x, _ = truth.sample(ROWS, rng)
    assert abs(np.r_[truth.x_mean, truth.y_mean]).max() <= 6
    np.testing.assert_allclose(np.diag(truth.x_covariance), 6)
    np.testing.assert_allclose(x.mean(0), truth.x_mean, atol=0.03)
    np.testing.assert_allclose(np.cov(x.T), truth.x_covariance, atol=0.05)
    for column in ((x - truth.x_mean) / np.sqrt(12 * 6) + 0.5).T:
        assert stats.kstest(column, "uniform").statistic < 0.005


def test_multivariate_targets_follow_the_true_mean_and_covariance():
    rng = np.random.default_rng(1)
    truth = Multivariate.draw(4, rng)
    x, y = truth.sample(ROWS, rng)
    covariance = truth.covariance(x)
    np.testing.assert_allclose(
        covariance[0] - truth.noise, np.diag(np.sqrt(abs(x[0] - truth.x_mean))), atol=1e-12
    )
    # Σ_{Y|X} = Σ_YY - slope·Σ_XX·slopeᵀ, where Σ_YY has d on its diagonal and R has 1.
    explained = truth.slope @ truth.x_covariance @ truth.slope.T
    np.testing.assert_allclose(np.diag(truth.noise + explained), 4 + 1)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (y - truth.mean(x))[..., None])[..., 0]
    near = abs(x - truth.x_mean)[:, 0] < 1
    for rows in (white[near], white[~near]):
        np.testing.assert_allclose(rows.mean(0), 0, atol=0.02)
        np.testing.assert_allclose(np.cov(rows.T), np.eye(4), atol=0.025)


def test_an_indefinite_copula_is_repaired():
    rng = np.random.default_rng(0)
    correlation = random_correlation(6, rng)
    while np.linalg.eigvalsh(2 * np.sin(np.pi * correlation / 6))[0] > 0:
        correlation = random_correlation(6, rng)
    copula = copula_correlation(correlation)
    assert np.linalg.eigvalsh(copula)[0] > 0
    np.testing.assert_allclose(np.diag(copula), 1)
    np.testing.assert_allclose(6 / np.pi * np.arcsin(copula / 2), correlation, atol=0.02)
