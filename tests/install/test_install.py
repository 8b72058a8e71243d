"""pip installs the package with nvcc, without it, and with no compiler at all.

To stay quick, these builds use this environment's tools and hold only a few of the kernels.
.ci/check_install.sh does the whole isolated build.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KEPT_SOURCES = {"module.cpp", "jet_cpu.cpp", "jet.cu"}

USE_ONE_KERNEL = """
import torch
from spatialvar_cuda import doctor, kernels
one, pairs = torch.ones(1, 1), torch.zeros(2, 1, dtype=torch.int64)
lanes = kernels.jet_activation(2 * one[0], 3 * one[0], 5 * one, 7 * one, pairs, backend="native")
assert [lane.item() for lane in lanes] == [10, 89]
print(dict(doctor.describe_build())["CUDA kernels"])
"""

USE_THE_TWINS = """
import warnings, torch, spatialvar_cuda as sv
from spatialvar_cuda.experiments.cli import main
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    model = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    x, y = torch.randn(4, 2), torch.randn(4, 3)
    for _ in range(2):
        sv.SpatialVariance(model, 2, 3)(x).log_prob(y).sum().backward()
    hessian = torch.func.vmap(torch.func.jacrev(torch.func.jacrev(model)))(x)
    torch.testing.assert_close(sv.curvature(model, x)[1].float(), sv.hessian_gram(hessian))
(warning,) = [each.message for each in seen if "spatialvar_cuda" in each.filename]
print("warning:", warning)
assert main(["doctor"]) == 0
"""

LOAD_WITHOUT_TORCH = """
import array, importlib.util, sys
spec = importlib.util.spec_from_file_location("_C", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
rows, out = array.array("f", [3, 4]), array.array("d", [0])
at = [values.buffer_info()[0] for values in (rows, out)]
module.targets["baseline"]["gram_f32"](1, 0, 0, (at[0], 2, 2, 1, 2, at[1], True, 1, 1))
assert out[0] == 25 and "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project. The tests share its build folder, so each file compiles once."""
    folder = tmp_path_factory.mktemp("source with spaces")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, folder)
    built = shutil.ignore_patterns("*.so", "__pycache__", "_build_report.txt")
    shutil.copytree(ROOT / "spatialvar_cuda", folder / "spatialvar_cuda", ignore=built)
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    for path in list((folder / "csrc").rglob("*")):
        if path.suffix in (".cpp", ".cu") and path.name not in KEPT_SOURCES:
            path.unlink()
    return folder


def pip_install(source, target, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SPATIALVAR_CUDA")}
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-compile"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", target, source]
    return subprocess.run(command, capture_output=True, text=True, env=inherited | variables)


def install(source, target, **variables):
    result = pip_install(source, target, **variables)
    assert result.returncode == 0, result.stdout + result.stderr


def use(target, script):
    """Run a script on the package in ``target``. ``-S`` keeps an editable install out of sight."""
    libraries = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    path = {"PYTHONPATH": os.pathsep.join([str(target), *libraries]), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-S", "-c", script]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | path, cwd=target
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_without_nvcc(source, tmp_path):
    install(source, tmp_path, CUDA_HOME=str(tmp_path))
    assert use(tmp_path, USE_ONE_KERNEL).startswith("not built: nvcc was not found")


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_with_nvcc(source, tmp_path):
    install(source, tmp_path, SPATIALVAR_CUDA_ARCHS="9.0")
    assert use(tmp_path, USE_ONE_KERNEL) == "built\n"


@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("clang++")), reason="needs both")
def test_clang_behind_a_launcher_reaches_nvcc(source, tmp_path):
    """nvcc's own choice, GCC, would link objects that call clang's OpenMP to another runtime."""
    shutil.copytree(source, tmp_path / "source", ignore=shutil.ignore_patterns("build"))
    variables = {"CXX": "env clang++ -O1", "SPATIALVAR_CUDA": "1", "SPATIALVAR_CUDA_ARCHS": "90"}
    install(tmp_path / "source", tmp_path / "site", **variables)
    assert use(tmp_path / "site", USE_ONE_KERNEL) == "built\n"


def test_an_nvcc_that_fails_costs_only_the_cuda_kernels(source, tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'error: unsupported GNU version'; exit 1\n")
    nvcc.chmod(0o755)
    install(source, tmp_path / "site", CUDA_HOME=str(tmp_path))
    assert "unsupported GNU version" in use(tmp_path / "site", USE_ONE_KERNEL)
    insisting = pip_install(source, tmp_path / "none", CUDA_HOME=str(tmp_path), SPATIALVAR_CUDA="1")
    assert insisting.returncode != 0 and "unsupported GNU version" in insisting.stderr


@pytest.mark.parametrize("own_choice", ["", "c++"])
def test_nvcc_is_given_cxx_unless_it_has_its_own_choice(own_choice, source, tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/arguments"; exit 1\n')
    nvcc.chmod(0o755)
    variables = {"CUDA_HOME": str(tmp_path), "SPATIALVAR_CUDA": "1", "NVCC_CCBIN": own_choice}
    assert pip_install(source, tmp_path / "site", CXX="c++", **variables).returncode
    given = f"-ccbin={shutil.which('c++')}" in (tmp_path / "arguments").read_text().split()
    assert given == (not own_choice)


def test_with_no_compiler_the_twins_run_with_one_warning(source, tmp_path):
    install(source, tmp_path, CXX="no-such-compiler")
    warning, report = use(tmp_path, USE_THE_TWINS).split("\n", 1)
    assert "no C++ compiler was found" in warning and "no C++ compiler was found" in report


def test_with_an_extension_that_fails_to_load_the_twins_run_with_one_warning(source, tmp_path):
    package = shutil.copytree(source / "spatialvar_cuda", tmp_path / "spatialvar_cuda")
    (package / "_C.so").write_bytes(b"cut short")
    warning, report = use(tmp_path, USE_THE_TWINS).split("\n", 1)
    assert "failed to load" in warning and "_C.so" in warning and "failed to load" in report


def test_the_extension_needs_nothing_from_torch_so_any_version_serves():
    library = importlib.util.find_spec("spatialvar_cuda._C").origin
    command = [sys.executable, "-I", "-S", "-c", LOAD_WITHOUT_TORCH, library]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert b"libtorch" not in Path(library).read_bytes()
