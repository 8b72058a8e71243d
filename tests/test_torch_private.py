"""Private parts of torch are used in one file, which gets by without the optional ones."""

import ast
import types
from pathlib import Path

import torch
from taylor_blocks import mlp
from torch.testing import assert_close

import spatialvar_cuda as sv
from spatialvar_cuda._common import torch_private

PACKAGE = Path(sv.__file__).parent
# Hooks that torch documents for subclasses, and a named tuple's methods.
PUBLIC = {"_apply", "_version", "_replace", "_asdict", "_fields", "_make"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in PUBLIC


def private_uses(source):
    classes = torch.Tensor, torch.ops.aten.add.Tensor, torch.nn.Module()
    members = {name for owner in classes for name in dir(owner)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node).partition("(")[0]]
            if is_private(node.attr) and node.attr in members and ast.unparse(node.value) != "self":
                yield node.attr
        else:
            continue
        for path in paths:
            parts = path.split(".")
            # The recorder names ATen's ops, some of which begin with an underscore.
            is_torch = parts[0] in ("torch", "nn", "F") and parts[1:2] != ["ops"]
            if is_torch and any(map(is_private, parts)):
                yield path


def test_private_calls_stand_in_one_file():
    found = {
        path.name: uses
        for path in PACKAGE.rglob("*.py")
        if (uses := set(private_uses(path.read_text(encoding="utf-8"))))
    }
    assert found.pop("torch_private.py") and not found


def test_a_step_is_the_same_where_torch_has_dropped_the_optional_calls(monkeypatch):
    def step():
        torch.manual_seed(0)
        layer = sv.SpatialVariance(mlp(3, 2), 3, 2)
        loss = -layer(torch.randn(4, 3).double()).log_prob(torch.randn(4, 2).double()).mean()
        return loss, *torch.autograd.grad(loss, list(layer.parameters()))

    want = step()
    monkeypatch.setattr(torch_private, "_C", types.SimpleNamespace())
    assert_close(step(), want)
