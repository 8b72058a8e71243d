"""``spatialvar reproduce``, as a user runs it."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.experiments.common import jobs
from spatialvar_cuda.experiments.common.methods import METHODS
from spatialvar_cuda.experiments.common.ranks import Ranks
from spatialvar_cuda.experiments.paper import runner
from spatialvar_cuda.experiments.paper.protocol import PaperSettings, split_rows

SMALL = "--epochs 2 --max-rows 64 --device cpu"
SWEEP = f"multivariate --dimensions 2 --trials 3 --stack 2 --methods nll spatial {SMALL}"

# Dies with no chance to clean up, just before a second trial's file would get its name.
KILLED = """
import os, pathlib, signal, sys
from spatialvar_cuda.experiments.cli import main
replace = pathlib.Path.replace
def die(self, target):
    if target.name == "spatial-1.json":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
pathlib.Path.replace = die
main(sys.argv[1:])
"""


def words(command, out):
    return ["reproduce", *command.split(), "--out", str(out)]


def reproduce(command, out):
    assert main(words(command, out)) == 0
    (folder,) = out.glob("*/results.json")
    return folder.parent


def records(folder):
    found = json.loads((folder / "results.json").read_text())["records"]
    return [{k: v for k, v in record.items() if k != "cpu_seconds"} for record in found]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return reproduce(SWEEP, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("spatialvar_cuda.experiments.paper.figures._save", lambda *arguments: None)


@pytest.fixture
def wine(tmp_path):
    """Writes a made-up table in the layout of red_wine, and gives the command that reads it."""

    def write(seed=0):
        values = np.random.default_rng(seed).normal(size=(1599, 12))
        header = ";".join("abcdefghijkl")
        np.savetxt(tmp_path / "winequality-red.csv", values, "%.3f", ";", header=header)
        return f"uci --sets red_wine --data {tmp_path} --trials 1 {SMALL}"

    return write


def test_a_run_leaves_settings_seeds_versions_scores_and_a_plot(unbroken):
    results = json.loads((unbroken / "results.json").read_text())
    assert (results["format_version"], results["settings"]["epochs"]) == (1, 2)
    spatial = [record for record in results["records"] if record["method"] == "spatial"]
    assert [record["seed"] for record in spatial] == [0, 1, 2]
    assert spatial[0]["environment"]["torch"] == torch.__version__
    with (unbroken / "scores.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == 9
    for line in lines:  # only the truth is at no distance from the truth
        assert (float(line["kl"]) < 1e-9) == (line["method"] == "truth")
        assert (float(line["covariance_error"]) == 0) == (line["method"] == "truth")
    mean = np.mean([record["scores"]["train"]["cmae"] for record in spatial])
    assert f" {mean:.2f} |" in (unbroken / "report.md").read_text()
    assert "-0.00" not in (unbroken / "report.md").read_text()
    assert (unbroken / "multivariate.png").read_bytes().startswith(b"\x89PNG")


def test_a_killed_run_resumes_to_the_same_result(unbroken, tmp_path, monkeypatch, no_plots):
    killed = subprocess.run([sys.executable, "-c", KILLED, *words(SWEEP, tmp_path)])
    assert killed.returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("*/trials/2/*.json"))) == 4
    trained, run_trials = [], runner.run_trials
    monkeypatch.setattr(runner, "run_trials", lambda *a: trained.append(a[0]) or run_trials(*a))
    assert records(reproduce(SWEEP, tmp_path)) == records(unbroken)
    assert "nll" not in trained


def test_two_ranks_equal_one(unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 \
        --master-port {port} -m spatialvar_cuda.experiments.cli"
    subprocess.run(
        [sys.executable, *torchrun.split(), *words(SWEEP, tmp_path)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
        timeout=600,
    )
    assert records(tmp_path / unbroken.name) == records(unbroken)


def test_ranks_share_the_jobs_by_cost():
    work = [jobs.WorkItem({}, cost, list) for cost in (1, 5, 2, 2)]
    assert [[job.cost for job in share] for share in jobs._shares(work, 2)] == [[5], [1, 2, 2]]


def test_ranks_with_other_options_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Ranks, "gather", lambda ranks, plan: [plan, ({"epochs": 3}, plan[1])])
    assert main(words(SWEEP, tmp_path)) == 1
    assert "Rank 1 has other options" in capsys.readouterr().err


def test_methods_run_apart_equal_methods_run_together(unbroken, tmp_path, no_plots):
    reproduce(f"{SWEEP} --methods spatial", tmp_path)
    assert records(reproduce(f"{SWEEP} --methods nll", tmp_path)) == records(unbroken)


def test_other_settings_get_their_own_folder(tmp_path, no_plots):
    first = reproduce(f"{SWEEP} --methods mse", tmp_path)
    before = {path: path.read_bytes() for path in first.rglob("*.*")}
    for change in ("--epochs 1", "--seed 1", "--lr 0.1", "--held-out"):
        assert main(words(f"{SWEEP} --methods mse {change}", tmp_path)) == 0
    assert len(list(tmp_path.iterdir())) == 5
    assert {path: path.read_bytes() for path in first.rglob("*.*")} == before


def test_other_data_is_not_mixed_in(wine, tmp_path, capsys, no_plots):
    reproduce(f"{wine(0)} --methods mse", tmp_path)
    assert main(words(f"{wine(1)} --methods nll", tmp_path)) == 1
    assert "came from other data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "Delete it"),
        ('{"format_version": 2}', "version 2"),
        ('{"format_version": 1}', "no 'c"),
    ],
)
def test_a_damaged_trial_is_named(content, cause, tmp_path, capsys, no_plots):
    path = reproduce(f"{SWEEP} --methods mse", tmp_path) / "trials/2/mse-0.json"
    path.write_text(content)
    assert main(words(SWEEP, tmp_path)) == 1
    message = capsys.readouterr().err
    assert cause in message and str(path) in message


def test_divergence_is_reported_and_the_run_goes_on(tmp_path):
    folder = reproduce(f"{SWEEP} --lr 1e30", tmp_path)
    assert all(bool(r["diverged"]) == (r["method"] != "truth") for r in records(folder))
    report = (folder / "report.md").read_text()
    assert " diverged |" in report and "Spatial Variance, trial 2: the loss was not" in report


def test_uci_shows_the_published_figure_beside_ours(wine, tmp_path, capsys):
    folder = reproduce(f"{wine()} --methods faithful", tmp_path)
    (record,) = records(folder)
    assert f"{record['scores']['train']['cmae']:.2f} (5.74)" in capsys.readouterr().out
    assert len(record["inputs"]) == 3 and (folder / "uci.png").exists()


def test_univariate_draws_every_method(tmp_path):
    folder = reproduce(f"univariate --sets growing {SMALL}", tmp_path)
    curves = {record["method"]: record["curve"] for record in records(folder)}
    assert set(curves) == {*METHODS, "truth"}
    assert curves["truth"]["deviation"] == [abs(x) for x in curves["truth"]["x"]]
    assert (folder / "univariate.png").exists()


def test_a_held_out_run_scores_both_parts_and_adds_the_estimators(tmp_path):
    command = "multivariate --dimensions 2 --trials 1 --epochs 1 --max-rows 200 --held-out"
    folder = reproduce(f"{command} --device cpu", tmp_path)
    scores = {record["method"]: record["scores"] for record in records(folder)}
    assert set(scores) == {*METHODS, "constant", "wasserstein", "estimator", "truth"}
    assert all(parts["train"] != parts["held_out"] for parts in scores.values())
    for method in ("constant", "wasserstein", "estimator"):  # fitted, unlike one epoch of NLL
        assert scores[method]["held_out"]["kl"] < min(1, scores["nll"]["held_out"]["kl"])
    assert "CMAE by dimension, held-out rows" in (folder / "report.md").read_text()


def test_held_out_rows_are_never_trained_on():
    x = np.arange(200.0)[:, None]
    rows = split_rows(x, -x, 0, PaperSettings(1, 1, 0.1, held_out=True, max_rows=100))
    train, held_out = (set(rows[part][0].flatten().tolist()) for part in ("train", "held_out"))
    assert (len(train), len(held_out), train & held_out) == (80, 20, set())
    assert all(torch.equal(x, -y) for x, y in rows.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--methods constant", "needs --held-out"),
        ("--device tpu", "--device must be cpu or a CUDA device"),
        ("--dimensions 200", "at most 64"),
        ("--epochs 0", "must be at least 1"),
        ("--lr nan", "must be a positive number"),
        ("--methods tic", "invalid choice"),
    ],
)
def test_a_bad_option_is_named_before_any_work(options, cause, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(words(f"{SWEEP} {options}", tmp_path)))
    assert stop.value.code and cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_job_on_a_gpu_replays_its_cuda_graph(tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    job = "multivariate --dimensions 2 --trials 2 --methods spatial --epochs 4 --max-rows 64"

    def losses(name, more):
        results = reproduce(f"{job} --device cuda {more}", tmp_path / name) / "results.json"
        found = json.loads(results.read_text())["records"]
        return np.array([record["losses"] for record in found if record["method"] == "spatial"])

    eager = losses("eager", "--no-cuda-graph")
    assert eager.shape == (2, 4) and not replays
    np.testing.assert_allclose(losses("graph", ""), eager, rtol=1e-2)
    assert replays
