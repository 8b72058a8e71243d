"""The contraction against its definition in float64."""

import math

import pytest
import torch

from spatialvar_cuda.kernels import contraction
from spatialvar_cuda.kernels._contraction import twin


def definition(cotangents, weight, left, right):
    scaled = cotangents.double() * (1 if weight is None else weight.double())
    other = left if right is None else right
    a, c = torch.triu_indices(len(left), len(left))
    left, other = left.double(), other.double()
    return torch.einsum("ibu,pbu->bip", scaled, (left[a] * other[c] + left[c] * other[a]) / 2)


def operands(n, m, B, N, dtype, device="cpu"):
    """About half of the weights are 0, as behind an ELU."""
    shapes = (n, B, N), (B, N), (m, B, N), (m, B, N)
    cotangents, weight, left, right = (torch.randn(s, dtype=dtype).to(device) for s in shapes)
    return cotangents, weight.clamp(max=0), left, right


def assert_matches(backend, *tensors):
    got, want = contraction(*tensors, backend=backend), definition(*tensors)
    assert got.shape == want.shape and got.dtype == tensors[0].dtype and got.is_contiguous()
    size = definition(*(None if t is None else t.abs() for t in tensors))
    assert ((got - want).abs() <= 16 * torch.finfo(got.dtype).eps * size).all()


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(
    ("n", "m", "B", "N"),
    [(1, 1, 1, 1), (3, 4, 2, 37), (17, 9, 1, 70), (35, 2, 2, 16), (2, 3, 1, 1100)],
)
def test_matches_definition(n, m, B, N, two_sided, runner, dtype):
    cotangents, weight, left, right = operands(n, m, B, N, dtype, runner.device)
    right = right if two_sided else None
    assert_matches(runner.backend, cotangents, weight, left, right)
    assert_matches(runner.backend, cotangents, None, left, right)


@pytest.mark.parametrize("runner", ["baseline-cpu", "avx2-cpu", "avx512-cpu"], indirect=True)
def test_every_cpu_tile_and_every_way_to_share_the_work(runner, dtype, three_threads):
    shapes = [(n, 5, 2, 50) for n in range(1, 14)]
    for shape in [*shapes, (28, 20, 1, 600), (5, 6, 1, 7001), (9, 11, 13, 700), (4, 70, 2, 33)]:
        cotangents, weight, left, right = operands(*shape, dtype)
        assert_matches("native", cotangents, weight, left, None)
        assert_matches("native", cotangents, None, left, right)


def test_any_strides(runner, dtype):
    cotangents, weight, left, right = operands(3, 4, 2, 90, dtype, runner.device)
    assert_matches(
        runner.backend,
        cotangents[:, :, ::2],
        weight[:1, :45].expand(2, 45),
        left.permute(2, 1, 0).contiguous().permute(2, 1, 0)[:, :, :45],
        right[:, :1, :1].expand(4, 2, 45),
    )
    assert_matches(runner.backend, cotangents, weight.T.contiguous().T, left, None)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)])
def test_empty(shape, runner):
    assert_matches(runner.backend, *operands(*shape, torch.float32, runner.device))


@pytest.mark.parametrize("runner", ["baseline-cpu", "avx2-cpu", "avx512-cpu"], indirect=True)
def test_units_of_weight_zero_are_not_read(runner, dtype):
    cotangents, weight, left, _ = operands(2, 3, 2, 9000, dtype)
    weight[0], weight[1, 5:8500] = 0, 0
    want = contraction(cotangents, weight, left)
    got = contraction(cotangents, weight, left.masked_fill(weight == 0, math.nan))
    assert torch.equal(got, want) and not got[0].any()
    assert_matches("native", cotangents, weight, left, None)


def test_nan_weight_reaches_its_sample_alone(runner):
    cotangents, weight, left, _ = operands(2, 3, 2, 20, torch.float32, runner.device)
    weight[1, 7] = math.nan
    got = contraction(cotangents, weight, left, backend=runner.backend)
    assert got[0].isfinite().all() and got[1].isnan().all()


def test_twin_works_in_chunks(monkeypatch):
    monkeypatch.setattr(twin, "_ELEMENTS", 100)
    assert_matches("torch", *operands(3, 4, 2, 37, torch.float64))


def test_is_differentiable():
    tensors = [t.requires_grad_() for t in operands(2, 3, 2, 4, torch.float64)]
    assert torch.autograd.gradcheck(contraction, tensors)


def test_bad_arguments_are_named():
    cotangents, weight, left, right = operands(2, 3, 4, 5, torch.float32)
    with pytest.raises(ValueError, match=r"weight must have shape \(4, 5\), got \(5, 4\)"):
        contraction(cotangents, weight.T, left)
    with pytest.raises(ValueError, match=r"left must have shape \(3, 4, 5\), got \(3, 4, 4\)"):
        contraction(cotangents, weight, left[..., :4])
    with pytest.raises(TypeError, match="right must have dtype torch.float32, got torch.float64"):
        contraction(cotangents, weight, left, right.double())
