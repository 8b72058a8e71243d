"""Which rule serves which op.

A builder takes the op, its arguments by name with nodes in place of tensors, and its result on
one sample. It returns a node, or None if it cannot serve these arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._common.torch_private import OpOverload, schema
from ..nodes import Detach, Node, Template
from .derivatives import AFFINE, CURVED, PIECEWISE
from .layers import Convolution, Linear, Mapped
from .pointwise import BatchNorm, Norm, Pointwise
from .product import Product
from .shapes import Concatenate, Gather, Permute, Slice, Sum, expand, permute, reshape, with_rank
from .softmax import Softmax
from .squares import factors, without_root

Named = dict[str, Any]
Builder = Callable[[OpOverload, Named, Tensor], Node | None]
_BUILDERS: dict[str, Builder] = {}


def build(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    """The node for an op's first output, if there is a rule for it."""
    if op.namespace != "aten" or result.is_complex():
        return None
    name = op.overloadpacket.__name__
    if name in _BUILDERS:
        return _BUILDERS[name](op, named, result)
    if torch.Tag.pointwise in op.tags or name in AFFINE or name in CURVED or name in PIECEWISE:
        return _pointwise(op, named, result)
    return None


def _rule(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


@_rule("detach")
def _detach(op: OpOverload, named: Named, result: Tensor) -> Node:
    return Detach(named["self"])


@_rule("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "clone")
def _reshape(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    return None if schema(op).overload_name == "dtype" else reshape(named["self"], result.shape)


@_rule("_to_copy")
def _cast(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    # All live values share one floating-point type, the widest that the model uses.
    return named["self"] if named["self"].live and result.is_floating_point() else None


@_rule("t", "transpose", "permute")
def _permute(op: OpOverload, named: Named, result: Tensor) -> Node:
    order = named.get("dims", list(range(result.ndim)))
    if "dims" not in named and order:
        a, b = named.get("dim0", 0), named.get("dim1", -1)
        order[a], order[b] = order[b], order[a]
    return permute(named["self"], order)


@_rule("expand")
def _expand(op: OpOverload, named: Named, result: Tensor) -> Node:
    return expand(named["self"], result.shape)


@_rule("slice", "select")
def _slice(op: OpOverload, named: Named, result: Tensor) -> Node:
    source = named["self"]
    if source.size == result.numel():
        return reshape(source, result.shape)
    if "index" in named:
        span = slice(named["index"], named["index"] + 1 or None)
    else:
        span = slice(named["start"], named["end"], named["step"])
    return reshape(Slice(source, named["dim"], span), result.shape)


@_rule("cat")
def _concatenate(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    parts = [part for part in named["tensors"] if part.size]
    return Concatenate(parts, named["dim"], result.dtype) if parts else None


@_rule("sum", "mean")
def _sum(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    source = named["self"]
    if not source.live or not result.is_floating_point():
        return None
    rank = len(source.shape)
    axes = [axis % max(rank, 1) for axis in named.get("dim") or range(rank)]
    shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    scale = result.numel() / source.size if op.overloadpacket is torch.ops.aten.mean else 1
    # A sum of products needs one pair of tangents per sum, not per term.
    if result.numel() < source.size and (pair := factors(source)):
        source = Product(*pair, shape)
    return reshape(Sum(source, shape, scale), result.shape)


@_rule("linalg_vector_norm", "norm")
def _norm(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    source, aten = named["self"], torch.ops.aten
    if not source.live or named.get("ord", named.get("p")) not in (2, None):
        return None
    squares = Template(aten.pow.Tensor_Scalar, {"self": source, "exponent": 2})
    summed = {"self": without_root(Pointwise(squares, source)), "dim": named.get("dim")}
    total = _sum(aten.sum.dim_IntList, summed, result)
    return total and Norm(total)


@_rule("_softmax", "_safe_softmax")
def _softmax(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    source = named["self"]
    # One row is left to its decomposition, which the fused executor can run.
    if source.live and result.ndim and result.shape[named["dim"]] < source.size:
        return Softmax(op, source, named["dim"])
    return None


@_rule("gather")
def _gather(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    source, axis = named["self"], named["dim"]
    if not result.ndim or not source.shape:
        return reshape(source, result.shape) if source.size == result.numel() == 1 else None
    for other, size in enumerate(result.shape):
        if other != axis % result.ndim and size != source.shape[other]:
            source = Slice(source, other, slice(size))
    return Gather(source, axis, named["index"])


@_rule("mm", "bmm", "addmm")
def _matmul(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    left, right = named["mat1" if "mat1" in named else "self"], named["mat2"]
    if not result.is_floating_point() or (left.constant and right.constant):
        return None
    if result.ndim == 2 and right.constant:
        weight = right.source if isinstance(right, Permute) else permute(right, (1, 0))
        if "mat1" not in named:
            return Linear(left, weight)
        bias = named["self"]
        if bias.constant and bias.shape == right.shape[1:] and named["alpha"] == named["beta"] == 1:
            return Linear(left, weight, bias)
    if "mat1" in named:
        return None
    *batch, rows, columns = result.shape
    right = reshape(right, (*batch, 1, *right.shape[-2:]))
    node = Product(reshape(left, (*left.shape, 1)), right, (*batch, rows, 1, columns))
    return reshape(node, result.shape)


@_rule("convolution")
def _convolution(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    if named["weight"].constant and (named["bias"] is None or named["bias"].constant):
        return Convolution(named, result)
    return None


@_rule("native_batch_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    names = ("running_mean", "running_var", "weight", "bias")
    constants = {name: named[name] for name in names if named[name] is not None}
    if named.get("training") or not all(node.constant for node in constants.values()):
        return None
    return BatchNorm(named["input"], constants, named["eps"])


@_rule("log_sigmoid_forward", "_prelu_kernel", "frexp")
def _not_pointwise(op: OpOverload, named: Named, result: Tensor) -> None:
    return None


def _pointwise(op: OpOverload, named: Named, result: Tensor) -> Node | None:
    nodes = {name: value for name, value in named.items() if isinstance(value, Node)}
    name, live = op.overloadpacket.__name__, [node for node in nodes.values() if node.live]
    if all(node.constant for node in nodes.values()):
        return None
    if not result.is_floating_point():
        nodes = {key: Detach(node) if node.live else node for key, node in nodes.items()}
    elif name == "div" and "other" in nodes and nodes["other"].live:
        return None
    elif name == "mul" and len(live) == 2 and live[0].size != live[1].size:
        return Product(
            with_rank(live[0], result.ndim), with_rank(live[1], result.ndim), result.shape
        )
    if name == "masked_fill" and "value" in nodes:
        return None  # it takes a tensor with no axes, so it cannot have one per sample
    for key, node in nodes.items():
        whole = node.live or (name == "masked_fill" and key == "self")
        nodes[key] = expand(node, result.shape) if whole else with_rank(node, result.ndim)
    return without_root(Pointwise(Template(op, named | nodes), result))


def _linear_in(*operands: str, batched: bool = False) -> Builder:
    def builder(op: OpOverload, named: Named, result: Tensor) -> Node | None:
        template = Template(op, named)
        live = {
            name for name, node in zip(template.names, template.nodes, strict=True) if node.live
        }
        if named.get("reduce") or not live <= set(operands) or not (live or batched):
            return None
        return Mapped(template, operands, batched, result)

    return builder


_BATCHED = [
    *(f"{kind}_pool{axes}d" for kind in ("avg", "_adaptive_avg") for axes in (2, 3)),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
    *(
        f"{kind}{axes}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for axes in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col", "col2im"),
]
_MAPPED = [
    *("constant_pad_nd", "cumsum", "diag_embed", "diagonal", "diagonal_scatter", "embedding"),
    *("flip", "grid_sampler_2d", "grid_sampler_3d", "index", "index_add", "index_copy"),
    *("index_fill", "index_put", "index_select", "repeat", "roll", "scatter", "scatter_add"),
    *("select_scatter", "slice_scatter", "max_unpool2d", "max_unpool3d", "tril", "triu", "unfold"),
]
_BUILDERS |= dict.fromkeys(_BATCHED, _linear_in("self", batched=True))
_BUILDERS |= dict.fromkeys(
    _MAPPED, _linear_in("self", "input", "src", "source", "values", "weight")
)
