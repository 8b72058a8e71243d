"""``at``, context, ``order``, ``input_covariance``, ``differentiable``, the sketch and memory."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch
from taylor_blocks import BLOCKS, WIDTH, mlp, shaken, stage
from taylor_oracle import assert_terms, derivatives, every_plan, grams, oracle
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import spatialvar_cuda as sv
from spatialvar_cuda.kernels._fused.launch import release_workspace
from spatialvar_cuda.taylor import Options, taylor_terms
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.capture.record import record
from spatialvar_cuda.taylor.run.execute import execute
from spatialvar_cuda.taylor.run.planner import Job, candidates
from spatialvar_cuda.taylor.run.seed import Seed

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")
every_strategy = pytest.mark.parametrize("strategy", ["auto", "jets", "sweep", "autodiff"])


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder, self.decoder = nn.Embedding(9, 5), mlp(5, 3), mlp(3, 5)

    def decode(self, code, skip):
        return (self.decoder(code) * skip).tanh()[:, :4].view(-1, 2, 2)

    def forward(self, tokens):
        skip = self.embed(tokens).mean(1)
        code = self.encoder(skip)
        return self.decode(code, skip), code, "an extra"


@every_strategy
def test_at_holds_skip_connections_fixed(strategy):
    model, tokens = Skipping().double(), torch.randint(9, (3, 4))
    skip = model.embed(tokens).mean(1).detach()
    want = oracle(model.decode, model.encoder(skip), skip)
    assert_terms(sv.curvature(model, tokens, at="encoder", strategy=strategy), want)


def test_ops_before_at_need_no_rule():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.point, self.head = nn.Identity(), mlp(3, 2)

        def forward(self, x):
            return self.head(self.point(torch.fft.rfft(x).abs()))

    model, x = Model(), rows(3, 4)
    assert_terms(sv.curvature(model, x, at="point"), oracle(model.head, torch.fft.rfft(x).abs()))


class Masked(nn.Module):
    """Its encoder reads the mask into Python, as Hugging Face's do."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(3, 4), mlp(4, 2)

    def decode(self, code, skip, mask):
        return (self.decoder(code * mask) * skip).sin()

    def forward(self, x, mask):
        x = x if mask.all() else x * 2
        return self.decode(self.encoder(x), x[:, :2].cos(), mask)


@pytest.mark.parametrize("batch", [1, 4, 5])
def test_control_flow_before_at_stays_fast(batch):
    model = Masked()
    for gain in (1, 2):
        x, mask = rows(batch, 3), torch.ones(batch, 4, dtype=torch.bool)
        mask[-1, 0] = gain == 1
        code, skip = model.encoder(gain * x), (gain * x)[:, :2].cos()
        got = sv.curvature(model, x, mask, at="encoder")
        assert_terms(got, oracle(model.decode, code, skip, mask))
    fast, slow = (
        gradients(
            sv.curvature(model, x, mask, at="encoder", differentiable=True, strategy=s),
            [*model.parameters()],
        )
        for s in ("auto", "autodiff")
    )
    torch.testing.assert_close(fast, slow)


@every_strategy
def test_context_is_held_fixed(strategy):
    body, x = mlp(3, 2), rows(4, 3)

    def model(x, own, shared, index):
        return body(x * own + shared.sum(0)).sin() * shared[index, :2]

    for _ in range(2):
        context = rows(4, 3), rows(5, 3), torch.randint(5, (4,))
        assert_terms(
            sv.curvature(model, x, *context, strategy=strategy), oracle(model, x, *context)
        )


@pytest.mark.parametrize("batch", [1, 19])
def test_context_joins_the_fused_executor(batch):
    body, film, table, token = mlp(7, 4), mlp(2, 8), nn.Embedding(5, 4).double(), rows(1, 2)

    def model(x, action, label, allowed):
        gain, shift = film(action).chunk(2, 1)
        hidden = body(torch.cat((x, action, token.expand(len(x), -1)), 1)) * gain + shift
        hidden = (hidden - table(label)).tanh() / (2 + action[:, :1].cos())
        return (hidden + allowed.double().log()).softmax(1) + hidden * allowed

    for _ in range(2):
        x, allowed = rows(batch, 3), torch.arange(4) != torch.randint(4, (batch, 1))
        context = rows(2, batch).T, torch.randint(5, (batch,)), allowed
        want = oracle(model, x, *context)
        for got in every_plan(model, x, *context):
            assert_terms(got, want)
    assert "fused" in sv.explain(model, x, *context).reasons[0]


