"""Triton's launches, compiled for a ``Gpu`` and run on it.

The other tests import Triton as an interpreter, which cannot be undone. So a second process
compiles. It specialises each launch as Triton always does, by the arguments' values and alignment.
"""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import ptx
import torch


@dataclass(frozen=True)
class Pointer:
    """All that the compiler asks of a tensor."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment


class Compiled(NamedTuple):
    text: str
    warps: int
    shared_bytes: int
    passed: list[bool]  # for each argument, whether it is a parameter and was not compiled in


def start(gpu, kernel, grid, device, args, options):
    """Takes the place of ``_triton_launch._start``."""
    described = [
        Pointer(arg.dtype, arg.data_ptr() % 16) if torch.is_tensor(arg) else arg for arg in args
    ]
    function = kernel.fn.__module__, kernel.fn.__name__
    compiled = _compiler().submit(_compile, *function, gpu.arch, described, options).result()
    entry = gpu.load(_module_of(compiled.text), kernel.fn.__name__)
    words = [
        arg.data_ptr() if torch.is_tensor(arg) else arg
        for arg, passed in zip(args, compiled.passed, strict=True)
        if passed
    ]
    words += [0, 0]  # Triton appends the addresses of two scratch buffers, which no kernel uses
    arguments = [
        word.to_bytes(parameter.size, "little", signed=True)
        for word, parameter in zip(words, entry.parameters, strict=True)
    ]
    shared, block = compiled.shared_bytes, (32 * compiled.warps, 1, 1)
    gpu.launch(entry, ptx.Configuration((*grid, 1, 1)[:3], block, shared, shared), arguments)


_module_of = functools.cache(ptx.Module)


@functools.cache
def _compiler():
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_leave_the_interpreter)


def _leave_the_interpreter():
    os.environ["TRITON_INTERPRET"] = "0"


def _compile(module, name, arch, args, options):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernel = getattr(importlib.import_module(module), name).warmup(*args, grid=(1,), **options)
    passed = [type != "constexpr" for type in kernel.src.signature.values()][: len(args)]
    return Compiled(kernel.asm["ptx"], kernel.metadata.num_warps, kernel.metadata.shared, passed)
