"""``spatialvar reproduce pose`` on a toy set."""

import json
import math
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pose_two_ranks
import pytest
import torch

from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.experiments.common.methods import METHODS
from spatialvar_cuda.experiments.common.ranks import Ranks
from spatialvar_cuda.experiments.pose import data, scores
from spatialvar_cuda.experiments.pose.training import method_loss
from spatialvar_cuda.pose import (
    LSP_SKELETON,
    Crops,
    HourglassConfig,
    PoseModel,
    heatmap_loss,
    read_lsp,
)

TINY = "--channels 4 --heatmap-size 4 --batch-size 8 --epochs 2 --trials 1 --device cpu"
WARM = "--preset cpu --warmup-epochs 2"
CPU = torch.device("cpu")

# Dies without any clean-up as its fourth step begins, in the middle of the second epoch.
KILLED = """
import itertools, os, signal, sys
from spatialvar_cuda.experiments import cli
from spatialvar_cuda.experiments.pose import training
steps, loss = itertools.count(1), training.method_loss
def doomed(method, *rest):
    if method == "spatial" and next(steps) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return loss(method, *rest)
training.method_loss = doomed
cli.main(sys.argv[1:])
"""


def options(toy_data, out, more):
    return [*TINY.split(), "--data", str(toy_data), "--out", str(out), *more.split()]


def reproduce(toy_data, out, more):
    return main(["reproduce", "pose", *options(toy_data, out, more)])


def records(out):
    (path,) = out.glob("*/results.json")
    return {record["method"]: record for record in json.loads(path.read_text())["records"]}


def weights(out, method):
    (path,) = out.glob(f"*/models/{method}-0.pt")
    return PoseModel.load(path).state_dict()


