"""An emulated GPU whose memory is the CPU's tensors, and the patches that send kernels to it."""

import contextlib
import functools
import weakref
from collections import Counter
from typing import NamedTuple
from unittest import mock

import cuda_build
import cuda_runtime
import ptx
import torch
import triton_runtime

from spatialvar_cuda.kernels import _backend, _card, _native, _triton_launch

SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 90: 227 * 1024}  # the most that a block can have


class Launch(NamedTuple):
    name: str
    configuration: ptx.Configuration
    executed: Counter  # how many threads executed each opcode


class Gpu:
    """Runs PTX that was compiled for ``arch``, and lists its launches.

    Attributes:
        corrupt: If set, a function that rewrites the text of each module.
        executes: If false, launches are checked and listed but not run.
    """

    def __init__(self, arch=cuda_build.DEFAULT_ARCH):
        self.arch, self.corrupt, self.executes = arch, None, True
        self.card = _card.H100._replace(name=f"sm_{arch}", shared_bytes=SHARED_BYTES[arch])
        self.launches = []
        self._storages = weakref.WeakSet()

    def load(self, module, name):
        return (_rewritten(module, self.corrupt) if self.corrupt else module).kernel(name)

    def launch(self, kernel, configuration, arguments):
        ptx.check_configuration(kernel, configuration, self.card.shared_bytes)
        allocations = [range(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in self._storages]
        executed = Counter()
        if self.executes:
            executed = ptx.run(kernel, configuration, arguments, allocations)
        self.launches.append(Launch(kernel.name, configuration, executed))

    @contextlib.contextmanager
    def running_cuda(self):
        """Within this, ``backend="native"`` on CPU tensors means the CUDA kernels."""
        built = _native.extension()
        assert built.cpu_target, built.problem
        # The CPU's extension works out the sizes that a GPU's schedule needs.
        sizes = {k: v for k, v in built.targets[built.cpu_target].items() if k.endswith("_bytes")}
        kernels = sizes | cuda_runtime.exports(self)
        extension = _native.Extension({"emulated": kernels, "cuda": kernels}, "emulated", "")
        with (
            self._owning_memory(),
            mock.patch.object(_native, "extension", lambda: extension),
            mock.patch.object(_card, "card_of", lambda device: self.card),
            _fresh_choices(),
        ):
            yield self

    @contextlib.contextmanager
    def running_triton(self):
        """Within this, ``backend="triton"`` on CPU tensors means the compiled Triton kernels."""
        start = functools.partial(triton_runtime.start, self)
        with (
            self._owning_memory(),
            mock.patch.object(_triton_launch, "_start", start),
            mock.patch.object(_backend, "why_no_triton", lambda device: None),
            _fresh_choices(),
        ):
            yield self

    @contextlib.contextmanager
    def _owning_memory(self):
        """Device memory is each live tensor whose address has been taken. It starts as NaN."""
        data_ptr, mode = torch.Tensor.data_ptr, torch.get_deterministic_debug_mode()

        def noted_data_ptr(tensor):
            address = data_ptr(tensor)
            self._storages.add(tensor.untyped_storage())
            return address

        torch.set_deterministic_debug_mode("warn")  # in which `torch.empty` fills its result
        try:
            with mock.patch.object(torch.Tensor, "data_ptr", noted_data_ptr):
                yield
        finally:
            torch.set_deterministic_debug_mode(mode)


@functools.cache
def _rewritten(module, rewrite):
    return ptx.Module(rewrite(module.text))


@contextlib.contextmanager
def _fresh_choices():
    _backend._choose.cache_clear()
    try:
        yield
    finally:
        _backend._choose.cache_clear()
