"""Ops written in terms of ops that have rules. They run once, while a model is recorded.

Each takes the op and then its arguments in order. It returns the op's leading outputs, or
``NotImplemented``. A detached tensor is held fixed.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._common.torch_private import schema
from .rewrites import any_root, determinant, log_add_exp, product, scan

Decomposition = Callable[..., Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}
Axes = list[int] | None
# A GPU's recurrent steps. vmap has no rule for them, so they are written out also when held fixed.
FUSED_CELLS = frozenset({"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"})


def _decomposes(*names: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _all_if_none(axes: Axes, x: Tensor) -> list[int]:
    return list(axes or range(x.ndim))


@_decomposes("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _split(op: Any, x: Tensor, sizes: int | list[int], axis: int) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - at) for at in range(0, x.shape[axis], sizes)]
    ends = accumulate(sizes)
    return [x.narrow(axis, end - size, size) for size, end in zip(sizes, ends, strict=True)]


@_decomposes("unbind")
def _unbind(op: Any, x: Tensor, axis: int) -> list[Tensor]:
    return [x.select(axis, index) for index in range(x.shape[axis])]


@_decomposes("stack")
def _stack(op: Any, parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat([part.unsqueeze(axis) for part in parts], axis)


@_decomposes("div")
def _divide(op: Any, a: Tensor, b: Tensor, rounding: str | None = None) -> Tensor:
    return (
        b.reciprocal() * a
        if rounding is None
        else op(a.detach(), b.detach(), rounding_mode=rounding)
    )


@_decomposes("masked_fill")
def _masked_fill(op: Any, x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value, x)


@_decomposes("addmm", "baddbmm", "addmv")
def _add_product(op: Any, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return torch.add(product, c, alpha=beta) if beta else product


@_decomposes("mv", "dot", "vdot")
def _times_vector(op: Any, a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a.reshape(-1, len(b)), b[:, None]).reshape(a.shape[:-1])


@_decomposes("_trilinear")
def _trilinear(op: Any, *args: Any) -> Tensor:
    operands = list(args[:3])
    for index, axes in enumerate(args[3:6]):
        for axis in sorted(axes):
            operands[index] = operands[index].unsqueeze(axis)
    axes = list(range(operands[0].ndim))
    kept = [axis for axis in axes if axis not in args[6]]
    return torch.einsum(operands[0], axes, operands[1], axes, operands[2], axes, kept)


@_decomposes("linalg_cross")
def _cross(op: Any, a: Tensor, b: Tensor, axis: int) -> Tensor:
    return a.roll(-1, axis) * b.roll(1, axis) - a.roll(1, axis) * b.roll(-1, axis)


@_decomposes("_linalg_det")
def _determinant(op: Any, x: Tensor) -> Tensor:
    return determinant(x)


@_decomposes("trace")
def _trace(op: Any, x: Tensor) -> Tensor:
    return x.diagonal().sum()


@_decomposes("take")
def _take(op: Any, x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index]


@_decomposes("glu")
def _glu(op: Any, x: Tensor, axis: int) -> Tensor:
    value, gate = x.chunk(2, axis)
    return value * gate.sigmoid()


@_decomposes("log_sigmoid_forward")
def _log_sigmoid(op: Any, x: Tensor) -> Tensor:
    return -F.softplus(-x, threshold=40)


@_decomposes("_prelu_kernel")
def _prelu(op: Any, x: Tensor, slope: Tensor) -> Tensor:
    positive = x.relu()
    return positive + (x - positive) * slope


@_decomposes("rrelu_with_noise")
def _rrelu(op: Any, x: Tensor, noise: Tensor, low: float, high: float, *_: Any) -> Tensor:
    return F.leaky_relu(x, (low + high) / 2)


def _finite_peak(x: Tensor, axes: Axes) -> Tensor:
    return x.detach().amax(_all_if_none(axes, x), True).nan_to_num(0, 0, 0)


@_decomposes("_softmax")
def _softmax(op: Any, x: Tensor, axis: int, *_: Any) -> Tensor:
    weights = (x - x.detach().amax(axis, True)).exp()
    return weights * weights.sum(axis, True).reciprocal()


@_decomposes("_safe_softmax")
def _safe_softmax(op: Any, x: Tensor, axis: int, *_: Any) -> Tensor:
    weights = (x - _finite_peak(x, [axis])).exp()
    mass = weights.sum(axis, True)
    return weights * (mass + (mass == 0)).reciprocal()  # a row that is all masked gives zeros


@_decomposes("_log_softmax")
def _log_softmax(op: Any, x: Tensor, axis: int, *_: Any) -> Tensor:
    shifted = x - x.detach().amax(axis, True)
    return shifted - shifted.exp().sum(axis, True).log()


@_decomposes("logsumexp")
def _logsumexp(op: Any, x: Tensor, axes: Axes, keep: bool) -> Tensor:
    peak = _finite_peak(x, axes)
    return (x - peak).exp().sum(axes, True).log() + peak


def _rescale(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return x * ((x * x).mean(axes, True) + eps).rsqrt()


def _standardise(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return _rescale(x - x.mean(axes, True), axes, eps)


def _scale_and_shift(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, rank: int = 0
) -> Tensor:
    """``rank`` axes follow those that ``weight`` and ``bias`` span."""
    if weight is not None:
        x = x * weight[(..., *[None] * rank)]
    return x if bias is None else x + bias[(..., *[None] * rank)]


@_decomposes("native_layer_norm")
def _layer_norm(op: Any, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _scale_and_shift(_standardise(x, [*range(-len(shape), 0)], eps), weight, bias)


@_decomposes("_fused_rms_norm")
def _rms_norm(op: Any, x: Tensor, shape: list[int], weight: Any, eps: float | None) -> Tensor:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _scale_and_shift(_rescale(x, [*range(-len(shape), 0)], eps), weight, None)


@_decomposes("native_group_norm")
def _group_norm(op: Any, x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Tensor:
    rows, _, _, groups, eps = sizes
    normal = _standardise(x.reshape(rows, groups, -1), [2], eps).reshape(x.shape)
    return _scale_and_shift(normal, weight, bias, x.ndim - 2)


@_decomposes("native_batch_norm")
def _instance_norm(op: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    _, _, own_statistics, _, eps = rest
    if not own_statistics:
        return NotImplemented
    return _scale_and_shift(_standardise(x, [0, *range(2, x.ndim)], eps), weight, bias, x.ndim - 2)


@_decomposes("var", "std", "var_mean", "std_mean")
def _variance(op: Any, x: Tensor, axes: Axes, correction: float | None, keep: bool) -> Any:
    mean = x.mean(axes, True)
    centred, count = x - mean, x.numel() // mean.numel()
    freedom = count - (1 if correction is None else correction)
    if op.__name__.startswith("std"):
        return torch.linalg.vector_norm(centred, 2, axes) / math.sqrt(max(freedom, 0)), mean
    return (centred * centred).sum(axes, True) / freedom, mean


@_decomposes("linalg_vector_norm", "norm")
def _norm(op: Any, x: Tensor, degree: float | None = None, axes: Axes = None, *_: Any) -> Tensor:
    degree, axes = (
        2 if degree is None else degree,
        _all_if_none(axes if isinstance(axes, list) else None, x),
    )
    if math.isinf(degree):
        return (torch.amax if degree > 0 else torch.amin)(x.abs(), _all_if_none(axes, x))
    if degree in (0, 1):
        return (x.abs() if degree else (x != 0).to(x.dtype)).sum(axes)
    if degree == 2:
        return torch.linalg.vector_norm(x, 2, axes)
    return any_root(x.abs().pow(degree).sum(axes), degree)


@_decomposes("dist")
def _distance(op: Any, a: Tensor, b: Tensor, degree: float) -> Tensor:
    return _norm(op, a - b, degree)


@_decomposes("_cdist_forward", "_euclidean_dist")
def _distances(op: Any, a: Tensor, b: Tensor, degree: float = 2, *_: Any) -> Tensor:
    return _norm(op, a.unsqueeze(-2) - b.unsqueeze(-3), degree, [-1])


@_decomposes("nansum")
def _nansum(op: Any, x: Tensor, axes: Axes, *_: Any) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(_all_if_none(axes, x))


@_decomposes("logcumsumexp")
def _logcumsumexp(op: Any, x: Tensor, axis: int) -> Tensor:
    return scan(log_add_exp, x, axis)


@_decomposes("aminmax")
def _extremes(op: Any, x: Tensor, axis: int | None, keep: bool) -> tuple[Tensor, Tensor]:
    axes = _all_if_none(None if axis is None else [axis], x)
    return x.amin(axes), x.amax(axes)


@_decomposes("scatter_reduce")
def _scatter_reduce(
    op: Any, x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    """Each result is the sum or the mean of the elements that count towards it."""
    if how == "prod":
        return NotImplemented
    for other, size in enumerate(index.shape):
        source = source.narrow(other, 0, size)
    counts, zeros = torch.ones_like(source), torch.zeros_like(x)
    own = (zeros.scatter_add(axis, index, counts) == 0) | include_self
    if how in ("amax", "amin"):
        best = op(x.detach(), axis, index, source.detach(), how, include_self=include_self)
        counts, own = (source == best.gather(axis, index)).to(x.dtype), own & (x == best)
    total = x.masked_fill(~own, 0).scatter_add(axis, index, source.masked_fill(counts == 0, 0))
    return total if how == "sum" else total / own.to(x.dtype).scatter_add(axis, index, counts)


@_decomposes("amax", "amin")
def _extreme(op: Any, x: Tensor, axes: Axes, keep: bool) -> Tensor:
    axes = _all_if_none(axes, x)
    ties = x == op(x.detach(), axes, True)
    return x.masked_fill(~ties, 0).sum(axes, True) / ties.sum(axes, True)


@_decomposes("max", "min", "median", "kthvalue", "sort", "topk", "cummax", "cummin")
def _select(op: Any, x: Tensor, *args: Any) -> Any:
    named = dict(zip((argument.name for argument in schema(op).arguments[1:]), args, strict=True))
    if "dim" not in named:
        extreme = {"max.default": torch.amax, "min.default": torch.amin}.get(op.__name__)
        return NotImplemented if extreme is None else extreme(x)
    index = op(x.detach(), **named)[1]
    return x.gather(named["dim"], index if index.ndim == x.ndim else index.unsqueeze(named["dim"]))


@_decomposes(
    "max_pool2d_with_indices",
    "max_pool3d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
)
def _max_pool(op: Any, x: Tensor, *args: Any) -> Tensor:
    axes = 2 if "2d" in op.__name__ else 3
    return x.flatten(-axes).gather(-1, op(x.detach(), *args)[1].flatten(-axes))


@_decomposes("cumprod")
def _cumprod(op: Any, x: Tensor, axis: int, *_: Any) -> Tensor:
    return scan(torch.mul, x, axis)


@_decomposes("prod")
def _prod(op: Any, x: Tensor, *args: Any) -> Tensor:
    return product(x, args[0] if len(args) > 1 else None)


def _lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    enter, keep, new, leave = gates.chunk(4, -1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@_decomposes("_thnn_fused_lstm_cell")
def _lstm_cell(
    op: Any, from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias: Any, other_bias: Any
) -> tuple[Tensor, Tensor]:
    gates = from_input + from_hidden
    return _lstm_step(gates if bias is None else gates + (bias + other_bias), cell)


@_decomposes("_thnn_fused_gru_cell")
def _gru_cell(
    op: Any, from_input: Tensor, from_hidden: Tensor, hidden: Tensor, bias: Any, other_bias: Any
) -> Tensor:
    if bias is not None:
        from_input, from_hidden = from_input + bias, from_hidden + other_bias
    given, recalled = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = ((given[gate] + recalled[gate]).sigmoid() for gate in range(2))
    new = (given[2] + reset * recalled[2]).tanh()
    return new + keep * (hidden - new)


@_decomposes("mkldnn_rnn_layer")
def _lstm(op: Any, x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer. The steps lie on axis 0."""
    from_input, from_hidden, bias, other_bias, hidden, cell, reverse = args[:7]
    has_biases = args[11]
    inputs = F.linear(x, from_input, bias + other_bias if has_biases else None).unbind()
    outputs = []
    for step in reversed(inputs) if reverse else inputs:
        hidden, cell = _lstm_step(step + F.linear(hidden, from_hidden), cell)
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if reverse else outputs), hidden, cell
