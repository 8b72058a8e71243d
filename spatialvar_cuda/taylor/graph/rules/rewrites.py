"""Torch functions whose derivatives autograd gets wrong, written in ops where it does not.

The engine calls these in their place, on the fast path and on the slow one. Each takes the
function's arguments, and may return ``NotImplemented`` to let the function itself run.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._common.torch_private import dispatch_modes, in_transform
from .derivatives import SERIES_REACH, polynomial, series_terms, sinc_series
from .limits import is_stationary, root

Rewrite = Callable[..., Any]
REWRITES: dict[Callable[..., Any], Rewrite] = {}


def _rewrites(*names: str, recorded: bool = True) -> Callable[[Rewrite], Rewrite]:
    """Register a formula for each spelling of ``names``: function, method and in place.

    Without ``recorded`` it serves only the slow path: the op's rule or decomposition is right.
    """

    def register(formula: Rewrite) -> Rewrite:
        def rewrite(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
            # A leaf is a weight. Under ``torch.func`` no value can be read.
            operands = filter(_is_followed, (*args, *kwargs.values()))
            followed = not in_transform() and any(each.grad_fn for each in operands)
            if out is not None or not followed or (not recorded and _is_recorded()):
                return NotImplemented
            # Torch has other names for some arguments.
            first = [kwargs.pop(key) for key in ("input", "self", "x", "A") if key in kwargs]
            named = {_SYNONYMS.get(key, key): value for key, value in kwargs.items()}
            return formula(*first, *args, **named)

        def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = rewrite(x, *args, **kwargs)  # The copy would spoil what this one saves.
            if result is NotImplemented:
                return result
            return x.copy_(rewrite(x.clone(), *args, **kwargs))

        for name in names:
            for owner in (torch, Tensor, torch.special, torch.linalg, F):
                for spelling, function in ((name, rewrite), (f"{name}_", in_place)):
                    if hasattr(owner, spelling):
                        REWRITES[getattr(owner, spelling)] = function
        return formula

    return register


_CDIST_ROWS = 25  # Past this, torch takes a matrix product, which is right away from 0.
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "ord": "p"}


def _is_recorded() -> bool:
    return any(getattr(mode, "is_recorder", False) for mode in dispatch_modes())


def _is_followed(value: Any) -> bool:
    plain = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return plain and value.requires_grad and torch.is_grad_enabled()


# Removable singularities, and formulas that cancel or overflow


def _piecewise(x: Tensor, inside: Tensor, near: Rewrite, far: Rewrite, safe: float) -> Tensor:
    """``near(x)`` where ``inside``, else ``far(x)``. Each gets ``safe`` where it is not used."""
    return torch.where(inside, near(x.masked_fill(~inside, safe)), far(x.masked_fill(inside, safe)))


@_rewrites("sinc", recorded=False)
def _sinc(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    z, series = math.pi * x, sinc_series(x)
    small = z.detach().abs() < SERIES_REACH
    return _piecewise(z, small, lambda z: polynomial(z * z, series), lambda z: z.sin() / z, 1)


def _bessel_series(x: Tensor) -> Tensor:
    series = [0.25**k / (2 * math.factorial(k) * math.factorial(k + 1)) for k in series_terms(x)]
    return x * polynomial(x * x, series)


@_rewrites("i1")
def _i1(x: Tensor) -> Tensor:
    return _piecewise(x, x.detach().abs() < SERIES_REACH, _bessel_series, torch.special.i1, 1)


@_rewrites("i1e")
def _i1e(x: Tensor) -> Tensor:
    def near(x: Tensor) -> Tensor:
        return _bessel_series(x) * (-x.abs()).exp()

    return _piecewise(x, x.detach().abs() < SERIES_REACH, near, torch.special.i1e, 1)


def _tail_series(x: Tensor) -> Tensor:
    """``√π·x·erfcx(x)`` for ``x`` beyond ``_tail_start``, by its asymptotic series."""
    series = [math.prod(0.5 - j for j in range(1, k + 1)) for k in range(12)]
    return polynomial(x.reciprocal().square(), series)


def _tail_start(x: Tensor) -> float:
    """Where that series becomes more exact than autograd's formula."""
    return 8 if x.dtype is torch.float64 else 4


