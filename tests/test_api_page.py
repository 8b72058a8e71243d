"""The reference pages name the whole API, and their examples run."""

import re
from pathlib import Path

import torch

import spatialvar_cuda as sv

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {
    name: (DOCS / f"{name}.md").read_text(encoding="utf-8")
    for name in ("api", "distributions", "fitting")
}


def run(page):
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), scope)
    return scope


def test_every_public_name_is_documented():
    kinds = (sv.Gaussian.__base__, sv.Gaussian, sv.StudentT, sv.Mixture, sv.SpatialVariance)
    members = [name for kind in kinds for name in vars(kind) if name[0] != "_"]
    text = "".join(PAGES.values())
    inherited = {"arg_constraints", "support", "has_rsample", "extra_repr", "forward"}
    names = {*sv.__all__, *members} - inherited
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", text)]


def test_the_examples_run(capsys):
    scope = run("api")
    sv.register_rule(scope["Cube"], None)
    assert all(scope[name].isfinite().all() for name in ("loss", "spread", "nll", "error"))
    assert scope["terms"].hessian_gram.any()
    assert "strategy" in capsys.readouterr().out


def test_the_examples_of_the_distributions_run():
    scope = run("distributions")
    assert scope["filled"].known[:, :2].all() and (scope["lower"] < scope["upper"]).all()
    torch.testing.assert_close(scope["for_a_filter"].mean, scope["mean"] + 0.3)


def test_the_example_of_fit_covers_new_rows():
    assert 0.85 < run("fitting")["inside"] < 0.95
