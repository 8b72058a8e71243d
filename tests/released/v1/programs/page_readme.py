import torch
from torch import nn

import spatialvar_cuda as sv

model = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 4))  # yours, unchanged
x, y = torch.randn(256, 3), torch.randn(256, 4)

layer = sv.SpatialVariance(model, in_features=3, out_features=4).initialize(x, y)
dist = layer(x)  # a torch distribution, with mean (256, 4) and covariance_matrix (256, 4, 4)
loss = -dist.log_prob(y).mean()  # a NaN in y is an unobserved target
loss.backward()
