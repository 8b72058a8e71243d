"""``log_prob``, ``cmae`` and ``condition`` beside plain PyTorch.

The peers work in float32 and check nothing, which favours them. Ours go through the public API.
"""

import functools
import math

import pytest
import torch
from harness import Contender, Target
from torch.distributions import MultivariateNormal

import spatialvar_cuda as sv

GRID = [(n, batch) for n in (2, 8, 32) for batch in (32, 256, 4096)]
grid = pytest.mark.parametrize(("n", "batch"), GRID)
corners_and_centre = pytest.mark.parametrize(("n", "batch"), GRID[::2])


@pytest.fixture
def problem(n, batch, device, quick):
    if quick and (n, batch) != (2, 32):
        pytest.skip("not part of the rehearsal")
    rows = torch.randn(batch, n, 2 * n, device=device)
    mean, target = torch.randn(2, batch, n, device=device)
    return mean, rows @ rows.mT / n + 0.1 * torch.eye(n, device=device), target


def density(half_log_det, squared_distance, n):
    return -0.5 * (squared_distance + n * math.log(2 * math.pi)) - half_log_det


def by_distribution(mean, covariance, target):
    lower = torch.linalg.cholesky_ex(covariance).L
    return MultivariateNormal(mean, scale_tril=lower, validate_args=False).log_prob(target)


def by_cholesky(mean, covariance, target):
    lower = torch.linalg.cholesky_ex(covariance).L
    white = torch.linalg.solve_triangular(lower, (target - mean)[..., None], upper=False)
    half_log_det = lower.diagonal(dim1=1, dim2=2).log().sum(1)
    return density(half_log_det, white.square().sum((1, 2)), mean.shape[1])


def by_lu(mean, covariance, target):
    residual = target - mean
    pull = torch.linalg.solve_ex(covariance, residual).result
    return density(torch.logdet(covariance) / 2, (pull * residual).sum(1), mean.shape[1])


class ByFormula(torch.autograd.Function):
    """One factorisation and the gradients written out: the best that plain ops allow."""

    @staticmethod
    def forward(ctx, mean, covariance, target):
        lower = torch.linalg.cholesky_ex(covariance).L
        eye = torch.eye(mean.shape[1], device=mean.device)
        inverse = torch.linalg.solve_triangular(lower, eye, upper=False)
        white = (inverse * (target - mean)[:, None]).sum(2)
        ctx.save_for_backward(inverse, white)
        half_log_det = lower.diagonal(dim1=1, dim2=2).log().sum(1)
        return density(half_log_det, white.square().sum(1), mean.shape[1])

    @staticmethod
    def backward(ctx, upstream):
        inverse, white = ctx.saved_tensors
        pull = white[:, None] @ inverse
        spread = torch.baddbmm(pull.mT * pull, inverse.mT, inverse, alpha=-1)
        return pull[:, 0] * upstream[:, None], spread.mul_(upstream[:, None, None] / 2), None


@grid
def test_log_prob(n, batch, problem, race, with_compile):
    mean, covariance, target = problem
    leaves = (mean.requires_grad_(), covariance.requires_grad_())
    upstream = torch.full_like(mean[:, 0], -1 / batch)

    def both_passes(function):
        def run():
            out = function(mean, covariance, target)
            return out, *torch.autograd.grad(out, leaves, upstream)

        return run

    peers = {
        "torch.distributions": both_passes(by_distribution),
        "Cholesky": both_passes(by_cholesky),
        "LU": both_passes(by_lu),
        "hand-written backward": both_passes(ByFormula.apply),
    }
    if with_compile:
        torch.compiler.reset()
        compiled = torch.compile(by_cholesky, dynamic=False)
        peers["torch.compile"] = Contender(both_passes(compiled), compiles=True)
    race(
        "log_prob, forward and backward",
        f"n={n} B={batch}",
        both_passes(lambda mean, covariance, y: sv.Gaussian(mean, covariance).log_prob(y)),
        peers,
        targets=[Target(1), Target(4, mean=True)],
    )


def cmae_by_inverse(mean, covariance, target):
    precision = torch.linalg.inv_ex(covariance).inverse
    pull = (precision * (target - mean)[:, None]).sum(2)
    return (pull / precision.diagonal(dim1=1, dim2=2)).abs().mean()


def cmae_by_cholesky(mean, covariance, target):
    lower = torch.linalg.cholesky_ex(covariance).L
    eye = torch.eye(mean.shape[1], device=mean.device)
    inverse = torch.linalg.solve_triangular(lower, eye, upper=False)
    pull = ((inverse @ (target - mean)[..., None]).mT @ inverse)[:, 0]
    return (pull / inverse.square().sum(1)).abs().mean()


@corners_and_centre
def test_cmae(n, batch, problem, race):
    forms = {"inverse": cmae_by_inverse, "Cholesky": cmae_by_cholesky}
    peers = {name: functools.partial(form, *problem) for name, form in forms.items()}
    ours = functools.partial(sv.cmae, *problem)
    race("cmae", f"n={n} B={batch}", ours, peers, targets=[Target(3)])


def condition_by(solve, mean, covariance, observed):
    """Each row has its own pattern, so the unobserved block is replaced by the identity's."""
    seen = ~observed.isnan()
    cross = covariance * seen[:, :, None]
    eye = torch.eye(mean.shape[1], device=mean.device)
    block = torch.where(seen[:, :, None] & seen[:, None], covariance, eye)
    right = torch.cat((cross, (observed - mean).nan_to_num()[..., None]), 2)
    update = solve(block, right)
    return mean + update[..., -1], covariance - update[..., :-1]


def solve_by_lu(block, right):
    return right[..., :-1].mT @ torch.linalg.solve_ex(block, right).result


def solve_by_cholesky(block, right):
    white = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(block).L, right, upper=False)
    return white[..., :-1].mT @ white


@corners_and_centre
def test_condition(n, batch, problem, race):
    mean, covariance, target = problem
    observed = target.masked_fill(torch.rand_like(target) < 0.5, math.nan)

    def ours():
        dist = sv.Gaussian(mean, covariance).condition(observed)
        return dist.mean, dist.covariance_float64

    peers = {
        name: functools.partial(condition_by, solve, mean, covariance, observed)
        for name, solve in (("LU", solve_by_lu), ("Cholesky", solve_by_cholesky))
    }
    race("condition", f"n={n} B={batch}", ours, peers, targets=[Target(3)])
