"""The engine writes nothing that is the user's, and keeps nothing of the user's alive."""

import copy
import enum
import functools
import gc
import io
import pickle
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from taylor_blocks import Lambda, mlp
from taylor_oracle import assert_terms, oracle
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.taylor.capture import reach

both_paths = pytest.mark.parametrize("strategy", ["auto", "autodiff"])
LOG, FEATURES, CALLS, BACKBONE = [], {}, 0, None
WEAK = weakref.WeakKeyDictionary()


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


@both_paths
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_weights_in_a_read_only_memory_map(strategy, tmp_path):
    model, x = mlp(3, 2, nn.BatchNorm1d(8)), rows(4, 3)
    want = oracle(model, x)
    for name, tensor in model.state_dict(keep_vars=True).items():
        np.save(tmp_path / f"{name}.npy", tensor.detach().numpy())
        tensor.data = torch.from_numpy(np.asarray(np.load(tmp_path / f"{name}.npy", mmap_mode="r")))
    assert_terms(sv.curvature(model, x, strategy=strategy), want)


class Logging(nn.Module):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return self.note(x.sin())

    def note(self, y):
        LOG.append(y)
        return y


@both_paths
def test_globals_that_a_forward_pass_writes_are_kept(strategy):
    before, x = (len(LOG), CALLS), rows(4, 3)
    model = Logging()
    for part in (x, x[:2], x[:3]):
        assert_terms(sv.curvature(model, part, strategy=strategy), oracle(torch.sin, part))
    assert (len(LOG), CALLS) == before


class Recorder:
    closed = 0

    def __init__(self):
        self.seen = []

    def hook(self, module, args, output):
        self.seen.append(output)

    def __del__(self):
        Recorder.closed += 1


@both_paths
def test_an_object_that_a_hook_belongs_to_is_kept_and_not_closed(strategy):
    gc.collect()
    model, recorder, closed = mlp(3, 2), Recorder(), Recorder.closed
    model[0].register_forward_hook(recorder.hook)
    sv.curvature(model, rows(4, 3), strategy=strategy)
    gc.collect()
    assert recorder.seen == [] and Recorder.closed == closed


class Reading(nn.Module):
    """Its output comes from what a hook has stored."""

    store = {}

    def __init__(self, read):
        super().__init__()
        self.body, self.read = mlp(3, 2), read

    @property
    def stored(self):
        return FEATURES["y"]

    def forward(self, x):
        self.body(x)
        return self.read(self).sin()


def stores_in_a_global(module, args, output):
    FEATURES["y"] = output


def stores_in_the_class(module, args, output):
    Reading.store["y"] = output


@both_paths
@pytest.mark.parametrize("B", [1, 3])
@pytest.mark.parametrize(
    ("hook", "read"),
    [
        (stores_in_a_global, lambda self: FEATURES["y"]),
        (stores_in_a_global, lambda self: self.stored),
        (stores_in_a_global, lambda self: sys.modules[__name__].FEATURES["y"]),
        (stores_in_a_global, lambda self: globals()["FEATURES"]["y"]),
        (stores_in_the_class, lambda self: self.store["y"]),
    ],
)
def test_a_model_reads_what_its_hook_stored_in_the_same_pass(hook, read, B, strategy):
    model, x = Reading(read), rows(B, 3)
    want = oracle(nn.Sequential(model.body, Lambda(torch.sin)), x)
    model.body.register_forward_hook(hook)
    model(rows(B, 3))
    assert_terms(sv.curvature(model, x, strategy=strategy), want)


class Moody(nn.Module):
    def encode(self, x):
        return (x * (5 if self.training else 1)).sin()

    forward = encode


class UsesGlobal(nn.Module):
    def forward(self, x):
        return BACKBONE.encode(x)