@pytest.fixture(scope="module")
def finished(toy_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert reproduce(toy_data, out, WARM) == 0
    return out


def test_all_methods_are_trained_scored_and_reported(finished):
    found = records(finished)
    assert set(found) == {*METHODS, "constant", "average_pose"}
    for method, record in found.items():
        assert record["diverged"] is None, method
        for part in ("train", "held_out"):
            by_joint = [record["joints"][name][part]["cmae"] for name in LSP_SKELETON.names]
            assert record["scores"][part]["cmae"] == pytest.approx(np.mean(by_joint))
    for method in ("mse", "diagonal", "beta_nll"):
        held_out = found[method]["scores"]["held_out"]
        assert held_out["cmae"] == pytest.approx(held_out["error"])
    (folder,) = finished.iterdir()
    report = (folder / "report.md").read_text()
    assert all(text in report for text in ("| left_wrist", "(5.64)", "PCK", "not comparable"))
    assert len(list(folder.glob("**/*.png"))) == 1 + len(METHODS)


def test_methods_share_their_start_and_their_batches(finished):
    """Faithful trains its mean exactly as MSE does, so any other difference would show."""
    faithful, mse = weights(finished, "faithful"), weights(finished, "mse")
    torch.testing.assert_close(
        *(run["layer.model.stacks.0.heatmaps.weight"] for run in (faithful, mse))
    )


def test_kill_and_resume_equals_an_unbroken_run(finished, toy_data, tmp_path):
    words = ["reproduce", "pose", *options(toy_data, tmp_path, f"{WARM} --methods spatial")]
    killed = subprocess.run([sys.executable, "-c", KILLED, *words], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (checkpoint,) = tmp_path.glob("*/checkpoints/spatial-0.pt")
    assert len(torch.load(checkpoint)["learner"]["record"]["losses"]) == 1
    assert main([*words, "--workers", "1"]) == 0
    torch.testing.assert_close(
        weights(tmp_path, "spatial"), weights(finished, "spatial"), rtol=0, atol=0
    )
    for field in ("scores", "joints", "losses"):
        assert records(tmp_path)["spatial"][field] == records(finished)["spatial"][field]


@pytest.fixture
def one_thread(monkeypatch):
    """Here and in child processes, so that both add up their sums in the same order."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_two_ranks_average_the_shards_gradients_and_finish_a_run(toy_data, tmp_path, one_thread):
    out = tmp_path / "out"
    words = options(toy_data, out, "--preset paper --sets lsp --held-out --methods spatial")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    script = [pose_two_ranks.__file__, str(tmp_path / "gradients.pt"), *words]
    done = subprocess.run(
        [sys.executable, *torchrun.split(), "--", *script], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    class Alone(Ranks):
        def replicate(self, module):
            return module

    _, batches, shards = zip(
        *(pose_two_ranks.first_step(words, Alone(CPU, rank, 2)) for rank in range(2)), strict=True
    )
    whole = pose_two_ranks.first_step(words, Ranks(CPU))[1]
    assert torch.equal(torch.cat([crops for crops, _ in batches]), whole[0])
    want = torch.cat([(one + other).flatten() / 2 for one, other in zip(*shards, strict=True)])
    for gradients in torch.load(tmp_path / "gradients.pt"):
        got = torch.cat([gradient.flatten() for gradient in gradients])
        assert (got - want).norm() <= 1e-5 * want.norm()

    # The scores that the ranks gathered are those of the saved model.
    settings = SimpleNamespace(
        max_rows=None, held_out=True, batch_size=8, hourglass=HourglassConfig(heatmap_size=4)
    )
    settings.margin = 1.75
    crops = data.split(read_lsp(toy_data / "pose/lsp"), settings, 0)["held_out"]
    model = PoseModel.load(*out.glob("*/models/spatial-0.pt"))
    alone = scores.evaluate({"held_out": scores.predict(model, crops, 2, Ranks(CPU))}, LSP_SKELETON)
    got = records(out)["spatial"]["scores"]["held_out"]
    assert got == pytest.approx(alone["scores"]["held_out"], rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_losses_are_equation_1_over_the_labelled_joints(method):
    model = PoseModel(HourglassConfig(14, 4, 1, 4, 2), METHODS[method].covariance).double()
    crops, joints = torch.randn(2, 3, 16, 16).double(), 3 * torch.rand(2, 14, 2).double()
    joints[:, 12:] = torch.nan
    dist = model(crops)
    residual = (joints.flatten(1) - dist.mean)[:, :24]
    covariance = dist.covariance_float64[:, :24, :24]
    if method == "beta_nll":
        variance = covariance.diagonal(dim1=1, dim2=2)
        want = (((2 * math.pi * variance).log() + residual**2 / variance) * variance.sqrt()).sum(1)
    else:
        want = (2 * math.pi * covariance).logdet()
        want = want + (residual * torch.linalg.solve(covariance, residual)).sum(1)
        want = want + (method == "faithful") * residual.square().sum(1)
    want = (want + heatmap_loss(dist.extras[0], joints, sigma=1.0)).mean()
    settings = SimpleNamespace(mixed_precision=False, sigma=1.0)
    got = method_loss(method, model, settings, crops, joints)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", ["nll", "spatial"])
def test_mixed_precision_rounds_the_hourglass_alone(method, device):
    model = PoseModel(HourglassConfig(14, 4, 1, 4, 2), METHODS[method].covariance).to(device)
    model.layer.head.start_at_identity()
    batch = torch.randn(4, 3, 16, 16, device=device), 3 * torch.rand(4, 14, 2, device=device)
    full, mixed = (
        method_loss(method, model, SimpleNamespace(mixed_precision=flag, sigma=1.0), *batch)
        for flag in (False, True)
    )
    assert mixed.dtype == torch.float32 and mixed != full
    torch.testing.assert_close(mixed, full, rtol=0.02, atol=0)
    mixed.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_scores_do_not_depend_on_the_crops_size(toy_data):
    people = read_lsp(toy_data / "pose/lsp")
    paper, small = (
        scores.evaluate(scores.average_pose({"train": crops}), LSP_SKELETON)["scores"]["train"]
        for crops in (Crops(people, 64, 1.75), Crops(people, 16, 1.25))
    )
    assert small == pytest.approx(paper, rel=1e-3)
    joints = Crops(people, 64, 1.75).joints()
    assert paper["error"] == pytest.approx(float((joints - joints.mean(0)).norm(dim=-1).mean()))


def test_people_of_one_image_are_held_out_together(toy_data):
    people = read_lsp(toy_data / "pose/lsp")
    people = replace(people, images=2 * people.images[:10])
    settings = SimpleNamespace(
        max_rows=None, held_out=True, batch_size=2, hourglass=HourglassConfig(), margin=1.75
    )
    train, held_out = (crops.people.images for crops in data.split(people, settings, 3).values())
    assert (len(train), len(held_out)) == (16, 4)
    assert not set(train) & set(held_out)


def test_a_diverged_method_is_reported_and_the_run_ends(toy_data, tmp_path, capsys):
    assert reproduce(toy_data, tmp_path, "--warmup-epochs 0 --methods nll --lr 1e30") == 0
    assert records(tmp_path)["nll"]["diverged"]
    assert "diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--sets mpii", "Unpack http://human-pose.mpi-inf.mpg.de/"),
        ("--batch-size 17", "16 people to train on"),
        ("--heatmap-size 12", "power of two"),
        ("--quick", "preset of its own"),
    ],
)
def test_bad_options_are_named(toy_data, tmp_path, capsys, more, message):
    assert reproduce(toy_data, tmp_path, f"{WARM} {more}") == 1
    assert message in capsys.readouterr().err


def test_a_broken_image_stops_the_run_before_training(toy_data, tmp_path, capsys):
    copy = shutil.copytree(toy_data, tmp_path / "data")
    (copy / "pose/lsp/images/im0007.jpg").write_text("not a picture")
    assert reproduce(copy, tmp_path, WARM) == 1
    assert "im0007.jpg" in capsys.readouterr().err
    assert not list(tmp_path.glob("*/checkpoints"))
