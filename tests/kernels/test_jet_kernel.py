"""The jet activation against the chain rule, written lane by lane."""

import pytest
import torch

from spatialvar_cuda.kernels import jet_activation


def operands(m, size, dtype=torch.float32, device="cpu"):
    pairs = torch.triu_indices(m, m, device=device)
    shapes = (size,), (size,), (m, size), (pairs.shape[1], size)
    return *(torch.randn(shape, dtype=dtype).to(device) for shape in shapes), pairs


def assert_matches(backend, d1, d2, first, second, pairs):
    got_first, got_second = jet_activation(d1, d2, first, second, pairs, backend=backend)
    want = torch.zeros(pairs.shape[1], len(d1), dtype=torch.float64, device=d1.device)
    for p, (a, c) in enumerate(pairs.T.tolist()):
        if second is not None:
            want[p] += d1.double() * second[p]
        if d2 is not None:
            want[p] += d2.double() * first[a] * first[c]
    tolerance = 32 * torch.finfo(d1.dtype).eps
    torch.testing.assert_close(got_first, d1 * first, rtol=0, atol=0)
    torch.testing.assert_close(got_second, want.to(d1.dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("m", "size"), [(1, 1), (6, 37), (2, 2100), (3, 0), (0, 3)])
def test_matches_the_chain_rule(m, size, runner, dtype):
    d1, d2, first, second, pairs = operands(m, size, dtype, runner.device)
    for bend in (d2, None):
        for old in (second, None):
            assert_matches(runner.backend, d1, bend, first, old, pairs)


def test_any_pairs_and_strides(runner):
    d1, d2, first, second, _ = operands(20, 18, device=runner.device)
    pairs = torch.tensor([[19, 0], [3, 3], [0, 19]], device=runner.device).T
    views = d1[::2], d2[:1].expand(9), first[:, ::2], second[:3, 9:]
    assert_matches(runner.backend, *views, pairs)
    assert_matches(runner.backend, d1, d2, first, None, pairs[:, :0])


def test_threads_share_the_work(three_threads):
    assert_matches("native", *operands(7, 5000))


def test_an_index_out_of_range_is_never_followed(runner):
    d1, d2, first, second, pairs = operands(2, 5, device=runner.device)
    pairs[1, 1] = 2
    if runner.backend == "torch" and runner.device.type == "cuda":
        pytest.skip("torch's own device assertion would end the process")
    if runner.backend != "triton" and runner.device.type == "cpu":
        with pytest.raises(IndexError):
            jet_activation(d1, d2, first, second, pairs, backend=runner.backend)
    else:
        _, got = jet_activation(d1, d2, first, second, pairs, backend=runner.backend)
        assert got[1].isnan().all() and got[::2].isfinite().all()


def test_is_differentiable():
    *tensors, pairs = operands(2, 3, torch.float64)
    assert torch.autograd.gradcheck(jet_activation, [*(t.requires_grad_() for t in tensors), pairs])


def test_bad_arguments_are_named():
    d1, d2, first, second, pairs = operands(2, 5)
    with pytest.raises(ValueError, match=r"second must have shape \(3, 5\), got \(2, 5\)"):
        jet_activation(d1, d2, first, second[:2], pairs)
    with pytest.raises(ValueError, match=r"pairs must have shape \(2, P\), got \(3, 2\)"):
        jet_activation(d1, d2, first, second, pairs.T)
    with pytest.raises(TypeError, match="pairs must have dtype torch.int64, got torch.int32"):
        jet_activation(d1, d2, first, second, pairs.int())
