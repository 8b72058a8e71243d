"""``StudentT`` and ``Mixture`` against SciPy and literal conditioning, and what all three share."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import spatialvar_cuda as sv
from spatialvar_cuda.kernels._gaussian import launch

NAN, INF = math.nan, math.inf
KINDS = ["gaussian", "student", "mixture"]


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return request.param


def tensors(*batch, n, k=3):
    """The means, roots of the scales, df and weights of ``k`` components."""
    means = torch.randn(*batch, k, n, dtype=torch.float64)
    roots = torch.randn(*batch, k, n, n + 3, dtype=torch.float64) / 2
    df, weights = torch.rand(2, *batch, k, dtype=torch.float64)
    return means, roots, 2.5 + 10 * df, 0.1 + weights


def build(kind, means, roots, df, weights, **options):
    scales = roots @ roots.mT
    if kind == "mixture":
        return sv.Mixture(sv.StudentT(means, scales, df, **options), weights)
    if kind == "student":
        return sv.StudentT(means[..., 0, :], scales[..., 0, :, :], df[..., 0], **options)
    return sv.Gaussian(means[..., 0, :], scales[..., 0, :, :], **options)


def literal(kind, given, row):
    """One row as a list of ``(weight, mean, scale, df)``."""
    means, roots, df, weights = (tensor[row].numpy() for tensor in given)
    parts = list(zip(weights / weights.sum(), means, roots @ roots.swapaxes(1, 2), df, strict=True))
    if kind == "mixture":
        return parts
    return [(1.0, *parts[0][1:3], INF if kind == "gaussian" else df[0])]


def log_joint(parts, y, seen):
    if not seen.any():
        return np.log([part[0] for part in parts])
    block = np.ix_(seen, seen)
    return np.array(
        [
            math.log(w) + stats.multivariate_t(m[seen], s[block], df).logpdf(y[seen])
            for w, m, s, df in parts
        ]
    )


def conditional_mean(parts, y, given, wanted):
    means = [
        m[wanted]
        + s[np.ix_(wanted, given)] @ np.linalg.solve(s[np.ix_(given, given)], (y - m)[given])
        for _, m, s, _ in parts
    ]
    return special.softmax(log_joint(parts, y, given)) @ np.array(means)


def targets(rows, n):
    """Complete rows, rows with gaps, and last an empty one."""
    y = 2 * torch.randn(rows, n, dtype=torch.float64)
    y[2:] = y[2:].masked_fill(torch.rand(rows - 2, n) < 0.4, NAN)
    y[-1] = NAN
    return y


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("n", [1, 2, 9])
def test_log_prob_matches_scipy(kind, n, backend, device):
    given, y = tensors(8, n=n), targets(8, n)
    want = [
        special.logsumexp(log_joint(literal(kind, given, i), row, ~np.isnan(row)))
        for i, row in enumerate(y.numpy())
    ]
    got = build(kind, *given, backend=backend).to(device).log_prob(y.to(device)).cpu()
    assert_close(got, torch.tensor(want), rtol=1e-10, atol=1e-10)
    assert got[-1] == 0


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("size", [1, 2, 6])
def test_cmae_matches_literal_conditioning(kind, size, backend):
    given, y = tensors(7, n=6), targets(7, 6)
    y[0, 1] = 1e6
    want = torch.full((7, 6 // size), NAN, dtype=torch.float64)
    for i, group in np.ndindex(*want.shape):
        row = y[i].numpy()
        wanted = (np.arange(6) // size == group) & ~np.isnan(row)
        if wanted.any():
            guess = conditional_mean(literal(kind, given, i), row, ~np.isnan(row) & ~wanted, wanted)
            want[i, group] = np.linalg.norm(row[wanted] - guess)
    dist, rows = build(kind, *given, backend=backend), want.nanmean(1)
    assert_close(dist.conditional_errors(y, size), want, equal_nan=True)
    for reduction, value in (("none", rows), ("sum", rows.nansum()), ("mean", rows.nanmean())):
        assert_close(sv.cmae(dist.mean, dist, y, size, reduction=reduction), value, equal_nan=True)
    assert_close(sv.cmae(dist.mean + 3, dist, y + 3, size), rows.nanmean())


@pytest.mark.parametrize("kind", KINDS[1:])
def test_condition_is_the_ratio_of_two_densities(kind, backend):
    given, y = tensors(8, n=4), torch.randn(8, 4, dtype=torch.float64)
    first = y.masked_fill(targets(8, 4).isnan(), NAN)
    prior = build(kind, *given, backend=backend)
    dist, known = prior.condition(first), ~first.isnan()
    assert_close(dist.log_prob(y), prior.log_prob(y) - prior.log_prob(first))
    for i, seen in enumerate(known.numpy()):
        want = conditional_mean(literal(kind, given, i), y[i].numpy(), seen, ~seen)
        assert_close(dist.mean[i, ~known[i]], torch.from_numpy(want))
    assert torch.equal(dist.known, known) and not dist.covariance_matrix[known].any()
    for exact in (dist.mean, dist.sample(), *dist.interval(), dist.gaussian().mean):
        assert torch.equal(exact[known], y[known])
    second = y.masked_fill(torch.rand(8, 4) < 0.6, NAN)
    twice, once = dist.condition(second), prior.condition(first.where(second.isnan(), second))
    assert_close(
        (twice.log_prob(y), twice.covariance_matrix), (once.log_prob(y), once.covariance_matrix)
    )
    assert torch.equal(dist.log_prob(y + 1) == -INF, known.any(1))
    with pytest.raises(ValueError, match="contradicts .* row 0"):
        dist.condition(y + 1)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_marginals_and_affine_maps_have_the_right_densities(kind):
    dist, y = build(kind, *tensors(5, n=3)), torch.randn(5, 3, dtype=torch.float64)
    without = y.index_fill(1, torch.tensor([1]), NAN)
    assert_close(dist.marginal([2, 0]).log_prob(y[:, [2, 0]]), dist.log_prob(without))
    matrix, shift = torch.randn(5, 3, 3).double(), torch.randn(3).double()
    moved = dist.affine(matrix, shift, scale=2.0).log_prob(
        (2 * matrix @ y[..., None])[..., 0] + shift
    )
    assert_close(moved, dist.log_prob(y) - (2 * matrix).slogdet().logabsdet)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_samples_have_the_mean_the_covariance_and_the_quantiles(kind):
    means, roots, df, weights = tensors(2, n=3)
    dist = build(kind, means, roots, df + 5, weights)
    draws = dist.sample((60_000,))
    assert_close(draws.mean(0), dist.mean, atol=0.03, rtol=0)
    assert_close(draws[:, 1].T.cov(), dist.covariance_matrix[1], atol=0.05, rtol=0.04)
    lower, upper = dist.interval(0.98)
    assert ((draws < lower).double().mean(0) - 0.01).abs().max() < 0.002
    assert ((draws > upper).double().mean(0) - 0.01).abs().max() < 0.002
    gaussian = dist.gaussian()
    assert type(gaussian) is sv.Gaussian
    assert_close((gaussian.mean, gaussian.covariance_matrix), (dist.mean, dist.covariance_matrix))


def test_a_students_samples_carry_the_gradient_of_df():
    df = torch.tensor(10.0, requires_grad=True)
    sv.StudentT(torch.zeros(1), torch.eye(1), df).rsample((200_000,)).square().mean().backward()
    assert df.grad.item() == pytest.approx(-2 / 8**2, rel=0.05)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("probability", [1e-9, 0.05, 0.5, 0.8])
def test_quantiles_match_scipy(kind, probability):
    means, *rest = tensors(4, n=2)
    given = (means * torch.tensor([0.1, 1, 3, 30]).double()[:, None, None], *rest)
    got = build(kind, *given).quantile(probability)
    for i, j in np.ndindex(4, 2):

        def excess(value, i=i, j=j):
            parts = literal(kind, given, i)
            masses = [w * stats.t.cdf(value, df, m[j], s[j, j] ** 0.5) for w, m, s, df in parts]
            return sum(masses) - probability

        want = optimize.brentq(excess, -1e7, 1e7, xtol=1e-13, maxiter=500)
        assert got[i, j].item() == pytest.approx(want, rel=1e-8, abs=1e-8)


def test_a_students_quantiles_and_entropy_hold_for_any_df():
    df = torch.tensor([0.5, 1, 2, 4, 30, 1999, 2001, 1e6, 1e12, INF], dtype=torch.float64)
    dist = sv.StudentT(torch.zeros(10, 1).double(), torch.eye(1), df)
    probabilities = [1e-30, 1e-4, 0.04, 0.3, 0.4999, 0.96]
    got = dist.quantile(probabilities)[..., 0]
    want = np.broadcast_to(np.array(probabilities)[:, None], got.shape)
    np.testing.assert_allclose(stats.t.cdf(got, df), want, rtol=1e-9)
    np.testing.assert_allclose(dist.entropy(), stats.t.entropy(df), rtol=1e-9)


def test_the_median_between_two_far_modes_lies_between_them():
    modes = [sv.Gaussian(torch.tensor([[at]]), torch.eye(1)) for at in (-100.0, 300.0)]
    low, median, high = sv.Mixture(modes, [1, 1]).quantile([0.25, 0.5, 0.75]).flatten().tolist()
    assert (low, high) == pytest.approx((-100, 300)) and -96 < median < 296


USES = {
    "log_prob": lambda dist, y: dist.log_prob(y),
    "condition": lambda dist, y: (
        dist.condition(y).covariance_matrix + dist.condition(y).mean[:, None]
    ),
    "cmae": lambda dist, y: sv.cmae(dist.mean, dist, y),
    "quantile": lambda dist, y: dist.quantile([0.1, 0.5]),
    "entropy": lambda dist, y: dist.entropy(),
    "precision": lambda dist, y: dist.precision_matrix,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("use", USES)
def test_gradients(kind, use):
    given, y = tensors(4, n=3, k=2), targets(4, 3)
    given[2][0] = 4.0  # The incomplete beta function's fraction ends early at an even df.
    given = [tensor.requires_grad_() for tensor in given]

    def function(*given):
        return USES[use](build(kind, *given), y)

    assert torch.autograd.gradcheck(function, given, fast_mode=True)
    if use == "log_prob":
        assert torch.autograd.gradgradcheck(function, given, fast_mode=True)


@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 1e30), (torch.float64, 1e250)])
def test_far_tails_are_finite_and_accurate(dtype, far, backend):
    mean = torch.zeros(1, 2, dtype=dtype, requires_grad=True)
    dist = sv.StudentT(mean, torch.eye(2), 3, backend=backend)
    mixture = sv.Mixture([dist, sv.Gaussian(mean, torch.eye(2))], [0.5, 0.5])
    want = -math.log(2 * math.pi) - 2.5 * (2 * math.log(far) - math.log(3))
    for each, share in ((dist, 1), (mixture, 0.5)):
        got = each.log_prob(torch.tensor([[far, 0]], dtype=dtype))
        assert got.dtype == dtype and got.item() == pytest.approx(want + math.log(share), rel=1e-6)
        (pull,) = torch.autograd.grad(got, mean)
        assert pull[0, 0].item() == pytest.approx(5 / far, rel=1e-5, abs=0)


@pytest.mark.parametrize("df", [1e15, INF])
def test_a_large_df_gives_the_gaussian(df):
    gaussian, y = build("gaussian", *tensors(5, n=3)), targets(5, 3)
    dist = sv.StudentT(gaussian.mean, gaussian.covariance_matrix, df)
    for use in USES.values():
        assert_close(use(dist, y), use(gaussian, y), rtol=1e-9, atol=1e-9)
    assert dist.sample((2000,)).std(0).div(gaussian.stddev).sub(1).abs().max() < 0.1


def test_components_may_differ_in_family_and_form_and_be_mixtures():
    inner, y = build("mixture", *tensors(5, n=3)), targets(5, 3)
    plain = build("gaussian", *tensors(5, n=3))
    gram, ones = plain.covariance_matrix, torch.ones(5).double()
    terms = sv.Gaussian.from_terms(plain.mean, ones, gram, factor=torch.eye(3), extras=("kept",))
    dist = sv.Mixture([terms, inner, plain], [2.0, 1.0, 1.0])
    want = sum(w * d.log_prob(y).exp() for w, d in ((0.5, terms), (0.25, inner), (0.25, plain)))
    assert_close(dist.log_prob(y), want.log())
    assert dist.weights.shape == (5, 5) and dist.extras == ("kept",)
    share = torch.linalg.solve(dist.covariance_matrix, gram / 2).diagonal(dim1=1, dim2=2).mean(1)
    assert_close(dist.shares().jacobian, share)


def test_a_weight_of_zero_is_never_drawn_and_spoils_no_gradient():
    weights = torch.tensor([0.0, 1.0, 0.0], requires_grad=True)
    parts = [sv.Gaussian(torch.full((4, 1), at), torch.eye(1)) for at in (-50.0, 0.0, 50.0)]
    dist, y = sv.Mixture(parts, weights), torch.full((4, 1), 40.0)
    assert_close(dist.log_prob(y), parts[1].log_prob(y))
    assert_close(dist.interval(), parts[1].interval())
    assert dist.sample((500,)).abs().max() < 6
    assert not torch.autograd.grad(dist.log_prob(y).sum(), weights)[0].any()


def test_all_components_take_one_call_of_the_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(
        launch, "launch", lambda *a, run=launch.launch: calls.append(a[0]) or run(*a)
    )
    given = [tensor.requires_grad_() for tensor in tensors(6, n=3, k=10)]
    each = [build("student", *[t[:, k:] for t in given], backend="native") for k in range(10)]
    sv.Mixture(each, given[3]).log_prob(targets(6, 3)).sum().backward()
    assert calls == ["gaussian_forward", "gaussian_backward"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [(), (4,), (2, 3), (0,)])
def test_every_member_for_any_batch_shape_in_float32(kind, batch):
    wide = build(kind, *tensors(*batch, n=3))
    dist, y = wide.to(torch.float32), torch.randn(*batch, 3)
    assert (dist.batch_shape, dist.event_shape) == (batch, (3,))
    assert dist.rsample((5, 2)).shape == (5, 2, *batch, 3)
    names = "mean mode variance stddev covariance_matrix scale_tril precision_matrix"
    for name in names.split():
        assert_close(getattr(dist, name), getattr(wide, name).float())
    for name in ("log_prob", "mahalanobis", "conditional_errors"):
        assert_close(getattr(dist, name)(y), getattr(wide, name)(y.double()).float())
    assert_close(dist.interval(), [side.float() for side in wide.interval()])
    assert_close(wide.precision_matrix, wide.covariance_float64.inverse())
    assert_close(wide.scale_tril_float64, torch.linalg.cholesky(wide.covariance_float64))
    assert_close(sum(dist.shares()), torch.ones_like(dist.entropy()))
    assert_close(dist.expand((2, *batch))[1].log_prob(y), dist.log_prob(y))
    assert_close(dist.log_prob(y.expand(2, *y.shape))[1], dist.log_prob(y))
    assert dist.condition(y).known.all()
    for other in (copy.deepcopy(dist), pickle.loads(pickle.dumps(dist))):
        assert torch.equal(other.log_prob(y), dist.log_prob(y))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_works_with_torch_func(kind):
    given, y = tensors(3, 4, n=2), torch.randn(3, 4, 2).double()
    mapped = torch.vmap(lambda *each: build(kind, *each))(*given)
    assert_close(mapped.log_prob(y), build(kind, *given).log_prob(y))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[1:])
def test_log_prob_never_waits_for_the_gpu(kind, never_waiting):
    given, y = [tensor.float() for tensor in tensors(6, n=3)], targets(6, 3).float()
    there, y_there = [tensor.cuda().requires_grad_() for tensor in given], y.cuda()
    build(kind, *there).log_prob(y_there).sum().backward()
    with never_waiting():
        build(kind, *there).log_prob(y_there).sum().backward()
    for use in USES.values():
        want = use(build(kind, *given), y)
        assert_close(use(build(kind, *there), y_there).cpu(), want, rtol=1e-4, atol=1e-4)
    assert build(kind, *there).sample().is_cuda


def test_kl_divergence_matches_torchs():
    p, q = build("gaussian", *tensors(5, n=3)), build("gaussian", *tensors(n=3))
    peers = [MultivariateNormal(dist.mean, dist.covariance_matrix) for dist in (p, q)]
    for pair in ((p, q), (p, peers[1]), (peers[0], q)):
        assert_close(kl_divergence(*pair), kl_divergence(*peers))
    seen = torch.tensor([NAN, 1, NAN]).double()
    a, b = p.condition(seen), q.condition(seen)
    assert_close(kl_divergence(a, b), kl_divergence(a.marginal([0, 2]), b.marginal([0, 2])))
    assert_close(a.precision_matrix, torch.linalg.pinv(a.covariance_matrix))
    assert (kl_divergence(a, q) == INF).all() and (
        kl_divergence(a, q.condition(2 * seen)) == INF
    ).all()


ZEROS, EYE = torch.zeros(2, 3), torch.eye(3)
ONE = sv.StudentT(ZEROS, EYE, 4)
BROKEN = sv.Gaussian(ZEROS, torch.stack((EYE, -EYE)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sv.StudentT(ZEROS, EYE, 0), ValueError, "df must be positive, got 0"),
        (lambda: sv.StudentT(ZEROS, EYE, torch.tensor([3, NAN])), ValueError, "df .* nan in row 1"),
        (lambda: sv.StudentT(ZEROS, EYE, torch.ones(3)), ValueError, "df must have shape"),
        (lambda: sv.StudentT(ZEROS, EYE[:2], 3), ValueError, "scale must have shape"),
        (lambda: sv.StudentT(ZEROS, EYE, 2).variance, ValueError, "above 2 for the covariance"),
        (lambda: ONE.log_prob(ZEROS + INF), ValueError, "value must be finite"),
        (lambda: ONE.interval(90), ValueError, "level must lie between 0 and 1"),
        (lambda: ONE.quantile([0.5, 1]), ValueError, "probability must lie between 0 and 1"),
        (lambda: ONE.quantile("median"), TypeError, "probability must be a number"),
        (lambda: ONE.to(torch.int64), TypeError, "floating-point dtype"),
        (lambda: sv.Mixture([], []), ValueError, "at least one distribution"),
        (lambda: sv.Mixture([ONE, ZEROS], [1, 1]), TypeError, r"components\[1\] must be a Gauss"),
        (lambda: sv.Mixture([ONE, ONE[:1]], [1, 1]), ValueError, "share one shape"),
        (lambda: sv.Mixture([ONE, ONE], [1, 1, 1]), ValueError, "weights must have shape"),
        (lambda: sv.Mixture([ONE, ONE], [2, -1]), ValueError, "not negative, got -1"),
        (lambda: sv.Mixture([ONE, ONE], [0, 0]), ValueError, "sum of weights must be positive"),
        (lambda: sv.Mixture([ONE, ONE.condition(ZEROS)], [1, 1]), ValueError, "same values"),
        (lambda: sv.Mixture([ONE, BROKEN], [1, 1]).log_prob(ZEROS), ValueError, "ent 1, .* row 1"),
        (lambda: sv.Mixture([ONE, BROKEN], [1, 1]).variance, ValueError, "component 1, .* row 1"),
        (lambda: kl_divergence(BROKEN, BROKEN[[0, 0, 0]]), ValueError, "p and q"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("spoiled", range(4), ids=["mean", "scale", "df", "weights"])
def test_unchecked_bad_input_spoils_its_own_row_alone(spoiled):
    given, y = tensors(3, n=2), torch.zeros(3, 2).double()
    given[spoiled][1, 0] = NAN if spoiled < 2 else -1.0
    dist = build("mixture", *given, validate_args=False)
    errors = sv.cmae(dist.mean, dist, y, reduction="none")
    for out in (dist.log_prob(y), errors, dist.variance, dist.quantile(0.2)):
        assert out[1].isnan().all() and out[[0, 2]].isfinite().all()


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_list_of_weights_keeps_their_gradients(shape):
    p = torch.full(shape, 0.25, requires_grad=True)
    parts = [sv.Gaussian(torch.full((3, 1), centre), torch.eye(1)) for centre in (2.0, 0.0)]
    mean = sv.Mixture(parts, [p, 1 - p]).mean
    assert torch.allclose(mean, torch.tensor(0.5))
    assert torch.autograd.grad(mean.sum(), p)[0].sum().item() == pytest.approx(6)
