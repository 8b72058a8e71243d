"""What can be learnt about the GPU kernels with no GPU: from compilers, and from real threads."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sanitizers import barriers, sanitized

from spatialvar_cuda.kernels import _tiles, _triton_launch
from spatialvar_cuda.kernels._check import all_checks

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
HERE = Path(__file__).parent
DRIVERS = sorted(path.name for path in HERE.glob("*_race.cpp"))
TILES = {tile for table in vars(_tiles).values() if isinstance(table, tuple) for tile in table}
SHARED_BYTES = 99 * 1024  # sm_86 and sm_89 give a block this much, sm_80 and sm_90 more
SPILLED_BYTES = 64  # ptxas may park a few words to fit one more block; more is a tile too large


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def report(script, *arguments):
    pytest.importorskip("triton")
    command = sys.executable, Path(__file__).with_name(script), "--json", *arguments
    result = run(*command, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("arch", [80, 90])
def test_every_triton_tile_compiles_within_the_limits(arch):
    rows = report("triton_report.py", f"--archs={arch}")
    assert {tuple(row["tile"]) for row in rows} == TILES
    for row in rows:
        assert row["shared_bytes"] <= SHARED_BYTES, row
        assert row["spilled_bytes"] <= SPILLED_BYTES, row
        assert "16" in row["global_loads"], row
        if row["kernel"].startswith("contraction"):
            assert row["matrix"], row
        else:  # only the contraction asks for TF32, and it splits each value in two
            assert "tf32" not in row["matrix"], row


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize(
    "source", sorted(str(path.relative_to(CSRC)) for path in CSRC.rglob("*.cu"))
)
def test_cuda_compiles_with_no_warning_and_no_spill(source):
    rows = report("cuda_report.py", CSRC / source)
    assert {row["arch"] for row in rows} == {80, 89, 90}
    for row in rows:
        assert row["spilled_bytes"] == 0, row
        # CUDA's sine and cosine reduce a huge argument in a small array.
        has_sines = row["kernel"].startswith("Resident") or "false" in row["kernel"]
        assert row["stack_bytes"] <= (40 if "fused" in source and has_sines else 0), row
        if "fused" in source and (row["kernel"].startswith("Resident") or "true" in row["kernel"]):
            assert "16" in row["shared_loads"] and row["matrix"], row
        if row["kernel"].startswith("Contraction"):
            assert set(row["shared_loads"]) == {"16"}, row
        if "Packet" in row["kernel"]:
            assert "16" in row["global_loads"], row


def test_the_doctor_runs_every_triton_tile(monkeypatch):
    pytest.importorskip("triton")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    seen = set()

    def note_tile(kernel, grid, device, args, options):
        keys = "ROWS", "STEP", "num_warps", "num_stages", "maxnreg"
        seen.add(tuple(options[key] for key in keys))

    monkeypatch.setattr(_triton_launch, "_start", note_tile)
    for dtype in (torch.float32, torch.float64):
        for check in all_checks(device, dtype):
            if "triton" in check.backends:
                check.run("triton")
    assert seen == TILES


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
@pytest.mark.parametrize("driver", DRIVERS)
def test_cuda_bodies_are_right_on_real_threads(driver, sanitizer):
    result = sanitized(driver, sanitizer)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("driver", "drop"),
    [(driver, "all") for driver in DRIVERS]
    + [("taylor_race.cpp", site) for site in barriers("gram/gram.h", "contraction/contraction.h")],
)
def test_a_removed_barrier_is_caught(driver, drop):
    result = sanitized(driver, "thread", drop)
    assert result.returncode != 0 and "ThreadSanitizer: data race" in result.stderr
