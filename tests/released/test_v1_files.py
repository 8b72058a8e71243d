"""Files that release 0.1.0 wrote still open, and give what they gave then.

If one of these fails, so does a user's file. Mend the reader, and leave ``v1/`` as it is.
"""

import json
import pickle
import shutil
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
import v1_cases as cases
from v1_cases import V1

import spatialvar_cuda as sv
from spatialvar_cuda.estimator import SpatialVarianceRegressor
from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.pose import PoseModel

INPUTS, EXPECTED = dict(np.load(V1 / "inputs.npz")), dict(np.load(V1 / "expected.npz"))
FINISHED = json.loads((V1 / "finished_runs.json").read_text())
X, Y = (torch.from_numpy(INPUTS[name]).float() for name in ("x", "y"))

# Relative errors allowed to a prediction in float32, and to the end of a few training steps.
PREDICTED, TRAINED = 1e-4, 2e-3


def stored(pattern):
    """The files that have results, so that a lost file fails and is not passed over."""
    files = sorted({key.partition(":")[0] for key in EXPECTED})
    return [file for file in files if (V1 / file).match(pattern)]


def check(file, result, tolerance=PREDICTED):
    """``result`` has all that was stored for ``file``, and agrees with it."""
    expected = {key.partition(":")[2]: EXPECTED[key] for key in EXPECTED if key.startswith(file)}
    assert set(result) == set(expected)
    for name, want in expected.items():
        got = result[name]
        got = np.asarray(got.detach() if isinstance(got, torch.Tensor) else got)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        got, want = got.astype(float), want.astype(float)
        if name == "covariance":  # Each entry against the deviations of its own two targets.
            deviation = np.sqrt(want.diagonal(axis1=-2, axis2=-1))
            scale = deviation[..., :, None] * deviation[..., None, :]
        else:
            scale = np.abs(want) + np.median(np.abs(want))
        assert (np.abs(got - want) <= tolerance * scale).all(), f"{name}: {got} is not {want}"


def unpickle(file):
    return torch.load(V1 / file, weights_only=False)


@pytest.mark.parametrize("file", stored("estimators/*.safetensors"))
def test_estimator_file(file):
    name = (V1 / file).stem
    own = {"own_model": cases.network(), "frozen": cases.network(), "function": cases.formula}
    fitted = SpatialVarianceRegressor.load(V1 / file, model=own.get(name))
    check(file, cases.describe_estimator(fitted, INPUTS, name))
    assert (fitted.hidden, fitted.max_epochs, fitted.learning_rate) == ((6, 5), 100, 3e-2)
    assert fitted.frozen == (name in ("frozen", "function"))


def test_estimator_file_keeps_its_column_names():
    fitted = SpatialVarianceRegressor.load(V1 / "estimators/columns.safetensors")
    assert list(fitted.feature_names_in_) == cases.FEATURES
    assert fitted.target_names_ == cases.TARGETS


@pytest.mark.parametrize("file", stored("estimators/*.pkl"))
def test_pickled_estimator(file, tmp_path):
    name, fitted = (V1 / file).stem, joblib.load(V1 / file)
    check(file, cases.describe_estimator(fitted, INPUTS, name))
    # These read every setting, so they fail on one that was added with no value for old pickles.
    assert fitted.get_params()["max_epochs"] == 100
    fitted.save(tmp_path / "again.safetensors")
    again = SpatialVarianceRegressor.load(tmp_path / "again.safetensors", model=fitted.model)
    check(file, cases.describe_estimator(again, INPUTS, name))


@pytest.mark.parametrize("file", stored("layers/*.pt"))
def test_pickled_layer(file):
    layer = unpickle(file)
    check(file, cases.describe_layer(layer, INPUTS))
    check(file, cases.describe_layer(pickle.loads(pickle.dumps(layer)), INPUTS))
    fresh = cases.layers()[(V1 / file).stem].eval()
    fresh.load_state_dict(layer.state_dict())
    check(file, cases.describe_layer(fresh, INPUTS))


@pytest.mark.parametrize("file", sorted(set(stored("layers/*.pt")) - {"layers/propagation.pt"}))
def test_pickled_layer_starts_again_as_a_new_one_does(file):
    """``initialize`` reads settings that a prediction does not, such as ``floor``."""
    old, new = unpickle(file), cases.layers()[(V1 / file).stem].eval()
    new.load_state_dict(old.state_dict())
    got, want = (cases.describe(layer.initialize(X, Y).train()(X), Y) for layer in (old, new))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("file", stored("state_dicts/*.pt"))
def test_state_dict(file):
    layer = cases.layers()[(V1 / file).stem].eval()
    layer.load_state_dict(torch.load(V1 / file, weights_only=True))
    check(file, cases.describe_layer(layer, INPUTS))


@pytest.mark.parametrize("file", stored("gaussians/*.pt"))
def test_pickled_gaussian(file):
    dist = unpickle(file)
    assert isinstance(dist, sv.Gaussian)
    check(file, cases.describe(dist, Y))
    assert dist[:2].sample((3,)).shape == (3, 2, 4)


