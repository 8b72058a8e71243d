"""The Gram matrices, the assembly and their gradients against the definitions in float64."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from spatialvar_cuda.kernels import gram, hessian_gram, jacobian_gram, spatial_covariance

SHAPES = [(1, 1, 1), (3, 9, 3), (2, 17, 7), (1, 34, 2), (2, 4, 33)]
FLOAT32_ROUNDINGS = 4  # the documented bound: short runs of products are added in float32


def operands(B, n, m, dtype=torch.float32, device="cpu"):
    a = torch.randn(B, n, m, m, dtype=dtype)
    rest = (torch.randn(shape, dtype=dtype) for shape in [(B,), (B,), (B, n, n)])
    return [t.to(device) for t in (torch.randn(B, n, m, dtype=dtype), a + a.mT, *rest)]


def definition(J, H, k1, k2, k3):
    slope = torch.einsum("b,bip,bjp->bij", k1, J, J)
    return slope + torch.einsum("b,bipq,bjqp->bij", k2, H, H) + k3


def assert_gram(got, rows, eps):
    """Off-diagonal entries cancel, so each is judged against the lengths of its two rows."""
    rows = rows.double()
    want, norm = torch.einsum("bik,bjk->bij", rows, rows), rows.norm(dim=2)
    assert got.shape == want.shape
    assert ((got - want).abs() <= eps * norm[:, :, None] * norm[:, None, :]).all()


def with_gradients(function, tensors, grad, wanted):
    inputs = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(tensors)]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, [inputs[i] for i in wanted], grad)


def assert_assembly(backend, tensors, wanted=range(5)):
    """Sums cancel, so each entry is judged against the sum of its terms' magnitudes."""
    grad = torch.randn_like(tensors[4]).mT
    ours = with_gradients(partial(spatial_covariance, backend=backend), tensors, grad, wanted)
    exact = with_gradients(definition, [t.double() for t in tensors], grad.double(), wanted)
    sizes = with_gradients(definition, [t.abs() for t in tensors], grad.abs(), wanted)
    for got, want, size in zip(ours, exact, sizes, strict=True):
        assert got.shape == want.shape and got.dtype == grad.dtype
        assert ((got - want).abs() <= 16 * torch.finfo(got.dtype).eps * size).all()


@pytest.mark.parametrize(("B", "n", "m"), SHAPES)
def test_grams_match_definition(B, n, m, runner, dtype):
    J, H, *_ = operands(B, n, m, dtype, runner.device)
    eps = max(FLOAT32_ROUNDINGS * torch.finfo(dtype).eps, 1e-14)
    for function, tensor in [(jacobian_gram, J), (hessian_gram, H)]:
        got = function(tensor, backend=runner.backend)
        assert got.dtype == dtype
        assert_gram(got, tensor.flatten(2), eps)


@pytest.mark.parametrize(("B", "n", "m"), SHAPES)
def test_assembly_and_its_gradients_match_definition(B, n, m, runner, dtype):
    assert_assembly(runner.backend, operands(B, n, m, dtype, runner.device))


@pytest.mark.parametrize("wanted", [(2, 3, 4), (0,), (1, 2)])
def test_only_some_gradients(wanted, runner):
    assert_assembly(runner.backend, operands(2, 3, 4, device=runner.device), wanted)


