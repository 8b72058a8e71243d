"""Fixtures for every test."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

# With no GPU, Triton kernels run in the interpreter. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped without one")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_cuda = any(str(parameters.get(name)).endswith("cuda") for name in ("device", "runner"))
        if on_cuda and not item.get_closest_marker("emulated"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Each device present."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def never_waiting():
    """A context in which an op raises if it makes the host wait for the GPU."""

    @contextmanager
    def context():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(0)

    return context


@pytest.fixture
def capture():
    """``capture(function)`` warms it up, and returns its CUDA graph and what it gave in there."""

    def run(function):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        graph.stream = stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                function()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            result = function()
        return graph, result

    return run


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets."""
    folder = os.environ.get("SPATIALVAR_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set SPATIALVAR_DATA to its folder")
    return Path(folder)
