"""Points where the model is smooth, but one of its ops or autograd's formula for it is not."""

import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from taylor_oracle import TOLERANCE, assert_terms, every_plan, finite_differences, oracle
from torch import linalg, nn

import spatialvar_cuda as sv
from spatialvar_cuda.taylor.graph.rules.rewrites import REWRITES

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")

CENTRES = torch.tensor([[0.5, -1.0], [2.0, 0.25], [0.5, -1.0]], dtype=torch.float64)
C = CENTRES[0]
ROWS = torch.cat(
    [CENTRES[:2] + torch.tensor([0.25, -0.375]), CENTRES[:2], torch.tensor([[1.0, 1.0]])]
)


def every_way(model, x):
    yield from every_plan(model, x)
    yield sv.curvature(model, x, strategy="autodiff")


def assert_everywhere(model, x, want):
    for got in every_way(model, x):
        assert_terms(got, want, TOLERANCE[x.dtype])


def squares(x):
    return (x - C).square().sum(1, True)


def all_squares(x):
    return (x[:, None] - CENTRES).square().sum(2)


def distance(x):
    return (x - C.to(x)).norm(dim=1, keepdim=True)


# Each root, and its square.
ROOTS = {
    "norm": (distance, squares),
    "vector_norm": (lambda x: linalg.vector_norm(x - C, ord=2, dim=1)[:, None], squares),
    "linalg.norm": (lambda x: linalg.norm(x[:, None] - CENTRES, axis=-1), all_squares),
    "matrix_norm": (lambda x: linalg.matrix_norm((x - C)[:, None, None]), squares),
    "cdist": (lambda x: torch.cdist(x, CENTRES), all_squares),
    "dist": (lambda x: torch.stack([torch.dist(row, C) for row in x])[:, None], squares),
    "pairwise_distance": (lambda x: F.pairwise_distance(x, C, eps=0, keepdim=True), squares),
    "std": (lambda x: (x - C).std(1, keepdim=True), lambda x: (x - C).var(1, keepdim=True)),
    "hypot": (lambda x: torch.hypot(*(x - C).split(1, 1)), squares),
    "sqrt": (lambda x: squares(x).sqrt(), squares),
    "pow": (lambda x: ((x - C) * (x - C)).sum(1, True) ** 0.5, squares),
    "abs": (lambda x: abs(x - C), lambda x: (x - C) ** 2),
}
SQUARES = {
    "power": lambda d: d**2,
    "product": lambda d: 4 * d * d / 4,
    "scaled": lambda d: (d[..., None] / torch.tensor([0.5, -0.5])).square().mean(-1) / 4,
    "nearest": lambda d: torch.stack([d, 2 * d], -1).min(-1).values ** 2,
    "stacked": lambda d: torch.stack([d, -d], -1).pow(2).mean(-1),
}
# Even functions, and their series in the square.
EVEN = {
    "cos": (torch.cos, lambda s: 1 - s / 2),
    "Matérn": (lambda d: (1 + d * 3**0.5) * (-d / 3**-0.5).exp(), lambda s: 1 - 1.5 * s),
}


def test_a_gaussian_bump_at_its_centre():
    for got in every_way(lambda x: (-(distance(x) ** 2)).exp(), C[None].float()):
        assert got.jacobian_gram.item() == 0 and got.hessian_gram.item() == pytest.approx(8)


@pytest.mark.parametrize(
    ("name", "form"),
    [*itertools.product(ROOTS, ["power"]), *itertools.product(["cdist", "abs"], SQUARES)],
)
def test_the_square_of_a_root_at_zero(name, form):
    root, square = ROOTS[name]
    want = oracle(lambda x: (-square(x)).exp(), ROWS)
    assert_everywhere(lambda x: (-SQUARES[form](root(x))).exp(), ROWS, want)


@pytest.mark.parametrize(
    ("name", "form"), [*itertools.product(ROOTS, ["cos"]), ("norm", "Matérn"), ("abs", "Matérn")]
)
def test_another_even_function_of_a_root_is_right_or_refused(name, form):
    (root, square), (function, series) = ROOTS[name], EVEN[form]

    def model(x):
        return function(root(x))

    x = C[None]
    got = sv.curvature(model, x, strategy="autodiff").hessian_gram
    want = oracle(lambda x: series(square(x)), x)[1]
    shared = (square(x) == 0).flatten()  # The series holds only for the roots that are 0.
    assert_terms([got[:, shared][..., shared]], [want[:, shared][..., shared]])
    with pytest.warns(RuntimeWarning, match="a limit must be taken"):
        torch.testing.assert_close(sv.curvature(model, x).hessian_gram, got)
    for strategy in ("jets", "sweep", "sketch"):
        with pytest.raises(ValueError, match=name.removeprefix("linalg.").removeprefix("matrix_")):
            sv.curvature(model, x, strategy=strategy)
    assert sv.curvature(model, x, order=1).jacobian_gram.isfinite().all()
    assert_terms(sv.curvature(model, ROWS[:2]), finite_differences(model, ROWS[:2]), 1e-5)


