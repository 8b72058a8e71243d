"""The fused executor's CUDA bodies on real threads, under the sanitizers."""

import functools
import struct

import pytest
import torch
import torch.nn.functional as F
from fused_cases import Case, random_case
from sanitizers import CSRC, barriers, sanitized

from spatialvar_cuda.kernels._card import H100
from spatialvar_cuda.kernels._fused.gpu_schedule import gpu_schedules
from spatialvar_cuda.kernels._fused.steps import Op

HEADERS = [path.relative_to(CSRC) for path in sorted(CSRC.glob("fused/gpu/*.h"))]


def on_threads(sanitizer, drop, schedule, x, tensors, scale, trace, output):
    """Stands in for ``launch``. Each tensor has memory of its own, which ends with it."""

    def numbers(*values):
        return struct.pack(f"{len(values)}q", *values)

    steps = schedule.steps
    sizes = schedule.multiprocessors, schedule.workspace_bytes, schedule.shared_bytes
    given = numbers(x.itemsize, len(x), schedule.samples, *sizes, len(steps.packed) // 8)
    given += steps.packed + numbers(2 + len(tensors))
    shapes = [x.shape, x.shape[1:], *steps.table.shapes]
    for tensor, shape in zip([x, scale, *tensors], shapes, strict=True):
        tensor = x.new_empty(0) if tensor is None else tensor.detach().contiguous()
        strides = tensor.stride() if len(shape) == 2 else (tensor.numel() > 1, 0)
        given += numbers(tensor.numel()) + tensor.numpy().tobytes() + numbers(*strides)
    result = sanitized("fused_threads.cpp", sanitizer, drop, given)
    if result.returncode:
        raise RuntimeError(result.stderr)
    rows, n = output.numel(), steps.outputs
    results = torch.frombuffer(bytearray(result.stdout), dtype=torch.float64)
    jacobian, hessian, traces, values = results.split([rows * n, rows * n, rows, rows])
    output.copy_(values.view(-1, n))
    return jacobian.view(-1, n, n), hessian.view(-1, n, n), traces.view(-1, n)


def resident(step_list, batch):
    return list(gpu_schedules(step_list, batch, H100))[:-1][:2][-1:]


def stepwise(step_list, batch):
    return list(gpu_schedules(step_list, batch, H100))[-1:]


@functools.cache
def every_step():
    first, bias, last = torch.randn(37, 3), torch.randn(37), torch.randn(4, 37) / 6

    def model(dtype):
        w, b, v = (tensor.to(dtype) for tensor in (first, bias, last))

        def function(x):
            z = F.linear(F.linear(x, w, b).tanh(), v)
            return (z + 2 * torch.cat((z[:, 1:], z[:, :1]), 1) * z.sin()).softmax(1)

        return function

    return Case(model, torch.randn(3, 3))


def test_the_network_has_every_step():
    steps = every_step().fused[torch.float32].step_list("sweep", 2).steps
    assert {step.op for step in steps} == set(Op)


@pytest.mark.parametrize(
    ("offered", "dtype"), [(resident, torch.float32), (stepwise, torch.float64)]
)
def test_no_race(offered, dtype):
    every_step().check(offered, functools.partial(on_threads, "thread", None), [dtype])


@pytest.mark.parametrize("offered", [resident, stepwise])
@pytest.mark.parametrize(("seed", "dtype"), [(3, torch.float32), (4, torch.float64)])
def test_no_access_out_of_bounds(seed, dtype, offered):
    random_case(seed).check(offered, functools.partial(on_threads, "address", None), [dtype])


@pytest.mark.parametrize("drop", list(barriers(*HEADERS)))
def test_a_removed_barrier_is_caught(drop):
    launch = functools.partial(on_threads, "thread", drop)
    with pytest.raises(RuntimeError, match="ThreadSanitizer: data race"):
        every_step().check(resident, launch, [torch.float32])
