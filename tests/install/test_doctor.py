"""``spatialvar doctor`` tells the truth about working kernels and about broken ones."""

import math
import subprocess
import sys

import pytest
import torch

from spatialvar_cuda import doctor
from spatialvar_cuda.experiments.cli import main
from spatialvar_cuda.kernels import _native
from spatialvar_cuda.kernels._check import Check

WITH_CORE_ONLY = """
import sys
extras = "matplotlib pandas safetensors scipy sklearn torchmetrics tqdm triton".split()
sys.modules.update(dict.fromkeys(extras))
import spatialvar_cuda, torch
assert "spatialvar_cuda._C" not in sys.modules and not torch.cuda.is_initialized()
from spatialvar_cuda.experiments.cli import main
sys.exit(main(["doctor"]))
"""


def test_passes_with_only_the_core_dependencies():
    result = subprocess.run([sys.executable, "-c", WITH_CORE_ONLY], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"using {_native.extension().cpu_target}" in result.stdout
    for kernel in ("gaussian backward", "assembly", "contraction", "jet activation", "fused jets"):
        assert kernel in result.stdout
    assert "checks passed" in result.stdout


def wrong(backend):
    return [torch.ones(2), torch.ones(2) + 1e-3 * (backend != "torch")]


def not_a_number(backend):
    return [torch.ones(2), torch.full((2,), 1.0 if backend == "torch" else math.nan)]


def crashes(backend):
    raise RuntimeError("illegal address")


@pytest.mark.parametrize("broken", [wrong, not_a_number, crashes])
def test_names_a_broken_kernel_and_goes_on(broken, monkeypatch, capsys):
    sound = Check("sound", lambda _: [torch.ones(2)], ("native", "triton"))
    monkeypatch.setattr(doctor, "all_checks", lambda *_: [Check("broken, n=2", broken), sound])
    assert main(["doctor"]) == 1
    words = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["broken", "FAILED"] in words and ["sound", "ok"] in words
