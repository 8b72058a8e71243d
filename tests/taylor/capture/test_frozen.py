"""Freezing says what to train, and precision switches what to round. Neither changes the terms."""

import copy
import types

import pytest
import torch
from taylor_blocks import Lambda, mlp
from taylor_oracle import assert_terms, finite_differences, oracle
from torch import nn
from torch.utils.checkpoint import checkpoint

import spatialvar_cuda as sv

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")
both_paths = pytest.mark.parametrize("strategy", ["auto", "autodiff"])
OFF = [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)]


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


def frozen(off, function, *parts):
    """``function(x, *parts)`` runs under ``off``, and a head follows it."""

    def forward(x, head, *parts):
        with off():
            features = function(x, *parts)
        return head(features.clone() + x)

    return Lambda(forward, mlp(3, 2), *parts)


def in_place(x, backbone):
    out = torch.zeros(len(x), 3, dtype=x.dtype)
    out[:, :2] += backbone(x)[:, :2]
    return out.clamp_(min=-0.1)


@both_paths
@pytest.mark.parametrize("off", OFF)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, backbone: backbone(x),
        lambda x, backbone: torch.no_grad()(backbone)(x).sin(),
        lambda x, backbone: torch.sin(backbone(x), out=torch.empty_like(x)),
        in_place,
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_derivatives_pass_through_a_frozen_backbone(function, off, strategy):
    model, x = frozen(off, function, mlp(3, 3)), rows(4, 3)
    assert_terms(sv.curvature(model, x, strategy=strategy), finite_differences(model, x), 1e-5)
    assert torch.is_grad_enabled()


@both_paths
@pytest.mark.parametrize("off", OFF)
def test_at_a_frozen_backbone(off, strategy):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = mlp(3, 4), mlp(4, 2)

        def forward(self, x):
            with off():
                features = self.backbone(x)
            return self.head(features.clone())

    model, x = Model(), rows(4, 3)
    got = sv.curvature(model, x, at="backbone", strategy=strategy)
    assert_terms(got, oracle(model.head, model.backbone(x)))


def test_a_frozen_backbone_is_fused():
    model = frozen(torch.no_grad, lambda x, backbone: backbone(x), mlp(3, 3))
    assert "fused" in str(sv.explain(model, rows(4, 3)))


@both_paths
def test_a_frozen_backbone_gets_no_gradient_through_the_terms(strategy):
    backbone = mlp(3, 3)
    model = frozen(torch.no_grad, lambda x, f: f[1:](torch.no_grad()(f[0])(x)), backbone)
    sum(sv.curvature(model, rows(4, 3), strategy=strategy, differentiable=True)).sum().backward()
    assert all(weight.grad is None for weight in backbone.parameters())
    assert model.parts[0][0].weight.grad.any()


@both_paths
def test_detach_still_holds_a_value_fixed(strategy):
    x = rows(4, 3)
    got = sv.curvature(torch.no_grad()(lambda x: x.sin() * x.detach()), x, strategy=strategy)
    assert_terms(got, oracle(lambda x: x.sin() * x.detach(), x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.numpy() ** 3)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize("off", OFF)
def test_a_custom_function_in_a_frozen_backbone(off):
    cube = Cube.apply
    model, x = frozen(off, lambda x: cube(x)), rows(4, 3)
    with pytest.warns(RuntimeWarning, match="Cube"):
        assert_terms(sv.curvature(model, x), finite_differences(model, x), 1e-5)


def test_a_custom_function_that_no_grad_would_cut_off_is_refused():
    library = types.ModuleType("library")
    library.cube = Cube.apply
    with pytest.raises(ValueError, match="custom autograd Function under no_grad"):
        sv.curvature(frozen(torch.no_grad, lambda x: library.cube(x)), rows(4, 3))
    model, x = frozen(torch.enable_grad, lambda x: library.cube(x)), rows(4, 3)
    got = sv.curvature(model, x, strategy="autodiff")
    assert_terms(got, oracle(lambda x: model.parts[0](x**3 + x), x))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("bias", [True, False])
def test_frozen_recurrent_layers_are_fast(kind, bias):
    def last(x, layer):
        if isinstance(layer, nn.RNNCellBase):
            state = layer(x[:, 1], layer(x[:, 0]))
            return state[0] if kind is nn.LSTMCell else state
        return layer(x.transpose(0, 1))[0][-1]

    model = Lambda(last, kind(2, 3, bias=bias))
    x = rows(2, 3, 2)
    want = finite_differences(model.requires_grad_(False).double(), x)
    assert_terms(sv.curvature(model, x), want, 1e-5)
    assert_terms(sv.curvature(model.float(), x.float()), want, 1e-4)


def test_checkpointed_attention_on_the_slow_path():
    block, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).double(), rows(2, 3, 4)
    model = Lambda(lambda x, f: checkpoint(f, x, use_reentrant=False)[:, 0], block)
    want = oracle(Lambda(lambda x, f: f(x)[:, 0], block), x)
    assert_terms(sv.curvature(model, x, strategy="autodiff"), want)


def precisions():
    backends = torch.backends
    places = backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    return {place: place.fp32_precision for place in places}


@both_paths
@pytest.mark.parametrize(
    "switch",
    [
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_the_terms_are_in_full_float32(switch, strategy, device):
    layers = nn.Linear(3, 64), nn.Unflatten(1, (8, 8)), nn.Conv1d(8, 16, 5), nn.Flatten()
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    x, before = torch.randn(32, 3), precisions()
    want, model, x = oracle(model, x), model.to(device), x.to(device)
    try:
        switch()
        switched = precisions()
        got = sv.curvature(model, x, strategy=strategy)
        layer = sv.SpatialVariance(copy.deepcopy(model), 3, 2, strategy=strategy)
        assert layer.initialize(x, x[:, :2])(x).log_prob(x[:, :2]).isfinite().all()
        assert precisions() == switched
    finally:
        torch.set_float32_matmul_precision("highest")
        for place, precision in before.items():
            place.fp32_precision = precision
    assert_terms([term.cpu() for term in got], want, 1e-4)
