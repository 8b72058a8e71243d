"""Whatever kind of Python state changes between two calls, the terms follow it."""

import argparse
import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import operator
import random
import threading
import types

import numpy as np
import pytest
import torch
from taylor_blocks import Lambda, mlp
from taylor_oracle import assert_terms, oracle
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.taylor.capture import cache, guard

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")


# Each holder gives ``(read, write)`` for a place that can keep any value.


def item(container, key="gain"):
    return lambda: container[key], functools.partial(operator.setitem, container, key)


def attribute(owner):
    return lambda: owner.gain, functools.partial(setattr, owner, "gain")


def optional(owner):
    """The attribute is missing while it is 1."""

    def write(value):
        owner.gain = value
        if value == 1:
            del owner.gain

    return lambda: getattr(owner, "gain", 1), write


def computed_name(owner):
    parts = ["lev", "el"]
    return lambda: getattr(owner, "".join(parts)), functools.partial(setattr, owner, "level")


def closure():
    held = None

    def write(value):
        nonlocal held
        held = value

    return lambda: held, write


def default_argument():
    def read(value=None):
        return value

    return read, lambda value: setattr(read, "__defaults__", (value,))


def global_variable():
    scope = {"__name__": "settings"}
    exec("def read(): return GAIN", scope)
    return scope["read"], functools.partial(scope.__setitem__, "GAIN")


def behind(wrap):
    """A read-only view of a dict."""
    inner = {}
    view = wrap(inner)
    return lambda: view["gain"], item(inner)[1]


def with_property(meta):
    read, write = closure()
    kind = type("Kind", (type,) if meta else (), {"gain": property(lambda _: read())})
    owner = kind("Owner", (), {}) if meta else kind()
    return lambda: owner.gain, write


def on_the_class():
    owner = type("Kind", (), {})()
    return lambda: owner.gain, attribute(type(owner))[1]


def partial_keyword():
    read = functools.partial(lambda gain: gain, gain=None)
    return read, item(read.keywords)[1]


def context_variable():
    variable = contextvars.ContextVar("gain")
    return variable.get, variable.set


def matched():
    owner = Config()

    def read():
        match owner:
            case Config(value):
                return value

    return read, attribute(owner)[1]


def queue():
    values = collections.deque()
    return lambda: values[-1], values.append


@dataclasses.dataclass
class Config:
    gain: object = None


class Slots:
    __slots__ = ("gain",)


HOLDERS = {
    "dict": lambda: item({}),
    "list": lambda: item([None], 0),
    "OrderedDict": lambda: item(collections.OrderedDict()),
    "defaultdict": lambda: item(collections.defaultdict(float)),
    "UserDict": lambda: item(collections.UserDict()),
    "UserList": lambda: item(collections.UserList([None]), 0),
    "dict subclass": lambda: item(type("Settings", (dict,), {})()),
    "ChainMap": lambda: behind(lambda inner: collections.ChainMap({}, inner)),
    "mapping proxy": lambda: behind(types.MappingProxyType),
    "deque": queue,
    "match": matched,
    "namespace": lambda: attribute(types.SimpleNamespace()),
    "argparse": lambda: attribute(argparse.Namespace()),
    "dataclass": lambda: attribute(Config()),
    "slots": lambda: attribute(Slots()),
    "class": lambda: attribute(type("Kind", (), {})),
    "inherited": on_the_class,
    "enum member": lambda: attribute(enum.Enum("Mode", "A").A),
    "function": lambda: attribute(lambda: None),
    "tensor": lambda: attribute(torch.zeros(())),
    "module": lambda: attribute(nn.Identity()),
    "Python module": lambda: attribute(types.ModuleType("settings")),
    "logger": lambda: attribute(logging.Logger("settings")),
    "thread-local": lambda: attribute(threading.local()),
    "optional on a module": lambda: optional(nn.Identity()),
    "optional on a Python module": lambda: optional(types.ModuleType("settings")),
    "optional on a class": lambda: optional(type("Kind", (), {})),
    "optional on a tensor": lambda: optional(torch.zeros(())),
    "computed on an object": lambda: computed_name(Config()),
    "computed on a Python module": lambda: computed_name(types.ModuleType("settings")),
    "computed on a class": lambda: computed_name(type("Kind", (), {})),
    "closure": closure,
    "default": default_argument,
    "global": global_variable,
    "property": lambda: with_property(meta=False),
    "metaclass": lambda: with_property(meta=True),
    "partial": partial_keyword,
    "context variable": context_variable,
}


