"""docs/api.md names the whole API, and its examples run."""

import re
from pathlib import Path

import spatialvar_cuda as sv

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")


def test_every_public_name_is_documented():
    members = [
        name for kind in (sv.Gaussian, sv.SpatialVariance) for name in vars(kind) if name[0] != "_"
    ]
    inherited = {"arg_constraints", "support", "has_rsample", "extra_repr", "forward"}
    names = {*sv.__all__, *members} - inherited
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", PAGE)]


def test_the_examples_run(capsys):
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), scope)
    sv.register_rule(scope["Cube"], None)
    assert all(scope[name].isfinite().all() for name in ("loss", "spread", "nll", "error"))
    assert scope["filled"].known[:, :2].all() and scope["terms"].hessian_gram.any()
    assert "strategy" in capsys.readouterr().out
