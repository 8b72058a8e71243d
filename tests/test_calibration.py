import math

import pytest
import torch
from scipy import stats

from spatialvar_cuda import Gaussian
from spatialvar_cuda.calibration import Conformal, coverage, ellipses, smallest_level


def gaussians(rows, n=4):
    root = torch.randn(rows, n, n, dtype=torch.float64)
    return Gaussian(torch.randn(rows, n, dtype=torch.float64), root @ root.mT + torch.eye(n))


def hide(y, share):
    return y.masked_fill(torch.rand(y.shape) < share, math.nan)


def calibrated_region(dist, level=0.9):
    known = gaussians(99, dist.event_shape[0])
    return Conformal(known, known.sample()).region(dist, level)


@pytest.mark.parametrize("missing", [0.0, 0.3])
def test_regions_cover_although_the_gaussian_is_wrong(missing):
    dist = gaussians(12_000)
    heavy_tails = 2 * torch.randn(12_000, 1).exp()
    y = hide(dist.mean + heavy_tails * (dist.sample() - dist.mean), missing)
    assert coverage(dist, y) < 0.5
    region = Conformal(dist[:6000], y[:6000]).region(dist[6000:], 0.9)
    assert region.contains(y[6000:]).double().mean().item() == pytest.approx(0.9, abs=0.015)


def test_a_right_gaussian_is_covered_alike_for_any_number_of_observed_targets():
    dist = gaussians(8000)
    y = dist.sample()
    region = Conformal(dist, y).region(dist)
    for observed in (1, 2, 3):
        mask = (torch.arange(4) < observed).expand(8000, 4)
        assert region.contains(y, mask).double().mean().item() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(("rows", "level", "rank"), [(9, 0.9, 9), (19, 0.9, 18), (20, 0.5, 11)])
def test_the_radius_is_the_conformal_rank(rows, level, rank):
    dist = gaussians(rows)
    y = dist.sample()
    region = Conformal(dist, y).region(dist, level)
    torch.testing.assert_close(region.radius[0], dist.mahalanobis(y).sort().values[rank - 1])
    assert region.contains(y).sum() == rank


def test_an_empty_row_is_left_out_and_lies_inside():
    dist = gaussians(20)
    y = dist.sample()
    y[0] = math.nan
    conformal = Conformal(dist, y)
    assert torch.equal(conformal.scores, Conformal(dist[1:], y[1:]).scores)
    assert conformal.region(dist).contains(y)[0]


def test_volume_and_bounds_agree_with_contains():
    region = calibrated_region(gaussians(1, 3))
    low, high = region.bounds()
    points = low + (high - low) * torch.rand(40_000, 1, 3)
    inside = region.contains(points)
    box = (high - low).prod()
    assert region.volume().item() == pytest.approx(float(box * inside.double().mean()), rel=0.03)
    assert ((points[inside].amax(0) - high).abs() < 0.03 * (high - low)).all()


def test_a_conditioned_region_has_the_volume_of_its_free_targets():
    dist = gaussians(5, 3)
    observed = dist.sample().masked_fill(torch.tensor([True, False, True]), math.nan)
    region = calibrated_region(dist.condition(observed))
    torch.testing.assert_close(region.volume(), math.pi * region.ellipses(0, 2).semi_axes.prod(1))


def test_an_ellipse_is_a_contour_of_the_pair():
    dist = gaussians(6)
    centre, semi_axes, angle = ellipses(dist, 3, 1, level=0.8)
    turn = torch.linspace(0, 6, 7, dtype=torch.float64)[:, None]
    rim = torch.complex(semi_axes[:, 0] * turn.cos(), semi_axes[:, 1] * turn.sin())
    points = centre + torch.view_as_real(rim * (1j * angle).exp())
    squared = dist.marginal([3, 1]).mahalanobis(points).square()
    torch.testing.assert_close(squared, torch.full_like(squared, stats.chi2.ppf(0.8, 2)))


def test_smallest_level_is_the_chi_squared_mass():
    dist = gaussians(50)
    y = hide(dist.sample(), 0.5)
    want = stats.chi2.cdf(dist.mahalanobis(y).square(), (~y.isnan()).sum(1))
    torch.testing.assert_close(smallest_level(dist, y), torch.from_numpy(want), equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: Conformal(d, d.mean).region(d, 90), "between 0 and 1"),
        (lambda d: Conformal(d, d.mean).region(d, 0.99), "at least 99 calibration rows, got 10"),
        (lambda d: Conformal(d, d.mean).region(d.marginal([0])), "4 targets that were calibrated"),
        (lambda d: Conformal(d, d.mean * math.nan), "at least one observed"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(gaussians(10))
