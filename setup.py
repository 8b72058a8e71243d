"""Builds ``spatialvar_cuda._C`` from csrc/ with ninja. The extension does not link libtorch.

A file's name says how it is compiled:

    *_cpu.cpp    once per instruction set; the best that the CPU runs is chosen at run time
    *.cu         by nvcc, when it is found
    other .cpp   once

A failed build does not fail the install. Its cause is saved beside the package, which then runs
its PyTorch twins and gives that cause in a warning. docs/install.md lists the switches.
"""

import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
REPORT = "_build_report.txt"
TENSOR_CORES = 80  # From this architecture on, the kernels have other source code.
COMMON = ["-std=c++17", "-O3", "-DNDEBUG"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]
# Oldest first, which is also the link order. The linker keeps the first copy of an inline
# function that several objects share, so no object ends up calling newer instructions.
INSTRUCTION_SETS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": [*AVX512, "-mprefer-vector-width=512"]}


class BuildError(Exception):
    """The extension, or its CUDA part, cannot be built here."""


def find_compiler():
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise BuildError(f"no C++ compiler was found (looked for {command[0]!r}; set CXX)")
    return command


def find_nvcc():
    if os.environ.get("SPATIALVAR_CUDA") == "0":
        raise BuildError("SPATIALVAR_CUDA=0 was set")
    home = os.environ.get("CUDA_HOME")
    candidates = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for candidate in candidates:
        if path := shutil.which(candidate):
            return path
    raise BuildError(f"nvcc was not found (looked for {', '.join(candidates)}; set CUDA_HOME)")


def host_compiler_flags(compiler):
    """Makes nvcc use ``CXX`` too, without a launcher such as ccache, which it cannot take."""
    if not os.environ.get("CXX"):
        return []
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), compiler))
    options = [f"-Xcompiler={word}" for word in compiler[len(programs) :]]
    return [f"-ccbin={shutil.which(programs[-1]) or programs[-1]}", *options]


def openmp_flags(compiler):
    """``-fopenmp`` where the compiler has it. Without it the kernels run on one thread."""
    probe = subprocess.run(
        [*compiler, "-fopenmp", "-fsyntax-only", "-xc++", "-"],
        input=b"#include <omp.h>",
        capture_output=True,
    )
    return ["-fopenmp"] if probe.returncode == 0 else []


def architecture_flags():
    """Machine code for each architecture, and for every other GPU, PTX of the oldest that fits."""
    wanted = os.environ.get("SPATIALVAR_CUDA_ARCHS", "75 80 90").replace(".", "")
    archs = sorted(map(int, re.findall(r"\d+", wanted)))
    if not archs:
        raise BuildError(f"SPATIALVAR_CUDA_ARCHS must look like '80 90', got {wanted!r}")
    flags = []
    for _, (oldest, *later) in itertools.groupby(archs, lambda arch: arch >= TENSOR_CORES):
        codes = ",".join([f"compute_{oldest}", *(f"sm_{arch}" for arch in (oldest, *later))])
        flags.append(f"-gencode=arch=compute_{oldest},code=[{codes}]")
    return flags


def compile_steps(compiler, nvcc):
    """``(object, source, command)`` for everything to compile, in link order."""
    import pybind11

    host = [*compiler, *COMMON, *HOST, f"-I{CSRC}"]
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}", "-O1"]
    for source in sorted(CSRC.rglob("*.cpp")):
        if not source.stem.endswith("_cpu"):
            yield f"{source.stem}.o", source, host + python * (source.stem == "module")
    for name, flags in INSTRUCTION_SETS.items():
        for source in sorted(CSRC.rglob("*_cpu.cpp")):
            yield f"{source.stem}.{name}.o", source, [*host, *flags, f"-DSV_TARGET={name}"]
    if nvcc:
        device = [nvcc, *COMMON, "--expt-relaxed-constexpr", f"-Xcompiler={','.join(HOST)}"]
        device.append(f"-I{CSRC}")
        if not os.environ.get("NVCC_CCBIN"):  # for a CXX that is too new for nvcc
            device += host_compiler_flags(find_compiler())
        for source in sorted(CSRC.rglob("*.cu")):
            yield f"{source.stem}.cuda.o", source, device + architecture_flags()


def build_library(folder, nvcc):
    """Compile what has changed, link, and return the library's path."""
    compiler = find_compiler()
    openmp = openmp_flags(compiler)
    steps = list(compile_steps(compiler + openmp, nvcc))
    if nvcc:  # nvcc knows where its static runtime is
        link = [nvcc, "-shared", "-cudart=static", "--no-device-link"]
        link += host_compiler_flags(compiler)  # only that compiler knows its OpenMP runtime
        link += [f"-Xcompiler={flag}" for flag in openmp] + ["-Xlinker=--exclude-libs=ALL"]
    else:
        link = [*compiler, "-shared", *openmp]
        link += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")

    def words(command):
        return shlex.join(command).replace("$", "$$")

    lines = [
        "rule compile\n  command = $run -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc\n  description = $out",
        "rule link\n  command = $run $in -o $out\n  description = $out",
    ]
    for output, source, command in reversed(steps):  # the slowest first, so that none runs alone
        path = re.sub(r"([$ :])", r"$\1", str(source))
        lines.append(f"build {output}: compile {path}\n  run = {words(command)}")
    lines.append(f"build _C.so: link {' '.join(step[0] for step in steps)}\n  run = {words(link)}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    result = subprocess.run(
        [sys.executable, "-m", "ninja", "-j", jobs],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode or "warning" in result.stdout:
        print(result.stdout, file=sys.stderr)
    if result.returncode:
        output = result.stdout.splitlines()
        errors = [line for line in output if re.search(r"\b(error|fatal) *:", line)]
        raise BuildError(f"compiling failed ({(errors or output[-1:])[0].strip()[:300]})")
    return folder / "_C.so"


class NinjaBuild(build_ext):
    """Builds with CUDA, or else without it, or else nothing, and records why."""

    def run(self):
        target = Path(self.get_ext_fullpath(self.extensions[0].name))
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(self.build_temp).resolve()
        library, report = None, ""
        try:
            library = build_library(folder, find_nvcc())
        except BuildError as error:
            if os.environ.get("SPATIALVAR_CUDA") == "1":
                raise SystemExit(f"SPATIALVAR_CUDA=1 asks for CUDA kernels, but {error}") from None
            report = str(error)
        if library is None:
            try:
                library = build_library(folder, None)
            except BuildError as error:
                report = str(error)
                print(f"warning: spatialvar_cuda has no native kernels: {error}", file=sys.stderr)
        target.unlink(missing_ok=True)  # never overwrite a library that a process has mapped
        if library:
            shutil.copy(library, target)
        target.with_name(REPORT).write_text(report, encoding="utf-8")

    def finalize_options(self):
        super().finalize_options()
        self.inplace = self.inplace or self.editable_mode


setup(
    ext_modules=[Extension("spatialvar_cuda._C", sources=[], optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
