"""A recording is replayed only while the model would still run the same ops."""

import gc
import itertools
import os
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from taylor_blocks import Lambda, mlp
from taylor_oracle import assert_terms, finite_differences, oracle
from torch import nn

import spatialvar_cuda as sv

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")
GAIN = 1.0


def make_model():
    rate = 1.0

    def scaled(x):
        return x * rate

    class Model(nn.Module):
        shift = 0.0

        def __init__(self):
            super().__init__()
            self.body, self.extra = mlp(3, 2, nn.ELU(), nn.BatchNorm1d(8)), nn.ModuleList()
            self.flag, self.gains, self.scaled = False, [1.0, {"inner": 1.0}], scaled
            self.config = types.SimpleNamespace(gain=1.0)
            self.register_buffer("offset", torch.zeros(3).double())

        @staticmethod
        def squash(x, gain=1.0):
            return F.softsign(x * gain)

        def forward(self, x):
            x = self.squash(self.scaled(x)) * self.gains[0] * self.gains[1]["inner"] * GAIN
            x = self.body(
                x * self.config.gain * getattr(self, "late", 1) + self.offset + self.shift
            )
            for layer in self.extra:
                x = layer(x)
            return x.sin() if self.flag else x

    return Model().eval()


def set_data(weight):
    weight.data = weight.data * 2


CHANGES = {
    "weights in place": lambda m, patch: m.body[0].weight.data.mul_(2),
    "weights' storage": lambda m, patch: set_data(m.body[0].weight),
    "transposed storage": lambda m, patch: setattr(
        m.body[4].weight, "data", m.body[4].weight.data.T
    ),
    "new parameter": lambda m, patch: setattr(m.body[0], "bias", nn.Parameter(m.body[0].bias + 1)),
    "no bias": lambda m, patch: setattr(m.body[0], "bias", None),
    "statistics": lambda m, patch: m.body[3].running_var.mul_(3),
    "new buffer": lambda m, patch: setattr(m, "offset", m.offset + 1),
    "state dict": lambda m, patch: m.load_state_dict(make_model().state_dict(), assign=True),
    "submodule": lambda m, patch: m.body.__setitem__(1, nn.GELU()),
    "appended module": lambda m, patch: m.extra.append(nn.Sigmoid()),
    "deleted module": lambda m, patch: m.body.__delitem__(2),
    "layer's attribute": lambda m, patch: setattr(m.body[2], "alpha", 3.0),
    "layer's eps": lambda m, patch: setattr(m.body[3], "eps", 1.0),
    "layer's class": lambda m, patch: setattr(m.body[5], "__class__", nn.Sigmoid),
    "layer's forward": lambda m, patch: setattr(m.body[1], "forward", torch.sin),
    "flag": lambda m, patch: setattr(m, "flag", True),
    "new attribute": lambda m, patch: setattr(m, "late", 2),
    "list": lambda m, patch: m.gains.__setitem__(0, 2.0),
    "nested dict": lambda m, patch: m.gains[1].update(inner=2.0),
    "config": lambda m, patch: setattr(m.config, "gain", 2.0),
    "class attribute": lambda m, patch: setattr(type(m), "shift", 1.0),
    "default argument": lambda m, patch: setattr(m.squash, "__defaults__", (2.0,)),
    "closure": lambda m, patch: setattr(m.scaled.__closure__[0], "cell_contents", 2.0),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 2.0),
    "patched function": lambda m, patch: patch.setattr(F, "softsign", torch.tanh),
    "patched inside torch": lambda m, patch: patch.setattr(F, "silu", lambda x, inplace: x.sin()),
    "patched class": lambda m, patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
    "hook": lambda m, patch: m.body[0].register_forward_hook(lambda *args: args[2] * 2),
    "pre-hook": lambda m, patch: m.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "parametrisation": lambda m, patch: nn.utils.parametrize.register_parametrization(
        m.body[0], "weight", nn.Softplus()
    ),
}


def assert_follows(model, change):
    x = torch.randn(3, 3, dtype=torch.float64)
    before = [sv.curvature(model, x) for _ in range(2)][-1]
    change()
    after = sv.curvature(model, x)
    assert not torch.allclose(before.hessian_gram, after.hessian_gram, rtol=1e-3, atol=0)
    assert_terms(after, sv.curvature(model, x, strategy="autodiff"))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_cached_model_is_followed(name, monkeypatch):
    model = make_model()
    assert "anew" not in str(sv.explain(model, torch.randn(3, 3).double()))
    assert_follows(model, lambda: CHANGES[name](model, monkeypatch))


def test_a_global_hook_is_followed():
    model, handles = make_model(), []

    def hook(module, args, output):
        return output * 2 if isinstance(module, nn.SiLU) else None

    try:
        assert_follows(
            model, lambda: handles.append(nn.modules.module.register_module_forward_hook(hook))
        )
    finally:
        handles[0].remove()


def test_state_that_cannot_be_guarded_is_followed():
    array, gate, body = np.ones(3), torch.ones(()), mlp(3, 2)
    assert_follows(lambda x: body(x * float(array[0])), lambda: array.fill(2))
    assert_follows(lambda x: body(x * torch.from_numpy(array)), lambda: array.fill(3))
    assert_follows(lambda x: body(x * gate.item()), lambda: gate.fill_(2))
    assert_follows(lambda x: body(x).sin() if gate > 2 else body(x), lambda: gate.fill_(3))


