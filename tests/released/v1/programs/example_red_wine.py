"""Train the layer around a plain MLP: nine properties of a wine from its density, pH and alcohol.

    python examples/red_wine.py winequality-red.csv

The file is in https://archive.ics.uci.edu/static/public/186/wine+quality.zip (Cortez et al., 2009).
"""

import argparse

import numpy as np
import torch
from torch import nn

import spatialvar_cuda as sv

parser = argparse.ArgumentParser(description="Train the layer on the red wine table.")
parser.add_argument("csv", help="the path of winequality-red.csv")
table = np.loadtxt(parser.parse_args().csv, delimiter=";", skiprows=1, dtype=np.float32)

torch.manual_seed(0)
table = torch.from_numpy(np.unique(table, axis=0))  # Repeated rows would leak into the test.
train, test = torch.randperm(len(table)).split(len(table) * 4 // 5)
table = (table - table[train].mean(0)) / table[train].std(0)
x, y = table[:, [7, 8, 10]], table[:, [0, 1, 2, 3, 4, 5, 6, 9, 11]]


def fit(module, loss, epochs):
    optimizer = torch.optim.AdamW(module.parameters(), lr=2e-3)
    for _ in range(epochs):
        for rows in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            loss(x[rows], y[rows]).backward()
            optimizer.step()


# An ordinary model, trained the ordinary way, with one covariance for all its residuals.
model = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 9))
fit(model, lambda x, y: (model(x) - y).square().mean(), epochs=30)
with torch.no_grad():
    constant = sv.Gaussian(model(x[test]), (y[train] - model(x[train])).T.cov())

# The same model inside the layer. Mean and covariance now train together.
layer = sv.SpatialVariance(model, in_features=3, out_features=9).initialize(x[train], y[train])
fit(layer, lambda x, y: -layer(x).log_prob(y).mean(), epochs=10)
with torch.no_grad():
    spatial = layer.eval()(x[test])

nll = {}
for name, dist in {"constant": constant, "spatial": spatial}.items():
    nll[name] = -dist.log_prob(y[test]).mean()
    print(f"{name:8}  held-out NLL {nll[name]:.3f}  CMAE {sv.cmae(dist.mean, dist, y[test]):.3f}")
