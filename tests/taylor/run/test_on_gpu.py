"""The engine on a GPU. ``test_fake_cuda.py`` runs these without one."""

import gc
from functools import partial

import pytest
import torch
from gpu_blocks import GPU_BLOCKS, STRAYS, UPLOADING, around
from taylor_blocks import mlp
from taylor_oracle import assert_terms, every_plan, oracle
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda._common import cuda_graphs
from spatialvar_cuda.taylor.capture import cache
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.graph import lanes
from spatialvar_cuda.taylor.run.lowering import lower

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path"),
    pytest.mark.filterwarnings("error:spatialvar_cuda is using another backend"),
]


def assert_float32_terms(got, want):
    assert all(term.is_cuda for term in got[:2])
    assert_terms([term.cpu() for term in got[:2]], want, 1e-4)


def placed(model, x):
    """Both on the GPU, and their true terms."""
    want = oracle(model, x)
    return model.cuda(), x.cuda(), want


@pytest.mark.parametrize("name", GPU_BLOCKS)
def test_a_block_is_exact_by_every_plan_and_never_waits(name, never_waiting):
    model, x, want = placed(around(name), torch.randn(2, 3))
    for got in every_plan(model, x):
        assert_float32_terms(got, want)
    assert sv.explain(model, x).launches > 0
    # A fake device has no fused executor, so no plan has tried this there.
    lower(cache.memory_of(model).recording(Problem.of(model, x, (), None), 2**30).program)
    if name not in UPLOADING:
        with never_waiting():
            assert every_plan(model, x)


@pytest.mark.parametrize("name", ["cpu_attribute", *UPLOADING])
def test_a_cpu_tensor_of_the_model_is_read_on_every_call(name):
    model, x = around(name), torch.randn(2, 3)
    sv.curvature(model.cuda(), x.cuda())
    next(module for module in model.modules() if hasattr(module, "held")).held.add_(2)
    got = sv.curvature(model, x.cuda())
    assert_float32_terms(got, oracle(model.cpu(), x))


def test_context_on_the_cpu_may_be_a_number_or_indices():
    def model(x, gain, order):
        return (gain * x).sin().gather(1, order.to(x.device)) * x

    x, order = torch.randn(4, 3), torch.rand(4, 3).argsort(1)
    for gain in torch.tensor([0.5, 2.0]):
        got = sv.curvature(model, x.cuda(), gain, order)
        want = oracle(lambda x, order, gain=gain: model(x, gain, order), x, order)
        assert_float32_terms(got, want)


@pytest.mark.parametrize("name", ["GRU", "LSTM", "cpu_scalar", "assign_by_mask"])
def test_gradients_pass_through_the_terms(name):
    def gradient(model, x):
        terms = sv.curvature(model, x, differentiable=True)
        return torch.autograd.grad(sum(term.sum() for term in terms), model[0].weight)[0].cpu()

    model, x = around(name).double(), torch.randn(2, 3).double()
    want = gradient(model, x)
    torch.testing.assert_close(gradient(model.cuda(), x.cuda()), want)


def convolutional():
    """Wide enough that cuBLAS and cuDNN would take the tensor cores."""
    layers = nn.Linear(3, 1024), nn.Unflatten(1, (64, 4, 4)), nn.Conv2d(64, 64, 3), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 2))


@pytest.fixture(params=["highest", "high"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield request.param
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("strategy", ["jets", "sweep", "autodiff"])
def test_tf32_does_not_reach_the_terms(strategy, matmul_precision):
    model, x, want = placed(convolutional(), torch.randn(16, 3))
    assert_float32_terms(sv.curvature(model, x, strategy=strategy), want)
    assert torch.get_float32_matmul_precision() == matmul_precision


def test_tf32_does_not_loosen_the_check_of_a_recording(matmul_precision):
    class Drifting(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (1.01 if len(x) > 1 else 1)

    with pytest.raises(ValueError, match="does not give its output"):
        sv.curvature(Drifting(convolutional()).cuda(), torch.randn(16, 3).cuda(), strategy="jets")


@pytest.mark.parametrize("make", [convolutional, partial(around, "LSTM")], ids=["conv", "LSTM"])
def test_a_model_that_rounds_is_not_recorded_again(make, matmul_precision):
    model, x = make().cuda().eval(), torch.randn(16, 3).cuda()
    layer = sv.SpatialVariance(model, 3, 2, validate_args=True)
    layer(x)
    memory = cache.memory_of(model)
    ((*_, program),) = memory._recordings
    for _ in range(3):
        layer(torch.randn_like(x))
    assert [kept for *_, kept in memory._recordings] == [program]
    assert program.uses_cudnn and not memory.faithful


def test_a_model_that_does_not_round_is_compared_with_its_replay():
    model = mlp(3, 2).float().cuda().eval()
    sv.SpatialVariance(model, 3, 2, validate_args=True)(torch.randn(4, 3).cuda())
    assert cache.memory_of(model).faithful


@pytest.mark.parametrize("strategy", ["auto", "jets", "sweep"])
@pytest.mark.parametrize("name", ["SiLU", "Conv2d", "LSTM", "buffer", *list(STRAYS)[::6]])
def test_a_captured_call_follows_inputs_and_weights_and_outlives_caches(name, strategy, capture):
    model, x = around(name).cuda(), torch.randn(5, 3).cuda()
    graph, got = capture(lambda: sv.curvature(model, x, strategy=strategy))
    cache.memory_of(model).forget()
    lanes._triangle.cache_clear()
    gc.collect()
    litter = []
    for stream in (graph.stream, torch.cuda.current_stream()):  # each reuses what it freed
        with torch.cuda.stream(stream):
            litter += [torch.zeros(64, dtype=torch.int64, device="cuda") for _ in range(512)]
    torch.cuda.synchronize()
    x.normal_()
    model[0].weight.data.mul_(1.5)
    graph.replay()
    torch.cuda.synchronize()
    assert_float32_terms(got, oracle(model.cpu(), x.cpu()))


@pytest.mark.parametrize("name", ["SiLU", "Conv2d"])
def test_a_call_runs_on_the_current_stream(name):
    model, late, want = placed(around(name), torch.randn(64, 3))
    x, stream = torch.randn_like(late), torch.cuda.Stream()
    sv.curvature(model, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        sv.curvature(model, x)
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would read the old x.
        got = sv.curvature(model, x.copy_(late))
    stream.synchronize()
    assert_float32_terms(got, want)


def test_a_capture_owns_its_pairs_and_keeps_the_literals(monkeypatch):
    model, x = around("cpu_indices").cuda(), torch.randn(2, 3).cuda()
    sv.curvature(model, x)
    cached = lanes.triangle(3, x)
    assert lanes.triangle(3, x) is cached
    monkeypatch.setattr(cuda_graphs, "_captured", {})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert lanes.triangle(3, x) is not cached
    sv.curvature(model, x)
    assert [0, 2, 2] in [tensor.tolist() for tensor in cuda_graphs._captured.values()]
