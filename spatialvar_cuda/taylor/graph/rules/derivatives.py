"""First and second derivatives of the common elementwise ops. Autograd supplies all others.

Each entry takes the op's output and then its arguments, and is finite wherever the derivative is.
At a kink it takes the side that autograd takes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..lanes import Coefficient

SERIES_REACH = 0.5  # Nearer to 0, a formula that divides by its argument loses too many digits.


def series_terms(x: Tensor) -> range:
    """Enough terms of an even series for its second derivative within ``SERIES_REACH``."""
    return range(8 if x.dtype is torch.float64 else 5)


def sinc_series(x: Tensor) -> list[float]:
    """The coefficients of ``sin(z) / z`` in powers of ``z²``."""
    return [(-1) ** k / math.factorial(2 * k + 1) for k in series_terms(x)]


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _step(condition: Tensor, like: Tensor) -> Tensor:
    return condition.to(like.dtype)


def _elu(y: Tensor, x: Tensor, alpha: float, scale: float = 1, rate: float = 1) -> Any:
    negative = _step(x <= 0, x)
    slope = (x.clamp(max=0) * rate).exp() * (negative * (alpha * scale * rate))
    return slope + (1 - negative) * scale, slope * rate * (x < 0)


def _tanh(y: Tensor, x: Tensor) -> Any:
    slope = 1 - y * y
    return slope, -2 * y * slope


def _sigmoid(y: Tensor, x: Tensor) -> Any:
    slope = y * (1 - y)
    return slope, slope * (1 - 2 * y)


def _silu(y: Tensor, x: Tensor) -> Any:
    gate = x.sigmoid()
    slope, bend = _sigmoid(gate, x)
    return gate + x * slope, 2 * slope + x * bend


def _gelu(y: Tensor, x: Tensor, approximate: str) -> Any:
    square = x * x
    if approximate == "none":
        density = (square * -0.5).exp() / math.sqrt(2 * math.pi)
        return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf() + x * density, density * (2 - square)
    linear, cubic = math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)
    gate = (x * (linear + cubic * square)).tanh()
    inner, slope = linear + 3 * cubic * square, 1 - gate * gate
    second = slope * inner * (1 - x * gate * inner) + slope * 3 * cubic * square
    return 0.5 * (1 + gate + x * slope * inner), second


def _softplus(y: Tensor, x: Tensor, beta: float, threshold: float) -> Any:
    z = x * beta
    gate = z.sigmoid()
    return gate.masked_fill(z > threshold, 1), beta * gate * (1 - gate) * (z < threshold)


def _mish(y: Tensor, x: Tensor) -> Any:
    gate, inner = torch.nn.functional.softplus(x, threshold=40).tanh(), x.sigmoid()
    slope = (1 - gate * gate) * inner
    return gate + x * slope, slope * (2 + x * (1 - inner - 2 * gate * inner))


def _sinc(y: Tensor, x: Tensor) -> Any:
    """Both derivatives follow from ``ratio``, the slope in ``z = πx`` over ``z``."""
    z = math.pi * x
    small = z.abs() < SERIES_REACH
    series = [2 * k * coefficient for k, coefficient in enumerate(sinc_series(x))][1:]
    near = polynomial(z.masked_fill(~small, 0).square(), series)
    ratio = torch.where(small, near, (z.cos() - y) / z.masked_fill(small, 1).square())
    return math.pi * z * ratio, -(math.pi**2) * (y + 2 * ratio)


def _hardswish(y: Tensor, x: Tensor) -> Any:
    middle = _step((x > -3) & (x < 3), x)
    return middle * (x / 3 + 0.5) + _step(x >= 3, x), middle / 3


def _power(y: Tensor, x: Tensor, exponent: Coefficient) -> Any:
    if isinstance(exponent, Tensor):  # Terms that vanish must not meet a negative power of 0.
        first, second = exponent, exponent * (exponent - 1)
        return first * x.pow((exponent - 1) * (first != 0)), second * x.pow(
            (exponent - 2) * (second != 0)
        )
    if exponent in (0, 1):
        return float(exponent), 0.0
    bend = 2.0 if exponent == 2 else exponent * (exponent - 1) * x.pow(exponent - 2)
    return exponent * x.pow(exponent - 1), bend


def _norm(y: Tensor, square: Tensor) -> Any:
    """The root of a sum of squares. Like autograd, this gives it no derivative at 0."""
    inverse = y.masked_fill(y == 0, math.inf).reciprocal()
    return 0.5 * inverse, -0.25 * inverse**3


def _divide(y: Tensor, x: Tensor, divisor: Coefficient, rounding: str | None = None) -> Any:
    divisor = divisor.to(y.dtype) if isinstance(divisor, Tensor) else divisor
    return (1 / divisor if rounding is None else 0.0,)


# σ′ and σ″ of ops whose first argument is their only live one.
CURVED: dict[str, Callable[..., tuple[Coefficient, Coefficient]]] = {
    "celu": lambda y, x, alpha: _elu(y, x, alpha, 1, 1 / alpha),
    "cos": lambda y, x: (-x.sin(), -y),
    "elu": _elu,
    "exp": lambda y, x: (y, y),
    "gelu": _gelu,
    "hardswish": _hardswish,
    "log": lambda y, x: (1 / x, -1 / (x * x)),
    "mish": _mish,
    "norm": _norm,
    "pow": _power,
    "reciprocal": lambda y, x: (-y * y, 2 * y * y * y),
    "rsqrt": lambda y, x: (-0.5 * y / x, 0.75 * y / (x * x)),
    "sigmoid": _sigmoid,
    "silu": _silu,
    "sin": lambda y, x: (x.cos(), -y),
    "sinc": _sinc,
    "softplus": _softplus,
    "sqrt": lambda y, x: (0.5 / y, -0.25 / (y * x)),
    "tanh": _tanh,
}

# The partial derivative in each argument, of ops that are linear in their live ones.
AFFINE: dict[str, Callable[..., tuple[Coefficient | None, ...]]] = {
    "add": lambda y, a, b, alpha: (1, alpha),
    "div": _divide,
    "masked_fill": lambda y, a, mask, value: (_step(~mask, y), None, _step(mask, y)),
    "mul": lambda y, a, b: (b, a),
    "neg": lambda y, a: (-1,),
    "rsub": lambda y, a, b, alpha: (-alpha, 1),
    "sub": lambda y, a, b, alpha: (1, -alpha),
    "where": lambda y, mask, a, b: (None, _step(mask, y), _step(~mask, y)),
}

# The same, of ops that are linear between their kinks. None leaves it to autograd.
PIECEWISE: dict[str, Callable[..., tuple[Coefficient | None, ...]] | None] = {
    "abs": lambda y, x: (x.sign(),),
    "hardsigmoid": lambda y, x: (_step((x > -3) & (x < 3), x) / 6,),
    "hardtanh": lambda y, x, low, high: (_step((x > low) & (x < high), x),),
    "leaky_relu": lambda y, x, slope: (_step(x > 0, x) * (1 - slope) + slope,),
    "relu": lambda y, x: (_step(x > 0, x),),
    **dict.fromkeys(
        (
            *("ceil", "clamp", "clamp_max", "clamp_min", "copysign", "floor", "fmax", "fmin"),
            *("fmod", "frac", "hardshrink", "maximum", "minimum", "nan_to_num", "remainder"),
            *("round", "sgn", "sign", "softshrink", "threshold", "trunc"),
        )
    ),
}
