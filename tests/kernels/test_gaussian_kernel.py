"""The native Gaussian kernels against their twin, their gradients and their registration."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from spatialvar_cuda.kernels import _native
from spatialvar_cuda.kernels._gaussian import twin
from spatialvar_cuda.kernels._gaussian.checks import example
from spatialvar_cuda.kernels._gaussian.launch import OPS
from spatialvar_cuda.kernels._gaussian.op import evaluate
from spatialvar_cuda.kernels._gaussian.twin import Parts

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-10}


def leaves(mean, target, parts):
    return [None if t is None else t.detach().requires_grad_() for t in (mean, target, *parts)]


def results(backend, mean, target, parts, group_size=1, whole=False):
    """Every op's results, then every gradient of log_prob."""
    run = (evaluate(op, mean, target, parts, whole, backend, None, group_size) for op in OPS)
    found = [result for each in run for result in each]
    inputs = leaves(mean, target, parts)
    (out,) = evaluate("log_prob", *inputs[:2], Parts(*inputs[2:]), whole, backend, None)
    weights = torch.linspace(-1, 2, len(out)).to(out)
    return found + list(torch.autograd.grad(out, [t for t in inputs if t is not None], weights))


def assert_matches_twin(mean, target, parts, **options):
    got, want = (results(name, mean, target, parts, **options) for name in ("native", "torch"))
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        size = b.nan_to_num(0).abs().max().item() if b.numel() else 0
        atol = TOLERANCE[b.dtype] * size
        torch.testing.assert_close(a, b, rtol=0, atol=atol, equal_nan=True, msg=f"result {index}")


@pytest.fixture(autouse=True)
def _nan_in_fresh_buffers(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", _filled(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", _filled(torch.empty_like))


def _filled(make):
    def filled(*args, **kwargs):
        out = make(*args, **kwargs)
        return out.fill_(math.nan) if type(out) is torch.Tensor and out.is_floating_point() else out

    return filled


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("batch", "n", "r", "group_size"),
    [
        (0, 3, 2, 1),
        (1, 1, 1, 1),
        (9, 2, 0, 2),
        (17, 9, 18, 3),
        (8, 28, 5, 2),
        (3, 33, 0, 33),
        (9, 16, 32, 4),
        (2, 32, 0, 1),
    ],
)
def test_native_matches_twin(batch, n, r, group_size, dtype, device):
    assert_matches_twin(*example(batch, n, r, device, dtype), group_size=group_size, whole=r == 0)


@pytest.mark.parametrize("target", _native.CPU_TARGETS)
def test_every_instruction_set_matches_twin(target, monkeypatch):
    loaded = _native.extension()
    if target not in loaded.targets:
        pytest.skip(f"this CPU lacks {target}")
    monkeypatch.setattr(_native, "extension", lambda: loaded._replace(cpu_target=target))
    for dtype in TOLERANCE:
        assert_matches_twin(*example(11, 10, 7, CPU, dtype), group_size=2)


@pytest.mark.parametrize("absent", [(1, 2), (3, 4), (5,), (1, 2, 3, 4), (1, 2, 5)])
def test_any_term_may_be_absent(absent, device):
    mean, target, parts = example(5, 4, 8, device, torch.float64)
    assert_matches_twin(
        mean, target, Parts(*(None if i in absent else p for i, p in enumerate(parts)))
    )


def test_strided_shared_and_transposed_inputs(device):
    mean, target, parts = example(10, 4, 6, device, torch.float64)
    wide = torch.cat((parts.factor.flatten(1), parts.k1[:, None]), 1)
    parts = parts._replace(
        factor=wide[:, :-1].unflatten(1, (4, 6)),
        k1=wide[:, -1],
        k2=parts.k2[:1].expand(10),
        jacobian_gram=parts.jacobian_gram.mT,
        hessian_gram=parts.hessian_gram[:1].expand(10, 4, 4),
    )
    assert_matches_twin(mean.T.contiguous().T, target[:1].expand(10, 4), parts)


def test_results_do_not_depend_on_threads_or_neighbours():
    mean, target, parts = example(203, 12, 12, CPU, torch.float64)
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(results("native", mean, target, parts))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)
    last = Parts(*(None if part is None else part[-1:] for part in parts))
    assert results("native", mean[-1:], target[-1:], last)[0] == runs[0][0][-1]


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_log_determinant_neither_overflows_nor_underflows(scale, device):
    mean, target, parts = example(3, 32, 0, device, torch.float64)
    assert_matches_twin(mean * scale**0.5, target * scale**0.5, Parts(parts.covariance * scale))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_failed_row_spoils_itself_alone(backend, device):
    mean, target, parts = example(6, 3, 0, device, torch.float64)
    target = target.nan_to_num(0.0)
    clean = results(backend, mean, target, parts)
    parts.covariance[0] *= -1
    parts.covariance[1, 0, 1] += 5
    mean[2, 0] = math.nan
    target[3, 2] = math.inf
    for got, want in zip(results(backend, mean, target, parts), clean, strict=True):
        if got.ndim == 0:
            assert got.isnan()
        elif got is not parts.covariance and not torch.equal(got, parts.covariance):
            assert got[:4].reshape(4, -1).isnan().any(1).all()
            assert torch.equal(got[4:], want[4:])


