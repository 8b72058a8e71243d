"""Give a model that is already in use a covariance and calibrated regions, without changing it."""

import torch
from torch import nn

from spatialvar_cuda.estimator import SpatialVarianceRegressor, compare

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 5))  # stands for your own


@torch.no_grad()
def measure(rows):
    """The inputs that were logged differ a little from those that acted."""
    x = 2 * torch.randn(rows, 2)
    y = model(x + 0.3 * torch.randn(rows, 2)) + 0.005 * torch.randn(rows, 5)
    return x.double(), y.double()


# Is a covariance per row worth having here?
settings = SpatialVarianceRegressor(model, frozen=True, max_epochs=30)
verdict = compare(*measure(1000), settings, methods=["cholesky", "spatial"])
print(verdict)

fitted = verdict.estimators[verdict.best].calibrate(*measure(1000))
x, y = measure(1000)
inside = fitted.predict_region(x, level=0.9).contains(y).double().mean()
print(f"\n{inside:.1%} of new rows lie in their calibrated 90% region.")

shares = fitted.predict_distribution(x).shares()
print("Share of Σ:", ", ".join(f"{k} {v.mean():.0%}" for k, v in shares._asdict().items()))
