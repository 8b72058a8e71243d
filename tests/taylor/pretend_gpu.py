"""A pytest plugin that runs tests of the mark ``gpu`` on fake CUDA tensors, with a CPU's torch.

    pytest -p pretend_gpu -m gpu tests/taylor/run/test_devices.py

The tensors hold real values in the host's memory. torch takes its CUDA branches for them, refuses
a stray CPU tensor and honours ``set_sync_debug_mode``. The kernels' twins do the work. There is no
cuDNN, TF32 or second thread, and a test that asks for a stream or a CUDA graph is skipped.
"""

import ctypes
import hashlib
import importlib.util
import os
import shlex
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

SOURCE = Path(__file__).with_suffix(".cpp")


def build():
    """The library for this torch. It takes a while to compile, so the checkout keeps it."""
    root = Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(SOURCE.read_bytes() + (root / "version.py").read_bytes() + bytes(root))
    library = SOURCE.parents[2] / "build" / f"pretend_gpu_{key.hexdigest()[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-shared", "-fPIC"]
        command += [f"-I{root}/include", SOURCE, f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", f"{folder}/out"], check=True)
            os.replace(f"{folder}/out", library)
    return library


# torch looks for its CUDA hooks once, while it is imported.
SYNC_DEBUG_MODE = ctypes.c_int.in_dll(ctypes.CDLL(build()), "sync_debug_mode")

import torch  # noqa: E402

from spatialvar_cuda.kernels import _native  # noqa: E402


def lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, torch.zeros_like(gates)


def gru_cell(from_input, from_hidden, hidden, bias=None, other_bias=None):
    if bias is not None:
        from_input, from_hidden = from_input + bias, from_hidden + other_bias
    r, z, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    n = (from_input.chunk(3, 1)[2] + r * from_hidden.chunk(3, 1)[2]).tanh()
    return (1 - z) * n + z * hidden, hidden.repeat(1, 5)


def clone_storage(storage):
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.clone().untyped_storage()


def set_sync_debug_mode(mode):
    SYNC_DEBUG_MODE.value = 2 if mode == "error" else mode


def needs_a_real_one(*_, **__):
    pytest.skip("needs a real GPU")


KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_thnn_fused_lstm_cell", lstm_cell, "CUDA")
KERNELS.impl("_thnn_fused_gru_cell", gru_cell, "CUDA")

# A card too old for Triton. Its random numbers are the CPU's.
CARD = SimpleNamespace(name="pretend", major=7, minor=5, multi_processor_count=40)
CARD.total_memory = 2**34
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    is_initialized=lambda: True,
    device=nullcontext,
    set_device=lambda device: None,
    synchronize=lambda device=None: None,
    current_stream=lambda device=None: None,
    is_current_stream_capturing=lambda: False,
    get_device_properties=lambda device=None: CARD,
    get_device_capability=lambda device=None: (CARD.major, CARD.minor),
    get_device_name=lambda device=None: CARD.name,
    mem_get_info=lambda device=None: (CARD.total_memory, CARD.total_memory),
    get_per_process_memory_fraction=lambda device=None: 1.0,
    memory_reserved=lambda device=None: 0,
    memory_allocated=lambda device=None: 0,
    default_generators=(torch.default_generator,),
    manual_seed=torch.default_generator.manual_seed,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    get_sync_debug_mode=lambda: SYNC_DEBUG_MODE.value,
    set_sync_debug_mode=set_sync_debug_mode,
)
torch.UntypedStorage.clone = clone_storage
torch.autograd.set_multithreading_enabled(False)

# Compiled CUDA kernels must not get the host's addresses.
BUILT = _native.extension()
WITHOUT_CUDA = BUILT._replace(
    targets={name: kernels for name, kernels in BUILT.targets.items() if name != "cuda"},
    problem="the GPU is a pretence",
)
_native.extension = lambda: WITHOUT_CUDA


@pytest.fixture(autouse=True)
def _without_streams(monkeypatch):
    for kind in (torch.cuda.Stream, torch.cuda.CUDAGraph):
        monkeypatch.setattr(kind, "__new__", needs_a_real_one)