@both_paths
def test_a_module_is_in_eval_mode_however_it_is_reached(strategy, monkeypatch):
    module, x = Moody(), rows(3, 2)
    holder, library = types.SimpleNamespace(parts={"a": [module]}), types.ModuleType("library")
    library.module, hidden = module, weakref.ref(module)
    monkeypatch.setitem(globals(), "BACKBONE", module)
    for model in (
        module.encode,
        UsesGlobal(),
        lambda x: BACKBONE.encode(x),
        lambda x: holder.parts["a"][0].encode(x),
        lambda x, default=module: default.encode(x),
        lambda x: library.module(x),
        lambda x: hidden()(x),
        functools.partial(Moody.encode, module),
        torch.no_grad()(module.encode),
    ):
        assert_terms(sv.curvature(model, x, strategy=strategy), oracle(torch.sin, x))
    got = sv.curvature(lambda x, given: given.encode(x), x, module, strategy=strategy)
    assert_terms(got, oracle(torch.sin, x))
    assert module.training


class Act(enum.Enum):
    TANH, SIN = "tanh", "sin"


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Identities(nn.Module):
    """Its gain is 3 only if the objects that it compares are the same ones."""

    table = {}

    def __init__(self, kind):
        super().__init__()
        self.kind, self.part, self.act = kind, nn.Identity(), Act.SIN
        self.by_id, self.settings = {id(self.part): 3}, Frozen(gain=1.5)
        self.settings.factor = 2
        WEAK[self.part] = 3
        if kind == "class":
            self.table[self.part] = 3

    def forward(self, x):
        FEATURES["gain"] = 3
        return (x * getattr(self, "gain_" + self.kind)()).sin()

    def gain_enum(self):
        return 3 if self.act is Act("sin") else 1

    def gain_id(self):
        return self.by_id.get(id(self.part), 1)

    def gain_weak(self):
        return WEAK.get(self.part, 1)

    def gain_stored(self):
        return FEATURES.get("gain", 1)

    def gain_dict(self):
        return self.settings["gain"] * getattr(self.settings, "factor", 1)

    def gain_class(self):
        return self.table.get(self.part, 1)


@both_paths
@pytest.mark.parametrize("kind", ["enum", "id", "weak", "stored", "dict", "class"])
def test_stand_ins_keep_what_the_model_knows_by_identity(kind, strategy):
    model, x = Identities(kind), rows(3, 2)
    FEATURES.clear()
    assert_terms(sv.curvature(model, x, strategy=strategy), oracle(lambda x: (3 * x).sin(), x))


def test_a_key_of_a_shared_table_that_needs_eval_mode_is_refused(monkeypatch):
    model = Identities("class")
    model.part = nn.Dropout()
    monkeypatch.setattr(Identities, "table", {model.part: 3})
    with pytest.raises(ValueError, match="Dropout is a key in a table"):
        sv.curvature(model, rows(3, 2))


def test_the_layer_refuses_a_model_that_a_copy_does_not_equal():
    library = types.ModuleType("library")
    library.part = nn.Identity()
    model = Lambda(lambda x, part: x.sin() * (3 if part is library.part else 1), library.part)
    with pytest.raises(ValueError, match="A copy of the model"):
        sv.SpatialVariance(model, 2, 2).double()(rows(3, 2))


def test_an_installed_packages_objects_are_not_walked():
    sympy = pytest.importorskip("sympy")
    model = Lambda(torch.sin)
    model.formula = sympy.Symbol("a") ** 2
    (found := reach.Reach()).add(model)
    assert len(found._found) < 50


class Freezing(nn.Linear):
    def train(self, mode=True):
        self.bias.requires_grad_(mode)
        self.doubled = 2 * self.weight
        return super().train(mode)

    def forward(self, x):
        y = F.linear(x, self.doubled, copy.deepcopy(self.bias.detach()))
        if y.requires_grad:
            y.register_hook(lambda grad: 5 * grad)
        return y.sin()


@both_paths
def test_flags_hooks_and_weights_that_train_derives(strategy):
    model, x = Freezing(3, 2).double().train(), rows(4, 3)
    got = sv.curvature(model, x, strategy=strategy, differentiable=True)
    assert model.bias.requires_grad
    assert_terms(got, oracle(lambda x: F.linear(x, 2 * model.weight, model.bias).sin(), x))
    assert torch.autograd.grad(got.hessian_gram.sum(), model.weight)[0].any()


