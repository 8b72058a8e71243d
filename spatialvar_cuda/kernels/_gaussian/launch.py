"""Hands tensors to the native Gaussian kernels. ``forward`` and ``backward`` are as in ``twin``."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._backend import choose_backend
from .._native import launch, pointer
from .twin import Parts

# The order is that of `Op` in csrc/gaussian/gaussian.h.
OPS = (
    "log_prob",
    "mahalanobis",
    "cholesky",
    "assemble",
    "condition",
    "conditional_errors",
    "cmae_rows",
    "cmae_sum",
    "cmae_mean",
)
_TOTALS = ("cmae_sum", "cmae_mean")
# Float64 numbers of scratch memory per sample: 48 KB of shared memory, which every GPU has, and
# on CPU a few MB for each thread's tile of samples.
_CUDA_SCRATCH, _CPU_SCRATCH = 6144, 52000


def is_chosen(backend: str, mean: Tensor, parts: Parts) -> bool:
    """Whether these kernels are the ones to run."""
    n, r = mean.shape[1], _factor_columns(parts)
    beyond = None
    if n * (n + max(n, r) + 11) > (_CPU_SCRATCH if mean.is_cpu else _CUDA_SCRATCH):
        beyond = f"n = {n} with a factor of {r} columns does not fit the kernel's scratch memory"
    choice = choose_backend("gaussian", backend, mean.device, mean.dtype, beyond_native=beyond)
    return choice.name == "native"


def forward(
    op: str, mean: Tensor, target: Tensor, parts: Parts, whole: bool, group_size: int
) -> list[Tensor]:
    batch, n = mean.shape
    if group_size < 1 or n % group_size:
        raise ValueError(f"group_size must divide n = {n}, got {group_size}.")
    arguments = _Arguments(mean, target, parts, whole)
    results = empty_results(op, mean, group_size)
    # A total needs room for the value of each row, and `condition` has a second result.
    second = mean.new_empty(batch) if op in _TOTALS else results[-1]
    arguments.run(
        "gaussian_forward", OPS.index(op), group_size, results[0].data_ptr(), second.data_ptr()
    )
    return results


def backward(
    upstream: Tensor,
    mean: Tensor,
    target: Tensor,
    parts: Parts,
    whole: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    arguments = _Arguments(mean, target, parts, whole)
    arguments.add("upstream", upstream, (mean.shape[0],))
    grads = empty_gradients((mean, target, *parts), wanted)
    addresses = (grad.data_ptr() for grad in grads)
    arguments.run("gaussian_backward", *[next(addresses) if want else 0 for want in wanted])
    return grads


def empty_results(op: str, mean: Tensor, group_size: int) -> list[Tensor]:
    batch, n = mean.shape
    if op in _TOTALS:
        return [mean.new_empty(())]
    if op in ("log_prob", "mahalanobis", "cmae_rows"):
        return [mean.new_empty(batch)]
    if op == "conditional_errors":
        return [mean.new_empty(batch, n // group_size)]
    matrix = mean.new_empty(batch, n, n, dtype=torch.float64)
    return [mean.new_empty(batch, n), matrix] if op == "condition" else [matrix]


def empty_gradients(inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor]:
    layout = torch.contiguous_format
    return [torch.empty_like(each, memory_format=layout) for each in compress(inputs, wanted)]


def _factor_columns(parts: Parts) -> int:
    return 0 if parts.factor is None else parts.factor.shape[2]


class _Arguments:
    """A kernel's arguments, checked. They start with those of ``SV_GAUSSIAN_PARAMETERS``."""

    def __init__(self, mean: Tensor, target: Tensor, parts: Parts, whole: bool) -> None:
        (batch, n), r = mean.shape, _factor_columns(parts)
        self.device = mean.device
        self.values = [batch, n, r, whole]
        self.copies: list[Tensor] = []  # kept alive until the kernel has been launched
        self.add("mean", mean, (batch, n))
        self.add("target", target, (batch, n))
        self.add("covariance", parts.covariance, (batch, n, n))
        self.add("k1", parts.k1, (batch,))
        self.add("jacobian_gram", parts.jacobian_gram, (batch, n, n))
        self.add("k2", parts.k2, (batch,))
        self.add("hessian_gram", parts.hessian_gram, (batch, n, n))
        self.add("factor", parts.factor, (batch, n, r))

    def add(self, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
        """Append its address, its stride between samples and whether it is float64."""
        if tensor is None:
            self.values += 0, 0, False
            return
        if not (tensor.is_contiguous() or tensor[0].is_contiguous()):
            tensor = tensor.contiguous()
            self.copies.append(tensor)
        wide = tensor.dtype is torch.float64
        dtype = torch.float64 if wide else torch.float32
        address = pointer(name, tensor, shape, dtype, self.device, strided=True)
        self.values += address, tensor.stride(0), wide

    def run(self, kernel: str, *rest: int) -> None:
        launch(kernel, self.device, *self.values, *rest)
