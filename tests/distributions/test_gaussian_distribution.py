"""``Gaussian`` against SciPy, textbook formulas and hand-computed cases."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from torch.distributions import AffineTransform, MultivariateNormal, TransformedDistribution
from torch.testing import assert_close

import spatialvar_cuda as sv

NAN = math.nan
S = torch.tensor([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]])


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return request.param


def problem(*batch, n):
    rows = torch.randn(*batch, n, n + 3, dtype=torch.float64)
    mean, target = torch.randn(2, *batch, n, dtype=torch.float64)
    return mean, rows @ rows.mT, target


def hide(target, share=0.4):
    return target.masked_fill(torch.rand_like(target) < share, NAN)


def conditional(mean, covariance, target, wanted):
    """Textbook conditioning of the targets in the mask ``wanted`` on all other observed ones."""
    given = ~target.isnan() & ~wanted
    gain = covariance[wanted][:, given] @ covariance[given][:, given].inverse()
    return (
        mean[wanted] + gain @ (target - mean)[given],
        covariance[wanted][:, wanted] - gain @ covariance[given][:, wanted],
    )


@pytest.mark.parametrize("n", [1, 2, 9, 32])
def test_log_prob_matches_scipy(n, backend, device):
    mean, covariance, target = problem(12, n=n)
    target[4:] = hide(target[4:])
    want = [
        multivariate_normal(m[seen], c[np.ix_(seen, seen)]).logpdf(t[seen]) if seen.any() else 0.0
        for m, c, t in zip(mean.numpy(), covariance.numpy(), target.numpy(), strict=True)
        for seen in [~np.isnan(t)]
    ]
    dist = sv.Gaussian(mean.to(device), covariance.to(device), backend=backend)
    got = dist.log_prob(target.to(device)).cpu()
    assert_close(got, torch.tensor(want, dtype=torch.float64), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("group_size", [1, 2, 3, 6])
def test_cmae_matches_leave_one_out_conditioning(group_size, backend):
    mean, covariance, target = problem(10, n=6)
    target[3:] = hide(target[3:])
    target[9] = NAN
    want = torch.full((10, 6 // group_size), NAN, dtype=torch.float64)
    for row, group in np.ndindex(*want.shape):
        wanted = (torch.arange(6) // group_size == group) & ~target[row].isnan()
        if wanted.any():
            guess, _ = conditional(mean[row], covariance[row], target[row], wanted)
            want[row, group] = (target[row, wanted] - guess).norm()
    dist = sv.Gaussian(mean, covariance, backend=backend)
    assert_close(dist.conditional_errors(target, group_size), want, equal_nan=True)
    rows = want.nanmean(1)
    for reduction, value in (("none", rows), ("sum", rows.nansum()), ("mean", rows.nanmean())):
        got = sv.cmae(mean, dist, target, group_size, reduction=reduction)
        assert_close(got, value, equal_nan=True)


@pytest.mark.parametrize("scale", [1, 100])
def test_cmae_of_the_worked_example(scale):
    mean, y = torch.zeros(1, 3), torch.tensor([[1.0, 2, -1]])
    errors = sv.Gaussian(mean, scale * S).conditional_errors(y)
    assert_close(errors, torch.tensor([[2 / 3, 2, 2]]))
    assert sv.cmae(mean, scale * S, y).item() == pytest.approx(14 / 9)


def test_cmae_of_a_diagonal_covariance_is_the_mean_absolute_error():
    mean, target = torch.randn(2, 7, 5)
    got = sv.cmae(mean, torch.rand(7, 5).add(0.1).diag_embed(), target)
    assert_close(got, (target - mean).abs().mean())


def test_missing_targets_of_the_worked_example(backend):
    mean = torch.zeros(2, 3, requires_grad=True)
    covariance = S.repeat(2, 1, 1).requires_grad_()
    y = torch.tensor([[1, NAN, -1], [NAN, NAN, NAN]])
    loss = sv.gaussian_nll(mean, sv.Gaussian(mean, covariance, backend=backend), y)
    assert loss.item() == pytest.approx(3.031024, abs=1e-6)
    loss.backward()
    assert_close(mean.grad, torch.tensor([[-0.5, 0, 0.5], [0, 0, 0]]))
    assert covariance.grad.isfinite().all()
    assert not covariance.grad[1].any() and not covariance.grad[0, 1].any()


@pytest.mark.parametrize("junk", [NAN, -1.0, 1e9, math.inf])
def test_a_masked_group_may_hold_anything(junk):
    mean, covariance, target = problem(4, n=6)
    mask = torch.tensor([[True, False, True]]).repeat(4, 1)
    dist = sv.Gaussian(mean, covariance)
    target[:, 2:4] = junk
    keep = [0, 1, 4, 5]
    assert_close(dist.log_prob(target, mask), dist.marginal(keep).log_prob(target[:, keep]))


def test_condition_matches_the_textbook(backend):
    mean, covariance, target = problem(9, n=5)
    target = hide(target, 0.5)
    target[0], target[1] = NAN, 1.5
    dist = sv.Gaussian(mean, covariance, backend=backend).condition(target)
    assert torch.equal(dist.known, ~target.isnan())
    for row, free in enumerate(target.isnan()):
        want = conditional(mean[row], covariance[row], target[row], free)
        spread = dist.covariance_matrix[row]
        assert_close((dist.mean[row, free], spread[free][:, free]), want)
        assert torch.equal(dist.mean[row, ~free], target[row, ~free])
        assert not spread[~free].any() and torch.equal(spread, spread.T)


def test_a_conditioned_gaussian_is_a_distribution(backend):
    mean, covariance, target = problem(9, n=5)
    prior, first = sv.Gaussian(mean, covariance, backend=backend), hide(target)
    dist = prior.condition(first)
    assert_close(dist.log_prob(target), prior.log_prob(target) - prior.log_prob(first))
    assert_close(dist.scale_tril @ dist.scale_tril.mT, dist.covariance_matrix)
    assert torch.equal(dist.sample()[dist.known], target[dist.known])
    second = hide(target)
    twice, once = dist.condition(second), prior.condition(first.where(second.isnan(), second))
    assert_close((twice.mean, twice.covariance_matrix), (once.mean, once.covariance_matrix))
    assert torch.equal(dist.log_prob(target + 1) == -math.inf, dist.known.any(1))
    with pytest.raises(ValueError, match="contradicts"):
        dist.condition(target + 1)


@pytest.mark.parametrize("batch", [(), (4,), (2, 3), (0,)])
def test_agrees_with_torch_for_any_batch_shape(batch, backend):
    mean, covariance, target = problem(*batch, n=3)
    dist = sv.Gaussian(mean, covariance, backend=backend)
    assert (dist.batch_shape, dist.event_shape) == (batch, (3,))
    assert dist.rsample((5, 2)).shape == (5, 2, *batch, 3)
    assert dist.condition(hide(target)).covariance_matrix.shape == covariance.shape
    if 0 in batch:
        assert dist.log_prob(target).shape == batch
        return
    peer = MultivariateNormal(mean, covariance)
    for name in ("mean", "mode", "variance", "stddev", "covariance_matrix", "scale_tril"):
        assert_close(getattr(dist, name), getattr(peer, name))
    assert_close(dist.entropy(), peer.entropy())
    for value in (target, peer.sample((5,)), torch.ones(3).double()):
        assert_close(dist.log_prob(value), peer.log_prob(value))
    distance = (2 * (peer.log_prob(mean) - peer.log_prob(target))).sqrt()
    assert_close(dist.mahalanobis(target), distance)
    assert_close(
        dist.expand((7, *batch)).log_prob(target), peer.expand((7, *batch)).log_prob(target)
    )


def test_many_values_per_distribution_are_scored_in_chunks(monkeypatch):
    mean, covariance, _ = problem(4, n=3)
    dist = sv.Gaussian(mean, covariance)
    values = dist.sample((7, 2))
    want = dist.log_prob(values)
    monkeypatch.setattr("spatialvar_cuda._distributions.base._REPEAT_LIMIT", 40)
    assert torch.equal(dist.log_prob(values), want)


def test_samples_have_the_moments_and_carry_gradients():
    mean, covariance = torch.tensor([[1.0, 2, 3]], requires_grad=True), S.clone().requires_grad_()
    draws = sv.Gaussian(mean, covariance).rsample((40_000,))[:, 0]
    assert_close(draws.mean(0), mean[0], atol=0.03, rtol=0)
    assert_close(draws.T.cov(), S, atol=0.06, rtol=0)
    (draws.var(0).sum() + draws.mean(0).sum()).backward()
    assert_close(covariance.grad, torch.eye(3), atol=0.03, rtol=0)
    assert_close(mean.grad, torch.ones(1, 3), atol=1e-3, rtol=0)


def from_terms(batch=5, n=4):
    mean, jacobian, _ = problem(batch, n=n)
    _, hessian, _ = problem(batch, n=n)
    k1, k2 = torch.rand(2, batch, 1, 1, dtype=torch.float64)
    factor = torch.randn(batch, n, 2, dtype=torch.float64)
    dist = sv.Gaussian.from_terms(mean, k1.flatten(), jacobian, k2.flatten(), hessian, factor)
    return dist, (k1 * jacobian, k2 * hessian, factor @ factor.mT)


def test_shares_are_those_of_the_terms_in_any_units():
    dist, terms = from_terms()
    assert_close(dist.covariance_float64, sum(terms))
    want = [torch.linalg.solve(sum(terms), t).diagonal(dim1=1, dim2=2).mean(1) for t in terms]
    assert_close(list(dist.shares()), want)
    assert_close(list(dist.affine(scale=torch.tensor([1e-6, 1, 30, 1e6])).shares()), want)


def test_marginals_affine_maps_and_rows():
    dist, terms = from_terms()
    mean, covariance = dist.mean, sum(terms)
    matrix, shift, scale = torch.randn(5, 2, 4).double(), torch.randn(2).double(), torch.rand(4)
    linear = matrix * scale
    cases = [
        (dist.marginal([3, 0]), mean[:, [3, 0]], covariance[:, [3, 0]][:, :, [3, 0]]),
        (dist.marginal(slice(1, 3)), mean[:, 1:3], covariance[:, 1:3, 1:3]),
        (dist.affine(shift=1, scale=2), 2 * mean + 1, 4 * covariance),
        (
            dist.affine(matrix, shift, scale=scale),
            (linear @ mean[..., None])[..., 0] + shift,
            linear @ covariance @ linear.mT,
        ),
        *((dist[i], mean[i], covariance[i]) for i in (2, slice(1, 4), [4, 0], mean[:, 0] > 0)),
    ]
    for got, *want in cases:
        assert_close([got.mean, got.covariance_matrix], want)


def test_the_float64_factor_survives_where_float32_is_singular():
    jacobian = torch.tensor([[[10001.0], [10003.0]]], dtype=torch.float64)
    gram = jacobian @ jacobian.mT
    dist = sv.Gaussian.from_terms(torch.zeros(1, 2), torch.ones(1), gram, factor=torch.eye(2))
    lower = dist.scale_tril_float64
    assert_close(lower @ lower.mT, gram + torch.eye(2), rtol=1e-14, atol=0)
    assert dist.scale_tril.dtype == dist.covariance_matrix.dtype == torch.float32


def test_works_with_torch_func_transforms_copies_and_pickles():
    mean, covariance, target = problem(3, 4, n=2)
    dist = sv.Gaussian(mean, covariance)
    want = dist.log_prob(target)
    assert_close(torch.vmap(sv.Gaussian)(mean, covariance).log_prob(target), want)
    pull = torch.func.grad(lambda m: sv.Gaussian(m, covariance).log_prob(target).sum())(mean)
    assert_close(pull, torch.linalg.solve(covariance, (target - mean)[..., None])[..., 0])
    moved = TransformedDistribution(dist, AffineTransform(1.0, 2.0))
    assert_close(moved.log_prob(2 * target + 1), want - 2 * math.log(2))
    for other in (copy.deepcopy(dist), pickle.loads(pickle.dumps(dist))):
        assert torch.equal(other.log_prob(target), want)


USES = {
    "log_prob": lambda dist, y: dist.log_prob(y),
    "mahalanobis": lambda dist, y: dist.mahalanobis(y),
    "cmae": lambda dist, y: sv.cmae(dist.mean, dist, y, reduction="none"),
    "condition": lambda dist, y: dist.condition(y).mean,
    "rsample": lambda dist, y: dist.rsample(),
    "entropy": lambda dist, y: dist.entropy(),
    "marginal": lambda dist, y: dist.marginal([0]).variance,
    "affine": lambda dist, y: dist.affine(torch.ones(1, 3).to(y)).variance,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("last", [0.5, NAN], ids=["observed", "unobserved"])
@pytest.mark.parametrize("corner", [-1.0, 2 / 3], ids=["indefinite", "singular"])
def test_a_covariance_that_is_not_positive_definite(use, last, corner, backend, device):
    covariance = S.double().repeat(3, 1, 1).to(device)
    covariance[1, 2, 2] = corner
    mean, y = covariance.new_zeros(3, 3), covariance.new_tensor([[1, 2, last]] * 3)
    validate = None if device.type == "cpu" else True
    with pytest.raises(ValueError, match="positive definite, but row 1"):
        use(sv.Gaussian(mean, covariance, backend=backend, validate_args=validate), y)
    out = use(sv.Gaussian(mean, covariance, backend=backend, validate_args=False), y)
    assert out[1].isnan().all() and out[[0, 2]].isfinite().all()


def with_entry(tensor, value):
    tensor = tensor.clone()
    tensor[1].view(-1)[1] = value
    return tensor


ZEROS, STACK = torch.zeros(2, 3), S.repeat(2, 1, 1)


@pytest.mark.parametrize(
    ("mean", "covariance", "target", "error", "message"),
    [
        (with_entry(ZEROS, NAN), S, ZEROS, ValueError, "mean must be finite, got nan in row 1"),
        (ZEROS, with_entry(STACK, math.inf), ZEROS, ValueError, "covariance must be finite.*inf"),
        (ZEROS, with_entry(STACK, 0.0), ZEROS, ValueError, "symmetric, but row 1"),
        (ZEROS, S, with_entry(ZEROS, math.inf), ValueError, "target must be finite.*inf in row 1"),
        (ZEROS, S[:2, :2], ZEROS, ValueError, r"covariance must have shape \(2, 3, 3\).*\(2, 2\)"),
        (ZEROS, S, ZEROS[:, :2], ValueError, r"target must have .* \(2, 3\), got \(2, 2\)"),
        (ZEROS, S, ZEROS.double(), TypeError, "target must have .*float32, got torch.float64"),
        (ZEROS.long(), S, ZEROS, TypeError, "mean must have a floating-point dtype.*int64"),
        (ZEROS, S.numpy(), ZEROS, TypeError, "covariance must be a torch.Tensor, got ndarray"),
        (ZEROS, S.to("meta"), ZEROS, ValueError, "covariance must be on .*cpu, got meta"),
    ],
)
@pytest.mark.parametrize("function", [sv.gaussian_nll, sv.faithful_loss, sv.cmae])
def test_bad_input_is_named(function, mean, covariance, target, error, message):
    with pytest.raises(error, match=message):
        function(mean, covariance, target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.log_prob(with_entry(ZEROS, math.inf)), "value must be finite"),
        (lambda d: d.condition(with_entry(ZEROS, math.inf)), "observed must be finite"),
        (lambda d: d.log_prob(ZEROS, torch.ones(2, 2, dtype=torch.bool)), "mask must have"),
        (lambda d: d.conditional_errors(ZEROS, 2), "group_size must be a divisor of n = 3"),
        (lambda d: d.marginal([3]), "indices must select among 3"),
        (lambda d: d.affine(torch.ones(2, 2)), "matrix must have shape"),
        (lambda d: d.affine(scale=NAN), "scale must be finite"),
        (lambda d: sv.cmae(ZEROS, d, ZEROS, reduction="max"), "reduction must be"),
        (lambda d: sv.Gaussian.from_terms(ZEROS, k1=torch.ones(2)), "k1 and jacobian_gram"),
        (lambda d: sv.Gaussian(ZEROS, S, backend="gpu").log_prob(ZEROS), "backend must be"),
    ],
)
def test_bad_arguments_of_methods_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(sv.Gaussian(ZEROS, S))
