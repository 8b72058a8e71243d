"""Hands tensors to the native Gaussian kernels, whose contract is ``_gaussian_twin``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import SUFFIX, launch, pointer

# The order is that of `Op` in csrc/gaussian.h.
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
_CODES = {op: code for code, op in enumerate(OPS)}
# Float64 numbers of scratch memory per sample: 48 KB of shared memory, which every GPU has, and
# on CPU about what keeps a tile in the second-level cache.
_CUDA_SCRATCH, _CPU_SCRATCH = 6144, 52000

#: ``(mean, target, *parts)``
Inputs = Sequence[Any]


def beyond_limits(mean: Tensor, factor: Tensor | None) -> str | None:
    """Why these sizes are too large for the kernels, if they are."""
    n = mean.shape[1]
    r = 0 if factor is None else factor.shape[2]
    if n * (n + max(n, r) + 11) <= (_CPU_SCRATCH if mean.is_cpu else _CUDA_SCRATCH):
        return None
    return f"n = {n} with a factor of {r} columns does not fit the kernel's scratch memory"


def empty_results(op: str, mean: Tensor, group_size: int) -> list[Tensor]:
    batch, n = mean.shape
    if op == "log_prob" or op == "mahalanobis" or op == "cmae_rows":
        return [mean.new_empty(batch)]
    if op == "cmae_mean" or op == "cmae_sum":
        return [mean.new_empty(())]
    if op == "conditional_errors":
        return [mean.new_empty((batch, n // group_size))]
    matrix = mean.new_empty((batch, n, n), dtype=torch.float64)
    return [mean.new_empty((batch, n)), matrix] if op == "condition" else [matrix]


def empty_gradients(inputs: Inputs, wanted: Sequence[bool]) -> list[Tensor]:
    return [
        torch.empty_like(value, memory_format=torch.contiguous_format)
        for value, want in zip(inputs, wanted, strict=True)
        if want
    ]


def forward(op: str, inputs: Inputs, whole: bool, group_size: int) -> tuple[list[Tensor], bool]:
    """The op's results, and whether a sample failed. On a GPU that is not known, and False."""
    mean = inputs[0]
    device = mean.device
    if group_size < 1 or mean.shape[1] % group_size:
        raise ValueError(f"group_size must divide n = {mean.shape[1]}, got {group_size}.")
    copies: list[Tensor] = []
    problem = _problem(inputs, whole, device, copies)
    results = empty_results(op, mean, group_size)
    second = mean.new_empty(mean.shape[0]) if op in ("cmae_mean", "cmae_sum") else results[-1]
    outputs = results[0].data_ptr(), second.data_ptr()
    failed = launch("gaussian_forward", device, *problem, _CODES[op], group_size, *outputs)
    return results, failed != 0


def backward(upstream: Tensor, inputs: Inputs, whole: bool, wanted: Sequence[bool]) -> list[Tensor]:
    """The ``wanted`` gradients of ``log_prob``."""
    device = inputs[0].device
    copies: list[Tensor] = []
    words = _problem(inputs, whole, device, copies)
    words += _describe("upstream", upstream, (words[0],), 1, device, copies)
    grads = empty_gradients(inputs, wanted)
    each = iter(grads)
    words += [next(each).data_ptr() if want else 0 for want in wanted]
    launch("gaussian_backward", device, *words)
    return grads


def _problem(inputs: Inputs, whole: bool, device: torch.device, copies: list[Tensor]) -> list[int]:
    """The arguments that both kernels start with. The caller keeps ``copies`` alive."""
    mean, target, covariance, k1, jacobian_gram, k2, hessian_gram, factor = inputs
    batch, n = vector = mean.shape
    matrix = (batch, n, n)
    r = 0 if factor is None else factor.shape[2]
    words = [batch, n, r, whole]
    words += _describe("mean", mean, vector, n, device, copies)
    words += _describe("target", target, vector, n, device, copies)
    if covariance is None:
        words += (0, 0)
    else:
        words += _describe("covariance", covariance, matrix, n * n, device, copies)
    for k, gram in ((k1, jacobian_gram), (k2, hessian_gram)):
        if k is None and gram is None:
            words += (0, 0, 0, 0)
        else:
            words += _describe("k1 or k2", k, (batch,), 1, device, copies)
            words += _describe("a Gram matrix", gram, matrix, n * n, device, copies)
    if factor is None:
        words += (0, 0)
    else:
        words += _describe("factor", factor, (batch, n, r), n * r, device, copies)
    return words


def _describe(
    name: str,
    tensor: Tensor,
    shape: Sequence[int],
    size: int,
    device: torch.device,
    copies: list[Tensor],
) -> tuple[int, int]:
    """The address and layout of a tensor whose samples hold ``size`` numbers each."""
    dtype = tensor.dtype
    if dtype not in SUFFIX:
        raise TypeError(f"{name} must be float32 or float64, got {dtype}.")
    stride = size
    if not tensor.is_contiguous():
        if tensor.ndim == 1 or tensor[0].is_contiguous():
            stride = tensor.stride(0)
        else:
            tensor = tensor.contiguous()
            copies.append(tensor)
    return pointer(name, tensor, shape, dtype, device, True), 2 * stride + (dtype is torch.float64)
