"""Programs and commands written from the documentation of release 0.1.0 still run.

``v1/programs/`` has the Python blocks of each of its pages, and its examples, unchanged.
"""

import doctest
import inspect
import pkgutil
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import v1_cases as cases
from scipy.io import savemat
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.calibration import Conformal
from spatialvar_cuda.estimator import SpatialVarianceRegressor, compare
from spatialvar_cuda.experiments.cli import main

PROGRAMS = cases.V1 / "programs"
INPUTS = dict(np.load(cases.V1 / "inputs.npz"))

#: Callables under ``spatialvar_cuda``: how many positional arguments they take, and their keywords.
SIGNATURES = {
    "SpatialVariance": (
        0,
        "model in_features out_features head proxy input_covariance validate_args",
    ),
    "SpatialVariance.initialize": (3, "mask max_rows batch_size"),
    "SpatialVariance.precompute": (2, "input_covariance batch_size"),
    "SpatialVarianceHead": (2, "hidden floor start"),
    "CholeskyHead": (2, "hidden floor"),
    "DiagonalHead": (2, "hidden floor"),
    "PropagationHead": (0, "noise"),
    "Gaussian": (0, "mean covariance extras backend validate_args"),
    "Gaussian.from_terms": (0, "mean k1 jacobian_gram k2 hessian_gram factor"),
    "Gaussian.log_prob": (2, "mask"),
    "Gaussian.mahalanobis": (2, "mask"),
    "Gaussian.conditional_errors": (2, "group_size mask"),
    "Gaussian.condition": (1, "observed mask"),
    "Gaussian.marginal": (1, "indices"),
    "Gaussian.affine": (1, "matrix shift scale"),
    "Gaussian.expand": (1, "batch_shape"),
    "Gaussian.rsample": (2, ""),
    "Gaussian.sample": (2, ""),
    "Gaussian.entropy": (1, ""),
    "gaussian_nll": (0, "mean covariance target mask reduction"),
    "diagonal_nll": (0, "mean variance target mask reduction"),
    "beta_nll": (0, "mean variance target beta mask reduction"),
    "faithful_loss": (0, "mean covariance target mask reduction"),
    "cmae": (0, "mean covariance target group_size mask reduction"),
    "Curvature": (0, "jacobian_gram hessian_gram"),
    "register_rule": (0, "target equivalent"),
    "jacobian_gram": (1, "backend"),
    "hessian_gram": (1, "backend"),
    "spatial_covariance": (2, "k1 k2 k3 backend"),
    "kernels.choose_backend": (4, ""),
    "kernels.Choice": (0, "name reason"),
    "estimator.SpatialVarianceRegressor": (
        0,
        "model frozen covariance hidden learning_rate batch_size max_epochs patience "
        "validation_fraction cache_limit device random_state verbose",
    ),
    "estimator.SpatialVarianceRegressor.score": (1, "X y"),
    "estimator.SpatialVarianceRegressor.log_likelihood": (1, "X y"),
    "estimator.SpatialVarianceRegressor.load": (0, "path model"),
    "estimator.compare": (0, "X y estimator test methods level"),
    "estimator.Verdict": (0, "predictions target"),
    "estimator.Verdict.beats": (3, ""),
    "estimator.Verdict.difference": (3, "score"),
    "calibration.coverage": (2, ""),
    "calibration.smallest_level": (2, ""),
    "calibration.ellipses": (3, ""),
    "plots.plot_ellipses": (1, "pair ax"),
    "plots.plot_correlations": (1, "names ax"),
    "plots.plot_calibration": (2, "ax"),
    "metrics.ConditionalMeanAbsoluteError": (0, "group_size"),
    "training.Learner.state_dict": (1, ""),
    "training.Learner.load_state_dict": (2, ""),
    "pose.PoseModel.save": (2, ""),
    "pose.read_lsp": (1, ""),
    "pose.read_lspet": (1, ""),
    "pose.read_mpii": (2, ""),
    "pose.read_coco": (2, ""),
}

