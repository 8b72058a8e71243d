"""The six methods, and trials side by side, against the protocol written out plainly."""

import math
from dataclasses import replace

import pytest
import torch
from torch.func import jacrev, vmap

from spatialvar_cuda._heads.paper import Layout
from spatialvar_cuda.experiments.common.methods import METHODS, PaperHead
from spatialvar_cuda.experiments.paper import multivariate, stack, trials
from spatialvar_cuda.experiments.paper.networks import NetworkPair
from spatialvar_cuda.experiments.paper.protocol import PaperSettings
from spatialvar_cuda.experiments.paper.trials import run_trials
from spatialvar_cuda.training import Batches, Plateau

CPU = torch.device("cpu")
SETTINGS = PaperSettings(trials=2, epochs=2, lr=3e-4, max_rows=50)


class InFloat64(NetworkPair):
    """Float64 networks whose variances start away from 0.

    A bias before BatchNorm has a gradient of pure rounding. Adam turns that into whole steps in
    float32, or when a variance near 0 makes all gradients huge.
    """

    def build(self, seed):
        mean, covariance = (network.double() for network in super().build(seed))
        covariance.output.bias.data[:4] += torch.tensor([6, 6, -6, 6])
        return [mean, covariance]


def equation_1(residual, covariance):
    solved = torch.linalg.solve(covariance, residual[..., None])[..., 0]
    return covariance.logdet() + (residual * solved).sum(1)


def plain_covariance(method, networks, x):
    output, n = networks[1](x), x.shape[1]
    matrix = output[:, : n * n].reshape(-1, n, n)
    if method == "mse":
        return torch.eye(n, dtype=x.dtype).expand_as(matrix)
    if method in ("diagonal", "beta_nll"):
        return output[:, :n].square().diag_embed()
    if method in ("nll", "faithful"):
        floor = 0 if networks[1].training else 0.01
        return (matrix @ matrix.mT + floor * torch.eye(n, dtype=x.dtype)).inverse()

    def one(row):
        return networks[0](row[None])[0]

    networks[0].eval()
    J, H = vmap(jacrev(one))(x).detach(), vmap(jacrev(jacrev(one)))(x).detach()
    networks[0].train(networks[1].training)
    k1, k2 = output[:, -2:].square().T[..., None, None]
    return k1 * J @ J.mT + k2 * torch.einsum("bipq,bjqp->bij", H, H) + matrix @ matrix.mT


def plain_loss(method, networks, x, y):
    residual = y - networks[0](x)
    covariance = plain_covariance(method, networks, x)
    if method == "faithful":
        return residual.square().sum() + equation_1(residual.detach(), covariance).sum()
    if method == "beta_nll":
        variance = covariance.diagonal(dim1=1, dim2=2)
        return (variance.detach().sqrt() * (variance.log() + residual**2 / variance)).sum()
    return equation_1(residual, covariance).sum()


def plain_trial(method, networks, x, y):
    """The loss per row in each epoch, and the CMAE by Algorithm 1 for two targets."""
    networks = torch.nn.ModuleList(networks)
    optimizer = torch.optim.AdamW(networks.parameters(), lr=SETTINGS.lr)
    batches, losses = Batches(x, y, batch_size=32, seed=SETTINGS.seed), []
    for epoch in range(SETTINGS.epochs):
        batches.set_epoch(epoch)
        losses.append(0.0)
        for batch in batches:
            optimizer.zero_grad()
            loss = plain_loss(method, networks, *batch)
            loss.backward()
            optimizer.step()
            losses[-1] += loss.item() / len(x)
    networks.eval()
    r, S = y - networks[0](x), plain_covariance(method, networks, x)
    errors = [r[:, i] - S[:, i, j] / S[:, j, j] * r[:, j] for i, j in ((0, 1), (1, 0))]
    return losses, torch.cat(errors).abs().mean().item()


def problems_in_float64(settings):
    return [
        replace(p, rows={"train": tuple(part.double() for part in p.rows["train"])})
        for p in multivariate.draw_trials(2, settings)
    ]


