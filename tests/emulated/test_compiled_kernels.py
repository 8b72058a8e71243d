"""nvcc's and Triton's PTX of each kernel, through its real launcher, against its twin."""

import re
from pathlib import Path

import corruptions
import cuda_build
import cuda_runtime
import pytest
import random_calls
import torch
from comparison import agree, assert_doctors_checks_pass
from ptx import Fault

from spatialvar_cuda import kernels
from spatialvar_cuda.kernels._check import TOLERANCE

pytestmark = pytest.mark.emulated

TRITON_FILES = sorted(Path(kernels.__file__).parent.glob("*/triton_kernels.py"))


def name_of(value):
    return value.__name__ if callable(value) else None


def is_right(call, backend, dtype):
    return agree(call.run(backend, dtype), call.run("torch", torch.float64), dtype)


@pytest.mark.parametrize("source", cuda_build.SOURCES, ids=lambda path: path.stem)
def test_the_doctors_checks_pass_and_run_every_cuda_kernel(source, cuda_gpu):
    assert_doctors_checks_pass(f"_{source.stem}", "native")
    compiled = cuda_runtime.module_of(source, cuda_gpu.arch).entries
    assert {launch.name for launch in cuda_gpu.launches} == set(compiled)


@pytest.mark.parametrize("source", TRITON_FILES, ids=lambda path: path.parent.name[1:])
def test_the_doctors_checks_pass_and_run_every_triton_kernel(source, triton_gpu):
    assert_doctors_checks_pass(source.parent.name, "triton")
    defined = re.findall(r"^def (\w+_kernel)\(", source.read_text(), re.MULTILINE)
    assert {launch.name for launch in triton_gpu.launches} == set(defined)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("draw", random_calls.IN_CUDA, ids=name_of)
def test_cuda_on_random_shapes(draw, seed, cuda_gpu):
    for dtype in TOLERANCE:
        assert is_right(draw(seed), "native", dtype)
    assert cuda_gpu.launches


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("draw", random_calls.IN_TRITON, ids=name_of)
def test_triton_on_random_shapes(draw, seed, triton_gpu):
    """Each shape is compiled anew, so the architectures share out the seeds."""
    for dtype in TOLERANCE:
        assert is_right(draw(triton_gpu.arch + seed), "triton", dtype)
    assert triton_gpu.launches


@pytest.mark.parametrize("source", cuda_build.SOURCES, ids=lambda path: path.stem)
def test_a_corrupted_cuda_kernel_is_caught(source, cuda_gpu):
    cuda_gpu.corrupt = corruptions.subtract_products
    # The fused executor finds some indices by way of floating-point numbers.
    with pytest.raises((AssertionError, Fault), match="differs from its twin|out of bounds"):
        assert_doctors_checks_pass(f"_{source.stem}", "native")


@pytest.mark.parametrize(
    ("folder", "corruption"),
    [
        ("_jet", corruptions.subtract_products),
        ("_gram", corruptions.forget_sums),
        ("_contraction", corruptions.forget_sums),
        ("_contraction", corruptions.drop_waits),
    ],
    ids=name_of,
)
def test_a_corrupted_triton_kernel_is_caught(folder, corruption, triton_gpu):
    triton_gpu.corrupt = corruption
    with pytest.raises(AssertionError, match="differs from its twin"):
        assert_doctors_checks_pass(folder, "triton")


@pytest.mark.parametrize("folder", ["_gram", "_contraction", "_fused"])
def test_a_kernel_without_its_barriers_is_caught(folder, cuda_gpu):
    cuda_gpu.corrupt = corruptions.drop_barriers
    with pytest.raises(Fault, match="race"):
        assert_doctors_checks_pass(folder, "native")


def test_a_launcher_that_overstates_a_size_is_caught(cuda_gpu):
    rows, out = torch.ones(1, 3, 4), torch.empty(1, 3, 3)

    def gram(columns):
        arguments = rows.data_ptr(), *rows.stride(), columns, out.data_ptr(), False, 1, 3
        kernels._native.launch("gram_f32", rows.device, *arguments)

    gram(4)
    assert (out == 4).all()
    with pytest.raises(Fault, match="global memory out of bounds"):
        gram(5)
