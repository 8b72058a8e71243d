"""Hands tensors to the native Gaussian kernels, whose contract is ``_gaussian_twin``."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._backend import choose_backend
from .._native import launch, pointer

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
_CODES = {op: code for code, op in enumerate(OPS)}
_TOTALS = ("cmae_sum", "cmae_mean")
_ABSENT = (0,) * 16
_FLOAT32, _FLOAT64, _CONTIGUOUS = torch.float32, torch.float64, torch.contiguous_format
# Float64 numbers of scratch memory per sample: 48 KB of shared memory, which every GPU has, and
# on CPU a few MB for each thread's tile of samples.
_CUDA_SCRATCH, _CPU_SCRATCH = 6144, 52000

#: ``(mean, target, *parts)``
Inputs = Sequence[Any]


def is_chosen(backend: str, inputs: Inputs) -> bool:
    """Whether these kernels are the ones to run."""
    mean, factor = inputs[0], inputs[7]
    n = mean.shape[1]
    r = 0 if factor is None else factor.shape[2]
    beyond = None
    if n * (n + (n if n > r else r) + 11) > (_CPU_SCRATCH if mean.is_cpu else _CUDA_SCRATCH):
        beyond = f"n = {n} with a factor of {r} columns does not fit the kernel's scratch memory"
    choice = choose_backend("gaussian", backend, mean.device, mean.dtype, beyond_native=beyond)
    return choice.name == "native"


def empty_results(op: str, mean: Tensor, group_size: int) -> list[Tensor]:
    # Naming `size` saves torch's argument parser a third of the call.
    if op in _TOTALS:
        return [mean.new_empty(size=())]
    batch, n = mean.shape
    if op in ("log_prob", "mahalanobis", "cmae_rows"):
        return [mean.new_empty(batch)]
    if op == "conditional_errors":
        return [mean.new_empty(batch, n // group_size)]
    matrix = mean.new_empty(size=(batch, n, n), dtype=torch.float64)
    return [mean.new_empty(batch, n), matrix] if op == "condition" else [matrix]


def empty_gradients(inputs: Inputs, wanted: Sequence[bool]) -> list[Tensor]:
    return [torch.empty_like(each, memory_format=_CONTIGUOUS) for each in compress(inputs, wanted)]


class Call:
    """Inputs as both kernels take them, checked once. The caller keeps the inputs alive."""

    __slots__ = ("device", "strided", "words")

    def __init__(self, inputs: Inputs, whole: bool) -> None:
        self.device = inputs[0].device
        self.strided: list[Tensor] = []
        self.words = _problem(inputs, whole, self.device, self.strided)

    def reads(self, tensors: Inputs) -> bool:
        """Whether the first few inputs lie where they did, which checkpointing can change."""
        addresses = self.words[4::2]
        return [*map(Tensor.data_ptr, compress(tensors, addresses))] == [*filter(None, addresses)]

    def forward(self, op: str, mean: Tensor, group_size: int) -> tuple[list[Tensor], int]:
        """The op's results, and whether a sample failed. On a GPU that is not known, and 0."""
        words = self.words
        if group_size < 1 or words[1] % group_size:
            raise ValueError(f"group_size must divide n = {words[1]}, got {group_size}.")
        results = empty_results(op, mean, group_size)
        second = 0
        if op == "condition":
            second = results[1].data_ptr()
        elif op in _TOTALS and not mean.is_cpu:
            room = mean.new_empty(words[0])
            second = room.data_ptr()
        rest = _CODES[op], group_size, results[0].data_ptr(), second
        return results, launch("gaussian_forward", self.device, *words, *rest)

    def backward(self, upstream: Tensor, inputs: Inputs, wanted: Sequence[bool]) -> list[Any]:
        """The gradients of ``log_prob`` for the first few inputs, None where not ``wanted``."""
        strided: list[Tensor] = []
        words = self.words
        weights = _describe("upstream", upstream, (words[0],), 1, self.device, strided)
        grads: list[Any] = [None] * len(inputs)
        addresses = [0] * 8
        for index in compress(range(8), wanted):
            grads[index] = grad = torch.empty_like(inputs[index], memory_format=_CONTIGUOUS)
            addresses[index] = grad.data_ptr()
        launch("gaussian_backward", self.device, *words, *weights, *addresses)
        return grads


def _problem(inputs: Inputs, whole: bool, device: torch.device, strided: list[Tensor]) -> list[int]:
    """The arguments that both kernels start with. The caller keeps ``strided`` alive.

    That list gets each input that is not contiguous, or the copy that is read in its place.
    """
    mean, target, covariance, k1, jacobian, k2, hessian, factor = inputs
    batch, n = vector = mean.shape
    matrix = (batch, n, n)
    words = [batch, n, 0, whole, *_ABSENT]
    words[4:6] = _describe("mean", mean, vector, n, device, strided)
    words[6:8] = _describe("target", target, vector, n, device, strided)
    if covariance is not None:
        words[8:10] = _describe("covariance", covariance, matrix, n * n, device, strided)
    if k1 is not None or jacobian is not None:
        words[10:12] = _describe("k1", k1, (batch,), 1, device, strided)
        words[12:14] = _describe("jacobian_gram", jacobian, matrix, n * n, device, strided)
    if k2 is not None or hessian is not None:
        words[14:16] = _describe("k2", k2, (batch,), 1, device, strided)
        words[16:18] = _describe("hessian_gram", hessian, matrix, n * n, device, strided)
    if factor is not None:
        r = words[2] = factor.shape[2]
        words[18:20] = _describe("factor", factor, (batch, n, r), n * r, device, strided)
    return words


def _describe(
    name: str,
    tensor: Tensor,
    shape: Sequence[int],
    stride: int,
    device: torch.device,
    strided: list[Tensor],
) -> tuple[int, int]:
    """The address and layout of a tensor. ``stride`` is the size of one sample."""
    if not tensor.is_contiguous():
        if tensor.ndim == 1 or tensor[0].is_contiguous():
            stride = tensor.stride(0)
        else:
            tensor = tensor.contiguous()
        strided.append(tensor)
    if tensor.dtype is _FLOAT64:
        return pointer(name, tensor, shape, _FLOAT64, device, True), 2 * stride + 1
    return pointer(name, tensor, shape, _FLOAT32, device, True), 2 * stride
