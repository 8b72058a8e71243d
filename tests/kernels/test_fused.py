"""Models on the fused executor, against nested reverse mode in float64."""

import functools
import itertools
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fused_cases import STRATEGIES, Case, assert_close, lowered, oracle, random_case, run
from fused_models import FUNCTIONS, NEEDS_POSITIVE, mlp, random_network
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.kernels import _native
from spatialvar_cuda.kernels._check import TOLERANCE
from spatialvar_cuda.kernels._fused import launch as launcher
from spatialvar_cuda.kernels._fused import schedule as scheduler
from spatialvar_cuda.kernels._fused import steps
from spatialvar_cuda.kernels._fused.launch import launch
from spatialvar_cuda.kernels._fused.schedule import best_schedule, schedules

TARGETS = [name for name in _native.CPU_TARGETS if name in _native.extension().targets]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    loaded = _native.extension()._replace(cpu_target=request.param)
    monkeypatch.setattr(_native, "extension", lambda: loaded)


@pytest.fixture(autouse=True)
def _dirty_workspace(monkeypatch):
    """Scratch memory starts as NaN, and is followed by a fence that must survive."""
    handed_out = []

    def workspace(size):
        handed_out.append(torch.full((size + 256,), 255, dtype=torch.uint8))
        return handed_out[-1]

    monkeypatch.setattr(launcher, "_workspace", workspace)
    yield
    assert all((memory[-256:] == 255).all() for memory in handed_out)


@pytest.mark.parametrize("seed", range(60))
def test_random_networks(seed, target):
    random_case(seed).check()


def test_the_random_networks_reach_every_step():
    lists = [random_case(seed).fused[torch.float32].step_list("sweep", 2) for seed in range(60)]
    reached = [step for step_list in lists for step in step_list.steps]
    assert {step.op for step in reached} == set(steps.Op)
    assert set(FUNCTIONS) == set(steps.FUNCTIONS)


@pytest.mark.parametrize("seed", range(6))
def test_every_tile_and_team(seed, target):
    """The choices that the cost model passes over on this machine are right too."""
    random_case(seed).check(functools.partial(schedules, threads=2))


def test_fixed_rows_have_values_and_no_derivatives(target):
    first, second, shared = torch.randn(5, 23) / 5, torch.randn(2, 5), torch.randn(1, 20)

    def model(dtype):
        w, v, row = (tensor.to(dtype) for tensor in (first, second, shared))
        return lambda x, gain: F.linear(
            (gain * F.linear(torch.cat((row.expand(len(x), -1), x), 1), w)).tanh(), v
        )

    x, gain = torch.randn(19, 3), torch.randn(5, 19).T
    case = Case(model, x, gain, scale=torch.randn(3))
    case.check()
    fused = case.fused[torch.float32]
    schedule = best_schedule(fused.step_list("jets", 2), 18, 1)
    with pytest.raises(ValueError, match=r"shape \(18, "):
        launch(schedule, x[1:], fused.tensors([x, gain]))


@pytest.mark.parametrize(("m", "widths", "n"), [(2, (530, 130), 3), (40, (70, 9), 13)])
def test_layers_deeper_and_wider_than_a_panel(m, widths, n, target):
    builder = mlp(m, widths, "elu", n)
    Case(builder.model, builder.normal(3, m)).check()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_pointwise_with_kinks_and_tails(name, target):
    x = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-100, -30, -1e-3, 1e-3, 30, 100])])
    x = (x[x > 0] if name in NEEDS_POSITIVE else x[x < 40] if name == "exp" else x)[:, None]
    slopes, _, bends, values = oracle(FUNCTIONS[name], x)
    for dtype, strategy in itertools.product(TOLERANCE, STRATEGIES):
        fused = lowered(lambda x: FUNCTIONS[name](x), x.to(dtype))
        assert fused.step_list(strategy, 2).steps[1].function == name
        got = run(fused, strategy, x.to(dtype))
        tolerance = {"rtol": TOLERANCE[dtype], "atol": TOLERANCE[dtype] / 100}
        torch.testing.assert_close(got[0].sqrt(), slopes.sqrt(), **tolerance)
        torch.testing.assert_close(got[2], bends, **tolerance)
        torch.testing.assert_close(got[3], values, **tolerance)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x,
        lambda x: x.detach().amax(1, True) + 0 * x[:, :1],
        lambda x: x.sum(1, True),
        lambda x: F.linear(x[:, :0].sin(), x.new_ones(2, 0)) + x[:, :2],
        lambda x: x * x.view(-1, 3, 1).view(-1, 3),
        lambda x: x.sin().sum(1, True),
        lambda x: (y := x.sin()) + y,
        lambda x: (x.sin(), x.cos())[1],
        lambda x: x[:, :1].expand(-1, 3),
        lambda x: x[:, :1].expand(-1, 3) * x[:, 1:2].expand(-1, 3),
    ],
)
def test_degenerate_networks(model):
    Case(lambda dtype: model, torch.randn(5, 3)).check()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.erf(),
        lambda x: x[:, :, None] * x[:, None, :2],
        lambda x: x[:, None].expand(-1, 2, -1) * torch.arange(3.0),
        lambda x: x.gather(1, x.argsort(1)),
    ],
    ids=["no formula", "outer product", "partial broadcast", "moving index"],
)
def test_what_the_kernel_cannot_run_is_not_lowered(model):
    assert lowered(model, torch.randn(2, 3)) is None