@pytest.mark.parametrize("runner", ["baseline-cpu", "avx2-cpu", "avx512-cpu"], indirect=True)
@pytest.mark.parametrize("length", [24, 55, 64, 256, 401, 2**18])
def test_float32_error_does_not_grow_with_the_rows(length, runner):
    B = min(203, 2**18 // length)
    for rows in (torch.randn(B, 20, length), 100 + torch.rand(B, 20, length)):
        got = jacobian_gram(rows, backend=runner.backend)
        assert_gram(got, rows, FLOAT32_ROUNDINGS * torch.finfo(torch.float32).eps)


def test_gram_is_float64_throughout(runner):
    for length in (5, 300, 2100):
        rows = (1e4 + torch.randn(1, 6, length)).to(runner.device).requires_grad_()
        got = gram(rows, backend=runner.backend)
        assert got.dtype == torch.float64
        assert_gram(got, rows, 1e-14)
        got.sum().backward()
        torch.testing.assert_close(rows.grad, 2 * rows.sum(1, keepdim=True).expand_as(rows))


@pytest.mark.parametrize("runner", ["baseline-cpu", "avx2-cpu", "avx512-cpu"], indirect=True)
def test_every_cpu_tile_is_right_and_exactly_symmetric(runner, dtype, three_threads):
    for n in [*range(1, 22), 70]:
        for m in (4, 6, 17):
            J, H, k1, k2, k3 = tensors = operands(11, n, m, dtype)
            assert_assembly("native", tensors)
            got = spatial_covariance(J, H, k1, k2, k3 + k3.mT, backend="native")
            assert torch.equal(got, got.mT)


@pytest.mark.parametrize(
    "runner", ["triton-cuda" if torch.cuda.is_available() else "triton-cpu"], indirect=True
)
def test_more_rows_than_one_triton_tile(runner, dtype):
    assert_assembly("triton", operands(1, 70, 3, dtype, runner.device))


@pytest.mark.parametrize("length", [3, 70])
def test_any_strides(length, runner, dtype):
    base = torch.randn(length, 2, 10, dtype=dtype).to(runner.device)
    lanes = base.permute(1, 2, 0)
    for rows in (lanes, lanes[:, ::2], lanes[:1].expand(2, -1, -1), lanes.contiguous()[..., 1:]):
        assert_gram(gram(rows, backend=runner.backend), rows, 1e-14)
    J, H, k1, k2, k3 = operands(4, 3, 2, dtype, runner.device)
    views = J.mT.contiguous().mT[::2], H.mT[::2], k1[::2], k2[:1].expand(2), k3.mT[::2]
    assert_assembly(runner.backend, views)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty(shape, runner):
    tensors = operands(*shape, device=runner.device)
    assert_assembly(runner.backend, tensors)
    assert_gram(hessian_gram(tensors[1], backend=runner.backend), tensors[1].flatten(2), 0)


@pytest.mark.parametrize("length", [3, 70])
def test_nan_stays_in_its_row_and_column(length, runner):
    rows = torch.randn(2, 5, length).to(runner.device)
    rows[0, 3, -1] = math.nan
    want = torch.zeros(2, 5, 5, dtype=torch.bool)
    want[0, 3] = want[0, :, 3] = True
    assert torch.equal(gram(rows, backend=runner.backend).isnan().cpu(), want)


def test_gradcheck(runner):
    tensors = [t.requires_grad_() for t in operands(2, 3, 2, torch.float64, runner.device)]
    cases = {jacobian_gram: tensors[:1], hessian_gram: tensors[1:2], spatial_covariance: tensors}
    for function, inputs in cases.items():
        run = partial(function, backend=runner.backend)
        fast = runner.backend == "triton"
        assert gradcheck(run, inputs, fast_mode=fast, check_batched_grad=True)
        assert gradgradcheck(run, inputs, fast_mode=True)


def test_torch_func_and_forward_mode():
    tensors = [t.requires_grad_() for t in operands(2, 3, 2, torch.float64)]
    assert gradcheck(spatial_covariance, tensors, check_forward_ad=True, fast_mode=True)
    stack = torch.randn(4, 2, 3, 5)
    torch.testing.assert_close(torch.func.vmap(jacobian_gram)(stack), stack @ stack.mT)


def test_scales_and_offset_broadcast():
    J, H, k1, _, k3 = operands(4, 3, 2, torch.float64)
    want = definition(J, H, k1, torch.full_like(k1, 0.5), k3[0])
    for scale in (k1, k1[:, None], k1[:, None, None]):
        torch.testing.assert_close(spatial_covariance(J, H, scale, 0.5, k3[0]), want)
    shared = [J, H, k1[0].clone(), k1[:1].clone(), k3[0].clone()]
    assert gradcheck(spatial_covariance, [t.requires_grad_() for t in shared])


def test_half_precision_and_autocast():
    J = torch.randn(2, 3, 4)
    torch.testing.assert_close(jacobian_gram(J.bfloat16()), gram(J.bfloat16().float()).bfloat16())
    for backend in ("native", "torch"):
        with torch.autocast("cpu", torch.bfloat16):
            assert_gram(jacobian_gram(J, backend=backend), J, 2e-7)


def test_past_the_native_limit_the_twin_runs():
    rows = torch.randn(1, 513, 2)
    assert_gram(gram(rows), rows, 1e-14)
    with pytest.raises(RuntimeError, match="n up to 512"):
        gram(rows, backend="native")


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.zeros(3, 2), ValueError, r"jacobian must have shape \(B, n, m\), got \(3, 2\)"),
        (0, torch.zeros(4, 3, 2).long(), TypeError, "jacobian must have a floating-point dtype"),
        (0, [[1.0]], TypeError, "jacobian must be a torch.Tensor, got list"),
        (1, torch.zeros(4, 3, 4), ValueError, r"hessian must have shape \(4, 3, 2, 2\)"),
        (2, torch.zeros(3), ValueError, r"k1 must have shape \(4,\) or hold one value, got \(3,\)"),
        (3, torch.zeros(4).double(), TypeError, "k2 must have dtype torch.float32, got .*64"),
        (4, torch.zeros(4, 3), ValueError, r"k3 must have shape \(4, 3, 3\) or \(3, 3\)"),
        (4, torch.zeros(3, 3, device="meta"), ValueError, "k3 must be on cpu, got meta"),
    ],
)
def test_bad_arguments_are_named(position, value, error, message):
    tensors = operands(4, 3, 2)
    tensors[position] = value
    with pytest.raises(error, match=message):
        spatial_covariance(*tensors)


def test_hessian_must_be_square():
    with pytest.raises(ValueError, match=r"\(B, n, m, m\), got \(1, 2, 3, 4\)"):
        hessian_gram(torch.zeros(1, 2, 3, 4))