def test_shared_context_that_has_B_rows_by_chance():
    body, x, table = mlp(3, 2), rows(4, 3), rows(4, 3)

    def model(x, table):
        return body(x + table.sum(0))

    with pytest.warns(RuntimeWarning, match="slow path"):
        got = sv.curvature(model, x, table)
    assert_terms(got, oracle(lambda x: model(x, table), x))


@every_strategy
def test_order_one(strategy):
    model, x = mlp(3, 2), rows(4, 3)
    first, _ = oracle(model, x)
    assert_terms(sv.curvature(model, x, order=1, strategy=strategy), (first, 0 * first))


@pytest.mark.parametrize("kind", ["variances", "matrix", "per sample", "singular"])
def test_input_covariance_and_the_trace(kind):
    model, x = mlp(10, 3), rows(2, 10)
    root = rows(2, 10, 4 if kind == "singular" else 12)
    matrix = root @ root.mT if kind == "per sample" else root[0] @ root[0].T
    given = matrix.diagonal() if kind == "variances" else matrix
    matrix = (given.diag() if kind == "variances" else matrix).expand(2, 10, 10)
    jacobian, hessian = derivatives(model, x)
    weighted = hessian @ matrix[:, None]
    want = jacobian @ matrix @ jacobian.mT, torch.einsum("bipq,bjqp->bij", weighted, weighted)
    slow = taylor_terms(model, x, (), Options("autodiff"), given, trace=True)
    for got in [slow, *every_plan(model, x, covariance=given, trace=True)]:
        assert_terms(got, want)
        torch.testing.assert_close(got.hessian_trace, torch.einsum("bipp->bi", weighted))


def gradients(terms, tensors):
    weights = torch.randn(terms[0].shape, generator=torch.Generator().manual_seed(1))
    loss = (terms[0] * weights).sum() + (terms[1] * weights.flip(0)).sum()
    return torch.autograd.grad(loss, tensors, materialize_grads=True)


@pytest.mark.parametrize(
    "options",
    [{"strategy": name} for name in ("jets", "sweep", "autodiff")] + [{"memory_limit": 4e5}],
    ids=str,
)
@pytest.mark.parametrize(
    "name", ["ELU", "BatchNorm1d", "MultiheadAttention", "Conv2d", "atan2", "AvgPool2d"]
)
def test_gradients_reach_weights_and_x(name, options):
    assert name in BLOCKS
    model = nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh(), stage(name, 2), nn.Tanh())
    model, x = shaken(model).double().eval(), rows(6, 3).requires_grad_()
    tensors = [x, *model.parameters()]
    slope = torch.func.jacrev(lambda row: model(row[None])[0])
    exact = [torch.stack([f(row) for row in x]) for f in (slope, torch.func.jacrev(slope))]
    got = sv.curvature(model, x, differentiable=True, **options)
    torch.testing.assert_close(gradients(got, tensors), gradients(grams(*exact), tensors))
    assert not sv.curvature(model, x, **options).hessian_gram.requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    model, x = mlp(3, 2, nn.Softsign(), nn.Softshrink(0.01)), rows(3, 3).requires_grad_()

    def loss(x):
        return sv.curvature(model, x, differentiable=True).hessian_gram.sum()

    checkpoint(loss, x, use_reentrant=reentrant).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(loss(x), x)[0])


def test_torch_func_transforms_are_refused_by_name():
    with pytest.raises(RuntimeError, match="torch.func transform"):
        torch.func.grad(lambda x: sv.curvature(torch.sin, x)[0].sum())(rows(2, 2))


def test_gradients_of_a_wide_input():
    model, x = mlp(60, 2), rows(3, 60)
    model[0].weight.data[0] = 0
    fast, slow = (
        gradients(sv.curvature(model, x, differentiable=True, strategy=s), list(model.parameters()))
        for s in ("auto", "autodiff")
    )
    torch.testing.assert_close(fast, slow)


