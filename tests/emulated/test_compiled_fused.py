"""nvcc's PTX of the fused executor, against nested reverse mode in float64."""

import math

import corruptions
import pytest
import torch
from comparison import assert_doctors_checks_pass
from fused_cases import STRATEGIES, Case, assert_close, random_case, run
from fused_models import FUNCTIONS, Builder, concatenate, mlp

from spatialvar_cuda.kernels._check import TOLERANCE
from spatialvar_cuda.kernels._fused.gpu_schedule import gpu_schedules
from spatialvar_cuda.kernels._fused.steps import Op

pytestmark = pytest.mark.emulated

SEEDS = range(10)


@pytest.fixture(params=["resident", "stepwise"])
def offered(request, cuda_gpu):
    """The largest tile of one mode, as ``Case.check`` takes it. Some step list must have one."""

    def largest(steps, batch):
        schedules = gpu_schedules(steps, batch, cuda_gpu.card)
        return [each for each in schedules if each.resident == (request.param == "resident")][-1:]

    yield largest
    assert cuda_gpu.launches


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks(seed, offered):
    random_case(seed).check(offered)


def test_the_random_networks_reach_every_step():
    lists = [random_case(seed).fused[torch.float32].step_list("sweep", 2) for seed in SEEDS]
    assert {step.op for steps in lists for step in steps.steps} == set(Op)


def test_every_function_in_cudas_own_arithmetic(cuda_gpu):
    """Each has an output to itself and is judged alone, so that no other can hide its error."""
    builder = Builder(1)
    outputs = [builder.function(0, name) for name in FUNCTIONS]
    builder.emit(concatenate, *outputs)
    case = Case(builder.model, torch.linspace(-5, 5, 24)[:, None])
    for dtype, fused in case.fused.items():
        (x,) = case.arguments[dtype]
        schedule = next(gpu_schedules(fused.step_list("jets", 2), len(x), cuda_gpu.card))
        got = run(fused, "jets", x, schedule=schedule)
        for column in range(len(FUNCTIONS)):
            assert_close([t[:, column] for t in got], [t[:, column] for t in case.want], dtype)


def test_layers_wider_than_one_stage_of_a_product(offered):
    Case(mlp(3, [141, 70], "silu", 9).model, torch.randn(2, 3)).check(offered)


def test_more_weights_than_one_launch_can_name(cuda_gpu):
    builder, value = Builder(2), 0
    for _ in range(80):
        tensors = builder.normal(2, 2) / 8, builder.normal(2)
        layer = builder.emit(torch.nn.functional.linear, value, tensors=tensors)
        value = builder.emit(torch.add, value, layer)
    builder.emit(torch.sin, builder.emit(lambda a: a / 100, value))
    case = Case(builder.model, torch.randn(3, 2))
    fused, (x,) = case.fused[torch.float64], case.arguments[torch.float64]
    (schedule,) = gpu_schedules(fused.step_list("jets", 2), len(x), cuda_gpu.card)
    assert_close(run(fused, "jets", x, schedule=schedule), case.want, torch.float64)
    assert sum("EntriesBody" in launch.name for launch in cuda_gpu.launches) == 2


def test_a_small_workspace_takes_the_batch_in_tiles(cuda_gpu):
    def in_half_the_memory(steps, batch):
        *_, whole = gpu_schedules(steps, batch, cuda_gpu.card)
        *_, tiled = gpu_schedules(steps, batch, cuda_gpu.card, whole.workspace_bytes / 2)
        assert batch % tiled.samples
        return [tiled]

    Case(mlp(3, [20], "tanh", 4).model, torch.randn(23, 3)).check(in_half_the_memory)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_sample_that_is_not_finite_spoils_only_itself(bad, offered):
    case = Case(mlp(3, [20, 9], "tanh", 4).model, torch.randn(4, 3))
    for dtype in TOLERANCE:
        fused, x = case.fused[dtype], case.arguments[dtype][0].clone()
        x[1, 2] = bad
        for strategy in STRATEGIES:
            (schedule,) = offered(fused.step_list(strategy, 2), len(x))
            *terms, output = run(fused, strategy, x, schedule=schedule)
            assert all(term[1].isnan().all() for term in terms)
            others = [0, 2, 3]
            got, want = ([t[others] for t in each] for each in ([*terms, output], case.want))
            assert_close(got, want, dtype)


@pytest.mark.parametrize(
    ("cuda_gpu", "tensor_cores"), [(75, False), (90, True)], indirect=["cuda_gpu"]
)
def test_tensor_cores_are_used_where_there_are_any(cuda_gpu, tensor_cores):
    assert_doctors_checks_pass("_fused", "native")
    executed = {opcode for launch in cuda_gpu.launches for opcode in launch.executed}
    assert any(opcode.startswith("mma") for opcode in executed) == tensor_cores


@pytest.mark.parametrize("corruption", [corruptions.forget_sums, corruptions.subtract_products])
def test_a_corrupted_kernel_is_caught(corruption, cuda_gpu, offered):
    cuda_gpu.corrupt = corruption
    for dtype in TOLERANCE:
        with pytest.raises(AssertionError):
            random_case(0).check(offered, dtypes=[dtype])
