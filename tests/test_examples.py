"""The examples run as they stand, and show what they claim to."""

import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_red_wine_beats_a_constant_covariance(data_dir, monkeypatch):
    path = data_dir / "uci" / "red_wine" / "winequality-red.csv"
    monkeypatch.setattr(sys, "argv", ["red_wine.py", str(path)])
    nll = run("red_wine")["nll"]
    assert nll["spatial"] < nll["constant"] - 0.2


def test_frozen_model():
    result = run("frozen_model")
    assert result["verdict"].beats("spatial", "cholesky")
    assert "The two derivative terms add" in str(result["verdict"])
    assert 0.86 < result["inside"] < 0.94


def test_missing_sensors():
    result = run("missing_sensors")
    assert result["errors"].mean() < result["error_alone"] / 3
    assert 0.8 < result["inside"] < 0.97


def test_kalman_filter():
    error = run("kalman_filter")["error"]
    assert error["spatial"] < 0.9 * error["constant"]


def test_quadrotor_has_the_right_size_on_new_flights_and_beats_a_constant(data_dir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["quadrotor.py", str(data_dir / "field" / "quadrotor.npz")])
    result = run("quadrotor")
    constant, own, *others = result["scores"].values()
    assert own[1] > 3
    assert all(nll < constant[0] and 0.6 < size < 1.5 for nll, size in others)
