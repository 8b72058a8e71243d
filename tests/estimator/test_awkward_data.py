"""Tables as they really come: odd units, redundant targets, outliers and gaps."""

import numpy as np
import pytest
import torch

from spatialvar_cuda import cmae
from spatialvar_cuda.estimator import SpatialVarianceRegressor
from spatialvar_cuda.experiments.data import uci
from spatialvar_cuda.experiments.data.synthetic import InputNoise
from spatialvar_cuda.experiments.heldout.splits import split_table

SOURCE = InputNoise(2, 3, seed=0)
(X, Y), (X_NEW, Y_NEW) = SOURCE.sample(500), SOURCE.sample(500)


def fit(x, y, epochs=20):
    return SpatialVarianceRegressor(hidden=(32, 32), max_epochs=epochs).fit(x, y)


def assert_finite_scores(fitted, x, y):
    dist, target = fitted.predict_distribution(x), torch.from_numpy(y)
    assert [record.diverged for record in fitted.history_.values()] == [None, None]
    assert dist.log_prob(target).isfinite().all()
    assert cmae(dist.mean, dist, target).isfinite()


@pytest.fixture(scope="module")
def clean():
    return fit(X, Y)


def test_units_do_not_change_the_fit(clean):
    x_unit, y_unit = np.array([1e6, 1e-6]), np.array([1e-6, 3.0, 1e6])
    scaled = fit(X * x_unit, Y * y_unit)
    covariance = scaled.predict_distribution(X_NEW * x_unit).covariance_float64.numpy()
    want = clean.predict_distribution(X_NEW).covariance_float64
    np.testing.assert_allclose(covariance / np.outer(y_unit, y_unit), want, rtol=1e-4, atol=1e-7)
    shifted = scaled.log_likelihood(X_NEW * x_unit, Y_NEW * y_unit) + np.log(y_unit).sum()
    np.testing.assert_allclose(shifted, clean.log_likelihood(X_NEW, Y_NEW), atol=1e-3)


def test_constant_duplicate_and_collinear_columns(clean):
    def widen(x, y):
        extra = np.full(len(y), 7.0), np.zeros(len(y)), y[:, 0], y[:, 1] - 2 * y[:, 2], x[:, 0]
        return np.column_stack((x, x[:, 1], np.ones(len(x)))), np.column_stack((y, *extra))

    fitted, (x, y) = fit(*widen(X, Y)), widen(X_NEW, Y_NEW)
    assert_finite_scores(fitted, x, y)
    error, clean_error = (f.predict(z)[:, :3] - Y_NEW for f, z in ((fitted, x), (clean, X_NEW)))
    assert abs(error).mean() < 1.2 * abs(clean_error).mean()
    deviation = fitted.predict_distribution(x).stddev
    assert (deviation[:, 3] >= 0.999e-3 * 7).all()  # the floor, relative to the constant


@pytest.mark.parametrize("name", ["naval", "appliances", "electrical", "energy"])
def test_real_tables_with_singular_targets(name, data_dir):
    split = split_table(uci.load(name, data_dir), seed=10)
    assert_finite_scores(fit(split.x[:300], split.y[:300], 3), split.x_test, split.y_test)


@pytest.mark.parametrize(("table", "value"), [(0, 1e9), (1, 1e3), (1, -1e30)])
def test_a_gross_outlier_leaves_the_other_rows_alone(clean, table, value):
    spoilt = [X.copy(), Y.copy()]
    spoilt[table][[3, 4], [0, 1]] = value
    got, want = (each.log_likelihood(X_NEW, Y_NEW).mean() for each in (fit(*spoilt), clean))
    assert got == pytest.approx(want, abs=0.15)


def test_a_table_without_one_complete_row(clean):
    gaps = Y.copy()
    gaps[np.arange(len(Y)), np.arange(len(Y)) % 3] = np.nan
    got, want = (each.log_likelihood(X_NEW, Y_NEW).mean() for each in (fit(X, gaps), clean))
    assert got > want - 0.75


def test_rows_without_a_target_change_nothing(clean):
    padded = fit(np.vstack((X, X_NEW)), np.vstack((Y, Y_NEW * np.nan)))
    np.testing.assert_array_equal(padded.log_likelihood(X, Y), clean.log_likelihood(X, Y))
