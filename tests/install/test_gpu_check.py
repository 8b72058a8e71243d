"""The GPU check keeps what it found when a step fails or overruns, and names only what exists."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "bench" / "gpu_check.py")
gpu_check = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(gpu_check)
Stage, Step = gpu_check.Stage, gpu_check.Step


def python(name, code):
    return Step(name, [sys.executable, "-S", "-c", code])


def outcomes(folder, *stages):
    passed = gpu_check.run_stages(stages, 1000, folder, {}, {})
    steps = json.loads((folder / "summary.json").read_text())["steps"]
    return passed, {name: step["outcome"] for name, step in steps.items()}


def test_every_outcome_is_recorded_and_later_steps_still_run(tmp_path):
    faulty = [python("wrong", "raise SystemExit('mismatch')"), Step("absent", ["no-such-tool"])]
    assert outcomes(
        tmp_path,
        Stage(0.001, [python("slow", "import time; time.sleep(600)")]),
        Stage(0.001, [python("late", "")]),
        Stage(0.5, faulty),
        Stage(1, [python("sound", "")]),
    ) == (
        False,
        {
            "slow": "cut short",
            "late": "not run: out of time",
            "wrong": "failed with status 1",
            "absent": "not run: no-such-tool was not found",
            "sound": "passed",
        },
    )
    assert "mismatch" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("status", [0, 1])
def test_only_a_good_build_is_checked(status, tmp_path):
    build = python("build", f"raise SystemExit({status})")
    passed, steps = outcomes(tmp_path, Stage(0.5, [build]), Stage(1, [python("next", "")]))
    assert passed == ("next" in steps) == (status == 0)


def test_the_plan_names_tests_that_exist(tmp_path):
    steps = [step for stage in gpu_check.plan(tmp_path, "90", False) for step in stage.steps]
    named = [word for step in steps for word in step.command if re.match("tests/|bench/", word)]
    assert named
    for path, _, test in (word.partition("::") for word in named):
        assert (ROOT / path).exists(), path
        assert not test or f"def {test}(" in (ROOT / path).read_text(), test


def test_the_sanitizers_watch_every_kernel():
    sources = ROOT.glob("spatialvar_cuda/kernels/*/triton_kernels.py")
    triton = "".join(source.read_text() for source in sources)
    kernels = re.findall(r"@triton.jit.*\ndef ([a-z]\w+)", triton)
    for source in (ROOT / "csrc").rglob("*.cu*"):
        kernels += re.findall(r"(\w+)\(.*\) \{", source.read_text().partition("__global__")[2])[:1]
    assert sorted(kernels) == sorted(gpu_check.KERNELS.split("|"))


@pytest.mark.parametrize("native", ["", ": unavailable, because they do not load (old driver)"])
def test_a_doctor_that_left_out_a_gpu_backend_does_not_pass(native, tmp_path):
    steps = [step for stage in gpu_check.plan(tmp_path, "90", False) for step in stage.steps]
    report = (
        f"native kernels on cpu\nnative kernels on cuda:0 (NVIDIA H100){native}\n"
        "triton kernels on cuda:0 (NVIDIA H100)\nAll 9 checks passed."
    )
    command = python("", f"print({report!r})").command
    doctors = [step._replace(command=command) for step in steps if "doctor" in step.command]
    _, found = outcomes(tmp_path, Stage(1, doctors))
    want = "failed: not every kernel ran" if native else "passed"
    assert found == dict.fromkeys(["doctor", "memcheck", "racecheck", "synccheck"], want)
