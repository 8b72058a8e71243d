"""``SpatialVariance`` and its heads."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.func import jacrev, vmap
from torch.testing import assert_close

import spatialvar_cuda as sv

HEADS = [sv.SpatialVarianceHead, sv.CholeskyHead, sv.DiagonalHead]


def mlp(m=3, n=4, *middle):
    return nn.Sequential(nn.Linear(m, 8), *middle, nn.Tanh(), nn.Linear(8, n)).double()


def table(rows=40, m=3, n=4):
    return torch.randn(rows, m).double(), torch.randn(rows, n).double()


class Fixed(nn.Module):
    """``k1`` and ``k2`` as given, and ``k3 = I``."""

    def __init__(self, n=4, k1=0.7, k2=1.3):
        super().__init__()
        self.n, self.k1, self.k2 = n, k1, k2

    def forward(self, point, *extras):
        self.seen = (point, *extras)
        ones = point.new_ones(point.shape[0])
        return self.k1 * ones, self.k2 * ones, point.new_ones(self.n).diag()


def derivatives(function, x, *context):
    def one(*sample):
        return function(*(value[None] for value in sample)).flatten()

    return vmap(jacrev(one))(x, *context), vmap(jacrev(jacrev(one)))(x, *context)


def oracle(function, x, *context, k2=1.3):
    jacobian, hessian = derivatives(function, x, *context)
    second = torch.einsum("bipq,bjqp->bij", hessian, hessian)
    return 0.7 * jacobian @ jacobian.mT + k2 * second + torch.eye(jacobian.shape[1])


@pytest.mark.parametrize(("batch", "m", "n"), [(1, 1, 1), (3, 3, 3), (5, 2, 7)])
def test_covariance_is_the_formula(batch, m, n, device):
    model, x = mlp(m, n), torch.randn(m, batch).double().T
    want = oracle(model, x)
    dist = sv.SpatialVariance(model, m, n, head=Fixed(n)).to(device)(x.to(device))
    assert_close(dist.covariance_matrix.cpu(), want)
    assert torch.equal(dist.mean, model(x.to(device)))


def test_an_empty_batch():
    x, y = table(0)
    dist = sv.SpatialVariance(mlp(), 3, 4)(x)
    assert dist.covariance_matrix.shape == (0, 4, 4) and dist.log_prob(y).shape == (0,)


@pytest.mark.parametrize("n", [1, 4])
def test_a_model_that_squeezes_its_output_predicts_one_sample(n):
    model, (x, y) = mlp(3, n), table(5, 3, n)
    layer = sv.SpatialVariance(lambda t: model(t).squeeze(), 3, n, head=Fixed(n))
    assert_close(layer(x[:1]).log_prob(y[:1]), layer(x).log_prob(y)[:1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_units_of_the_data(dtype):
    model, x, y = mlp().float(), 1e3 * torch.randn(40, 3), 1e5 * torch.randn(40, 4)
    model[0].weight.data /= 1e3
    layer = sv.SpatialVariance(model, 3, 4).initialize(x, y)
    nn.init.normal_(layer.head.last.weight, std=0.1)
    want = layer(x).log_prob(y)
    assert_close(layer.to(dtype)(x.to(dtype)).log_prob(y), want, rtol=2e-3, atol=0)
    assert layer.head.last.weight.dtype == dtype and layer.head.base.dtype == torch.float32


def test_terms_are_not_rounded_to_float32():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[10001.0], [10003.0]])
    dist = sv.SpatialVariance(model, 1, 2, head=Fixed(2, k1=1.0))(torch.zeros(1, 1))
    assert -dist.log_prob(torch.zeros(1, 2)).item() == pytest.approx(11.39499, abs=1e-5)


def test_first_order():
    model, (x, _) = mlp(), table(5)
    dist = sv.SpatialVariance(model, 3, 4, head=Fixed(), order=1)(x)
    assert_close(dist.covariance_matrix, oracle(model, x, k2=0))


def test_proxy_gives_the_derivatives_and_the_model_the_mean():
    model, proxy, (x, _) = mlp(), mlp(), table(5)
    dist = sv.SpatialVariance(model, 3, 4, head=Fixed(), proxy=proxy)(x)
    assert torch.equal(dist.mean, model(x))
    assert_close(dist.covariance_matrix, oracle(proxy, x))


class Keypoints(nn.Module):
    """A skip connection around ``encoder``, a context, a ``(K, 2)`` output and an extra."""

    def __init__(self):
        super().__init__()
        self.encoder, self.skip, self.decoder = mlp(3, 2), mlp(3, 2), mlp(2, 4)

    def decode(self, code, x, gain):
        return (gain * self.decoder(code * self.skip(x))).unflatten(1, (2, 2))

    def forward(self, x, gain):
        return self.decode(self.encoder(x), x, gain), x.sum(1)


def test_at_context_extras_and_shaped_outputs():
    model, head, (x, y) = Keypoints(), Fixed(), table(5)
    gain = torch.rand(5, 1).double()
    dist = sv.SpatialVariance(model, 2, 4, head=head, at="encoder")(x, gain)
    assert_close(dist.covariance_matrix, oracle(model.decode, model.encoder(x), x, gain))
    assert_close(head.seen, (model.encoder(x), x.sum(1)))
    assert_close(dist.extras, (x.sum(1),))
    assert torch.equal(dist.log_prob(y.view(5, 2, 2)), dist.log_prob(y))


@pytest.mark.parametrize("shape", [(3,), (3, 3), (5, 3, 3)])
def test_input_covariance_propagates_to_second_order(shape):
    model, (x, _) = mlp(), table(5)
    root = torch.randn(shape).double()
    given = root.square() if len(shape) == 1 else root @ root.mT
    noise = (given.diag() if len(shape) == 1 else given).expand(5, 3, 3)
    if len(shape) == 3:
        dist = sv.SpatialVariance(model, 3, 4, head=sv.PropagationHead())(x, input_covariance=given)
    else:
        dist = sv.SpatialVariance(model, 3, 4, head=sv.PropagationHead(), input_covariance=given)(x)
    jacobian, hessian = derivatives(model, x)
    bent = hessian @ noise[:, None]
    assert_close(dist.mean, model(x) + torch.einsum("bipp->bi", bent) / 2)
    second = torch.einsum("bipq,bjqp->bij", bent, bent)
    assert_close(dist.covariance_matrix, jacobian @ noise @ jacobian.mT + second / 2)


@pytest.mark.parametrize("differentiable", [False, True])
def test_gradients_pass_through_the_terms_only_on_request(differentiable):
    model, (x, y) = mlp(), table(5)
    layer = sv.SpatialVariance(model, 3, 4, head=Fixed(), differentiable=differentiable)
    covariance = oracle(model, x) if differentiable else oracle(model, x).detach()
    peer = torch.distributions.MultivariateNormal(model(x), covariance)
    weights = list(model.parameters())
    assert_close(*(torch.autograd.grad(d.log_prob(y).sum(), weights) for d in (layer(x), peer)))


def test_an_in_place_model_leaves_x_and_the_point_alone():
    model, head, (x, _) = nn.Sequential(nn.ELU(inplace=True), mlp()), Fixed(), table(5)
    original = x.clone()
    dist = sv.SpatialVariance(model, 3, 4, head=head)(x)
    assert torch.equal(x, original) and torch.equal(head.seen[0], original)
    assert_close(dist.covariance_matrix, oracle(lambda t: model(t.clone()), x))


@pytest.mark.parametrize("at", [None, "0"])
def test_batch_norm_statistics_update_once_per_call(at):
    model, (x, y) = mlp(3, 4, nn.BatchNorm1d(8)), table()
    alone = copy.deepcopy(model)
    layer = sv.SpatialVariance(model, 8 if at else 3, 4, at=at).initialize(x, y)
    layer.precompute(x)
    assert torch.equal(layer(x).mean, alone(x))
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in layer.modules())


def test_dropout_draws_only_for_the_mean():
    model, (x, _) = mlp(3, 4, nn.Dropout(0.5)), table(5)
    layer = sv.SpatialVariance(model, 3, 4, head=Fixed())
    torch.manual_seed(1)
    dist, after = layer(x), torch.get_rng_state()
    torch.manual_seed(1)
    assert torch.equal(dist.mean, model(x)) and torch.equal(after, torch.get_rng_state())
    assert_close(dist.covariance_matrix, oracle(model.eval(), x))


@pytest.mark.parametrize("head", HEADS)
def test_initialize_starts_at_the_residual_covariance(head):
    model, (x, noise) = mlp(), table(400)
    residual = noise @ torch.randn(4, 4).double()
    layer = sv.SpatialVariance(model, 3, 4, head=head(3, 4).double())
    dist = layer.initialize(x, model(x).detach() + residual)(x)
    factor = layer.head(x)[2]
    want = residual.T @ residual / 400
    if head is sv.DiagonalHead:
        want = want.diag().diag()
    assert_close(factor @ factor.mT, want.expand(400, 4, 4), rtol=1e-4, atol=1e-4)
    if head is sv.SpatialVarianceHead:
        assert all(0.03 < share.median() < 0.12 for share in dist.shares()[:2])


def test_initialize_does_not_depend_on_units():
    model, (x, y) = mlp(), table()
    a, b = torch.tensor([1e-6, 1, 1e6]).double(), torch.tensor([1e6, 1e-6, 1, 30]).double()
    plain = sv.SpatialVariance(model, 3, 4).initialize(x, y)(x)
    scaled = sv.SpatialVariance(lambda t: b * model(t / a), 3, 4).double().initialize(a * x, b * y)
    assert_close(scaled(a * x).covariance_matrix / b / b[:, None], plain.covariance_matrix)
    assert_close(scaled(a * x).log_prob(b * y), plain.log_prob(y) - b.log().sum())


def test_initialize_bears_missing_targets_and_outliers():
    model, (x, noise) = mlp(), table(2000)
    y = model(x).detach() + noise + noise[:, :1]
    layer = sv.SpatialVariance(model, 3, 4)
    clean = layer.initialize(x, y)(x[:9]).covariance_matrix
    y = y.masked_fill(torch.rand_like(y) < 0.3, math.nan)
    x[20, 0], y[21, 1] = 1e7, 1e7
    assert_close(layer.initialize(x, y)(x[:9]).covariance_matrix, clean, rtol=0.1, atol=0.1)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_constant_and_duplicate_targets_train_to_finite_scores(rows):
    model = mlp().float()
    model[-1].weight.data[1], model[-1].bias.data[1] = model[-1].weight[0], model[-1].bias[0]
    x, y = torch.randn(rows, 3), torch.randn(rows, 4)
    y[:, 1], y[:, 2], y[:, 3] = y[:, 0], 5.0, 0.0
    layer = sv.SpatialVariance(model, 3, 4).initialize(x, y)
    optimizer = torch.optim.SGD(layer.head.parameters(), 1e-2)
    for _ in range(5):
        optimizer.zero_grad()
        (-layer(x).log_prob(y).mean()).backward()
        optimizer.step()
    assert layer(x).log_prob(y).isfinite().all()


def test_training_on_cached_terms_learns_input_noise():
    model = mlp(2, 5).requires_grad_(False)
    model[0].weight.mul_(3)
    x, noise = table(1500, 2, 5)
    y = model(x + 0.1 * torch.randn_like(x)) + 0.005 * noise
    layer = sv.SpatialVariance(model, 2, 5).initialize(x[:1000], y[:1000])
    cache = layer.precompute(x, batch_size=400)
    assert_close(layer(cache[5:9]).covariance_matrix, layer(x[5:9]).covariance_matrix)
    optimizer = torch.optim.Adam(layer.head.parameters(), 5e-3)
    for rows in torch.randint(1000, (150, 64)):
        optimizer.zero_grad()
        (-layer(cache[rows]).log_prob(y[rows]).mean()).backward()
        optimizer.step()
    residual = y[:1000] - model(x[:1000])
    constant = sv.gaussian_nll(model(x[1000:]), residual.T @ residual / 1000, y[1000:])
    assert -layer(cache[1000:]).log_prob(y[1000:]).mean() < constant - 1


def test_behaves_as_a_module():
    x, y = table()
    layer = sv.SpatialVariance(mlp(3, 4, nn.BatchNorm1d(8)), 3, 4).initialize(3 * x, y).eval()
    nn.init.normal_(layer.head.last.weight, std=0.1)
    want = layer(x).log_prob(y)
    loaded = sv.SpatialVariance(mlp(3, 4, nn.BatchNorm1d(8)), 3, 4).eval()
    loaded(x)
    loaded.load_state_dict(layer.state_dict())
    copied = copy.deepcopy(layer)
    for other in (loaded, copied, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x).log_prob(y), want)
    assert_close(layer.to(torch.float32)(x.float()).log_prob(y.float()), want.float())
    layer.model[0].weight.data.mul_(2)
    assert torch.equal(copied(x).log_prob(y), want)
    assert not layer.model.training and layer.train().model.training


X, Y = torch.zeros(5, 3).double(), torch.zeros(5, 4).double()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(X[:, :2]), ValueError, r"x must .* in_features = 3 .* got \(5, 2\)"),
        (lambda f: f(X[0]), ValueError, r"x must .* got \(3,\)"),
        (lambda f: f(X.numpy()), TypeError, "x must be a torch.Tensor, got ndarray"),
        (lambda f: f(X.float()), TypeError, "x must have the model's dtype.*64, got torch.float32"),
        (lambda f: f(X.to("meta")), ValueError, "x must be on the model's device, cpu, got meta"),
        (lambda f: f(X / 0), ValueError, "x must be finite, got nan in row 0"),
        (lambda f: f(X, input_covariance=torch.eye(2)), ValueError, "input_covariance must have"),
        (lambda f: f.initialize(X, Y[:4]), ValueError, r"y must .* got \(4, 4\) for B = 5"),
        (lambda f: f.initialize(X, Y / 0), ValueError, r"\[0, 1, 2, 3\] have none"),
        (lambda f: f.initialize(X.numpy(), Y), TypeError, "x must be a torch.Tensor"),
        (lambda f: sv.SpatialVariance(f.model, 3, 5)(X), ValueError, "out_features = 5"),
        (lambda f: sv.SpatialVariance(f.model, 2, 4, head=f.head), ValueError, "the head's is 3"),
        (lambda f: sv.SpatialVariance(f.model, 3, 4, proxy=mlp(3, 2))(X), ValueError, "proxy"),
        (lambda f: sv.SpatialVariance(f.model, 3, 4, head=mlp())(X), TypeError, "head must return"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(sv.SpatialVariance(mlp(), 3, 4))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: sv.curvature(torch.sin, x),
        lambda x: sv.SpatialVariance(torch.sin, 3, 3)(x),
        lambda x: sv.Gaussian(x, x),
        lambda x: sv.Gaussian.from_terms(x, factor=x),
        lambda x: sv.cmae(x, x, x),
        lambda x: sv.kernels.gram(x),
    ],
)
def test_apples_mps_is_refused_for_its_lack_of_float64(call):
    class OnMps(torch.Tensor):
        is_mps, device = True, torch.device("mps")

    x = torch.ones(3, 3, 3).as_subclass(OnMps)
    with pytest.raises(ValueError, match='got mps.* float64.*"cpu"'):
        call(x)
