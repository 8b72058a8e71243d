from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import gram
from ._options import Options
from ._problem import Problem
from ._sandbox import sandbox
from ._seed import Seed
from ._terms import Terms


class Curvature(NamedTuple):
    jacobian_gram: Tensor
    hessian_gram: Tensor


def taylor_terms(
    model: Any,
    x: Tensor,
    context: tuple[Any, ...],
    options: Options,
    input_covariance: Tensor | None = None,
    trace: bool = False,
) -> Terms:
    problem = Problem.of(model, x, context, options.at)
    keep = options.differentiable and torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(x.device.type, enabled=False),
        sandbox(problem.model),
    ):
        point, mean = problem.run(
            lambda p: p if keep and p.requires_grad else p.detach().requires_grad_()
        )
        B, m, n = len(x), point.shape[1:].numel(), mean.shape[1:].numel()
        seed = Seed.of(input_covariance, m, x, point.dtype)

        def rows(values: Tensor, graph: bool) -> Tensor:
            k = values.shape[1]
            if not values.requires_grad:
                return values.new_zeros(B, k, m)
            basis = torch.eye(k, dtype=values.dtype)[:, None].expand(k, B, k)
            (out,) = torch.autograd.grad(
                values,
                point,
                basis,
                create_graph=graph,
                retain_graph=True,
                is_grads_batched=True,
                allow_unused=True,
            )
            return (
                values.new_zeros(B, k, m)
                if out is None
                else seed.apply(out.reshape(k, B, m).transpose(0, 1))
            )

        jacobian = rows(mean.reshape(B, n), True)
        first = gram(jacobian if keep else jacobian.detach())
        if options.order == 1:
            return Terms.flat(first, trace)
        hessian = rows(jacobian.flatten(1), keep).reshape(B, n, m, m)
        return Terms(
            first,
            gram(hessian.flatten(2)),
            hessian.diagonal(dim1=2, dim2=3).sum(2).double() if trace else None,
        )


def curvature(
    model: Any, x: Tensor, *context: Any, input_covariance: Tensor | None = None, **options: Any
) -> Curvature:
    return Curvature(*taylor_terms(model, x, context, Options(**options), input_covariance)[:2])


def explain(
    model: Any, x: Tensor, *context: Any, input_covariance: Tensor | None = None, **options: Any
) -> str:
    return "strategy: autodiff"