@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
def test_the_product_of_two_roots_at_zero_is_refused(strategy):
    with pytest.raises(ValueError, match="norm"):
        sv.curvature(lambda x: distance(x) * distance(2 * x - C), ROWS, strategy=strategy)


@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e5])
def test_a_root_that_is_taken_twice_counts_once(scale, strategy):
    def cancelling(x):
        return scale * ((x - 1).abs() + F.softplus(-2 * (x - 1).abs()))

    def matern(x):
        return scale * (1 + 1.3 * (x - 1).norm(dim=1)) * (-1.3 * (x - 1).norm(dim=1)).exp()

    def kinked(x):
        return scale * (x - 1).abs() / (1 + (x - 1).abs())

    x = torch.ones(1, 1)
    for model, bend in ((cancelling, 1), (matern, 1.3**2), (kinked, 0)):
        with warnings.catch_warnings(action="ignore"):  # of the slow path
            got = sv.curvature(model, x, strategy=strategy).hessian_gram.item()
        assert got / scale**2 == pytest.approx(bend**2, rel=1e-5)


def test_roots_under_torch_func_inside_a_model():
    model = torch.vmap(torch.func.grad(lambda row: row.norm() * row.abs().sqrt().sum()))
    assert_terms(sv.curvature(model, ROWS + 5, strategy="autodiff"), oracle(model, ROWS + 5))


def test_a_determinant_can_be_exported():
    class Terms(nn.Module):
        def forward(self, x):
            return tuple(sv.curvature(torch.det, x))

    x = torch.randn(2, 4, 4).double()
    assert_terms(torch.export.export(Terms(), (x,)).module()(x), oracle(torch.det, x))


def test_an_exported_model_gives_nan_in_place_of_the_error():
    def model(x):
        return distance(x).cos()

    class Terms(nn.Module):
        def forward(self, x):
            return sv.curvature(model, x).hessian_gram

    got = torch.export.export(Terms(), (ROWS + 1,)).module()(ROWS)
    assert got[2].isnan().all()
    assert_terms([got[:2]], oracle(model, ROWS[:2])[1:])


@pytest.mark.parametrize(
    ("model", "near"),
    [
        (lambda x: F.normalize(x, eps=0.5).sin(), lambda x: (2 * x).sin()),
        (lambda x: F.cosine_similarity(x, C[None], eps=2.0).exp(), lambda x: (x @ C / 4).exp()),
        (lambda x: x / (x.norm(dim=1, keepdim=True) + 2), lambda x: x / 2),
        (lambda x: (x - 1).relu().norm(dim=1, keepdim=True).cos() + x**2, lambda x: x**2),
        (lambda x: (x - 1).relu().abs().sum(1, True).square() + x**2, lambda x: x**2),
        (lambda x: (x - 1).relu().square().sum(1, True).sqrt().cos() + x**2, lambda x: x**2),
        (lambda x: (x.abs() + x.std(1, keepdim=True) + x + 1).tanh(), lambda x: (x + 1).tanh()),
        (lambda x: x.norm(3, 1, True).exp() + x.norm(1, 1, True) + x**2, lambda x: x**2),
    ],
)
def test_a_root_at_zero_that_is_a_kink_or_out_of_reach(model, near):
    x = torch.zeros(2, 2, dtype=torch.float64)
    assert_everywhere(model, x, oracle(near, x))


@pytest.mark.parametrize("strategy", ["jets", "sweep", "autodiff"])
def test_gradients_through_the_terms_at_a_centre(strategy):
    width = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def model(x):
        return (-width * distance(x) ** 2).exp() + 0 * F.normalize(width * (x - C))[:, :1]

    terms = sv.curvature(model, C[None], strategy=strategy, differentiable=True)
    assert torch.autograd.grad(terms.hessian_gram.sum(), width)[0].item() == pytest.approx(24)


def test_the_slow_path_reads_no_value_off_the_cpu():
    """On the meta device, a read of a value raises."""
    x = torch.empty(2, 2, device="meta", requires_grad=True).clone()
    y = REWRITES[torch.abs](x).cos() * REWRITES[torch.norm](x, 2, 1, True)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].is_meta