@_rewrites("erfcx")
def _erfcx(x: Tensor) -> Tensor:
    def tail(x: Tensor) -> Tensor:
        return _tail_series(x) / (math.sqrt(math.pi) * x)

    return _piecewise(x, x > _tail_start(x), tail, torch.special.erfcx, 1)


@_rewrites("log_ndtr")
def _log_ndtr(x: Tensor) -> Tensor:
    def tail(x: Tensor) -> Tensor:
        z = -math.sqrt(0.5) * x
        return _tail_series(z).log() - (2 * math.sqrt(math.pi) * z).log() - z * z

    return _piecewise(x, x < -math.sqrt(2) * _tail_start(x), tail, torch.special.log_ndtr, -2)


@_rewrites("logaddexp")
def log_add_exp(a: Tensor, other: Tensor) -> Any:
    if a.is_complex() or other.is_complex():
        return NotImplemented
    larger, smaller = torch.where(a > other, a, other), torch.where(a > other, other, a)
    gap = (smaller - larger).masked_fill(larger.isinf(), -math.inf)
    return larger + F.softplus(gap)


@_rewrites("logaddexp2")
def _log_add_exp2(a: Tensor, other: Tensor) -> Tensor:
    return log_add_exp(a * math.log(2), other * math.log(2)) / math.log(2)


def _activation(name: str, formula: Rewrite) -> None:
    @_rewrites(name, recorded=False)
    def rewrite(x: Tensor, inplace: bool = False) -> Tensor:
        return x.copy_(formula(x.clone())) if inplace else formula(x)


_activation("mish", lambda x: x * F.softplus(x, threshold=40).tanh())
_activation("hardsigmoid", lambda x: F.hardtanh(x, -3, 3) / 6 + 0.5)


# Zero times infinity


@_rewrites("pow", "__pow__")
def _power(base: Any, exponent: Any) -> Any:
    moves = isinstance(exponent, Tensor) and exponent.grad_fn is not None
    if not moves and _is_recorded():  # The rule for a fixed exponent is right.
        return NotImplemented
    if not isinstance(exponent, Tensor):
        return _square_root(base) if exponent == 0.5 else NotImplemented
    dtype = torch.result_type(base, exponent)
    if dtype.is_complex or (not isinstance(base, Tensor) and base != 0):
        return NotImplemented
    base = base.to(dtype) if isinstance(base, Tensor) else torch.zeros_like(exponent)
    zero = base == 0
    if not moves:
        constant = (exponent == 0) & (zero | (not exponent.requires_grad))
        return (base.where(~constant, 1) ** exponent).to(dtype)
    base = base + (zero & (exponent == 0))
    held = zero & (exponent > 0)  # Any exponent nearby gives 0 too.
    return torch.where(held, base ** exponent.detach(), (base + held) ** exponent).to(dtype)


REWRITES[Tensor.__ipow__] = REWRITES[Tensor.pow_]
_rewrites("__rpow__")(lambda exponent, base: _power(base, exponent))


@_rewrites("float_power")
def _float_power(base: Any, exponent: Any) -> Any:
    operands = base, exponent
    if torch.result_type(*operands).is_complex:
        return NotImplemented
    return _power(*(x.double() if isinstance(x, Tensor) else x for x in operands))


def _times_log(function: Rewrite, pole: int, a: Any, other: Any) -> Any:
    """``function`` is 0 where ``a`` is, even at the logarithm's ``pole``."""
    if not isinstance(other, Tensor):
        return NotImplemented
    both = (other == pole) & (a == 0)
    result = function(a, other + both)
    if not _is_followed(a):
        return result
    return result - torch.special.entr(a.where(both, 1)).to(result.dtype)  # The pole in a stays.


