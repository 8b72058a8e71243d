"""``spatialvar demo`` and ``spatialvar reproduce heldout``, as a user runs them."""

import json

import numpy as np
import pytest
from matplotlib.image import imread

from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.experiments.data import uci
from spatialvar_cuda.experiments.heldout import peer
from spatialvar_cuda.experiments.heldout.splits import MAX_ROWS, Split, split_table


def heldout(options, out):
    return main(["reproduce", "heldout", *options.split(), "--epochs", "1", "--out", str(out)])


def test_the_demo_prints_three_methods_and_draws_them(tmp_path, capsys):
    picture = tmp_path / "new folder" / "demo.png"
    assert main(["demo", "--rows", "600", "--epochs", "50", "--out", str(picture)]) == 0
    printed = capsys.readouterr()
    rows = [line.split() for line in printed.out.splitlines() if line.endswith("%")]
    nll = {name: float(score) for name, score, *_ in rows}
    assert nll["spatial"] < nll["cholesky"] < nll["constant"]
    assert "100%" in printed.err
    colours = np.unique((255 * imread(picture)).round().astype(int) @ [2**16, 2**8, 1, 0])
    assert {0xD55E00, 0x009E73, 0x0072B2} <= set(colours)


def test_the_demo_refuses_another_format_before_training(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "demo.txt")]) == 1
    printed = capsys.readouterr()
    assert "must name a .png file" in printed.err
    assert printed.out == ""


def test_the_cap_cuts_training_rows_only_and_no_row_is_on_both_sides():
    table = uci.Table("count", tuple("abcd"), np.arange(20_000.0).reshape(5000, 4))
    capped, whole = split_table(table, 0), split_table(table, 0, capped=False)
    assert (len(capped.x), len(whole.x), len(whole.x_test)) == (MAX_ROWS, 4000, 1000)
    np.testing.assert_array_equal(capped.y_test, whole.y_test)
    assert not np.isin(whole.x_test, whole.x).any()


def test_the_study_reports_and_resumes(data_dir, tmp_path, capsys, monkeypatch):
    assert heldout("--sets concrete --seeds 10 --no-ngboost", tmp_path) == 0
    (path,) = tmp_path.glob("*/trials/concrete/complete-10.json")
    record, text = json.loads(path.read_text()), capsys.readouterr().out
    assert all(f"{nll:.3f}" in text for nll in record["nll"].values())
    assert len(record["nll"]) == 5
    assert "30% missing" in text
    monkeypatch.delattr("spatialvar_cuda.experiments.heldout.command.compare")
    assert heldout("--sets concrete --seeds 10 --no-ngboost", tmp_path) == 0
    assert capsys.readouterr().out == text


def test_a_crash_of_ngboost_is_recorded_as_one(tmp_path):
    pytest.importorskip("ngboost")
    x = np.random.default_rng(0).normal(size=(40, 1))
    singular = Split(x, x * [1, 0], x, x * [1, 0])
    assert "LinAlgError" in str(peer.cached_prediction(tmp_path / "a", singular, 0))
