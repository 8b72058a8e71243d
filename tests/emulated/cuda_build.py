"""Builds the extension's CUDA half against ``runtime.cpp``, and keeps the PTX.

Each product lies in build/emulated under a digest of all that went into it, and is made once.
"""

import functools
import hashlib
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CACHE = HERE.parents[1] / "build" / "emulated"
SOURCES = sorted(CSRC.rglob("*.cu"))
DEFAULT_ARCH = 90
# The flags of setup.py that bear on the device code.
_NVCC = ["nvcc", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{CSRC}"]


def ptx_of(source, arch):
    return (_compile_cuda(source, arch) / f"{source.stem}.ptx").read_text()


def library(arch):
    """The path of a Python extension named ``_C``, whose only target is ``"cuda"``.

    The host code is the same for all architectures. Each has a copy, since it keeps state.
    """
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    module = ["c++", "-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{CSRC}", *python]
    runtime = ["nvcc", "-std=c++17", "-Xcompiler=-fPIC"]  # nvcc knows where its headers are
    folders = [
        _compile(module, CSRC / "module.cpp", [CSRC / "common" / "registry.h"]),
        _compile(runtime, HERE / "runtime.cpp", []),
        *(_compile_cuda(source, DEFAULT_ARCH) for source in SOURCES),
    ]
    objects = [folder / "out.o" for folder in folders]
    # -Bsymbolic binds the launchers to the stand-in even if torch has loaded the real runtime.
    link = ["c++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", "_C.so"]
    return _make(f"sm_{arch}", link, []) / "_C.so"


def _compile_cuda(source, arch):
    target = f"-gencode=arch=compute_{arch},code=compute_{arch}"
    command = [*_NVCC, target, "-Xcompiler=-fPIC,-fvisibility=hidden,-O0", "--keep"]
    return _compile(command, source, sorted([*CSRC.rglob("*.h"), *CSRC.rglob("*.cuh")]))


def _compile(command, source, headers):
    return _make(source.stem, [*command, "-c", source, "-o", "out.o"], [source, *headers])


def _make(name, command, inputs):
    """The folder in which this command has run on these files."""
    digest = hashlib.sha256(repr([_version(command[0]), pybind11.__version__, command]).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"building {name} failed:\n{result.stderr}")
            _publish(Path(scratch), folder)
    return folder


def _publish(scratch, folder):
    """A folder appears whole or not at all, even if another process is making it too."""
    products = scratch / "products"
    products.mkdir()
    for path in list(scratch.iterdir()):
        if path.suffix in (".o", ".so", ".ptx"):
            path.rename(products / path.name)
    try:
        os.rename(products, folder)
    except OSError:
        if not folder.exists():
            raise


@functools.cache
def _version(compiler):
    return subprocess.check_output([compiler, "--version"], text=True)
