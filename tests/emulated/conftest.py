"""Emulated GPUs, with the package's kernels sent to them."""

import importlib.util
import shutil

import pytest
from cuda_build import DEFAULT_ARCH
from gpu import Gpu


@pytest.fixture
def nvcc():
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")


@pytest.fixture
def cuda_gpu(request, nvcc):
    """``backend="native"`` runs nvcc's PTX. An indirect parameter names another architecture."""
    with Gpu(getattr(request, "param", DEFAULT_ARCH)).running_cuda() as gpu:
        yield gpu


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def triton_gpu(request):
    """``backend="triton"`` runs Triton's PTX."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with Gpu(request.param).running_triton() as gpu:
        yield gpu