def test_scales_and_residual_sums_take_no_steps_of_their_own():
    first, norm, second = nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 3)
    fused = lowered(lambda x: x + second(norm(first(x)).tanh()), torch.randn(2, 3))
    ops = " ".join(step.op.name for step in fused.step_list("jets", 2).steps)
    assert ops == "SEED LINEAR ACTIVATE LINEAR JACOBIAN FINISH"


def small(function="tanh", batch=6):
    builder = mlp(3, (8, 8), function, 2)
    x = builder.normal(batch, 3)
    return lowered(builder.model(), x), x


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("function", ["relu", "hardtanh", "tanh", "elu"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_own_sample_only(strategy, function, bad):
    fused, x = small(function)
    clean = run(fused, strategy, x)
    x[4, 1] = bad
    others = torch.arange(6) != 4
    spoiled = run(fused, strategy, x)
    assert all(term[4].isnan().all() for term in spoiled[:3])
    assert all(torch.equal(a[others], b[others]) for a, b in zip(spoiled, clean, strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_nan_bias_reaches_the_terms(name, target):
    x, bias = torch.ones(1, 2), torch.tensor([0, torch.nan])
    terms = run(lowered(lambda x: FUNCTIONS[name](x + bias), x), "jets", x)
    assert all(term.isnan().all() for term in terms[:3])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_relu_network_pays_nothing_for_order_two(strategy):
    fused, x = small("relu")
    assert not run(fused, strategy, x)[1].any()
    first, second = (best_schedule(fused.step_list(strategy, order), 32, 1) for order in (1, 2))
    assert first.seconds == second.seconds


def test_an_empty_batch():
    fused, x = small()
    assert [t.shape for t in run(fused, "jets", x[:0])] == [(0, 2, 2), (0, 2, 2), (0, 2), (0, 2)]


def test_the_workspace_is_bounded_in_batch_and_yields_to_a_limit():
    step_list = lowered(mlp(6, (64, 64), "tanh", 4).model(), torch.ones(1, 6)).step_list("sweep", 2)
    free = best_schedule(step_list, 4096, 2).workspace_bytes
    assert best_schedule(step_list, 409600, 2).workspace_bytes <= 2 * free
    assert best_schedule(step_list, 4096, 2, free // 2).workspace_bytes <= free // 2


def before_each_native_call(monkeypatch, action):
    native = _native.launch

    def spy(kernel, *args):
        if kernel in ("fused_f32", "fused_f64"):
            action()
        return native(kernel, *args)

    monkeypatch.setattr(_native, "launch", spy)


def test_no_native_call_is_estimated_to_keep_ctrl_c_waiting():
    step_list = lowered(mlp(9, (256, 256), "tanh", 9).model(), torch.ones(1, 9)).step_list(
        "jets", 2
    )
    for schedule in schedules(step_list, 2**20, 2):
        assert 0.1 < schedule.seconds * schedule.samples_per_call / 2**20 < 0.201
    assert all(schedule.samples_per_call >= 32 for schedule in schedules(step_list, 32, 2))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_cut_into_many_native_calls_gives_the_same_bits(strategy, target, monkeypatch):
    (fused, x), calls = small(batch=71), []
    whole = list(schedules(fused.step_list(strategy, 2), len(x), 2))
    monkeypatch.setattr(scheduler, "_LONGEST_CALL_SECONDS", 0)
    before_each_native_call(monkeypatch, lambda: calls.append(1))
    for one, cut in zip(whole, schedules(fused.step_list(strategy, 2), len(x), 2), strict=True):
        calls.clear()
        want = run(fused, strategy, x, schedule=one)
        assert len(calls) == 1
        assert all(map(torch.equal, run(fused, strategy, x, schedule=cut), want))
        assert len(calls) >= 4


def test_weights_are_read_on_every_call():
    model, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 3)
    fused = lowered(model, x)
    run(fused, "sweep", x)
    model[0].weight.data.mul_(1.5)
    model[2].weight.data = torch.randn(8, 2).T
    got = run(fused, "sweep", x)
    assert_close(got, oracle(model.double(), x), torch.float32)


def test_a_weight_that_changes_within_its_own_memory_is_checked_again():
    x, weight, gain = torch.randn(4, 4), torch.randn(4, 4), torch.randn(2, 2).T

    def model(x):
        return (F.linear(x, weight.to(x.dtype)).view(-1, 2, 2) * gain.to(x.dtype)).sin().flatten(1)

    fused = lowered(model, x)
    for change in (lambda: None, weight.t_, gain.neg_, gain.t_):
        change()
        assert_close(run(fused, "jets", x), oracle(model, x), torch.float32)
    weight.data = weight.data[:2]
    with pytest.raises(ValueError, match="shape"):
        run(fused, "jets", x)


@pytest.mark.parametrize("warm", [True, False])
def test_tensors_that_are_rebound_during_a_run_keep_their_memory(warm, monkeypatch):
    """The native call releases the GIL, so another thread can do this at that very moment."""
    model, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 3)
    fused, scale = lowered(model, x), torch.rand(3)
    schedule = best_schedule(fused.step_list("sweep", 2), len(x), 1)
    want = launch(schedule, x, fused.tensors([x]), scale, True)
    for parameter in () if warm else model.parameters():
        parameter.data = parameter.data.clone()

    def rebind():
        for tensor in (x, scale, *model.parameters()):
            memory = weakref.ref(tensor.untyped_storage())
            tensor.data = torch.empty(0)
            assert memory() is not None

    before_each_native_call(monkeypatch, rebind)
    assert all(map(torch.equal, launch(schedule, x, fused.tensors([x]), scale, True), want))


def test_threads_give_the_same_bits(monkeypatch):
    monkeypatch.undo()
    model, x = random_network(3).model(), random_case(3).arguments[torch.float32][0]
    fused = lowered(model, x)
    with ThreadPoolExecutor(3) as pool:
        grams = list(pool.map(lambda _: run(fused, "sweep", x)[1], range(12)))
    assert all(torch.equal(gram, grams[0]) for gram in grams)


FORKS = """
import os, signal, threading, torch, spatialvar_cuda as sv
from torch import nn

torch.set_num_threads(2)
model = nn.Sequential(nn.Linear(8, 16), nn.ELU(), nn.Linear(16, 8))
x, done = torch.randn(256, 8), threading.Event()
want = sv.curvature(model, x).hessian_gram

def serve():
    while not done.is_set():
        sv.curvature(model, x)

threading.Thread(target=serve).start()
statuses = []
for _ in range(3):
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(not torch.equal(sv.curvature(model, x).hessian_gram, want))
    statuses.append(os.waitpid(child, 0)[1])
    statuses.append(not torch.equal(sv.curvature(model, x).hessian_gram, want))
done.set()
assert not any(statuses), statuses
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_run_on_threads_while_its_parent_serves():
    result = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_wrong_arguments_are_refused():
    x, weight = torch.ones(4, 3), torch.ones(2, 3)
    schedule = best_schedule(lowered(lambda x: F.linear(x, weight), x).step_list("jets", 2), 4, 1)
    freed = weight.clone()
    freed.untyped_storage().resize_(0)
    for error, message, arguments in [
        (ValueError, "shape", (x[:, :2], [weight])),
        (ValueError, "shape", (x, [weight.T])),
        (TypeError, "dtype", (x, [weight.double()])),
        (ValueError, "on cpu", (x, [weight.to("meta")])),
        (ValueError, "in memory", (x, [freed])),
        (TypeError, "dtype", (x.half(), [weight])),
        (ValueError, "reads 1 tensors", (x, [])),
        (ValueError, "scale must have shape", (x, [weight], torch.ones(4))),
        (ValueError, "output must have shape", (x, [weight], None, False, torch.ones(3, 2))),
        (ValueError, "contiguous", (x, [weight], None, False, torch.ones(2, 4).T)),
        (TypeError, "output must have dtype", (x, [weight], None, False, torch.ones(4, 2).half())),
    ]:
        with pytest.raises(error, match=message):
            launch(schedule, *arguments)
    for misfit in (schedule._replace(workspace_bytes=64), schedule._replace(samples=32)):
        with pytest.raises(ValueError, match="schedule"):
            launch(misfit, x, [weight])


def test_weights_made_in_inference_mode_are_served():
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 3)
    assert "fused" in sv.explain(model, x).reasons[0]
    assert sv.curvature(model, x).hessian_gram.isfinite().all()
