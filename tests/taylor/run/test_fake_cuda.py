"""The GPU's tests of the engine, the layer, pose and the estimator, on fake CUDA tensors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from gpu_blocks import GPU_BLOCKS

ROOT = Path(__file__).parents[3]
# Each with the least number of tests that must pass there.
FILES = {
    "taylor/run/test_on_gpu.py": len(GPU_BLOCKS) + 20,
    "taylor/capture/test_frontier.py": 9,
    "layer/test_layer_ecosystem.py -k never_waits": 3,
    "layer/test_fit.py": 1,
    "distributions/test_student_and_mixture.py -k never_waits": 2,
    "pose/test_pose_network.py -k on_a_gpu": 2,
    "estimator/test_estimator_on_gpu.py": 8,
}

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.skipif(
        torch.backends.cuda.is_built() or sys.platform != "linux" or not shutil.which("c++"),
        reason="needs a CPU build of torch, Linux and a C++ compiler",
    ),
]


def run(*arguments, folder):
    """The outcome of each test by its name, and pytest's output."""
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "pretend_gpu", "-m", "gpu"]
    command += ["-p", "no:cacheprovider", f"--junitxml={report}", f"--basetemp={folder}/tmp"]
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests/taylor"), *sys.path])}
    result = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, cwd=ROOT, env=os.environ | path
    )
    assert report.exists(), result.stdout + result.stderr
    cases = ElementTree.parse(report).iter("testcase")
    outcomes = {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}
    return outcomes, result.stdout


@pytest.mark.parametrize("selection", FILES)
def test_passes_on_fake_cuda_tensors(selection, tmp_path):
    outcomes, output = run(*f"tests/{selection}".split(), folder=tmp_path)
    assert set(outcomes.values()) <= {"passed", "skipped"}, output
    assert list(outcomes.values()).count("passed") >= FILES[selection], output


FAULTS = """
import pytest, torch

pytestmark = pytest.mark.gpu

def test_a_stray_tensor():
    torch.ones(2, device="cuda") * torch.ones(1)

@pytest.mark.parametrize("wait", [float, lambda x: x.cpu(), lambda x: x[torch.tensor([0])]])
def test_a_wait(wait):
    x = torch.ones(1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    wait(x)
"""


def test_the_fake_device_objects_where_a_real_one_would(tmp_path):
    (tmp_path / "test_faults.py").write_text(FAULTS)
    outcomes, output = run(tmp_path / "test_faults.py", folder=tmp_path)
    assert list(outcomes.values()) == ["failure"] * 4, output
    assert "same device" in output and output.count("E   RuntimeError: called a synchr") == 3
