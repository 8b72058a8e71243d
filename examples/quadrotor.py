"""Give an inertial odometry network a covariance that holds on new flights.

    python examples/quadrotor.py quadrotor.npz [seed]

The file has, for each step of 0.1 s, ``readings`` (steps, 4, 6) of the accelerometer and the
gyroscope, ``position`` (steps, 3), ``heading`` and the number of the ``flight``. It is made from
the flights of github.com/ansfl/Quadrotor-Dead-Reckoning-with-Multiple-Inertial-Sensors (CC BY 4.0).
"""

import sys

import numpy as np
import torch
from torch import nn

import spatialvar_cuda as sv

torch.manual_seed(int(sys.argv[2]) if len(sys.argv) > 2 else 0)
log = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}

# One second of readings gives that second's displacement, turned by the heading at its start.
first = (log["flight"][:-10] == log["flight"][10:]).nonzero().flatten()
x = log["readings"][first[:, None] + torch.arange(1, 11)].flatten(1, 2).mT
north, east, up = (log["position"][first + 10] - log["position"][first]).unbind(1)
cos, sin = log["heading"][first].cos(), log["heading"][first].sin()
y = torch.stack((cos * north + sin * east, cos * east - sin * north, up), dim=1)
flight = log["flight"][first].long()
test = torch.isin(flight, torch.tensor([4, 9, 13, 17, 21, 25]))
unseen = torch.isin(flight, torch.tensor([2, 10, 18, 23]))
own = ~test & ~unseen
x = (x - x[own].mean((0, 2), keepdim=True)) / x[own].std((0, 2), keepdim=True)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.SiLU()),
            *(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32)),
        )

    def forward(self, features):
        return nn.functional.silu(features + super().forward(features))


model = nn.Sequential(
    *(nn.Conv1d(6, 32, 5, 2, 2), nn.SiLU(), Block(), nn.Conv1d(32, 32, 3, 2, 1), Block()),
    *(nn.Flatten(), nn.Linear(320, 32), nn.SiLU(), nn.Linear(32, 3)),
)
rows = own.nonzero().flatten()
batches = torch.cat([rows[torch.randperm(len(rows))] for _ in range(20)]).split(128)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
for batch in batches:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
    optimizer.step()
    schedule.step()
model.eval().requires_grad_(False)


def fitted(rows, **settings):
    layer = sv.SpatialVariance(model, in_features=240, out_features=3, order=1, **settings)
    return layer.fit(x[rows], y[rows], groups=flight[rows])(x[test])


errors = y[unseen] - model(x[unseen])
predictions = {
    "a constant, on other flights": sv.Gaussian(model(x[test]), errors.T @ errors / len(errors)),
    "fit, on the model's own flights": fitted(own),
    "fit, on other flights": fitted(unseen),
    "the same, as a Student-t": fitted(unseen, family="student"),
}
scores = {}
for name, dist in predictions.items():
    ratios = dist.mahalanobis(y[test]).square() / 3
    nll, size = -dist.log_prob(y[test]).mean(), ratios.clamp(max=ratios.quantile(0.995)).mean()
    scores[name] = nll.item(), size.item()
    print(f"{name:32} NLL {nll:6.3f}, rᵀΣ⁻¹r / n {size:5.2f}")
