import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

from spatialvar_cuda import SpatialVariance
from spatialvar_cuda.estimator import SpatialVarianceRegressor
from spatialvar_cuda.experiments.data.synthetic import InputNoise

X, Y = InputNoise(2, 3, seed=0).sample(200)
FRAME_X = pd.DataFrame(X, columns=["a", "b"])
FRAME_Y = pd.DataFrame(Y, columns=["u", "v", "w"])


def quick(model=None, **settings):
    return SpatialVarianceRegressor(model, **{"hidden": (16,), "max_epochs": 3} | settings)


def network():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def assert_same(left, right, x=X):
    a, b = left.predict_distribution(x), right.predict_distribution(x)
    assert torch.equal(a.mean, b.mean)
    assert torch.equal(a.covariance_float64, b.covariance_float64)


def test_scikit_learn_checks():
    results = check_estimator(quick(hidden=(4,), max_epochs=1), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_the_seed_decides_and_the_global_state_is_left_alone():
    state = torch.get_rng_state()
    first = quick().fit(X, Y)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert_same(first, quick().fit(X, Y))
    assert not np.array_equal(first.predict(X), quick(random_state=1).fit(X, Y).predict(X))


def test_data_frames_keep_their_names():
    fitted = quick().fit(FRAME_X, FRAME_Y)
    np.testing.assert_array_equal(fitted.predict(FRAME_X), quick().fit(X, Y).predict(X))
    with pytest.raises(ValueError, match="feature names"):
        fitted.predict(FRAME_X[["b", "a"]])
    with pytest.raises(ValueError, match="must have the columns"):
        fitted.calibrate(FRAME_X, FRAME_Y[["w", "v", "u"]])


def test_pandas_na_is_a_missing_target():
    gaps = FRAME_Y.mask(FRAME_Y > 1)
    want = quick().fit(FRAME_X, gaps)
    assert_same(want, quick().fit(FRAME_X, gaps.astype("Float64")), FRAME_X)
    assert 0 < want.score(FRAME_X, gaps) < 1


def test_predict_is_the_mean_of_the_distribution_and_observed_conditions_it():
    fitted = quick().fit(X, Y)
    dist = fitted.predict_distribution(X)
    np.testing.assert_allclose(fitted.predict(X), dist.mean, atol=1e-12)
    np.testing.assert_array_equal(fitted.log_likelihood(X, Y), dist.log_prob(torch.tensor(Y)))
    observed = np.where([True, False, True], Y, np.nan)
    filled = fitted.predict_distribution(X, observed).mean.numpy()
    np.testing.assert_array_equal(filled[:, ::2], Y[:, ::2])
    assert abs(filled - Y)[:, 1].mean() < abs(fitted.predict(X) - Y)[:, 1].mean()


def test_your_network_is_trained_as_a_copy():
    model = network()
    before = copy.deepcopy(model.state_dict())
    fitted = quick(model).fit(X, Y)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert not torch.equal(fitted.predictor_.layer.model.network[0].weight, model[0].weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_frozen_model_is_the_mean_and_is_differentiated_once(dtype, monkeypatch):
    model, rows = network().to(dtype), []
    precompute = SpatialVariance.precompute
    monkeypatch.setattr(
        SpatialVariance, "precompute", lambda self, x: rows.append(len(x)) or precompute(self, x)
    )
    fitted = quick(model, frozen=True).fit(X, Y)
    assert rows == [len(X)]
    want = model.eval()(torch.tensor(X, dtype=dtype)).detach()
    np.testing.assert_array_equal(fitted.predict(X), want)


def test_terms_past_the_cache_limit_give_the_same_fit():
    cached, anew = (quick(cache_limit=limit, max_epochs=1).fit(X, Y) for limit in (2**30, 0))
    np.testing.assert_allclose(cached.log_likelihood(X, Y), anew.log_likelihood(X, Y), atol=1e-3)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (lambda: None, {}),
        (lambda: None, {"covariance": "constant", "max_epochs": np.int64(1)}),
        (network, {}),
        (network, {"frozen": True}),
        (lambda: lambda x: x.sin()[:, [0, 1, 1]], {"frozen": True}),
    ],
)
def test_save_and_load(build, settings, tmp_path):
    fitted = quick(build(), **settings).fit(FRAME_X, FRAME_Y).calibrate(FRAME_X, FRAME_Y)
    fitted.save(tmp_path / "fit.safetensors")
    loaded = SpatialVarianceRegressor.load(tmp_path / "fit.safetensors", model=build())
    assert_same(fitted, loaded, FRAME_X)
    assert torch.equal(fitted.predict_region(FRAME_X).radius, loaded.predict_region(FRAME_X).radius)
    assert loaded.target_names_ == ["u", "v", "w"]
    assert loaded.get_params() | {"model": None} == fitted.get_params() | {"model": None}


def test_load_names_what_is_wrong(tmp_path):
    path, load = tmp_path / "fit", SpatialVarianceRegressor.load
    quick(network(), max_epochs=1).fit(X, Y).save(path)
    with pytest.raises(ValueError, match="your own model"):
        load(path)
    with pytest.raises(ValueError, match="do not fit the model"):
        load(path, nn.Linear(2, 3))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="not a complete file"):
        load(path, network())
    torch.save({}, path)
    with pytest.raises(ValueError, match="not a complete file"):
        load(path)
    header = {"spatialvar_cuda.estimator": json.dumps({"format_version": 2})}
    safetensors.torch.save_file({"a": torch.ones(1)}, path, header)
    with pytest.raises(ValueError, match="format version 2"):
        load(path)


def test_a_new_fit_forgets_the_calibration():
    fitted = quick(max_epochs=1).fit(X, Y).calibrate(X, Y).fit(X, Y)
    with pytest.raises(NotFittedError, match="calibrate"):
        fitted.predict_region(X)


def test_progress_bars_show_on_request(capsys):
    quick(max_epochs=1).fit(X, Y)
    assert capsys.readouterr().err == ""
    quick(max_epochs=1, verbose=True).fit(X, Y)
    assert "spatial covariance: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"covariance": "full"}, Y, "covariance must be one of"),
        ({"frozen": True}, Y, "needs a trained model"),
        ({"model": torch.sin}, Y, "pass frozen=True"),
        ({"model": nn.Linear(5, 3)}, Y, "must take the 2 columns"),
        ({"model": nn.Linear(2, 4)}, Y, r"shape \(4, 3\), got \(4, 4\)"),
        ({"validation_fraction": 1.0}, Y, "validation_fraction"),
        ({}, Y * [1, np.nan, 1], r"but \[1\] have fewer"),
        ({}, Y + [0, np.inf, 0], "y contains infinity"),
        ({}, np.zeros((200, 257)), "at most 256 targets"),
        ({}, Y[1:], "inconsistent numbers of samples"),
    ],
)
def test_bad_input_is_named(settings, y, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(X, y)


@pytest.mark.parametrize(("device", "message"), [("mps", "float64"), ("cuda:99", "torch finds")])
def test_a_device_that_cannot_serve_is_named(device, message):
    with pytest.raises(ValueError, match=message):
        quick(device=device).fit(X, Y)


def test_no_device_means_the_cpu():
    fitted = pickle.loads(pickle.dumps(quick(device=None).fit(X, Y)))
    assert fitted.predict(X).shape == Y.shape