_rewrites("xlogy")(partial(_times_log, torch.xlogy, 0))
_rewrites("xlog1py")(partial(_times_log, torch.special.xlog1py, -1))


# Products, whose gradients autograd finds by dividing


@_rewrites("det", recorded=False)
def determinant(matrix: Tensor) -> Any:
    if matrix.is_complex() or matrix.ndim < 2 or not 0 < matrix.shape[-1] == matrix.shape[-2]:
        return NotImplemented
    # The value stays torch's own, since that of a singular matrix is all rounding.
    change = _eliminate(matrix)
    return torch.linalg.det(matrix.detach()) + (change - change.detach())


def _eliminate(matrix: Tensor) -> Tensor:
    """The determinant by complete pivoting, down to three rows that need no division.

    A pivot is then 0 only if the rank is 4 short, where three derivatives are 0 as well.
    """
    negligible = torch.finfo(matrix.dtype).tiny ** (1 / 3)  # Its inverse cube would overflow.
    factors = []
    while (size := matrix.shape[-1]) > 3:
        place = matrix.detach().abs().flatten(-2).argmax(-1, keepdim=True)
        row, column, order = place // size, place % size, torch.arange(size, device=place.device)
        matrix = matrix.gather(-2, ((order + row) % size).unsqueeze(-1).expand_as(matrix))
        matrix = matrix.gather(-1, ((order + column) % size).unsqueeze(-2).expand_as(matrix))
        sign = 1 - 2 * ((size - 1) * (row + column) % 2)
        pivot = matrix[..., :1, :1]
        factors.append((pivot[..., 0] * sign)[..., 0])
        multipliers = matrix[..., 1:, :1] / (pivot + (pivot.detach().abs() < negligible))
        matrix = matrix[..., 1:, 1:] - multipliers * matrix[..., :1, 1:]
    top, *rest = matrix.unbind(-2)
    if size == 3:
        top = top * torch.linalg.cross(*rest)
    elif size == 2:
        top = (top[..., 0] * rest[0][..., 1] - top[..., 1] * rest[0][..., 0])[..., None]
    return math.prod(factors, start=top.sum(-1))  # type: ignore[call-overload]


def scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """The running results of ``combine``, in a logarithmic number of steps."""
    size, reach = x.shape[axis] if x.ndim else 1, 1
    while reach < size:
        done, rest = x.split([reach, size - reach], axis)
        rest = combine(rest, x.narrow(axis, 0, size - reach))
        x, reach = torch.cat([done, rest], axis), 2 * reach
    return x.clone()


