"""Every rule, alone and in random graphs, by every exact strategy."""

import random

import pytest
import torch
from taylor_blocks import BLOCKS, WIDTH, Lambda, shaken, stage
from taylor_oracle import TOLERANCE, assert_terms, every_plan, finite_differences, oracle
from torch import nn

import spatialvar_cuda as sv
from spatialvar_cuda.taylor.graph.rules import product as _product

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")


@pytest.mark.parametrize("name", BLOCKS)
def test_rule_matches_the_oracle(name):
    model = shaken(
        nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh(), stage(name, 2), nn.Tanh())
    ).double()
    x = torch.randn(2, 3, dtype=torch.float64)
    want = oracle(model, x)
    for got in every_plan(model, x):
        assert_terms(got, want)


@pytest.mark.parametrize("cached", [1, 2**20])
def test_attention_on_tangents_that_samples_share_and_in_pieces(cached, monkeypatch):
    monkeypatch.setattr(_product, "_CACHED_NUMBERS", cached)
    model = shaken(nn.Sequential(nn.Linear(3, WIDTH), stage("TransformerEncoderLayer", 2))).double()
    x = torch.randn(5, 3, dtype=torch.float64)
    assert_terms(sv.curvature(model, x, strategy="sweep"), oracle(model, x))


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_match_the_oracle(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)

    def merge(x, left, right, product):
        a, b = left(x).tanh(), right(x).tanh()
        return x + a * b if product else a - b

    def fork():
        product = pick.random() < 0.5
        branches = [stage(name, WIDTH) for name in pick.sample(sorted(BLOCKS), 2)]
        return Lambda(lambda x, left, right: merge(x.tanh(), left, right, product), *branches)

    m, n = pick.choice([1, 2, 5, 17]), pick.choice([1, 3, 6])
    model = nn.Sequential(nn.Linear(m, WIDTH), fork(), fork(), fork(), nn.Linear(WIDTH, n))
    model, x = shaken(model).double(), torch.randn(pick.choice([1, 3]), m, dtype=torch.float64)
    want = oracle(model, x)
    for got in every_plan(model, x):
        assert_terms(got, want)


@pytest.mark.parametrize(
    "name", ["MultiheadAttention", "LayerNorm_tokens", "outer", "broadcast", "Bilinear", "einsum"]
)
def test_products_too_large_for_the_cache(name, monkeypatch):
    monkeypatch.setattr("spatialvar_cuda.taylor.graph.rules.product._CACHED_NUMBERS", 0)
    block, x = shaken(stage(name, 2)).double(), torch.randn(3, WIDTH, dtype=torch.float64)
    for model in (block, nn.Sequential(nn.Tanh(), block, nn.Tanh())):
        want = oracle(model, x)
        for got in every_plan(model, x, strategy="sweep"):
            assert_terms(got, want)


def random_mlp(pick, m, n):
    layers, width = [], m
    for _ in range(pick.randint(1, 4)):
        hidden = pick.randint(5, 40)
        norm = pick.choice([nn.Identity, nn.BatchNorm1d, nn.LayerNorm, lambda _: nn.Dropout()])
        activation = pick.choice([nn.ELU, nn.Tanh, nn.SiLU, nn.GELU, nn.Softplus, nn.Mish])
        inner = nn.Sequential(nn.Linear(hidden, hidden), norm(hidden), activation())
        layers += [nn.Linear(width, hidden), activation(), Lambda(lambda x, f: x + f(x), inner)]
        width = hidden
    return shaken(nn.Sequential(*layers, nn.Linear(width, n)))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("seed", range(6))
def test_every_strategy_and_backend_on_random_networks(seed, dtype, device):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    m, n = pick.randint(1, 9), pick.randint(1, 9)
    model, x = random_mlp(pick, m, n).to(dtype), torch.randn(3, m, dtype=dtype)
    want = oracle(model, x)
    for strategy in ("auto", "jets", "sweep", "autodiff"):
        for backend in ("auto", "native", "triton", "torch"):
            got = sv.curvature(model.to(device), x.to(device), strategy=strategy, backend=backend)
            assert_terms([term.cpu() for term in got], want, TOLERANCE[dtype])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu().sqrt() + x.clamp(min=0) ** 1.5 + (2 * x).clamp(-1, 1).acos(),
        lambda x: torch.where(x > 0, x.relu().log(), x),
        lambda x: x.view(-1, 2, 2).relu().square().sum(2).sqrt(),
    ],
)
def test_a_pole_behind_a_flat_part_is_harmless(function):
    x = torch.tensor([[-1, -0.3, 0.2, 2], [0.3, -2, 0.7, 0.4]], dtype=torch.float64)
    for got in every_plan(function, x):
        assert_terms(got, finite_differences(function, x), 1e-5)


def test_the_oracle_agrees_with_finite_differences():
    model = random_mlp(random.Random(0), 3, 2).double().eval()
    x = torch.randn(2, 3, dtype=torch.float64)
    assert_terms(oracle(model, x), finite_differences(model, x), 1e-5)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot differentiate it yet")
def test_aminmax():
    model, x = Lambda(lambda x: torch.mul(*x.aminmax(dim=1))), torch.randn(3, 4).double()
    assert_terms(sv.curvature(model, x), oracle(model, x))


def test_hardsigmoid_which_torch_cannot_differentiate_twice():
    model = nn.Sequential(nn.Linear(2, 6), nn.Hardsigmoid(), nn.Linear(6, 2), nn.Tanh()).double()
    x = torch.randn(3, 2, dtype=torch.float64)
    assert_terms(sv.curvature(model, x), finite_differences(model, x), 1e-4)
