"""``initialize`` and ``precompute`` on any kind of model, and on nested context and extras."""

import collections
import copy
import dataclasses
import functools
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import spatialvar_cuda as sv


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.SiLU())
        self.last = nn.Linear(8, 2)

    def predict(self, x):
        return self.last(self.stem(x)) * (2 if self.training else 1)

    def forward(self, x):
        return self.predict(x)


@pytest.mark.parametrize(
    ("wrap", "at"),
    [
        (lambda m: m.predict, None),
        (lambda m: m.predict, "stem"),
        (lambda m: lambda x: m.predict(x), None),
        (lambda m: functools.partial(Network.predict, m), None),
        (lambda m: torch.compile(m, backend="eager"), None),
    ],
)
def test_a_method_or_a_function_is_run_as_its_module_is(wrap, at):
    model, x, y = Network(), torch.randn(40, 3), torch.randn(40, 2)
    state, results = copy.deepcopy(model.state_dict()), []
    for each in (wrap(model), copy.deepcopy(model).eval()):
        torch.manual_seed(0)
        layer = sv.SpatialVariance(each, 8 if at else 3, 2, at=at).initialize(x, y)
        results.append(layer(layer.precompute(x)).log_prob(y))
    assert_close(*results)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    value: torch.Tensor


Pair = collections.namedtuple("Pair", "value name")
NESTINGS = {
    "dict": (lambda t: {"value": t, "name": "a"}, lambda n: n["value"]),
    "deep": (lambda t: {"outer": [(t,)]}, lambda n: n["outer"][0][0]),
    "UserDict": (lambda t: collections.UserDict(value=t), lambda n: n["value"]),
    "dict subclass": (lambda t: Settings(value=t), lambda n: n["value"]),
    "named tuple": (lambda t: Pair(t, "a"), lambda n: n.value),
    "dataclass": (Batch, lambda n: n.value),
    "namespace": (lambda t: types.SimpleNamespace(value=t), lambda n: n.value),
}


class Settings(dict):
    pass


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", NESTINGS)
def test_each_row_keeps_its_own_context_and_extras(name):
    nest, read = NESTINGS[name]
    x, y, gain = torch.randn(1100, 2), torch.randn(1100, 2), torch.rand(1100, 1) + 1

    def model(x, context):
        return x * read(context), nest(x + read(context))

    layer = sv.SpatialVariance(model, 2, 2).initialize(x, y, nest(gain), max_rows=1050)
    cache, rows = layer.precompute(x, nest(gain)), torch.tensor([1099, 3, 1024])
    assert_close(cache.mean, x * gain)
    assert_close(cache.jacobian_gram[:, 0, 0].float(), gain[:, 0] ** 2 * layer.input_variance[0])
    assert_close(read(layer(cache[rows]).extras[0]), (x + gain)[rows])
    assert read(cache.to("meta").extras[0]).is_meta
