"""What the reports on the Triton and the CUDA C++ kernels share."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import triton


def cuobjdump(*arguments):
    """Runs Triton's copy of the tool, as small installs of the CUDA toolkit have none."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    result = subprocess.run([tool, *arguments], capture_output=True, text=True, env=environment)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def load_widths(code, instruction):
    """``{bytes: count}`` for the instructions of this name in a listing of machine code."""
    suffixes = re.findall(rf"\b{instruction}((?:\.\w+)*) ", code)
    widths = (16 if ".128" in each else 8 if ".64" in each else 4 for each in suffixes)
    return dict(sorted(Counter(widths).items()))


def show(rows, as_json):
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
        return
    table = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