def test_tensors_inside_a_list_are_followed():
    angle, index, body = torch.ones((), dtype=torch.float64), torch.tensor(0), mlp(3, 2)
    assert_follows(lambda x: body(x * torch.tensor([angle, 1, 1])), lambda: angle.add_(1))
    assert_follows(lambda x: body(x * x.new_tensor([angle, 1, 1])), lambda: angle.add_(1))
    assert_follows(lambda x: body(x * torch.Tensor([angle, 1, 1])), lambda: angle.add_(1))
    assert_follows(lambda x: body(x[:, [index, 1, 2]]), lambda: index.add_(1))


def test_a_function_made_for_each_call_is_recorded_once(monkeypatch):
    def terms(body, gain):
        return sv.curvature(lambda x: body(x * gain), x)

    body, x = mlp(3, 2), torch.randn(3, 3, dtype=torch.float64)
    for gain in (1, 1, 1, 2, 2):
        assert_terms(terms(body, gain), oracle(lambda x, gain=gain: body(x * gain), x))
    monkeypatch.setattr("spatialvar_cuda.taylor.capture.cache.record", None)
    terms(body, 2)


def test_the_environment_is_followed(monkeypatch):
    body = mlp(3, 2)
    assert_follows(
        lambda x: body(x * float(os.environ.get("TAYLOR_TEST_GAIN", 1))),
        lambda: monkeypatch.setenv("TAYLOR_TEST_GAIN", "2"),
    )


def test_a_model_that_differs_on_every_call_is_refused():
    counter = itertools.count(1)
    with pytest.raises(ValueError, match="same output twice"):
        sv.curvature(lambda x: x.sin() * next(counter), torch.randn(4, 3))


def test_changes_of_dtype_and_shape_are_followed():
    model = Lambda(lambda x, f: f(x).mean(1), mlp(3, 2))
    for shape, dtype in [
        ((2, 4, 3), torch.float64),
        ((5, 2, 3), torch.float64),
        ((2, 4, 3), torch.float32),
    ]:
        x = torch.randn(shape, dtype=dtype)
        assert_terms(sv.curvature(model.to(dtype), x), oracle(model, x), 1e-4)


def test_plain_context_arguments_are_followed():
    def model(x, gain, options):
        return (x * gain).sin() ** options["power"]

    x = torch.randn(3, 2, dtype=torch.float64)
    for gain, power in [(1, 2), (2, 2), (2, 3)]:
        want = finite_differences(lambda x, g=gain, p=power: model(x, g, {"power": p}), x)
        assert_terms(sv.curvature(model, x, gain, {"power": power}), want, 1e-5)


def test_a_replay_does_not_run_the_models_python():
    model, x = make_model(), torch.randn(3, 3, dtype=torch.float64)
    sv.curvature(model, x)
    model.body[0].weight.data.mul_(2)
    with torch.profiler.profile() as profile:
        sv.curvature(model, x)
    assert "aten::batch_norm" not in {event.name for event in profile.events()}


def test_garbage_collection_does_not_spoil_a_recording():
    thresholds, callback = gc.get_threshold(), lambda *_: np.random.rand()
    gc.callbacks.append(callback)
    gc.set_threshold(100, 10**6)
    try:
        assert "anew" not in str(sv.explain(mlp(3, 2), torch.randn(3, 3).double()))
    finally:
        gc.callbacks.remove(callback)
        gc.set_threshold(*thresholds)


def test_what_a_forward_pass_stores_is_kept():
    class Model(nn.Module):
        def forward(self, x):
            self.last = x.sin()
            return self.last

    model, x = Model(), torch.randn(4, 2)
    stored = model(x)
    sv.curvature(model, x + 1)
    assert model.last is stored


@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
def test_what_hooks_and_containers_hold_is_kept(strategy):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.penalties, self.notes = mlp(3, 2), [], types.SimpleNamespace()

        def forward(self, x):
            self.notes.mean = self.body(x)
            self.penalties.append(self.notes.mean.square().mean())
            return self.notes.mean

    def hook(module, args, output):
        nonlocal last
        features["hidden"] = last = output

    model, features, last = Model(), {}, None
    model.body[1].register_forward_hook(hook)
    layer = sv.SpatialVariance(model, 3, 2, strategy=strategy).double()
    for calls in (1, 2, 3):
        layer(torch.randn(5, 3, dtype=torch.float64))
        assert len(model.penalties) == calls and model.notes.mean.shape == (5, 2)
        assert features["hidden"] is last and last.shape == (5, 8) and last.requires_grad


@pytest.mark.parametrize(
    "write",
    [
        lambda held, x: setattr(held, "data", held + x.detach().mean()),
        lambda held, x: held.data[:2].mul_(2),
        lambda held, x: torch.add(held.data, 1, out=held.data),
    ],
)
def test_weights_that_a_forward_pass_writes_to_are_kept(write):
    def function(x, held):
        write(held, x)
        return x.sin()

    model = Lambda(function, nn.Parameter(torch.ones(3)))
    with warnings.catch_warnings(action="ignore"):
        sv.curvature(model, torch.randn(4, 3))
    assert model.parts[0].eq(1).all()


def test_buffers_that_a_forward_pass_updates_are_kept():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(2))

        def forward(self, x):
            self.seen += 1
            return x.sin()

    model, x = Model(), torch.randn(4, 2, dtype=torch.float64)
    with pytest.warns(RuntimeWarning, match="its own tensors"):
        assert_terms(sv.curvature(model, x), oracle(torch.sin, x))
    assert not model.seen.any()


def test_the_cache_does_not_keep_a_model_alive():
    model = mlp(3, 2)
    sv.curvature(model, torch.randn(3, 3).double())
    references = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_may_share_a_model():
    model, batches = make_model(), torch.randn(8, 3, 3, dtype=torch.float64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: sv.curvature(model, x), batches))
    for got, x in zip(results, batches, strict=True):
        assert_terms(got, sv.curvature(model, x, strategy="autodiff"))
