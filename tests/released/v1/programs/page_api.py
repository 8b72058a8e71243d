import torch
from torch import nn

import spatialvar_cuda as sv

model = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 4))
x, y = torch.randn(256, 3), torch.randn(256, 4)

layer = sv.SpatialVariance(model, in_features=3, out_features=4).initialize(x, y)
optimizer = torch.optim.AdamW(layer.parameters(), 1e-3)
for rows in torch.arange(256).split(32):
    optimizer.zero_grad()
    loss = -layer(x[rows]).log_prob(y[rows]).mean()
    loss.backward()
    optimizer.step()

cache = layer.precompute(x)
dist = layer(cache[:32])

propagate = sv.SpatialVariance(model, 3, 4, head=sv.PropagationHead())
spread = propagate(x, input_covariance=torch.tensor([0.01, 0.04, 0.01])).stddev

class SlopeHead(nn.Module):
    order = 1

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1 + 4)

    def forward(self, point):
        scales = self.linear(point).exp()
        return scales[:, 0], None, scales[:, 1:].diag_embed()


dist = sv.SpatialVariance(model, 3, 4, head=SlopeHead())(x)

dist = layer(x)
readings = y.clone()
readings[:, 2:] = torch.nan
filled = dist.condition(readings)  # targets 2 and 3, given 0 and 1
millimetres = filled.marginal([2, 3]).affine(scale=1000.0)

nll, error = sv.gaussian_nll(dist.mean, dist, y), sv.cmae(dist.mean, dist, y)

jacobian_gram, hessian_gram = sv.curvature(model, x)
around_hidden_layer = sv.curvature(model, x, at="0")

print(sv.explain(model, x))

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


sv.register_rule(Cube, lambda t: t**3)
terms = sv.curvature(lambda t: Cube.apply(model(t)), x, strategy="jets")
