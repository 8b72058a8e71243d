"""Compiles the CUDA C++ kernels with no GPU, and prints what the compiler made of each.

    python tests/native/cuda_report.py [--json] [--archs 80 89 90] [FILE.cu ...]

Loads are counted in the machine code, as {bytes: instructions}. Any warning is an error.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from compiler_report import cuobjdump, load_widths, show

CSRC = Path(__file__).parents[2] / "csrc"
USAGE = re.compile(
    r"Compiling entry function '(\w+)' for 'sm_(\d+)'.*?"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


def short_name(symbol):
    name = subprocess.check_output(["c++filt", symbol], text=True)
    lanes, body = re.search(r"team_kernel<(\d+), (.*?) ?>\(", name).groups()
    return re.sub(r"\w+::| ", "", body) + f" x{lanes}"


def compile_file(source, archs):
    codes = ",".join(f"sm_{arch}" for arch in archs)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *("nvcc", "-std=c++17", "-O3", "--expt-relaxed-constexpr", "-Werror=all-warnings"),
            *(f"-gencode=arch=compute_{min(archs)},code=[{codes}]", "-Xptxas=-v"),
            *(f"-I{CSRC}", "-c", source.resolve(), "-o", "out"),
        ]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(result.stderr)
        code = cuobjdump("--dump-sass", Path(folder, "out"))
    listings = {}
    for arch, functions in re.findall(r"code for sm_(\d+)(.*?)(?=code for|\Z)", code, re.DOTALL):
        for listing in functions.split("Function : ")[1:]:
            listings[listing.split()[0], arch] = listing
    for symbol, arch, stack, spilled, registers in USAGE.findall(result.stderr):
        yield {
            "kernel": short_name(symbol),
            "arch": int(arch),
            "registers": int(registers),
            "spilled_bytes": int(spilled),
            "stack_bytes": int(stack),
            "global_loads": load_widths(listings[symbol, arch], "LDG"),
            "shared_loads": load_widths(listings[symbol, arch], "LDS"),
            "matrix": " ".join(sorted(set(re.findall(r"[HD]MMA[\w.]*", listings[symbol, arch])))),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path, nargs="*", default=sorted(CSRC.rglob("*.cu")))
    parser.add_argument("--archs", type=int, nargs="+", default=[80, 89, 90])
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    args = parser.parse_args()
    show([row for source in args.sources for row in compile_file(source, args.archs)], args.json)


if __name__ == "__main__":
    main()
