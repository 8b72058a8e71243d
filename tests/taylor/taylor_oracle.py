"""The definition of both terms, by nested reverse mode in float64, one sample at a time."""

import copy

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from spatialvar_cuda.taylor._options import Options
from spatialvar_cuda.taylor.capture.cache import memory_of
from spatialvar_cuda.taylor.capture.problem import Problem
from spatialvar_cuda.taylor.run.execute import execute
from spatialvar_cuda.taylor.run.planner import Job, candidates
from spatialvar_cuda.taylor.run.seed import Seed

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}


def derivatives(model, x, *context):
    """``J`` as (B, n, m) and ``H`` as (B, n, m, m)."""
    if isinstance(model, nn.Module):
        model = copy.deepcopy(model).double().eval()
    context = [c.double() if torch.is_tensor(c) and c.is_floating_point() else c for c in context]
    jacobians, hessians = [], []
    for row, sample in enumerate(x.detach().double()):
        fixed = [
            c[row : row + 1] if torch.is_tensor(c) and len(c) == len(x) else c for c in context
        ]

        def function(flat, fixed=fixed):
            output = model(flat.view(1, *x.shape[1:]).clone(), *fixed)
            return (output[0] if isinstance(output, tuple) else output).flatten()

        with sdpa_kernel(SDPBackend.MATH):
            slope = torch.func.jacrev(function)
            jacobians.append(slope(sample.flatten()))
            hessians.append(torch.func.jacrev(slope)(sample.flatten()))
    return torch.stack(jacobians).detach(), torch.stack(hessians).detach()


def grams(jacobian, hessian):
    return jacobian @ jacobian.mT, torch.einsum("bipq,bjqp->bij", hessian, hessian)


def oracle(model, x, *context):
    return grams(*derivatives(model, x, *context))


def finite_differences(function, x, step=1e-4):
    """Both terms of a float64 function from central differences of its values alone."""
    m = x[0].numel()
    basis = step * torch.eye(m, dtype=x.dtype).view(m, 1, *x.shape[1:])

    def slope(function):
        def differences(x):
            return torch.stack([function(x + e) - function(x - e) for e in basis], -1) / (2 * step)

        return differences

    with torch.no_grad():
        jacobian = slope(lambda x: function(x).flatten(1))
        return grams(jacobian(x), slope(jacobian)(x))


def assert_terms(got, want, tolerance=1e-10):
    """Each sample's error, relative to its own largest entry. NaN fails too."""
    for name, a, b in zip(("JJᵀ", "G"), got, want, strict=False):
        assert a.shape == b.shape and a.dtype is torch.float64
        scale = b.abs().amax((1, 2), keepdim=True)
        error = (a.detach() - b).abs()
        assert (error <= tolerance * scale + 1e-24).all(), f"{name}: {(error / scale).max():.1e}"


def every_plan(model, x, *context, covariance=None, trace=False, **options):
    """The terms by each plan that the planner weighs, and not only the one that it would pick."""
    settings = Options(**options)
    problem = Problem.of(model, x, context, settings.at)
    with torch.no_grad():
        program = memory_of(model).recording(problem, settings.limit_on(x.device)).program
        seed = Seed.of(covariance, program.point.size, x, program.dtype)
        job = Job(len(x), x.device, 1, seed.factor is None, False, False)
        plans = candidates(program, settings, job)
        return [execute(program, plan, problem.arguments, seed, settings, trace) for plan in plans]
