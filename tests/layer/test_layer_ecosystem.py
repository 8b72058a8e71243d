"""The layer under autocast, compilation, export, DDP and CUDA graphs."""

import copy
import gc
import io
import shutil
import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import spatialvar_cuda as sv


def trained(device="cpu", **options):
    """A layer whose head has left its start, around a model with buffers, and a batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, 4))
    x, y = torch.randn(16, 3), torch.randn(16, 4)
    y[0, 1] = torch.nan
    layer = sv.SpatialVariance(model, 8 if "at" in options else 3, 4, **options).initialize(x, y)
    nn.init.normal_(layer.head.last.weight, std=0.1)
    return layer.to(device), x.to(device), y.to(device)


def loss_of(layer, x, y):
    return -layer(x).log_prob(y).mean()


def step(layer, x, y, loss_function=loss_of):
    layer.zero_grad()
    loss = loss_function(layer, x, y)
    loss.backward()
    return [loss.detach(), *(p.grad for p in layer.parameters())]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"at": "0"}])
def test_autocast(dtype, options, device):
    layer, x, y = trained(device, **options)
    want = layer.eval()(x).covariance_matrix
    with torch.autocast(device.type, dtype):
        dist = layer(x)
        covariance, loss = dist.covariance_matrix, -dist.log_prob(y).mean()
    loss.backward()
    assert covariance.dtype == loss.dtype == torch.float32
    assert_close(covariance, want, **({"rtol": 0.03, "atol": 0.03} if options else {}))
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, device):
    layer, x, y = trained(device)
    with mode():
        dist = layer.eval()(x.clone())
        got = dist.covariance_matrix, dist.log_prob(y)
    assert_close(got, (layer(x).covariance_matrix, layer(x).log_prob(y)))
    assert all(value.isfinite().all() for value in step(layer, x, y))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_checkpointing_inside_the_model(device):
    layer, x, y = trained(device)
    want = step(copy.deepcopy(layer), x, y)
    layer.model = Checkpointed(*layer.model)
    assert_close(step(layer, x, y), want)


def test_checkpointing_around_the_layer(device):
    layer, x, y = trained(device)
    layer = copy.deepcopy(layer).eval()  # a copy, so that this call also records the model
    want = step(copy.deepcopy(layer), x, y)
    assert_close(step(layer, x, y, partial(checkpoint, loss_of, use_reentrant=False)), want)


def test_checkpointing_that_would_change_the_terms_is_refused(device):
    with pytest.raises(RuntimeError, match="Checkpoint inside the model"):
        step(*trained(device), partial(checkpoint, loss_of, use_reentrant=False))


def test_a_frozen_model_keeps_its_mean_bit_for_bit(device):
    layer, x, y = trained(device)
    want = layer.model.eval().requires_grad_(False)(x)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01, weight_decay=0.1)
    losses = []
    for _ in range(3):
        losses.append(step(layer, x, y)[0])
        optimizer.step()
    assert torch.equal(layer(x).mean, want) and losses[2] < losses[0]


@pytest.fixture
def compiled():
    yield lambda function, **options: torch.compile(function, backend="aot_eager", **options)
    torch.compiler.reset()


@pytest.mark.parametrize("what", ["model", "layer", "step", "step with at"])
def test_compiled_equals_eager(what, compiled, device):
    layer, x, y = trained(device, **({"at": "0"} if what == "step with at" else {}))
    other, loss_function = copy.deepcopy(layer), loss_of
    if what == "model":
        other.model = compiled(other.model)
    elif what == "layer":
        other = compiled(other)
    else:
        loss_function = compiled(loss_of)
    for _ in range(2):
        assert_close(step(other, x, y, loss_function), step(layer, x, y))
        for each in (layer, other):
            next(each.parameters()).data.mul_(1.5)
    assert_close(list(other.buffers()), list(layer.buffers()))


@pytest.mark.skipif(shutil.which("c++") is None, reason="Inductor needs a C++ compiler")
def test_a_step_compiled_by_inductor_equals_eager(device):
    layer, x, y = trained(device)
    other, loss_function = copy.deepcopy(layer), torch.compile(loss_of, backend="inductor")
    try:
        for _ in range(2):
            got = step(other, x, y, loss_function)
            assert_close(got, step(layer, x, y), rtol=1e-4, atol=1e-5)
            for each in (layer, other):
                next(each.parameters()).data.mul_(1.5)
    finally:
        torch.compiler.reset()


def test_the_loss_compiles_to_one_graph_and_still_checks(compiled):
    def scores(mean, covariance, y):
        return sv.gaussian_nll(mean, covariance, y) + sv.cmae(mean.detach(), covariance.detach(), y)

    mean, y = torch.randn(5, 2, requires_grad=True), torch.randn(5, 2)
    covariance = torch.tensor([[2.0, 1], [1, 3]], requires_grad=True)
    fused = compiled(scores, fullgraph=True)
    got, want = fused(mean, covariance, y), scores(mean, covariance, y)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(loss, (mean, covariance)) for loss in (got, want)))
    with pytest.raises(ValueError, match="positive definite"):
        fused(mean, (-covariance).detach().requires_grad_(), y)


def test_export_save_and_load():
    layer, x, y = trained()
    batch = torch.export.Dim("batch")
    program = torch.export.export(layer.eval(), (x,), dynamic_shapes=({0: batch},))
    assert "ops.spatialvar" not in program.graph_module.code
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x, y = torch.randn(5, 3), y[:5]
    got, want = torch.export.load(file).module()(x), layer(x)
    assert_close((got.mean, got.covariance_matrix), (want.mean, want.covariance_matrix))
    assert_close(got.log_prob(y), want.log_prob(y))


def run_rank(rank, store):
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    check_rank(rank)
    # Gloo's threads abort the process if they outlive the interpreter, so nothing may hold them.
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()


def check_rank(rank):
    layer, x, y = trained()
    shards = [(x[i::2], y[i::2]) for i in range(2)]
    for options in ({}, {"find_unused_parameters": True}):
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(layer), **options)
        alone = [step(copy.deepcopy(layer), *shard)[1:] for shard in shards]
        want = [(a + b) / 2 for a, b in zip(*alone, strict=True)]
        assert_close(step(parallel, *shards[rank])[1:], want)
        step(parallel, *shards[rank])  # an unused parameter raises on the second step
    # DDP around the model alone, whose forward pass the terms must not run again.
    layer.model = nn.parallel.DistributedDataParallel(layer.model)
    assert_close(step(layer, *shards[rank])[1:7], want[:6])
    step(layer, *shards[rank])


@pytest.mark.skipif(not distributed.is_available(), reason="torch lacks distributed support")
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)


def host_reads(layer, x, y):
    """The ops of a warm step that would wait for a GPU."""
    step(layer, x, y)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        step(layer, x, y)
    reads = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"}
    return [event.name for event in trace.events() if event.name in reads]


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_step_reads_no_value_when_validation_is_off(backend):
    assert host_reads(*trained(backend=backend))
    assert not host_reads(*trained(backend=backend, validate_args=False))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"at": "0"}, {"input_covariance": torch.ones(3) / 9}])
def test_a_warm_step_never_waits_for_the_gpu(options, never_waiting):
    layer, x, y = trained("cuda", **options)
    on_cpu = trained(**options)
    step(layer, x, y)
    step(*on_cpu)
    want = step(*on_cpu)
    with never_waiting():
        got = step(layer, x, y)
    assert_close(got, want, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.gpu
def test_a_captured_training_step_tracks_the_eager_one(capture):
    def trainer():
        layer, x, y = trained("cuda")
        optimizer = torch.optim.SGD(layer.parameters(), 0.01, 0.9)

        def update():
            loss = step(layer, x, y)[0]
            optimizer.step()
            return loss

        return update

    graph, loss = capture(trainer())
    eager = trainer()
    want = [eager().item() for _ in range(8)][3:]  # the warm-up took three steps
    got = []
    for _ in want:
        graph.replay()
        got.append(loss.item())
    assert got == pytest.approx(want, rel=1e-4) and got[-1] < got[0]


@pytest.mark.gpu
def test_cuda_graph_capture_of_a_step(capture):
    layer, x, y = trained("cuda")
    graph, captured = capture(partial(step, layer, x, y))
    x.normal_()
    next(layer.parameters()).data.mul_(1.5)
    want = step(copy.deepcopy(layer), x, y)
    graph.replay()
    assert_close(captured, want)


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