_SHARED = (
    "--quick --trials 2 --epochs 8 --seed 1 --held-out --max-rows 1000 --lr 0.005 --batch-size 32 "
    "--device cpu --threads 1 --out results --methods mse diagonal nll beta_nll faithful spatial"
)
_TABLES = f"{_SHARED} constant wasserstein estimator --stack 1 --no-cuda-graph"
_UCI = (
    "concrete energy red_wine abalone air electrical turbine power white_wine appliances naval "
    "parkinson"
)
COMMANDS = [
    "demo",
    "doctor -v",
    "pose spatial-0.pt photo.jpg --box 20 15 90 150 --picture pose.png --fix left_wrist 88 40",
    f"reproduce univariate {_TABLES} --sets constant growing shrinking",
    f"reproduce multivariate {_TABLES} --dimensions 4 8 12 16 20",
    f"reproduce uci {_TABLES} --data DATA --sets {_UCI}",
    f"reproduce pose {_SHARED} --preset paper --sets lsp lspet mpii --mixed-precision",
    "reproduce pose --preset cpu --data DATA --sets coco --skip-missing --channels 8",
    "reproduce heldout --all-rows",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, **given):
    """The program's variables at its end. ``given`` has those that its page takes for granted."""
    return runpy.run_path(str(PROGRAMS / f"{name}.py"), given, run_name="__main__")


def lacks(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def test_readme():
    result = run("page_readme")
    assert result["dist"].covariance_matrix.shape == (256, 4, 4)
    assert all(parameter.grad.isfinite().all() for parameter in result["model"].parameters())


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_api_page(capsys):
    result = run("page_api")
    sv.register_rule(result["Cube"], None)
    assert all(result[name].isfinite().all() for name in ("loss", "spread", "nll", "error"))
    assert result["filled"].known[:, :2].all() and result["terms"].hessian_gram.any()
    assert "strategy" in capsys.readouterr().out


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_models_page(capsys):
    sv.register_rule(run("page_models")["Swish"], None)
    assert "strategy" in capsys.readouterr().out


def test_kernels_page():
    path = str(PROGRAMS / "page_kernels.txt")
    result = doctest.testfile(path, module_relative=False, globs={"torch": torch}, verbose=False)
    assert (result.attempted, result.failed) == (2, 0)


def test_benchmarks_page():
    """The page shows a benchmark. Here its race compares the results and times nothing."""
    results = []

    def race(name, size, ours, peers, targets):
        results.extend((ours(), peers["bmm"]()))

    run("page_benchmarks", torch=torch, sv=sv, Target=float)["test_jacobian_gram"](race, "cpu")
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_estimator_page():
    x, y = INPUTS["x_train"][:60], INPUTS["y_train"][:60]
    arrays = {"X": x, "y": y, "X_new": INPUTS["x"], "y_with_gaps": INPUTS["y"]}
    arrays |= {"X_unseen": INPUTS["x_unseen"], "y_unseen": INPUTS["y_unseen"]}
    # One name stands for a table in the first block and for a tensor in the others.
    given = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    given |= {name.lower(): value for name, value in given.items()}
    given |= {"x_valid": given["x_unseen"], "y_valid": given["y_unseen"]}
    result = run("page_estimator", layer=cases.learner_layer(), **given)
    assert result["dist"].mean.dtype == torch.float64
    assert result["fitted"].predict(INPUTS["x"]) == pytest.approx(result["dist"].mean.numpy())
    assert result["region"].volume().shape == (8,)
    assert result["learner"].record.diverged is None


def test_pose_page(tmp_path):
    shutil.copyfile(cases.V1 / "pose/spatial.pt", "spatial-0.pt")
    cases.picture(0).save("photo.jpg")
    lsp = tmp_path / "DATA/pose/lsp"
    (lsp / "images").mkdir(parents=True)
    for number in range(2):
        cases.picture(number).save(lsp / "images" / f"im{number + 1:04}.jpg")
    table = np.stack([np.c_[cases.joints(number, 14), np.zeros(14)] for number in range(2)])
    savemat(lsp / "joints.mat", {"joints": table.T})
    result = run("page_pose")
    assert result["fixed"].mean[2:4].tolist() == [88, 40] and (tmp_path / "pose.png").exists()
    assert result["dist"].covariance_matrix.shape == (2, 28, 28)
    assert result["loss"].isfinite().all()


def test_frozen_model_example():
    result = run("example_frozen_model")
    assert result["verdict"].beats("spatial", "cholesky")
    assert 0.86 < result["inside"] < 0.94


def test_missing_sensors_example():
    result = run("example_missing_sensors")
    assert result["errors"].mean() < result["error_alone"] / 3
    assert 0.8 < result["inside"] < 0.97


def test_kalman_filter_example():
    error = run("example_kalman_filter")["error"]
    assert error["spatial"] < 0.9 * error["constant"]


def run_red_wine(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["red_wine.py", str(path)])
    result = run("example_red_wine")
    assert "fused" in str(sv.explain(result["model"], result["x"][:64]))
    return result["nll"]


def test_red_wine_example_is_fused_and_beats_a_constant(data_dir, monkeypatch):
    nll = run_red_wine(data_dir / "uci/red_wine/winequality-red.csv", monkeypatch)
    assert nll["spatial"] < nll["constant"] - 0.2


def test_red_wine_example_is_fused_on_a_generated_table(monkeypatch):
    table = np.random.default_rng(0).normal(size=(80, 12))
    np.savetxt("table.csv", table, delimiter=";", header="names")
    assert all(nll.isfinite() for nll in run_red_wine("table.csv", monkeypatch).values())


def test_demo_runs_and_its_model_is_fused(tmp_path, monkeypatch, capsys):
    """The layers are seen as the demo builds them, so these are the models that it trains."""
    explanations, build = [], sv.SpatialVariance.__init__

    def build_and_explain(layer, model, in_features, *arguments, **keywords):
        build(layer, model, in_features, *arguments, **keywords)
        explanations.append(str(sv.explain(model, torch.randn(64, in_features))))

    monkeypatch.setattr(sv.SpatialVariance, "__init__", build_and_explain)
    assert main(["demo", "--rows", "100", "--epochs", "2"]) == 0
    assert explanations and all("fused" in explanation for explanation in explanations)
    assert "spatial" in capsys.readouterr().out and (tmp_path / "spatialvar_demo.png").exists()


@pytest.mark.parametrize("name", SIGNATURES)
def test_documented_call_binds(name):
    count, keywords = SIGNATURES[name]
    signature = inspect.signature(pkgutil.resolve_name(f"spatialvar_cuda.{name}"))
    signature.bind(*[None] * count, **dict.fromkeys(keywords.split()))


@pytest.mark.parametrize(
    "options",
    [
        {"at": None, "order": 2, "differentiable": False, "memory_limit": 2**30, "probes": None},
        {"input_covariance": torch.ones(3)},
        *({"strategy": name} for name in ("auto", "jets", "sweep", "autodiff")),
        {"strategy": "sketch", "probes": 8},
        *({"backend": name} for name in ("auto", "native", "torch")),
    ],
    ids=str,
)
def test_documented_options_run(options):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)), torch.randn(2, 3)
    jacobian = torch.func.vmap(torch.func.jacrev(model))(x).double()
    got = sv.curvature(model, x, **options).jacobian_gram
    torch.testing.assert_close(got, jacobian @ jacobian.mT, rtol=1e-4, atol=1e-6)
    fields = "strategy backend in_features out_features work memory reasons"
    assert not lacks(sv.explain(model, x, **options), fields)
    assert sv.SpatialVariance(model, 3, 4, **options)(x).mean.shape == (2, 4)