def test_pickled_expansion():
    expansion = unpickle("expansion.pt")
    assert isinstance(expansion, sv.Expansion)
    result = cases.describe(unpickle("layers/default.pt")(expansion[2:]), Y[2:])
    fields = ("point", "jacobian_gram", "hessian_gram")
    check("expansion.pt", result | {field: getattr(expansion, field) for field in fields})


def test_pickled_calibration():
    region = unpickle("conformal.pt").region(unpickle("gaussians/terms.pt"), level=0.8)
    check("conformal.pt", cases.describe_region(region, Y))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported the program")
def test_exported_program(tmp_path):
    """In a new process, since importing the package must be enough. It was traced on 5 rows."""
    script = """
import sys, torch, spatialvar_cuda
x, y = torch.load(sys.argv[2])
dist = torch.export.load(sys.argv[1]).module()(x)
assert isinstance(dist, spatialvar_cuda.Gaussian)
torch.save((dist.mean, dist.covariance_float64, dist.log_prob(y)), sys.argv[2])
"""
    exchange = tmp_path / "exchange.pt"
    torch.save((X, Y), exchange)
    subprocess.run([sys.executable, "-c", script, V1 / "exported.pt2", exchange], check=True)
    mean, covariance, log_prob = torch.load(exchange)
    check("exported.pt2", {"mean": mean, "covariance": covariance, "log_prob": log_prob})


def test_learner_resumes():
    state = torch.load(V1 / "learner.pt", weights_only=True)
    with cases.optimiser_steps() as steps:
        check("learner.pt", cases.resume_learner(state, INPUTS), TRAINED)
    assert len(steps) == 3 * 4  # epochs left, and batches in each


@pytest.mark.parametrize("file", stored("pose/*.pt"))
def test_pose_model(file):
    model = unpickle(file) if file == "pose/pickled.pt" else PoseModel.load(V1 / file)
    check(file, cases.describe_pose(model))


def test_pose_command_reads_a_model(tmp_path, capsys):
    cases.picture(0).save(tmp_path / "photo.png")
    files = [str(V1 / "pose/spatial.pt"), str(tmp_path / "photo.png")]
    options = "--box 20 15 90 150 --fix left_wrist 88 40 --device cpu"
    assert main(["pose", *files, *options.split(), "--picture", str(tmp_path / "pose.png")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["joints"]) == cases.JOINTS
    assert np.shape(printed["covariance"]) == (6, 6)
    want = EXPECTED["pose/spatial.pt:fixed"]
    assert np.ravel(list(printed["joints"].values())) == pytest.approx(want, rel=10 * PREDICTED)
    assert (tmp_path / "pose.png").exists()


def finish_run(name, words, tmp_path):
    """Complete a copy of a stored run. Returns the new records, each beside that of 0.1.0."""
    out = shutil.copytree(V1 / "runs" / name, tmp_path / "out")
    (folder,), before = out.iterdir(), cases.trials(out)
    with cases.optimiser_steps() as steps:
        assert main([*words, "--out", str(out)]) == 0
    assert list(out.iterdir()) == [folder], "the same command chose another folder"
    after, want = cases.trials(out), FINISHED[name]["trials"]
    assert set(after) == {*before, *want}
    assert {key: after[key] for key in before} == before
    # Doing the finished part again would take at least half as many steps more.
    assert len(steps) == pytest.approx(FINISHED[name]["steps"], rel=0.2)
    assert (folder / "report.md").read_text(encoding="utf-8")
    return [(after[key], want[key]) for key in want]


def check_trial(got, want):
    assert got["diverged"] is None
    assert got.get("losses") == pytest.approx(want.get("losses"), rel=TRAINED)
    for part, scores in want["scores"].items():
        for name, score in scores.items():
            assert got["scores"][part][name] == pytest.approx(score, rel=5 * TRAINED), name


def test_pose_run_resumes_from_its_checkpoint(tmp_path):
    words = [*cases.POSE_RUN.split(), "--data", str(cases.write_pose_set(tmp_path / "data"))]
    ((got, want),) = finish_run("pose", words, tmp_path)
    check_trial(got, want)
    (path,) = tmp_path.glob("out/*/models/spatial-0.pt")
    assert list(PoseModel.load(path).skeleton.names) == cases.TORSO


@pytest.mark.parametrize("name", ["multivariate", "univariate"])
def test_run_folder_is_completed(name, tmp_path):
    shared, _, whole = cases.RUNS[name]
    for got, want in finish_run(name, f"{shared} {whole}".split(), tmp_path):
        check_trial(got, want)
    (results,) = tmp_path.glob("out/*/results.json")
    assert len(json.loads(results.read_text())["records"]) == len(cases.trials(tmp_path / "out"))


def test_heldout_folder_is_completed(tmp_path):
    shared, _, whole = cases.RUNS["heldout"]
    ((got, want),) = finish_run("heldout", f"{shared} {whole}".split(), tmp_path)
    for score in ("nll", "cmae"):
        assert set(got[score]) == set(want[score])
        assert np.isfinite(list(got[score].values())).all()
