import torch

import spatialvar_cuda as sv


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.sigmoid()


sv.register_rule(Swish, lambda x: x * x.sigmoid())
print(sv.explain(lambda x: Swish.apply(x), torch.randn(8, 3)))
