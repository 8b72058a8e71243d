import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

from spatialvar_cuda import Gaussian, Mixture, StudentT, cmae
from spatialvar_cuda.calibration import Conformal
from spatialvar_cuda.metrics import ConditionalMeanAbsoluteError
from spatialvar_cuda.plots import plot_calibration, plot_correlations, plot_ellipses

S = torch.tensor([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]])


@pytest.fixture
def ax():
    return Figure().subplots()


def test_ellipses_have_the_axes_of_the_covariance(ax):
    dist = Gaussian(torch.randn(20, 3, requires_grad=True), S)
    drawn = plot_ellipses(dist, (1, 2), level=0.5, ax=ax).patches
    diameter = 2 * math.sqrt(stats.chi2.ppf(0.5, 2))
    assert len(drawn) == 20
    assert drawn[3].center == pytest.approx(dist.mean[3, 1:].tolist())
    assert (drawn[3].width, drawn[3].height) == pytest.approx((diameter * 3**0.5, diameter))
    assert drawn[3].angle == pytest.approx(45)
    region = Conformal(dist, dist.sample()).region(dist[:1])
    assert plot_ellipses(region, ax=ax).patches[-1].height == pytest.approx(
        2 * region.radius.item()
    )


def test_correlations(ax):
    dist = Gaussian(torch.zeros(4, 3), S).affine(scale=torch.tensor([1.0, 10, 100]))
    np.testing.assert_allclose(plot_correlations(dist, "abc", ax=ax).images[0].get_array(), S / 2)
    with pytest.raises(ValueError, match="all 3 targets"):
        plot_correlations(dist, "ab", ax=ax)


def test_an_overconfident_curve_lies_below_the_diagonal(ax):
    dists = {name: Gaussian(torch.zeros(4000, 3), k * S) for name, k in (("a", 1), ("b", 0.5))}
    _, right, narrow = plot_calibration(dists, dists["a"].sample(), ax=ax).lines
    np.testing.assert_allclose(right.get_ydata(), right.get_xdata(), atol=0.03)
    assert narrow.get_ydata()[90] < 0.7


@pytest.mark.parametrize("group_size", [1, 2])
def test_the_metric_over_uneven_batches_is_cmae_of_all_rows(group_size):
    dist = Gaussian(torch.randn(30, 6), torch.block_diag(S, S))
    y = dist.sample().masked_fill(torch.rand(30, 6) < 0.3, math.nan)
    y[0] = math.nan
    metric = ConditionalMeanAbsoluteError(group_size)
    for rows in (slice(0, 1), slice(1, 8), slice(8, None)):
        metric.update(dist[rows], y[rows])
    torch.testing.assert_close(metric.compute().float(), cmae(dist.mean, dist, y, group_size))
    with pytest.raises(TypeError, match="must be a Gaussian"):
        metric.update(dist.mean, y)


def test_a_failed_row_lies_outside_every_ellipsoid_of_the_curve(ax):
    dist = Gaussian(torch.tensor([[0.0], [math.nan]]), torch.eye(1), validate_args=False)
    assert plot_calibration(dist, torch.zeros(2, 1), ax=ax).lines[1].get_ydata()[-1] == 0.5


@pytest.mark.parametrize("mixed", [False, True])
def test_plots_and_the_metric_take_every_family(mixed, ax):
    dist = StudentT(torch.randn(1000, 3), S, 3)
    dist = Mixture([dist, dist], [0.3, 0.7]) if mixed else dist
    y, metric = dist.sample(), ConditionalMeanAbsoluteError()
    metric.update(dist, y)
    torch.testing.assert_close(metric.compute().float(), cmae(dist.mean, S, y))
    curve = plot_calibration(dist, y, ax=ax).lines[1]
    np.testing.assert_allclose(curve.get_ydata(), curve.get_xdata(), atol=0.06)
    np.testing.assert_allclose(
        plot_correlations(dist, ax=ax).images[0].get_array(), S / 2, atol=1e-6
    )
    height = plot_ellipses(dist[0], level=0.5, ax=ax).patches[0].height
    assert height == pytest.approx(2 * math.sqrt(2 * stats.f.ppf(0.5, 2, 3)), rel=0.06)