def test_documented_members_exist():
    x, y = (torch.from_numpy(INPUTS[name]).float() for name in ("x_unseen", "y_unseen"))
    layer = cases.learner_layer()
    dist = layer(x)
    assert not lacks(dist, "mean mode variance stddev known extras covariance_matrix scale_tril")
    assert not lacks(dist, "covariance_float64 scale_tril_float64")
    assert not lacks(dist.shares(), "jacobian hessian residual")
    fields = "mean point jacobian_gram hessian_gram extras output_shape"
    assert not lacks(layer.precompute(x), fields)
    region = Conformal(dist, y).region(dist, level=0.9)
    assert not lacks(region, "contains radius volume log_volume bounds")
    assert len(region.ellipses(0, 1)) == 3
    settings = SpatialVarianceRegressor(hidden=(4,), max_epochs=1)
    verdict = compare(x, y, settings, test=(x, y), methods=["spatial"])
    assert not lacks(verdict, "nll cmae coverage predictions estimators best target")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.partition(" -")[0])
def test_documented_command_parses(command, capsys):
    """An unknown flag stops the command before it runs, and must be its only fault."""
    with pytest.raises(SystemExit):
        main([*command.split(), "--unknown"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --unknown\n")


def test_command_runs_as_a_module():
    """This is how ``torchrun`` starts it."""
    words = [sys.executable, "-m", "spatialvar_cuda.experiments.cli", "reproduce", "uci", "--help"]
    assert "--held-out" in subprocess.check_output(words, text=True)