def scaled_by(read):
    return Lambda(lambda x: (x * read()).sin())


def assert_gain(model, gain, x):
    assert_terms(sv.curvature(model, x), oracle(lambda x: (x * gain).sin(), x))


@pytest.mark.parametrize("name", HOLDERS)
def test_each_kind_of_state_is_followed(name):
    (read, write), x = HOLDERS[name](), torch.randn(2, 2).double()
    model = scaled_by(read)
    for gain in (1, 1, 3, 1):
        write(gain)
        assert_gain(model, gain, x)


@pytest.mark.parametrize(
    "name", ["UserDict", "ChainMap", "argparse", "optional on a Python module"]
)
def test_state_in_the_standard_library_is_guarded_and_not_recorded_anew(name):
    read, write = HOLDERS[name]()
    write(1)
    assert "anew" not in str(sv.explain(scaled_by(read), torch.randn(2, 2)))


@pytest.mark.parametrize("seed", range(12))
def test_random_changes_to_nested_state_are_followed(seed):
    """The gain lies behind a chain of holders, and any link of the chain may be replaced."""
    pick, x = random.Random(seed), torch.randn(2, 2).double()
    names = [name for name in HOLDERS if not name.startswith("optional")]

    def chain(depth, gain):
        """A function that reads the gain, and the ``write`` of each link."""
        read, write = HOLDERS[pick.choice(names)]()
        if depth == 0:
            write(gain)
            return read, [write]
        inner, writes = chain(depth - 1, gain)
        write([inner])
        return lambda: read()[0](), [*writes, write]

    read, writes = chain(2, 1.0)
    model, gain = scaled_by(read), 1.0
    for _ in range(5):
        assert_gain(model, gain, x)
        depth, gain = pick.randrange(3), pick.uniform(2, 3)
        if depth == 0:
            writes[0](gain)
        else:
            inner, writes[:depth] = chain(depth - 1, gain)
            writes[depth]([inner])
    assert_gain(model, gain, x)


def test_state_in_numpy_in_builtins_and_in_torchs_objects_is_followed(monkeypatch):
    x, array = torch.randn(2, 2).double(), np.ones(1)
    transform = torch.distributions.AffineTransform(0.0, 1.0)
    models = (
        scaled_by(lambda: float(array[0])),
        scaled_by(lambda: ENGINE_TEST_GAIN),  # noqa: F821
        Lambda(lambda x: transform(x).sin()),
    )
    for gain in (1.0, 1.0, 3.0):
        array[0] = transform.scale = gain
        monkeypatch.setattr(builtins, "ENGINE_TEST_GAIN", gain, raising=False)
        for model in models:
            assert_gain(model, gain, x)


def test_a_model_that_logs_is_still_recorded_once():
    def function(x):
        logger.warning("called")
        return x.sin()

    logger = logging.getLogger("engine test")
    assert "anew" not in str(sv.explain(function, torch.randn(2, 2)))


def terms_of(dist):
    return dist._moments.parts.jacobian_gram, dist._moments.parts.hessian_gram


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_layer_notices_a_change_that_the_guard_missed(backend, training, monkeypatch):
    model, x = mlp(3, 2).train(training), torch.randn(4, 3).double()
    layer = sv.SpatialVariance(model, 3, 2, backend=backend)
    layer(x)
    monkeypatch.setattr(guard.Guard, "holds", lambda *_: True)
    model[1] = nn.Sigmoid()
    assert_terms(terms_of(layer(x)), oracle(model, x))


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_whose_model_is_unchanged_records_once(training, monkeypatch):
    model = mlp(3, 2, nn.BatchNorm1d(8), nn.Dropout()).float().train(training)
    layer, x = sv.SpatialVariance(model, 3, 2), torch.randn(4, 3)
    layer(x)
    monkeypatch.setattr(cache, "record", None)
    with torch.autocast("cpu"):
        layer(x)
    assert_terms(terms_of(layer(x)), oracle(model, x), 1e-4)
