"""Seeded calls of each kernel, with random sizes, strides and alignment."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from spatialvar_cuda import kernels
from spatialvar_cuda.kernels._gaussian.checks import example
from spatialvar_cuda.kernels._gaussian.launch import OPS
from spatialvar_cuda.kernels._gaussian.op import evaluate
from spatialvar_cuda.kernels._gaussian.twin import Parts
from spatialvar_cuda.kernels._gram.op import CUDA_ROWS


class Call(NamedTuple):
    """``function(backend, *tensors)`` returns a list. The tensors are float32, or None."""

    function: Callable
    tensors: list
    seed: int

    def run(self, backend, dtype):
        layouts = random.Random(self.seed)
        tensors = [t if t is None else _laid_out(t, dtype, layouts) for t in self.tensors]
        return self.function(backend, *tensors)


def _laid_out(tensor, dtype, layouts):
    """A copy with its axes in any order in memory, which may start off a 16-byte boundary."""
    order = list(range(tensor.dim()))
    if layouts.random() < 0.3:
        layouts.shuffle(order)
    offset = layouts.choice([0, 0, 1])
    storage = torch.empty(offset + tensor.numel(), dtype=dtype)[offset:]
    stored = storage.view([tensor.shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


class _Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._generator = torch.Generator().manual_seed(seed)

    def size(self, most):
        """From 1 to ``most``, with small sizes as likely as large ones."""
        return round(most ** self.random())

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def optional(self, *shape):
        return self.choice([None, self.normal(*shape), self.normal(*shape)])


def gram(seed):
    dice = _Dice(seed)
    batch, n, m = dice.size(6), dice.size(CUDA_ROWS), dice.size(12)
    shapes = [(batch, n, m), (batch, n, m, m), (batch,), (batch,), (batch, n, n), (batch, n, n)]

    def function(backend, *tensors):
        *inputs, grad = tensors
        leaves = [tensor.requires_grad_() for tensor in inputs]
        out = kernels.spatial_covariance(*leaves, backend=backend)
        # With the result as part of the gradient, the sums for k1 and k2 do not cancel.
        return [out, *torch.autograd.grad(out, leaves, grad + out.detach())]

    return Call(function, [dice.normal(*shape) for shape in shapes], seed)


def contraction(seed):
    dice = _Dice(seed)
    batch, n, m, units = dice.size(4), dice.size(40), dice.size(20), dice.size(200)
    tensors = [dice.normal(n, batch, units), dice.optional(batch, units)]
    tensors += [dice.normal(m, batch, units), dice.optional(m, batch, units)]
    return Call(lambda backend, *t: [kernels.contraction(*t, backend=backend)], tensors, seed)


def jet(seed):
    dice = _Dice(seed)
    m, size = dice.size(12), dice.size(600) * dice.choice([1, 4])
    pairs = torch.triu_indices(m, m)
    tensors = [dice.normal(size), dice.optional(size), dice.normal(m, size)]
    tensors.append(dice.optional(pairs.shape[1], size))

    def function(backend, *tensors):
        return list(kernels.jet_activation(*tensors, pairs, backend=backend))

    return Call(function, tensors, seed)


def gaussian(seed):
    dice = _Dice(seed)
    batch, n = dice.size(40), dice.size(24)
    r = dice.choice([0, dice.size(n), 2 * n])
    mean, target, parts = example(batch, n, r, torch.device("cpu"), torch.float32)
    tensors = [None if t is None else t.float() for t in (mean, target, *parts)]

    def function(backend, mean, target, *terms):
        def run(op):
            return evaluate(op, mean, target, Parts(*terms), True, backend, None)

        # Where nothing is observed the result is NaN, and must be so on both sides.
        results = [each.nan_to_num(-math.pi) for op in OPS for each in run(op)]
        leaves = [tensor.requires_grad_() for tensor in (mean, *terms) if tensor is not None]
        return [*results, *torch.autograd.grad(run("log_prob")[0].sum(), leaves)]

    return Call(function, tensors, seed)


IN_CUDA = (gram, contraction, jet, gaussian)
IN_TRITON = (gram, contraction, jet)
