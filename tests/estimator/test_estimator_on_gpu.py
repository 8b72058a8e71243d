"""The estimator trains and predicts on a GPU in float32, and its files need none."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from spatialvar_cuda.estimator import SpatialVarianceRegressor
from spatialvar_cuda.estimator._heads import KINDS
from spatialvar_cuda.experiments.data.synthetic import InputNoise

pytestmark = pytest.mark.gpu

X, Y = InputNoise(2, 3, seed=0).sample(200)
GAPS = np.where(np.random.default_rng(0).random(Y.shape) < 0.1, np.nan, Y)

WITH_NO_GPU = """
import pathlib, pickle, sys, numpy as np, torch
from spatialvar_cuda.estimator import SpatialVarianceRegressor
assert not torch.cuda.is_available()
folder = pathlib.Path(sys.argv[1])
x, y, want = np.load(folder / "rows.npz").values()
loaded = SpatialVarianceRegressor.load(folder / "fit.safetensors")
for fitted in (loaded, pickle.loads((folder / "fit.pkl").read_bytes())):
    assert all(weight.dtype is torch.float64 for weight in fitted.predictor_.parameters())
    np.testing.assert_allclose(fitted.log_likelihood(x, y), want, atol=1e-2)
"""


def quick(device, model=None, **settings):
    return SpatialVarianceRegressor(model, hidden=(16,), max_epochs=3, device=device, **settings)


def assert_on_the_gpu_in_float32(fitted):
    kinds = {(weight.device.type, weight.dtype) for weight in fitted.predictor_.parameters()}
    assert kinds == {("cuda", torch.float32)}


@pytest.mark.parametrize("covariance", KINDS)
def test_a_fit_is_as_good_as_the_cpus(covariance):
    on_cpu, on_gpu = (quick(d, covariance=covariance).fit(X, GAPS) for d in ("cpu", "cuda"))
    assert_on_the_gpu_in_float32(on_gpu)
    assert not any(record.diverged for record in on_gpu.history_.values())
    want = on_cpu.log_likelihood(X, Y).mean()
    assert on_gpu.log_likelihood(X, Y).mean() == pytest.approx(want, abs=0.1)
    assert on_gpu.score(X, Y) == pytest.approx(on_cpu.score(X, Y), abs=0.02)
    dist = on_gpu.predict_distribution(X, observed=GAPS)
    assert dist.mean.is_cpu and dist.mean.dtype is torch.float64


@pytest.mark.parametrize("frozen", [False, True])
def test_ones_own_model_stays_where_it_is(frozen):
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3))
    on_cpu, on_gpu = (quick(d, model, frozen=frozen).fit(X, Y) for d in ("cpu", "cuda"))
    assert_on_the_gpu_in_float32(on_gpu)
    assert model[0].weight.is_cpu
    want = on_cpu.log_likelihood(X, Y).mean()
    assert on_gpu.log_likelihood(X, Y).mean() == pytest.approx(want, abs=0.1)


def test_a_fit_opens_again_with_a_gpu_and_with_none(tmp_path):
    fitted = quick("cuda").fit(X, Y).calibrate(X, Y)
    want = fitted.log_likelihood(X, Y)
    fitted.save(tmp_path / "fit.safetensors")
    (tmp_path / "fit.pkl").write_bytes(pickle.dumps(fitted))
    loaded = SpatialVarianceRegressor.load(tmp_path / "fit.safetensors", device="cuda")
    for again in (fitted, loaded, pickle.loads((tmp_path / "fit.pkl").read_bytes())):
        assert_on_the_gpu_in_float32(again)
        np.testing.assert_allclose(again.log_likelihood(X, Y), want, atol=1e-4)
    np.savez(tmp_path / "rows.npz", X, Y, want)
    command = [sys.executable, "-c", WITH_NO_GPU, tmp_path]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=hidden)
    assert result.returncode == 0, result.stderr
