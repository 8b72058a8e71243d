"""Builds the drivers that run CUDA bodies on real threads, and runs them under a sanitizer."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def _build(driver, sanitizer):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    program = Path(_FOLDER.name, f"{driver}.{sanitizer}")
    flags = ["-std=c++17", "-O1", "-g1", "-w", "-pthread", "-fno-sanitize-recover=all"]
    command = compiler, *flags, f"-fsanitize={sanitizer}", f"-I{CSRC}", HERE / driver, "-o", program
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # Older sanitizers cannot lay out their memory under the address randomisation of newer kernels.
    fixed = shutil.which("setarch") and not subprocess.run(["setarch", "-R", "true"]).returncode
    return ["setarch", "-R", program] if fixed else [program]


def sanitized(driver, sanitizer, drop=None, given=b""):
    """Run a driver on the input ``given``, without the barrier that ``drop`` names."""
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    options |= {"SV_DROP_SYNC": drop} if drop else {}
    command = _build(driver, sanitizer)
    result = subprocess.run(command, input=given, capture_output=True, env=os.environ | options)
    result.stderr = result.stderr.decode(errors="replace")
    return result


def barriers(*headers):
    for header in headers:
        for number, line in enumerate((CSRC / header).read_text().splitlines(), 1):
            if "team.sync()" in line:
                yield f"{Path(header).name}:{number}"
