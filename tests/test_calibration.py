import math

import pytest
import torch
from scipy import stats

from spatialvar_cuda import Gaussian, Mixture, StudentT
from spatialvar_cuda.calibration import Conformal, coverage, ellipses, smallest_level


def gaussians(rows, n=4):
    root = torch.randn(rows, n, n, dtype=torch.float64)
    return Gaussian(torch.randn(rows, n, dtype=torch.float64), root @ root.mT + torch.eye(n))


def hide(y, share):
    return y.masked_fill(torch.rand(y.shape) < share, math.nan)


def calibrated_region(dist, level=0.9):
    known = gaussians(99, dist.event_shape[0])
    return Conformal(known, known.sample()).region(dist, level)


@pytest.mark.filterwarnings("ignore:coverage leaves out")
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


def students(rows, n=4):
    shape = gaussians(rows, n)
    return StudentT(shape.mean, shape.covariance_matrix, 2.5 + 5 * torch.rand(rows))


def mixtures(rows, n=4):
    return Mixture([students(rows, n), gaussians(rows, n).affine(shift=4)], torch.rand(rows, 2))


@pytest.mark.parametrize("n", [4, 60])
def test_a_students_smallest_level_is_the_mass_of_the_f_distribution(n):
    dist = students(50, n)
    y = hide(dist.sample(), 0.3)
    count = (~y.isnan()).sum(1)
    ratio = Gaussian(dist.mean, dist.scale_matrix).mahalanobis(y).square() / count
    want = torch.from_numpy(stats.f.cdf(ratio, count, dist.df))
    torch.testing.assert_close(smallest_level(dist, y), want, equal_nan=True)


@pytest.mark.parametrize("family", [students, mixtures])
def test_every_family_is_covered_by_its_own_and_by_conformal_ellipsoids(family):
    dist = family(3000, 3)
    y = dist.sample()
    y[::2, 1] = math.nan
    assert stats.kstest(smallest_level(dist, y), "uniform").statistic < 0.03
    region = Conformal(dist[:1500], y[:1500]).region(dist[1500:], 0.8)
    assert region.contains(y[1500:]).double().mean().item() == pytest.approx(0.8, abs=0.04)
    torch.testing.assert_close(region.ellipses().centre, dist.mean[1500:, :2])
    few = dist[:20]
    centre, semi_axes, angle = ellipses(few, 2, 0, level=0.6)
    offsets = torch.view_as_complex(few.sample((2000,))[..., [2, 0]] - centre)
    radii = (torch.view_as_real(offsets * (-1j * angle).exp()) / semi_axes).norm(dim=-1)
    assert ((radii <= 1).double().mean(0) - 0.6).abs().max() < 0.06


@pytest.mark.parametrize("family", ["gaussian", "student", "mixture"])
def test_coverage_counts_a_failed_row_as_outside_and_names_an_empty_one(family):
    mean, y = torch.zeros(2, 4, 2)
    mean[1] = math.nan
    dist = Gaussian(mean, torch.eye(2), validate_args=False)
    if family != "gaussian":
        dist = StudentT(mean, torch.eye(2), 5, validate_args=False)
        dist = Mixture([dist, dist], [1, 1]) if family == "mixture" else dist
    assert coverage(dist, y) == 0.75
    y[2] = math.nan
    with pytest.warns(UserWarning, match="leaves out 1 of 4 rows.*: 2"):
        assert coverage(dist, y) == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match="at least one observed value"):
        coverage(dist, y * math.nan)