@_rewrites("cumprod", recorded=False)
def _cumulative_product(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return scan(torch.mul, x.to(dtype or x.dtype), dim)


@_rewrites("logcumsumexp", recorded=False)
def _log_cumulative_sum(x: Tensor, dim: int) -> Any:
    return NotImplemented if x.is_complex() else scan(log_add_exp, x, dim)


@_rewrites("prod", recorded=False)
def product(
    x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    if not x.ndim or not x.numel():
        return NotImplemented
    x = x.to(dtype or x.dtype)
    x, axis = (x.flatten(), 0) if dim is None else (x, dim)
    while (size := x.shape[axis]) > 1:
        left, right, odd = x.split([size // 2, size // 2, size % 2], axis)
        x = torch.cat([left * right, odd], axis)
    return x.sum(axis, keepdim)


# Roots of sums of squares. A recording has its own rules for these.


def _squared(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


@_rewrites("abs", "absolute", "__abs__", recorded=False)
def _absolute(x: Tensor) -> Any:
    if x.is_cpu and x.all():
        return NotImplemented
    zero = x == 0  # Elsewhere the square could overflow.
    return torch.where(zero, root(_squared(x.where(zero, 0)), "abs"), (x + zero).abs())


@_rewrites("copysign")
def _copysign(x: Tensor, other: Any) -> Any:
    if not _is_followed(x):
        return NotImplemented
    sign = x.new_ones(()).copysign(other.detach() if isinstance(other, Tensor) else other)
    return (_size(x) * sign).to(torch.result_type(x, other))


def _size(x: Tensor) -> Tensor:
    size = REWRITES[torch.abs](x)
    return x.abs() if size is NotImplemented else size


@_rewrites("hypot", recorded=False)
def _hypot(a: Tensor, other: Tensor) -> Tensor:
    zero = (a == 0) & (other == 0)
    square = a.where(zero, 0).square() + other.where(zero, 0).square()
    return torch.where(zero, root(square, "hypot"), torch.hypot(a + zero, other))


@_rewrites("sqrt", recorded=False)
def _square_root(x: Tensor) -> Any:
    # Off the CPU this cannot look, and autograd's NaN at 0 stays.
    if x.is_complex() or not x.is_cpu or x.all():
        return NotImplemented
    return root(x, "sqrt") if is_stationary(x, x == 0) else NotImplemented


@_rewrites("vector_norm", recorded=False)
def _vector_norm(
    x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    x = x.to(dtype or x.dtype)
    if x.dtype is torch.float16:  # Its squares overflow.
        size = _vector_norm(x.float(), p, dim, keepdim)
        return size if size is NotImplemented else size.half()
    if p in (2, "fro", None):
        return root(_squared(x).sum(dim, keepdim), "norm")
    if isinstance(p, str) or not 1 <= p < math.inf:
        return NotImplemented
    return any_root(_size(x).pow(p).sum(dim, keepdim), p)


def any_root(x: Tensor, degree: float) -> Tensor:
    """Like autograd, this gives a norm no derivative at zero."""
    zero = x == 0
    return x if degree == 1 else (x + zero).pow(1 / degree).masked_fill(zero, 0)


@_rewrites("norm", recorded=False)
def _norm(x: Tensor, p: Any = None, dim: Any = None, *rest: Any, **named: Any) -> Any:
    # On two axes, torch.linalg.norm takes a number for a norm of matrices.
    axes = x.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    if axes == 2 and p not in (None, "fro"):
        return NotImplemented
    return _vector_norm(x, p, dim, *rest, **named)


REWRITES[torch.norm] = REWRITES[Tensor.norm] = REWRITES[torch.linalg.vector_norm]


@_rewrites("matrix_norm", recorded=False)
def _matrix_norm(x: Tensor, p: Any = "fro", dim: Any = (-2, -1), *rest: Any, **named: Any) -> Any:
    return _norm(x, p, dim, *rest, **named)


@_rewrites("dist", recorded=False)
def _distance(a: Tensor, other: Tensor, p: float = 2) -> Any:
    return _vector_norm(a - other, p)


@_rewrites("cdist", recorded=False)
def _distances(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Any:
    by_product = p == 2 and compute_mode != "donot_use_mm_for_euclid_dist"
    if by_product and max(x1.shape[-2], x2.shape[-2]) > _CDIST_ROWS:
        with torch.no_grad():
            rounding = torch.finfo(x1.dtype).eps ** 0.25 * x1.norm(dim=-1, keepdim=True)
            if (torch.cdist(x1, x2) > rounding).all():
                return NotImplemented
    return _vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@_rewrites("pairwise_distance", recorded=False)
def _pairwise(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    return _vector_norm(x1 - x2 + eps, p, -1, keepdim)


@_rewrites("normalize", recorded=False)
def _normalize(x: Tensor, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Any:
    size = _vector_norm(x, p, dim, True)
    return size if size is NotImplemented else x / size.clamp_min(eps)


@_rewrites("cosine_similarity", recorded=False)
def _cosine(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = torch.result_type(x1, x2)
    a, b = (_normalize(x.to(dtype), 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


@_rewrites("std", recorded=False)
def _deviation(*args: Any, **named: Any) -> Tensor:
    return _deviation_and_mean(*args, **named)[0]


@_rewrites("std_mean", recorded=False)
def _deviation_and_mean(x: Tensor, *args: Any, **named: Any) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, *args, **named)
    return root(variance, "std").to(x.real.dtype), mean.to(x.dtype)
