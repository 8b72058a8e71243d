"""The whole layer on the paper's two networks: a training step, one prediction, and memory."""

import copy

import measure
import peers
import pytest
import torch
from harness import Target, nudger

import spatialvar_cuda as sv
from spatialvar_cuda.experiments.common.methods import Layout, PaperHead
from spatialvar_cuda.experiments.paper.networks import ResidualNetwork


def paper_layer(m, n, device):
    width = n * n + 2
    head = PaperHead(ResidualNetwork(m, width, width), Layout(n))
    return sv.SpatialVariance(ResidualNetwork(m, n, width), m, n, head=head).to(device)


def spatial_nll(layer, x, y):
    return -layer(x).log_prob(y).mean()


def plain_square(layer, x):
    n = layer.out_features
    factor = layer.head.network(x)[:, : n * n].unflatten(1, (n, n))
    return torch.baddbmm(torch.eye(n, device=x.device), factor, factor.mT, beta=0.01)


def covariance_nll(layer, x, y):
    lower = torch.linalg.cholesky_ex(plain_square(layer, x)).L
    white = torch.linalg.solve_triangular(lower, (y - layer.model(x))[..., None], upper=False)
    return (white.square().sum() / 2 + lower.diagonal(dim1=1, dim2=2).log().sum()) / len(x)


def precision_nll(layer, x, y):
    precision, residual = plain_square(layer, x), (y - layer.model(x))[..., None]
    return ((residual.mT @ precision @ residual).sum() - precision.logdet().sum()) / (2 * len(x))


def stepper(loss_of, layer, x, y, fused=None):
    # The rate is small so that thousands of steps on one batch leave Σ well conditioned.
    optimizer = torch.optim.AdamW(layer.parameters(), 1e-7, fused=fused, capturable=x.is_cuda)

    def step():
        optimizer.zero_grad()
        loss = loss_of(layer, x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize("fused", [None, True], ids=["AdamW", "fused AdamW"])
@pytest.mark.parametrize(("m", "n"), [(3, 9), (4, 14)])
def test_training_step(m, n, fused, race, device):
    layer = paper_layer(m, n, device)
    x, y = torch.randn(32, m, device=device), torch.randn(32, n, device=device)
    # The peers minimise another loss, so parity is with the same layer on plain autograd.
    slow = sv.SpatialVariance(
        layer.model, m, n, head=layer.head, strategy="autodiff", backend="torch"
    )
    ours, theirs = (spatial_nll(copy.deepcopy(each), x, y) for each in (layer, slow))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    plain = {"NLL, covariance": covariance_nll, "NLL, precision": precision_nll}
    race(
        "training step",
        f"m={m} n={n} B=32, {'fused ' if fused else ''}AdamW",
        stepper(spatial_nll, layer, x, y, fused),
        {name: stepper(loss, copy.deepcopy(layer), x, y, fused) for name, loss in plain.items()},
        targets=[Target(1 / 1.5)],
        tolerance=None,
    )


def test_one_prediction(race, device):
    layer, x = paper_layer(3, 9, device).eval(), torch.randn(1, 3, device=device)
    paper_terms = peers.paper(layer.model, x)[peers.PAPER]

    @torch.no_grad()
    def ours():
        dist = layer(x)
        return dist.mean, dist.covariance_matrix

    @torch.no_grad()
    def paper():
        (k1, k2, factor), (first, second) = layer.head(x), paper_terms()
        return layer.model(x), k1 * first + k2 * second + factor @ factor.mT

    race(
        "one prediction with covariance",
        "m=3 n=9 B=1",
        ours,
        {peers.PAPER: paper},
        targets=[Target(20)],
        between=nudger(layer),
    )


def test_memory_of_a_step(race, device, quick):
    size = 4 if quick else 32
    x, y = torch.randn(2, 32, size, device=device)
    with measure.peak_memory(device) as peak:
        step = stepper(spatial_nll, paper_layer(size, size, device), x, y)
        losses = [step().item() for _ in range(2)]  # the second has the optimiser's state
    assert all(abs(loss) < float("inf") for loss in losses)
    group, case = "a large training step", f"m=n={size} width={size * size + 2} B=32"
    used = None if peak.bytes is None else peak.bytes / 1e6
    race.figure(group, f"{case}, with both networks and AdamW", used, "MB", 1000)
    row = race(group, case, step, {}, tolerance=None)
    if device.type == "cuda":
        race.figure(group, f"{case}, on a GPU", 1e3 * row["ours"]["median"], "ms", at_most=10)
