"""One contract suite runs over every way that a kernel can run here."""

import importlib.util
import math
from typing import NamedTuple

import pytest
import torch

from spatialvar_cuda.kernels import _native


class Runner(NamedTuple):
    backend: str
    device: torch.device


def _runners():
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    names = ["torch-cpu", *(f"{target}-cpu" for target in _native.CPU_TARGETS), f"triton-{gpu}"]
    return names + ["torch-cuda", "native-cuda"] * (gpu == "cuda")


@pytest.fixture(params=_runners())
def runner(request, monkeypatch):
    """A backend and a device. Fresh buffers hold NaN, so an unwritten element fails."""
    backend, device = request.param.split("-")
    if backend in _native.CPU_TARGETS:
        loaded = _native.extension()
        assert loaded.cpu_target, loaded.problem
        if backend not in loaded.targets:
            pytest.skip(f"this CPU does not run {backend}")
        forced = loaded._replace(cpu_target=backend)
        monkeypatch.setattr(_native, "extension", lambda: forced)
        backend = "native"
    if backend == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    return Runner(backend, torch.device("cuda:0" if device == "cuda" else "cpu"))


@pytest.fixture(params=[torch.float32, torch.float64], ids=["f32", "f64"])
def dtype(request):
    return request.param


@pytest.fixture
def three_threads():
    """An odd count, which shares no batch evenly."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