def test_sizes_past_the_limit_go_to_the_twin(device):
    mean, target, parts = example(2, 170, 0, device, torch.float64)
    got, want = (
        evaluate("log_prob", mean, target, parts, True, b, None) for b in ("auto", "torch")
    )
    assert torch.equal(got[0], want[0])
    with pytest.raises(RuntimeError, match="n = 170"):
        evaluate("log_prob", mean, target, parts, True, "native", None)
    inputs = leaves(mean, target, parts)
    (out,) = evaluate("log_prob", *inputs[:2], Parts(*inputs[2:]), True, "auto", None)
    out.backward(out.new_tensor([-1, 2]))
    torch.testing.assert_close(inputs[2].grad, results("torch", mean, target, parts)[-1])


@pytest.mark.parametrize("r", [0, 2])
@pytest.mark.parametrize("op", OPS)
def test_gradients_match_finite_differences(op, r, device):
    mean, target, parts = example(2, 4, r, device, torch.float64)
    hidden = torch.tensor([[0, math.nan, 0, 0], [0, 0, 0, 0]], device=device)
    inputs = leaves(mean, target.nan_to_num(0.0), parts)

    def function(mean, target, *parts):
        return tuple(evaluate(op, mean, target + hidden, Parts(*parts), False, "native", None, 2))

    assert gradcheck(
        function, inputs, check_batched_grad=True, check_forward_ad=True, fast_mode=True
    )
    if op in ("log_prob", "condition"):
        assert gradgradcheck(function, inputs, fast_mode=True)


def test_a_transform_may_wrap_the_backward_pass_alone():
    mean, target, parts = example(3, 4, 0, CPU, torch.float64)
    (out,) = evaluate("log_prob", mean.requires_grad_(), target, parts, True, "native", None)

    def pull_back(weights):
        return torch.autograd.grad(out, mean, weights, create_graph=True)[0]

    weights = torch.randn_like(out)
    value, tangent = torch.func.jvp(pull_back, (weights,), (2 * weights,))
    torch.testing.assert_close(tangent, 2 * value)


def test_an_input_computed_from_another_is_counted_once():
    def gradient(backend):
        mean = torch.tensor([[0.3, -0.2]], dtype=torch.float64, requires_grad=True)
        parts = Parts(factor=torch.eye(2) + mean[:, None])
        (out,) = evaluate("mahalanobis", mean, torch.ones_like(mean), parts, False, backend, None)
        return torch.autograd.grad(out, mean)

    torch.testing.assert_close(gradient("native"), gradient("torch"))


@pytest.mark.parametrize("r", [0, 4])
@pytest.mark.parametrize("how", ["checkpoint", "offload", "new storage"])
def test_backward_reads_the_saved_tensors_wherever_they_now_lie(how, r, device):
    mean, target, parts = example(5, 3, r, device, torch.float64)
    want = results("torch", mean, target, parts)
    inputs = leaves(mean, target, parts)
    present = [t for t in inputs if t is not None]
    copies = []

    def function(*tensors):
        copies.extend(None if t is None else t.clone() for t in tensors)
        return evaluate("log_prob", *copies[-8:-6], Parts(*copies[-6:]), False, "native", None)[0]

    if how == "checkpoint":
        out = checkpoint(function, *inputs, use_reentrant=False)
    elif how == "offload":
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            out = function(*inputs)
    else:
        out = function(*inputs)
    for copy in copies:
        if copy is not None:
            old = copy.data
            copy.data = old.clone()
            old.fill_(math.nan)
    got = torch.autograd.grad(out, present, torch.linspace(-1, 2, 5).to(out))
    torch.testing.assert_close(got, want[-len(present) :])


def test_backward_twin_matches_autograd():
    mean, target, parts = example(5, 4, 3, CPU, torch.float64)
    wanted = [value is not None for value in (mean, target, *parts)]
    upstream = torch.linspace(-1, 2, 5).double()
    got = twin.backward(upstream, mean, target, parts, False, wanted)
    torch.testing.assert_close(got, results("torch", mean, target, parts)[-7:])


@pytest.mark.parametrize("op", [*OPS, "log_prob_backward"])
def test_opcheck(op, device, monkeypatch):
    monkeypatch.undo()
    mean, target, parts = example(3, 4, 2, device, torch.float32)
    args = (mean, target.nan_to_num(0.0), *parts, False)
    if op == "log_prob_backward":
        args = (mean[:, 0], *args, [True, False, False, True, True, True, False, True], "auto")
    else:
        args = (*args, 2, "auto", None)
    report = torch.library.opcheck(getattr(torch.ops.spatialvar, f"gaussian_{op}").default, args)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k1": None}, "must be given together"),
        ({"hessian_gram": None}, "must be given together"),
        ({"k2": torch.ones(2)}, r"k2 must have shape \(3,\)"),
    ],
)
def test_an_op_that_is_called_directly_checks_its_arguments(change, message):
    mean, target, parts = example(3, 4, 2, CPU, torch.float32)
    parts = parts._replace(**change)
    with pytest.raises(ValueError, match=message):
        torch.ops.spatialvar.gaussian_log_prob(mean, target, *parts, False, 1, "native", None)


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("op", ["log_prob", "assemble", "condition"])
def test_compiles_to_one_graph(op, differentiated, device):
    mean, target, parts = example(3, 4, 2, device, torch.float64)
    parts.factor.requires_grad_(differentiated)

    def function(mean, target, parts):
        return evaluate(op, mean, target, parts, False, "auto", None)[-1]

    def with_gradient(function):
        out = function(mean, target, parts)
        return out, *(torch.autograd.grad(out.sum(), parts.factor) if differentiated else ())

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(with_gradient(compiled), with_gradient(function))
