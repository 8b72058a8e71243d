"""Whether one sample reaches another is found from the ops, whatever the values are today."""

import pytest
import torch
import torch.nn.functional as F
from taylor_blocks import Lambda, mlp
from taylor_oracle import assert_terms, grams, oracle
from torch import nn
from torch.autograd.functional import jacobian

import spatialvar_cuda as sv


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


def through_a_buffer(x):
    out = torch.zeros_like(x)
    out[1:] = x[:-1]
    return out


MIXERS = {
    "attention": lambda: Lambda(lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(4, 2)),
    "recurrent": lambda: Lambda(lambda x, f: f(x)[0], nn.LSTM(4, 4)),
    "mean": lambda: Lambda(lambda x: x.mean(0)),
    "first row": lambda: Lambda(lambda x: x[:1]),
    "flip": lambda: Lambda(lambda x: x.flip(0)),
    "buffer": lambda: Lambda(through_a_buffer),
    "sort": lambda: Lambda(lambda x: x.sort(0).values),
    "median": lambda: Lambda(lambda x: x.median(0).values),
    "detached": lambda: Lambda(lambda x: x.detach().amax()),
    "transposed": lambda: Lambda(lambda x: x.T.reshape(x.shape)),
    "gram": lambda: Lambda(lambda x: x @ x.T @ x),
}
GATES = {
    "product": lambda gate, y: gate * y.nan_to_num(),
    "relu": lambda gate, y: (gate - 0.5).relu() * y.nan_to_num(),
    "where": lambda gate, y: torch.where(gate > 0.5, y, 0),
}


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("name", MIXERS)
def test_mixing_behind_a_shut_gate_is_refused(name, gate):
    def function(x, mixer, weight):
        return x.sin() + GATES[gate](weight, mixer(x))

    weight = nn.Parameter(torch.zeros(()).double())
    model = Lambda(function, MIXERS[name]().double(), weight)
    for value in (0, 1):
        weight.data.fill_(value)
        with pytest.raises(ValueError, match="mixes samples"):
            sv.curvature(model, rows(5, 4))


@pytest.mark.parametrize(
    "flag", [lambda x: x.argmax(0), lambda x: (x > 0).sum(0), lambda x: (x > 0).any(0)]
)
def test_a_flag_of_the_whole_batch_is_slow_until_it_matters(flag):
    gate, x = torch.zeros(()), rows(6, 4).sort(0, descending=True).values + 0.2
    x[0, 0], x[3:] = -1, -x[3:].abs()
    model = Lambda(lambda x: (x + gate * flag(x)).sin())
    with pytest.warns(RuntimeWarning, match="shared by all samples"):
        assert_terms(sv.curvature(model, x), oracle(torch.sin, x))
    gate.fill_(1)
    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(model, x)


def test_a_switch_that_only_a_batch_sees_is_found():
    settings, x = {"centre": False}, rows(4, 3)
    model = Lambda(lambda x: (x - x.mean(0) if settings["centre"] and len(x) > 1 else x).sin())
    sv.curvature(model, x)
    settings["centre"] = True
    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(model, x)


@pytest.mark.filterwarnings("ignore:spatialvar_cuda is using its exact but slow path")
@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize(
    ("function", "first"),
    [
        (lambda x, shared: (x * shared).sin(), True),
        (lambda x, shared: torch.where(shared, x.sin(), x), True),
        (lambda x, shared: x.sin() * shared.all(), True),
        (lambda x, shared: (x * shared).sin(), 1),
        (lambda x, shared: (x * shared).nan_to_num().sin(), 1.0),
    ],
)
def test_a_shared_context_that_has_b_entries_by_chance(function, first, size):
    x, shared = rows(size, size), torch.full((size,), first)
    for _ in range(2):
        assert_terms(sv.curvature(function, x, shared), oracle(lambda x: function(x, shared), x))
        shared[1] = 0


@pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")
def test_contexts_of_every_dtype_that_do_have_rows_stay_fast():
    def model(x, keep, label, weight):
        picked = x[torch.arange(len(x)), label][:, None] + x.gather(1, label[:, None])
        return (x * keep[:, None] + picked * F.one_hot(label, 4)).sin() * weight.cumsum(1)

    x, context = rows(4, 4), (torch.rand(4) > 0.5, torch.randint(4, (4,)), rows(4, 4))
    got = sv.curvature(model, x, *context)
    assert_terms(got, sv.curvature(model, x, *context, strategy="autodiff"))


def test_dependence_on_the_row_is_found_behind_a_weight_that_starts_at_zero():
    positions, x = torch.zeros(4, 3).double(), rows(4, 3)
    model = Lambda(lambda x: (x + positions[: len(x)]).sin())
    with pytest.warns(RuntimeWarning, match="does not give its output"):
        sv.curvature(model, x)
    positions.normal_()
    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(model, x)


def solve(field, y, resize):
    """Heun's method from 0 to 1, with one adaptive step size for the whole batch."""
    time, step = y.new_tensor(0), y.new_tensor(0.1)
    while time < 1 - 1e-12:
        step = 1 - time if step > 1 - time else step
        slope = field(y)
        change = step * (field(y + step * slope) - slope) / 2
        error = change.square().mean().sqrt() / 1e-3
        if error <= 1:
            y, time = y + step * slope + change, time + step
        step = resize(step, error)
    return y


def next_step(step, error):
    return step * (0.9 / error.sqrt()).clamp(0.2, 2)


RESIZE = {
    "tensor": next_step,
    "no_grad": torch.no_grad()(next_step),
    "number": lambda step, error: step.new_tensor(next_step(step, error).item()),
}


@pytest.mark.filterwarnings("ignore:spatialvar_cuda is using its exact but slow path")
@pytest.mark.parametrize("strategy", ["auto", "autodiff"])
@pytest.mark.parametrize("name", RESIZE)
def test_an_adaptive_solver_is_exact_sample_by_sample(name, strategy):
    model, x = Lambda(lambda x, f: solve(f, x, RESIZE[name]), mlp(2, 2)), rows(3, 2)

    def slope(row):
        return jacobian(lambda row: model(row[None])[0], row, create_graph=True)

    first = torch.stack([slope(row) for row in x]).detach()
    second = torch.stack([jacobian(slope, row) for row in x])
    assert_terms(sv.curvature(model, x, strategy=strategy), grams(first, second))


def test_a_branch_does_not_excuse_a_model_that_mixes_samples():
    def model(x):
        assert x.isfinite().all()
        return (x - x.mean(0)).sin() + 1e3

    with pytest.raises(ValueError, match="mixes samples"):
        sv.curvature(model, rows(4, 3))
