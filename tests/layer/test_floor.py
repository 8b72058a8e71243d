"""The floor under the learned heads' Σ."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import spatialvar_cuda as sv


@pytest.mark.parametrize("head", [sv.SpatialVarianceHead, sv.CholeskyHead, sv.DiagonalHead])
def test_training_reaches_noise_far_below_an_untrained_models_error(head):
    model, x = nn.Linear(3, 2), torch.randn(256, 3)
    y = x @ torch.tensor([[1.0, -1], [0.5, 2], [-1, 0]]) + 1e-4 * torch.randn(256, 2)
    layer = sv.SpatialVariance(model, 3, 2, head=head(3, 2, hidden=())).initialize(x, y)
    groups = [{"params": model.parameters()}, {"params": [layer.head.last.bias]}]
    optimizer = torch.optim.Adam(groups, 0.1, betas=(0.8, 0.9))
    for step in range(500):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.978**step
        optimizer.zero_grad()
        (-layer(x).log_prob(y).mean()).backward()
        optimizer.step()
    assert_close(layer(x).stddev, torch.full((256, 2), 1e-4), rtol=0.2, atol=0)


@pytest.mark.parametrize("head", [sv.SpatialVarianceHead, sv.CholeskyHead])
def test_training_reaches_noises_that_differ_by_orders_of_magnitude(head):
    torch.manual_seed(2)
    x, model, slopes = torch.randn(4000, 3), nn.Linear(3, 3), torch.randn(3, 3)
    noise = torch.tensor([1, 1e-2, 1e-4])
    y = x @ slopes + noise * torch.randn(4000, 3)
    layer = sv.SpatialVariance(model, 3, 3, head=head(3, 3)).initialize(x, y)
    optimizer = torch.optim.Adam(layer.parameters(), betas=(0.9, 0.99), fused=True)
    for step in range(1500):
        optimizer.param_groups[0]["lr"] = 1e-2 * 0.997**step
        optimizer.zero_grad()
        rows = torch.randint(4000, (128,))
        dist = layer(x[rows])
        sv.faithful_loss(dist.mean, dist, y[rows]).backward()
        optimizer.step()
    assert_close(layer(x).variance.mean(0).sqrt(), noise, rtol=0.3, atol=0)


def test_a_floor_that_is_given_stays_and_the_default_keeps_duplicates_factorisable():
    x = torch.randn(50, 2)
    y = torch.randn(50, 1).expand(50, 2)
    for floor, least, most in ((1e-6, 5e-4, 2e-3), (None, 5e-6, 1e-4)):
        head = sv.CholeskyHead(2, 2, floor=floor)
        layer = sv.SpatialVariance(torch.zeros_like, 2, 2, head=head).initialize(x, y)
        head.last.bias.data[[0, 3]] = torch.tensor([math.log(0.01), -100])
        pivots = layer(x).scale_tril_float64[:, 1, 1]
        assert ((least < pivots) & (pivots < most)).all()
