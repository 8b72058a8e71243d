"""Feed a Kalman filter a covariance for each measurement, in place of one tuned constant.

A radar reports range and bearing. Far away, the error in position is a long thin ellipse.
"""

import torch

from spatialvar_cuda.estimator import SpatialVarianceRegressor

torch.manual_seed(0)
STEP = 0.3  # the standard deviation of the target's move between two measurements


def radar(position):
    polar = torch.stack((position.norm(dim=1), position[:, 1].atan2(position[:, 0])), dim=1)
    return polar + torch.tensor([0.2, 0.05]) * torch.randn_like(polar)


def to_position(polar):
    return polar[:, :1] * torch.stack((polar[:, 1].cos(), polar[:, 1].sin()), dim=1)


def track(measurements):
    """A filter for a random walk. A square-root filter would take ``scale_tril_float64``."""
    state, uncertainty, states = measurements.mean[0], 1e4 * torch.eye(2), []
    for z, noise in zip(measurements.mean, measurements.covariance_float64, strict=True):
        uncertainty = uncertainty + STEP**2 * torch.eye(2, dtype=torch.float64)
        gain = torch.linalg.solve(uncertainty + noise, uncertainty).T
        state, uncertainty = state + gain @ (z - state), uncertainty - gain @ uncertainty
        states.append(state)
    return torch.stack(states)


surveyed = 80 * torch.rand(1000, 2) - 40
surveyed_readings = radar(surveyed)
path = torch.tensor([25.0, 25.0]) + STEP * torch.randn(1000, 2).cumsum(0)
readings = radar(path)

error = {}
for kind in ("constant", "spatial"):
    sensor = SpatialVarianceRegressor(to_position, frozen=True, covariance=kind, max_epochs=30)
    measurements = sensor.fit(surveyed_readings, surveyed).predict_distribution(readings)
    error[kind] = (track(measurements) - path).norm(dim=1).mean()
    print(f"{kind:8} covariance: mean tracking error {error[kind]:.2f}")