@pytest.mark.parametrize("method", METHODS)
def test_a_stacked_trial_equals_a_plain_loop(method, device):
    problems, architecture = problems_in_float64(SETTINGS), InFloat64(2, Layout(2))
    records = run_trials(method, problems, architecture, SETTINGS, device)
    for problem, record in zip(problems, records, strict=True):
        losses, cmae = plain_trial(method, architecture.build(problem.seed), *problem.rows["train"])
        assert record["losses"] == pytest.approx(losses, rel=1e-5)
        assert record["scores"]["train"]["cmae"] == pytest.approx(cmae, rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_replayed_cuda_graph_equals_eager_steps(method):
    settings = replace(SETTINGS, epochs=8)
    arguments = problems_in_float64(settings), InFloat64(2, Layout(2)), settings
    replayed, eager = (
        run_trials(method, *arguments, torch.device("cuda", 0), graph) for graph in (True, False)
    )
    assert replayed[1]["losses"] == pytest.approx(eager[1]["losses"], rel=1e-6)


@pytest.mark.parametrize("method", list(METHODS)[:-1])
def test_a_baseline_reads_no_value_during_a_step(method):
    """Meta tensors have no values, so a host sync raises."""
    networks = [[n.to("meta") for n in NetworkPair(2, Layout(3)).build(seed)] for seed in (0, 1)]
    mean, output = stack.TrialStack(networks)(torch.empty(2, 32, 2, device="meta"))
    loss = METHODS[method].loss(Layout(3), mean, output)
    loss.sum().backward()
    assert loss.shape == (2, 32)


def test_univariate_outputs_are_k1_k2_k3_and_a_baseline_takes_the_first():
    layout, output = Layout(1, univariate=True), torch.tensor([[2.0, 3.0, 4.0]])
    assert [value.item() for value in layout.coefficients(output)] == [4, 9, 4]
    k1, k2, factor = PaperHead(torch.nn.Identity(), layout, METHODS["nll"].covariance)(output)
    assert (k1, k2, (factor @ factor.mT).item()) == (None, None, 4)
    loss = METHODS["nll"].loss(layout, torch.tensor([[6.0]]), output)
    assert loss.item() == pytest.approx(math.log(4) + 36 / 4)


@pytest.mark.parametrize("method", ["nll", "spatial"])
def test_a_trial_that_diverges_leaves_its_neighbour_untouched(method):
    good, other = multivariate.draw_trials(2, SETTINGS)
    x, y = other.rows["train"]
    broken = replace(other, rows={"train": (x, y * 1e36)})
    arguments = NetworkPair(2, Layout(2)), SETTINGS, CPU
    beside, diverged = run_trials(method, [good, broken], *arguments)
    assert diverged["diverged"] == "the loss was not finite in epoch 1"
    assert beside["scores"] == run_trials(method, [good, other], *arguments)[0]["scores"]


def test_each_trial_has_its_own_schedule(monkeypatch):
    """The first trial's loss stalls, so its rate alone must fall to a quarter."""
    monkeypatch.setattr(stack, "Plateau", lambda: Plateau(patience=1))
    networks = [NetworkPair(1, Layout(1)).build(0)[:1] for _ in range(2)]
    both, biases = stack.TrialStack(networks), []

    def loss(x, y):
        mean = both(x)[0].mean((1, 2))
        return mean - mean.detach() + torch.tensor([1.0, 1 / (1 + len(biases))])

    def note(fraction):
        biases.append(torch.cat([trial[0].output.bias.detach() for trial in networks]))

    x = torch.randn(2, 4, 1)
    stack.train_stack(
        both, loss, x, x, PaperSettings(epochs=4, batch_size=4, lr=0.01), advance=note
    )
    assert (biases[2] - biases[3]).tolist() == pytest.approx([0.0025, 0.01], rel=0.02)


def test_methods_start_from_the_same_weights_and_see_the_same_batches(monkeypatch):
    seen = {}

    class Watched(stack.TrialStack):
        def forward(self, x):
            seen.setdefault(method, [self.flat.clone()]).append(x.clone())
            return super().forward(x)

    monkeypatch.setattr(trials, "TrialStack", Watched)
    problems = multivariate.draw_trials(2, SETTINGS)
    for method in METHODS:
        run_trials(method, problems, NetworkPair(2, Layout(2)), SETTINGS, CPU)
    start, *batches = seen["spatial"]
    assert not torch.equal(start[0], start[1]) and not torch.equal(batches[0], batches[2])
    for weights, *others in seen.values():
        assert torch.equal(weights, start[:, : weights.shape[1]])  # MSE has one network
        assert torch.equal(torch.cat(others, 1), torch.cat(batches, 1))