def test_weights_can_be_swapped_after_a_call():
    model, x = mlp(3, 2), rows(4, 3)
    gc.disable()
    try:
        sv.curvature(model, x)
        torch.utils.swap_tensors(model[0].weight, mlp(3, 2)[0].weight)
    finally:
        gc.enable()
    assert_terms(sv.curvature(model, x), oracle(model, x))


def clamps_its_weight(x, layer):
    with torch.no_grad():
        layer.weight.clamp_(-0.1, 0.1)
    return layer(x).sin()


@both_paths
@pytest.mark.filterwarnings("ignore:spatialvar_cuda is using its exact but slow path")
def test_a_write_to_a_weight_counts_for_the_terms_and_leaves_no_trace(strategy):
    model, x = Lambda(clamps_its_weight, nn.Linear(3, 2)).double(), rows(4, 3)
    weight = model.parts[0].weight
    pending, before = weight.square().sum(), weight.detach().clone()
    got = sv.curvature(model, x, strategy=strategy)
    pending.backward()  # it would raise if the weight's version had moved
    assert weight.equal(before)
    bias = model.parts[0].bias.detach()
    assert_terms(got, oracle(lambda x: F.linear(x, before.clamp(-0.1, 0.1), bias).sin(), x))


def test_a_write_inside_one_of_torchs_functions_leaves_no_trace():
    table, index = nn.Embedding(5, 3, max_norm=0.5).double(), torch.tensor([1, 4])
    model, x = Lambda(lambda x, f: (x * f(index).sum(0)).sin(), table), rows(4, 3)
    before = table.weight.detach().clone()
    with warnings.catch_warnings(action="ignore"):
        got = sv.curvature(model, x)
    assert table.weight.equal(before)
    scale = table(index).detach().sum(0)
    assert_terms(got, oracle(lambda x: (x * scale).sin(), x))


def test_a_scripted_module_in_train_mode_stays_in_it():
    eager, x = mlp(3, 2, nn.BatchNorm1d(8), nn.Dropout()), rows(4, 3)
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(copy.deepcopy(eager))
        assert_terms(sv.curvature(model, x), oracle(eager, x))
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_cached_parametrisations_are_left_alone():
    model, x = mlp(3, 2), rows(4, 3)
    for layer in (model[0], model[-1]):
        nn.utils.parametrizations.weight_norm(layer)
    want = oracle(model, x)
    with nn.utils.parametrize.cached():
        assert_terms(sv.curvature(model, x), want)
        assert not nn.utils.parametrize._cache


class SelfReferring(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(3, 2)
        self.criterion, self.body.owners = self.loss, [self]

    def loss(self, x):
        return x.sum()

    def forward(self, x):
        return self.body(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: m.forward,
        lambda m: lambda x: m(x),
        functools.partial,
        lambda m: (lambda parts: lambda x: parts[0](x))([m]),
    ],
)
def test_a_model_that_refers_to_itself_is_freed(wrap):
    model = SelfReferring()
    for _ in range(4):
        sv.curvature(wrap(model), rows(3, 3))
    references = weakref.ref(model), weakref.ref(model.body[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_model_is_freed_without_waiting_for_the_collector():
    model = mlp(3, 2)
    sv.curvature(model, rows(3, 3))
    gc.collect()
    gc.disable()
    try:
        sv.curvature(model, rows(3, 3))
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_copies_and_pickles_hold_no_cache():
    model, x = mlp(3, 2), rows(3, 3)
    size = len(pickle.dumps(model))
    sv.curvature(model, x)
    saved = pickle.dumps(model)
    assert b"spatialvar" not in saved and len(saved) < size + 100
    for other in (copy.copy(model), copy.deepcopy(model), pickle.load(io.BytesIO(saved))):
        other._modules = other._modules | {"1": nn.Sigmoid()}
        assert_terms(sv.curvature(other, x), oracle(other, x))
        assert_terms(sv.curvature(model, x), oracle(model, x))
