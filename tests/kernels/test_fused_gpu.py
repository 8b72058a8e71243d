"""The fused executor on a real GPU: every schedule, against nested reverse mode in float64."""

import pytest
import torch
import torch.nn.functional as F
from fused_cases import STRATEGIES, Case, lowered, oracle, random_case, run
from fused_models import FUNCTIONS, NEEDS_POSITIVE, mlp
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.experiments.paper.networks import ResidualNetwork
from spatialvar_cuda.kernels._card import card_of
from spatialvar_cuda.kernels._check import TOLERANCE
from spatialvar_cuda.kernels._fused.gpu_schedule import gpu_schedules
from spatialvar_cuda.kernels._fused.launch import _mirror, launch

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def moved(tensor):
    """A copy on the GPU with the same strides, whose gaps hold NaN."""
    if tensor is None:
        return None
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    places = torch.arange(span).as_strided(tensor.shape, tensor.stride())
    memory = torch.full((span,), torch.nan, dtype=tensor.dtype)
    memory[places] = tensor.detach()
    return memory.to(GPU).as_strided(tensor.shape, tensor.stride())


def on_gpu(schedule, x, tensors, scale, trace, output):
    """Stands in for ``launch``. The memory that it is about to take holds NaN."""
    x, scale, values, *tensors = map(moved, (x, scale, output, *tensors))
    torch.full((schedule.workspace_bytes + 4096,), 255, dtype=torch.uint8, device=GPU)
    terms = launch(schedule, x, tensors, scale, trace, values)
    output.copy_(values)
    return [term.cpu() for term in terms]


def every_schedule(step_list, batch):
    """Also one that takes the batch in several stepwise tiles."""
    *resident, whole = gpu_schedules(step_list, batch, card_of(GPU))
    *_, cut = gpu_schedules(step_list, batch, card_of(GPU), whole.workspace_bytes // 3)
    return [*resident, whole, cut]


def every_run(fused, x):
    for strategy in STRATEGIES:
        for schedule in every_schedule(fused.step_list(strategy, 2), len(x)):
            yield run(fused, strategy, x, schedule=schedule, launch=on_gpu)


@pytest.mark.parametrize("seed", range(60))
def test_random_networks(seed):
    random_case(seed).check(every_schedule, on_gpu)


@pytest.mark.parametrize(
    ("m", "widths", "n", "batch"),
    [
        (2, (530, 130), 3, 3),
        (40, (70, 9), 13, 3),
        (3, (20,), 70, 5),
        (2, (8, 8), 1, 700),
        (2, (6,) * 90, 2, 4),  # more tensors than one launch carries
    ],
)
def test_sizes_past_one_stage_or_team(m, widths, n, batch):
    builder = mlp(m, widths, "elu", n)
    Case(builder.model, builder.normal(batch, m)).check(every_schedule, on_gpu)


def test_fixed_rows():
    first, second = torch.randn(5, 3), torch.randn(2, 5)

    def model(dtype):
        w, v = first.to(dtype), second.to(dtype)
        return lambda x, gain: F.linear((gain * F.linear(x, w)).tanh(), v)

    case = Case(model, torch.randn(19, 3), torch.randn(5, 19).T, scale=torch.randn(3))
    case.check(every_schedule, on_gpu)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_pointwise_with_kinks_and_tails(name):
    x = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-100, -30, -1e-3, 1e-3, 30, 100])])
    x = (x[x > 0] if name in NEEDS_POSITIVE else x[x < 40] if name == "exp" else x)[:, None]
    slopes, _, bends, values = oracle(FUNCTIONS[name], x)
    for dtype in TOLERANCE:
        tolerance = {"rtol": TOLERANCE[dtype], "atol": TOLERANCE[dtype] / 100}
        for got in every_run(lowered(lambda x: FUNCTIONS[name](x), x.to(dtype)), x.to(dtype)):
            torch.testing.assert_close(got[0].sqrt(), slopes.sqrt(), **tolerance)
            torch.testing.assert_close(got[2], bends, **tolerance)
            torch.testing.assert_close(got[3], values, **tolerance)


@pytest.mark.parametrize("function", ["relu", "tanh"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_spoils_its_own_sample_only(function, bad):
    builder = mlp(3, (8, 8), function, 2)
    x, others = builder.normal(6, 3), torch.arange(6) != 4
    fused = lowered(builder.model(), x)
    clean = list(every_run(fused, x))
    x[4, 1] = bad
    for spoiled, wanted in zip(every_run(fused, x), clean, strict=True):
        assert all(term[4].isnan().all() for term in spoiled[:3])
        assert all(torch.equal(a[others], b[others]) for a, b in zip(spoiled, wanted, strict=True))


@pytest.mark.parametrize(("m", "n"), [(3, 9), (4, 14), (7, 21)])
def test_split_products_are_as_accurate_as_float32(m, n):
    model, x = ResidualNetwork(m, n, n * n + 2, activation=nn.Tanh).eval(), torch.randn(8, m)
    got = sv.curvature(model.cuda(), x.cuda())
    plain = sv.curvature(model, x.cuda(), backend="torch")
    want = sv.curvature(model.cpu().double(), x.double())
    for ours, theirs, exact in zip(got, plain, want, strict=True):
        assert (ours.cpu() - exact).norm() <= 8 * (theirs.cpu() - exact).norm()


@pytest.mark.parametrize(("m", "n"), [(3, 9), (4, 14), (10, 10), (7, 21), (20, 20)])
def test_the_profiler_sees_the_launches_that_explain_gives(m, n):
    model, x = ResidualNetwork(m, n, n * n + 2).cuda(), torch.randn(32, m, device=GPU)
    sv.curvature(model, x)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sv.curvature(model, x)
        torch.cuda.synchronize()
    count = sum(event.device_type.name == "CUDA" for event in profile.events())
    assert count == sv.explain(model, x).launches <= (3 if n <= 14 else 6 * 12)


def test_an_empty_batch():
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()
    assert [term.shape for term in sv.curvature(model, torch.ones(0, 3).cuda())] == [(0, 2, 2)] * 2


@pytest.mark.parametrize("width", [16, 600])
def test_a_captured_graph_reads_live_weights_and_keeps_its_step_list(width):
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
    model, x = model.append(nn.Linear(width, 2)).cuda(), torch.randn(4, 3, device=GPU)
    sv.curvature(model, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = sv.curvature(model, x)
    _mirror.cache_clear()
    _litter = [torch.full((size,), -1, device=GPU) for size in range(64, 1024, 16)]
    model[2].weight.data.mul_(1.5)
    graph.replay()
    assert all(map(torch.equal, got, sv.curvature(model, x)))
