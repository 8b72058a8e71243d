"""With ``at=`` behind a part that branches on its input, the rest is recorded once."""

import copy

import numpy as np
import pytest
import torch
from taylor_blocks import mlp
from taylor_oracle import assert_terms, oracle
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.taylor.capture import cache

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")


class Branching(nn.Module):
    """``rest(self, point, skip, large)`` follows the point. ``large`` is a Python bool."""

    def __init__(self, rest=lambda self, point, skip, large: self.head(point) * skip):
        super().__init__()
        self.encoder, self.point, self.head = mlp(3, 4), nn.Identity(), mlp(4, 2)
        self.other, self.rest = mlp(4, 2), rest

    def first(self, x):
        large = bool(x.abs().max() > 10)
        return self.encoder(x / 10 if large else x), x[:, :2].cos(), large

    def forward(self, x):
        point, skip, large = self.first(x)
        return self.rest(self, self.point(point), skip, large)


def assert_exact(model, x, device):
    got = sv.curvature(model.to(device), x.to(device), at="point")
    model = copy.deepcopy(model).cpu()
    point, skip, large = model.first(x)
    want = oracle(lambda point, skip: model.rest(model, point, skip, large), point, skip.detach())
    assert_terms([term.cpu() for term in got], want)


def rows(scale=1):
    return scale * (1 + torch.rand(5, 3, dtype=torch.float64))


@pytest.fixture
def work(monkeypatch):
    """Gets the name of each recording and check."""
    names = []
    for name in ("record", "check_values", "check_independence"):

        def noted(*args, name=name, usual=getattr(cache, name)):  # noqa: B008
            names.append(name)
            return usual(*args)

        monkeypatch.setattr(cache, name, noted)
    return names


def test_later_calls_neither_record_nor_check(device, work):
    model = Branching().to(device)
    sv.curvature(model, rows().to(device), at="point")
    assert "check_values" in work
    work.clear()
    for scale in (1, 20):
        model.head[0].weight.data.mul_(1.5)
        x = rows(scale).to(device)
        got = sv.curvature(model, x, at="point")
    assert not work
    assert "anew" not in str(sv.explain(model, x, at="point"))
    point, skip, _ = model.cpu().first(x.cpu())
    want = oracle(lambda point, skip: model.head(point) * skip, point, skip)
    assert_terms([term.cpu() for term in got], want)


@pytest.mark.gpu
def test_only_the_models_own_branch_waits_for_the_gpu(never_waiting):
    class Excused(Branching):
        def first(self, x):
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode(0)
            found = super().first(x)
            torch.cuda.set_sync_debug_mode(mode)
            return found

    model, x = Excused().cuda(), rows().cuda()
    want = sv.curvature(model, x, at="point")
    with never_waiting():
        got = sv.curvature(model, x, at="point")
    assert_terms(got, want)


RESTS = {
    "op": lambda self, p, skip, large: self.head(p.sin() if large else p.cos()),
    "number": lambda self, p, skip, large: self.head(p * (2 if large else 3)),
    "literal": lambda self, p, skip, large: self.head(p * p.new_tensor([1, 2, 3, 4 + large])),
    "weights": lambda self, p, skip, large: (self.other if large else self.head)(p),
    "wiring": lambda self, p, skip, large: self.head([p.sin(), p.cos()][large]),
    "output": lambda self, p, skip, large: [self.head(p), self.other(p)][large],
    "detach": lambda self, p, skip, large: self.head(p * (p.detach() if large else p)),
}


@pytest.mark.parametrize("name", RESTS)
def test_a_branch_that_steers_the_rest_is_followed(name, device):
    model = Branching(RESTS[name])
    for scale in (1, 20, 1, 20):
        assert_exact(model, rows(scale), device)


def test_a_change_to_the_model_is_followed():
    model = Branching()
    assert_exact(model, rows(), "cpu")
    model.head[1] = nn.ELU()
    assert_exact(model, rows(), "cpu")
    model.head[0].weight = nn.Parameter(2 * model.head[0].weight)
    assert_exact(model, rows(), "cpu")
    assert_exact(model, rows()[:2], "cpu")


class Extension(torch.autograd.Function):
    """Its forward pass runs no op that tells what ``gain`` is."""

    @staticmethod
    def forward(ctx, x, gain):
        out = torch.empty_like(x)
        np.sin(gain * x.detach().numpy(), out=out.numpy())
        return out


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def assert_as_if_new(model, x):
    got = sv.curvature(model, x, at="point")
    assert_terms(got, sv.curvature(copy.deepcopy(model), x, at="point"))


def test_an_argument_that_only_a_rule_sees_is_followed():
    model = Branching(lambda self, point, *_: Extension.apply(self.head(point), self.gain))
    model, x = model.double(), rows()
    sv.register_rule(Extension, lambda x, gain: (gain * x).sin())
    try:
        for model.gain in (1.0, 2.0):
            assert_as_if_new(model, x)
    finally:
        sv.register_rule(Extension, None)


@pytest.mark.parametrize("early", [False, True], ids=["looked up", "bound early"])
def test_a_function_that_runs_the_same_ops_is_noticed(early, bound=Reversal.apply):
    def rest(self, point, *_):
        reverse = bound if early else Reversal.apply
        return self.head(point) + (reverse(point) if self.reverses else point.view_as(point))[:, :2]

    model, x = Branching(rest).double(), rows()
    model.reverses = False
    assert_as_if_new(model, x)
    model.reverses = True
    with pytest.warns(RuntimeWarning, match="Reversal"):
        assert_as_if_new(model, x)
