"""The losses against their definitions."""

import math

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

import spatialvar_cuda as sv


@pytest.fixture
def table():
    mean, target = torch.randn(2, 6, 3, dtype=torch.float64)
    variance = torch.rand(6, 3, dtype=torch.float64) + 0.2
    return mean.requires_grad_(), variance.requires_grad_(), target


def test_gaussian_nll_is_the_negative_log_density(table):
    mean, variance, target = table
    covariance = variance.diag_embed() + 0.3
    want = -MultivariateNormal(mean, covariance).log_prob(target)
    for reduction, value in (("none", want), ("sum", want.sum()), ("mean", want.mean())):
        assert_close(sv.gaussian_nll(mean, covariance, target, reduction=reduction), value)


def test_diagonal_nll_is_gaussian_nll_of_a_diagonal(table):
    mean, variance, target = table
    target[0], target[1, 2] = math.nan, math.nan
    got = sv.diagonal_nll(mean, variance, target)
    want = sv.gaussian_nll(mean, variance.diag_embed(), target)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(loss, (mean, variance)) for loss in (got, want)))
    assert_close(got, sv.diagonal_nll(mean[1:], variance[1:], target[1:]))


@pytest.mark.parametrize("beta", [0.5, 1.0])
def test_beta_nll_weighs_by_the_detached_variance(table, beta):
    mean, variance, target = table
    got = sv.beta_nll(mean, variance, target, beta=beta, reduction="sum")
    want = -(Normal(mean, variance.sqrt()).log_prob(target) * variance.detach() ** beta).sum()
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(loss, (mean, variance)) for loss in (got, want)))


def test_faithful_loss_trains_the_mean_by_squared_error_alone(table):
    mean, variance, target = table
    target[2, 1] = math.nan
    faithful, nll = (
        torch.autograd.grad(
            loss(mean, variance.diag_embed() + 0.3, target, reduction="sum"), (mean, variance)
        )
        for loss in (sv.faithful_loss, sv.gaussian_nll)
    )
    assert_close(faithful, ((mean - target).nan_to_num(0.0), nll[1]))


@pytest.mark.parametrize("loss", [sv.gaussian_nll, sv.faithful_loss, sv.diagonal_nll, sv.beta_nll])
def test_a_batch_with_nothing_observed_has_no_loss_and_no_gradient(table, loss):
    mean, variance, target = table
    spread = variance if loss in (sv.diagonal_nll, sv.beta_nll) else variance.diag_embed()
    value = loss(mean, spread, target, mask=torch.zeros(6, 3, dtype=torch.bool))
    assert value == 0
    assert not any(grad.any() for grad in torch.autograd.grad(value, (mean, variance)))


def test_half_precision_is_widened():
    mean, target = torch.randn(2, 4, 3).bfloat16()
    got = sv.gaussian_nll(mean, torch.eye(3).bfloat16(), target)
    assert torch.equal(got, sv.gaussian_nll(mean.float(), torch.eye(3), target.float()))


@pytest.mark.parametrize("bad", [0.0, -1.0, math.nan, math.inf])
def test_a_bad_variance_is_named(table, bad):
    mean, variance, target = table
    variance.data[4, 1] = bad
    with pytest.raises(ValueError, match="variance must be positive and finite.* row 4"):
        sv.beta_nll(mean, variance, target)