def test_a_power_spectrum_with_empty_bins():
    def power(x):
        return torch.view_as_real(torch.fft.rfft(x)).square().sum(2)

    x = torch.ones(1, 4, dtype=torch.float64)
    got = sv.curvature(lambda x: torch.fft.rfft(x).abs() ** 2, x, strategy="autodiff")
    assert_terms(got, oracle(power, x))


@pytest.mark.parametrize(
    "sinc", [torch.sinc, torch.special.sinc, torch.Tensor.sinc, lambda x: x.clone().sinc_()]
)
def test_sinc_near_zero(sinc):
    for got in every_way(lambda x: sinc(x), torch.tensor([[0], [1e-6], [1e-4]])):
        assert got.hessian_gram.flatten().tolist() == pytest.approx([math.pi**4 / 9] * 3, 1e-5)


@pytest.mark.parametrize(
    "power", [pow, torch.pow, torch.float_power, lambda a, x: torch.pow(input=a, exponent=x)]
)
def test_a_power_of_zero(power):
    base = torch.tensor([0.0, 2.0])
    want = torch.tensor([0, 8 * math.log(2) ** 4]).diag()[None].double()
    for got in every_way(lambda x: power(base, x), torch.tensor([[1.5]])):
        torch.testing.assert_close(got.hessian_gram, want)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, :1].relu() ** x[:, 1:],
        lambda x: x[:, :1].relu().clone().__ipow__(x[:, 1:]),
        lambda x: torch.xlogy(x.relu(), x.relu()),
        lambda x: (x[:, :1] + 1) ** torch.arange(3.0),
        lambda x: (x.relu().exp() - 1).sqrt(),
        lambda x: (F.hardtanh(x, -0.25, 2) + 0.25).sqrt(),
    ],
)
def test_zero_times_infinity(model):
    x = torch.tensor([[-1.0, 1.25]], dtype=torch.float64)
    for got in every_way(model, x):
        assert_terms(got, finite_differences(model, x), 1e-5)


def leibniz(matrix):
    size = matrix.shape[-1]
    orders = torch.tensor(list(itertools.permutations(range(size))))
    signs = (-1) ** (orders[:, :, None] > orders[:, None]).triu().sum((1, 2))
    total = math.prod(matrix[:, row, orders[:, row]] for row in range(size))
    return (total * signs).sum(1)


def test_the_determinant_of_a_singular_matrix():
    for got in every_way(lambda x: x.det(), torch.tensor([[[1.0, 2], [2, 4]]])):
        assert (got.jacobian_gram.item(), got.hessian_gram.item()) == pytest.approx((25, 4))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("size", [1, 3, 4, 6])
def test_determinants_of_every_rank(size, dtype):
    factors = [torch.randint(-3, 4, (2, size, rank)).to(dtype) for rank in range(size + 1)]
    x = torch.stack([left @ right.T for left, right in factors])
    want = oracle(leibniz, x)
    for got in every_way(lambda x: linalg.det(x), x):
        for a, b in zip(got, want, strict=False):  # Where the terms vanish, rounding remains.
            torch.testing.assert_close(a, b, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_products_with_zeros_and_tiny_factors(dtype):
    def running(x):
        return torch.stack(list(itertools.accumulate(x.unbind(1), torch.mul)), 1)

    x = torch.tensor([[2, 0, 3, 5], [0, 3, 0, 2], [0, 0, 0, 2], [3, 1e-6, 0.7, 1.1]], dtype=dtype)
    assert_everywhere(lambda x: x.cumprod(1), x, oracle(running, x))
    assert_everywhere(lambda x: x.prod(1), x, oracle(lambda x: running(x)[:, -1], x))


def test_logcumsumexp_far_out():
    def running(x):
        return torch.stack([x[:, : end + 1].logsumexp(1) for end in range(4)], 1)

    x = torch.tensor([[-900, 0.5, 1, 900]], dtype=torch.float64)
    assert_everywhere(lambda x: x.logcumsumexp(1), x, oracle(running, x))


@pytest.mark.parametrize(
    "after",
    [
        nn.LayerNorm(4),
        nn.LayerNorm(4, eps=1.0),
        nn.RMSNorm(4),
        nn.Softmax(1),
        nn.LogSoftmax(1),
        lambda x: (x + 2).log(),
        lambda x: x / (x.var(1, keepdim=True) + 1e-5).sqrt(),
        lambda x: x / x.softmax(1).square().sum(1, True).sqrt(),
    ],
)
def test_a_pole_that_no_input_can_reach_stays_fused(after):
    layer = nn.Linear(2, 4)
    assert "fused" in str(sv.explain(lambda x: after(layer(x).relu()), torch.randn(8, 2)))