def test_the_sketch_is_unbiased_and_its_error_falls_as_the_root_of_probes():
    model, x, repeats = mlp(6, 3), rows(1, 6), 1000
    first, second = oracle(model, x)
    errors = []
    for probes in (1, 4, 16, 64):
        got = sv.curvature(model, x.expand(repeats, -1), strategy="sketch", probes=probes)
        assert_terms(got[:1], [first.expand(repeats, -1, -1)])
        error = got.hessian_gram - second
        assert (error.mean(0).abs() < 4 * error.std(0) / repeats**0.5).all()
        errors.append(error.square().mean().sqrt().item() * probes**0.5)
    assert max(errors) < 1.3 * min(errors)


def peak_bytes(function):
    """The most that torch's allocator held at once during a call, beside the results."""
    release_workspace()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        results = function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes)) - sum(result.nbytes for result in results)


@pytest.mark.parametrize("strategy", ["jets", "sweep", "autodiff"])
def test_chunks_of_samples_and_lanes_give_the_same_terms_within_the_limit(strategy):
    model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.GELU(), nn.Flatten(), mlp(88, 20)).double()
    x = rows(3, 1, 24)
    want = sv.curvature(model, x, strategy="autodiff")
    limit, reasons, calls = sv.explain(model, x, strategy=strategy).memory, "", {}
    with pytest.raises(ValueError, match="memory_limit"):
        while True:
            limit *= 0.6
            reasons += str(sv.explain(model, x, strategy=strategy, memory_limit=limit))
            calls[limit] = partial(sv.curvature, model, x, strategy=strategy, memory_limit=limit)
            assert_terms(calls[limit](), want)
    assert ("1 samples" if strategy == "autodiff" else "groups") in reasons
    for limit in (max(calls), min(calls)):
        assert peak_bytes(calls[limit]) <= limit


@pytest.mark.parametrize(
    ("strategy", "backend"),
    [(s, b) for s in ("jets", "sweep") for b in ("auto", "torch")] + [("autodiff", "auto")],
)
def test_a_batch_is_cut_to_less_memory_than_it_would_take(strategy, backend):
    model, x, options = mlp(8, 2), rows(128, 8), {"strategy": strategy, "backend": backend}
    call = partial(sv.curvature, model, x, **options)
    want = call()
    limit = peak_bytes(call) * 0.7
    assert peak_bytes(partial(call, memory_limit=limit)) <= limit
    assert_terms(call(memory_limit=limit), want)
    fused = "fused" in sv.explain(model, x, memory_limit=limit, **options).reasons[0]
    assert fused == (backend == "auto" and strategy != "autodiff")


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("options", [Options(), Options(order=1), Options("sketch")], ids=str)
def test_every_plan_can_fill_in_the_models_output(options, graph):
    model, x = nn.Sequential(mlp(20, 6), nn.Unflatten(1, (2, 3))), rows(7, 20)
    program, want = record(Problem.of(model, x, (), None)), model(x).detach().flatten(1)
    plans = list(candidates(program, options, Job(len(x), x.device, 1, True, graph, False)))
    assert any(plan.fused for plan in plans) == (not graph and options.strategy == "auto")
    for plan in plans + [replace(plan, rows=2) for plan in plans]:
        output = torch.full_like(want, torch.nan)
        with torch.set_grad_enabled(graph):
            terms = execute(program, plan, [x], Seed(20), options, False, output)
        torch.testing.assert_close(output, want, rtol=1e-12, atol=1e-12)
        assert not output.requires_grad
        if graph:  # Chunks are computed again for the gradient, when the buffer may be in use.
            output.zero_()
            terms.jacobian_gram.sum().backward()
            assert not output.any()


def test_a_job_that_cannot_fit_is_refused_with_its_cost_and_the_ways_out():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(2, 3, 224, 224)
    with pytest.raises(ValueError, match=r"m = 150,528.*iB.*multiply-adds.*at=.*order=1.*sketch"):
        sv.curvature(model, x)
    assert sv.curvature(model, x, order=1).jacobian_gram.isfinite().all()
    assert sv.curvature(model, x, strategy="sketch", probes=1).hessian_gram.isfinite().all()
