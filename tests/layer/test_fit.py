"""``layer.fit`` and ``family="student"``."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import spatialvar_cuda as sv
from spatialvar_cuda._layer import fitting, folds
from spatialvar_cuda._layer import layer as layer_module

QUICK = {"max_epochs": 2, "progress": False}


def network():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).eval()


@torch.no_grad()
def measure(model, rows, heavy=False):
    """The noise grows with the first input."""
    x, noise = torch.randn(rows, 2), torch.randn(rows, 3)
    if heavy:
        noise = sv.StudentT(torch.zeros(rows, 3), torch.eye(3), 4).sample()
    return x, model(x) + 0.1 * (1.2 + x[:, :1].tanh()) * noise


def size(dist, y):
    ratios = dist.mahalanobis(y).square() / y.shape[1]
    return ratios.clamp(max=ratios.quantile(0.995)).mean().item()


@pytest.mark.parametrize("family", ["gaussian", "student"])
def test_fit_beats_a_constant_and_has_the_right_size_on_new_rows(family):
    model, heavy = network(), family == "student"
    (x, y), (new_x, new_y) = measure(model, 800, heavy), measure(model, 3000, heavy)
    residual = y - model(x)
    y[::5, 1], y[7], y[8, 0] = math.nan, math.nan, 1e5
    layer = sv.SpatialVariance(model, 2, 3, family=family)
    dist = layer.fit(x, y, max_epochs=25, progress=False)(new_x)
    constant = sv.gaussian_nll(dist.mean, residual.T @ residual / 800, new_y)
    assert -dist.log_prob(new_y).mean() < constant - 0.4
    assert 0.75 < size(dist, new_y) < 1.25
    if heavy:
        assert 3 < dist.df[0] < 6


@pytest.mark.parametrize(("rows", "mistyped"), [(30, [5]), (100, [5]), (300, [5, 105])])
def test_mistyped_targets_leave_the_other_rows_their_size(rows, mistyped):
    x, y = torch.randn(2, rows, 2)
    y[mistyped, 0] = 1e6
    layer = sv.SpatialVariance(torch.zeros_like, 2, 2, head=sv.CholeskyHead(2, 2))
    deviation = layer.fit(x, y, **QUICK)(x).stddev
    assert ((deviation > 0.6) & (deviation < 2)).all()


def test_fit_is_not_fooled_by_rows_that_repeat():
    """Each group is one reading ten times over, which a head can learn by heart."""
    x, y = torch.randn(2, 3000, 6)
    groups = torch.arange(600)[torch.randperm(600)] // 10
    layer = sv.SpatialVariance(lambda t: 0 * t[:, :2], 6, 2, head=sv.CholeskyHead(6, 2))
    options = {"max_epochs": 40, "learning_rate": 1e-2, "progress": False}
    for order, labels in ((groups, groups), (groups.sort().values, None)):
        layer.fit(x[order], y[order, :2], groups=labels, **options)
        assert 0.6 < size(layer(x[60:]), y[60:, :2]) < 1.5
    layer.fit(x[groups], y[groups, :2], **options)
    assert size(layer(x[60:]), y[60:, :2]) > 2


def test_a_layer_in_half_precision_fits():
    model = network()
    x, y = measure(model, 100)
    layer = sv.SpatialVariance(model, 2, 3, family="student").half()
    assert 0.7 < size(layer.fit(x.half(), y, **QUICK)(x.half()), y) < 1.3
    assert layer.head.last.weight.dtype == layer.tail.dtype == torch.float16


def test_folds_hold_whole_groups_or_blocks():
    labels = folds.read_groups([f"flight {i % 7}" for i in range(70)], 70)
    assigned = folds.assign_folds(70, labels)
    assert all(len(assigned[labels == label].unique()) == 1 for label in range(7))
    assert sorted(assigned.bincount().tolist()) == [10, 10, 10, 20, 20]
    assert folds.assign_folds(150, None).tolist() == [i // 10 % 5 for i in range(150)]


def test_fit_leaves_the_model_its_mode_its_gradients_and_the_generator_alone():
    model = network()
    x, y = measure(model, 60)
    layer = sv.SpatialVariance(model, 2, 3).train()
    model[0].weight.grad = torch.ones(8, 2)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        layer.fit(x, y, **QUICK)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in layer.modules())
    assert [p for p in layer.parameters() if p.grad is not None] == [model[0].weight]
    assert (model[0].weight.grad == 1).all() and torch.equal(torch.get_rng_state(), generator)
    layer(x).log_prob(y).sum().backward()
    assert layer.head.last.bias.grad.any()


def test_the_terms_are_computed_once_within_the_limits(monkeypatch):
    batches, terms = [], layer_module.taylor_terms
    monkeypatch.setattr(
        layer_module,
        "taylor_terms",
        lambda f, x, *a, **k: batches.append(len(x)) or terms(f, x, *a, **k),
    )
    model = network()
    x, y = measure(model, 100)
    sv.SpatialVariance(model, 2, 3).fit(x, y, batch_size=40, **QUICK)
    row_bytes = 4 * (2 + 3) + 2 * 8 * 3 * 3
    with pytest.warns(UserWarning, match="a random 50 of the 100 rows") as warned:
        sv.SpatialVariance(model, 2, 3).fit(x, y, cache_limit=50 * row_bytes, **QUICK)
    assert batches == [40, 40, 20, 50] and warned[0].filename == __file__


def test_an_interrupted_fit_leaves_the_layer_as_it_was(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fitting._Job, "refit", interrupt)
    layer = sv.SpatialVariance(network(), 2, 3, family="student")
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(KeyboardInterrupt):
        layer.fit(*measure(layer.model, 40), **QUICK)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_head_of_ones_own_with_context_and_extras_gets_the_right_size():
    class Head(nn.Module):
        order = 0

        def __init__(self):
            super().__init__()
            self.log_scale = nn.Parameter(torch.zeros(2))

        def forward(self, point, gain):
            return None, None, (gain * self.log_scale.exp()).diag_embed()

    x, gain = torch.randn(500, 2), 1 + 9 * torch.rand(500, 1)
    y = x + 30 * gain * torch.randn(500, 2)
    layer = sv.SpatialVariance(lambda t, g: (t, g), 2, 2, head=Head()).fit(x, y, gain, **QUICK)
    assert_close(layer(x, gain).stddev, 30 * gain.expand(-1, 2), rtol=0.1, atol=0)


@pytest.mark.parametrize("family", ["gaussian", "student"])
def test_a_fitted_layer_saves_loads_exports_and_starts_again(family):
    model = network()
    x, y = measure(model, 60)
    fresh = sv.SpatialVariance(model, 2, 3, family=family).eval()
    layer, start = copy.deepcopy(fresh).fit(x, y, **QUICK), copy.deepcopy(fresh.state_dict())
    want, file = layer(x).log_prob(y), io.BytesIO()
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x).log_prob(y), want)
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert_close(torch.export.load(file).module()(x).log_prob(y), want, rtol=1e-4, atol=1e-4)
    fresh.load_state_dict(start)
    assert fresh.inflation is None and layer.initialize(x, y).inflation is None


def test_fit_takes_an_expansion_and_shows_its_progress(capsys):
    layer = sv.SpatialVariance(network(), 2, 3)
    x, y = measure(layer.model, 40)
    want = copy.deepcopy(layer).fit(x, y, **QUICK)(x).covariance_matrix
    assert capsys.readouterr().err == ""
    layer.fit(layer.initialize(x, y).precompute(x), y, max_epochs=2)
    assert "2/2 epochs, held-out NLL" in capsys.readouterr().err
    assert_close(layer(x).covariance_matrix, want)


@pytest.mark.gpu
def test_fit_on_a_gpu_matches_the_cpu():
    layer = sv.SpatialVariance(network(), 2, 3, family="student")
    x, y = measure(layer.model, 60)
    there = copy.deepcopy(layer).cuda()
    there.fit(x.cuda(), y.cuda(), groups=torch.arange(60).cuda() // 20, **QUICK)
    want = layer.fit(x, y, groups=torch.arange(60) // 20, **QUICK)(x).log_prob(y)
    assert_close(there(x.cuda()).log_prob(y.cuda()).cpu(), want, rtol=0.02, atol=0.02)


def test_a_student_layer_has_the_gaussians_covariance_and_learns_df():
    gaussian = sv.SpatialVariance(network(), 2, 3)
    x, y = measure(gaussian.model, 30)
    layer = sv.SpatialVariance(gaussian.model, 2, 3, head=gaussian.head, family="student")
    dist = layer(x)
    assert isinstance(dist, sv.StudentT) and dist.df.tolist() == pytest.approx([8] * 30)
    assert_close(dist.covariance_float64, gaussian(x).covariance_float64)
    assert_close(dist.shares(), gaussian(x).shares())
    dist.log_prob(y).sum().backward()
    assert layer.tail.grad != 0


X, Y = torch.arange(40.0).reshape(20, 2), torch.ones(20, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f.fit(X[:9], Y[:9]), ValueError, "at least 10 rows with a target, got 9"),
        (lambda f: f.fit(X, Y[:9]), ValueError, "y must have shape"),
        (lambda f: f.fit(X, Y.double()), TypeError, "y must have the mean's dtype"),
        (lambda f: f.fit(X, Y * math.nan), ValueError, r"\[0, 1, 2\] have none"),
        (lambda f: f.fit(1 / (X - 30), Y), ValueError, "x must be finite, got inf in row 15"),
        (lambda f: f.fit(X, Y, groups=[0] * 20), ValueError, "at least 2 groups"),
        (lambda f: f.fit(X, Y, groups=[0, 1]), ValueError, "one label for each row"),
        (lambda f: f.fit(X, Y, groups=X[:, 0] / X[:, 0]), ValueError, "NaN in row 0"),
        (lambda f: f.fit(X, Y, groups=["a", math.nan] * 10), ValueError, "NaN in row 1"),
        (lambda f: f.fit(X, Y, patience=0), ValueError, "patience must be an integer, 1 or more"),
        (lambda f: f.fit(X, Y, cache_limit=100), ValueError, "cache_limit must hold 10 rows"),
        (lambda f: f.requires_grad_(False).fit(X, Y), ValueError, "nothing to fit"),
        (lambda f: sv.SpatialVariance(f.head, 2, 3, head=f.head).fit(X, Y), ValueError, "shares"),
        (lambda f: sv.SpatialVariance(f.model, 2, 3, family="t"), ValueError, "family must be"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(sv.SpatialVariance(network(), 2, 3))
