"""Every elementwise op at 0, at its kinks, near both and far out, by value on every backend.

The reference differentiates a definition in mpmath. At a kink it takes the side that autograd
takes, or autograd's own numbers where they belong to neither side.
"""

import functools
import importlib.util
import random
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from torch import special

import spatialvar_cuda as sv
from spatialvar_cuda.kernels import _native
from spatialvar_cuda.kernels._fused.steps import FUNCTIONS
from spatialvar_cuda.taylor.graph.rules.derivatives import AFFINE, CURVED, PIECEWISE

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")

# Relative, and absolute for a derivative that is the small difference of numbers near 1.
TOLERANCE = {torch.float32: (1e-4, 4e-6), torch.float64: (1e-10, 1e-14)}
INF = mp.inf
GROUPS = 40
FAR = (4.5, 9, 17, 30, 100, 1000, 1e4)
NEAR = (1e-20, 1e-6, 1e-4, 1e-2, 0.15, 0.45)


class Case(NamedTuple):
    """``function`` is ``definition`` strictly between ``low`` and ``high``."""

    function: Callable
    definition: Callable
    kinks: tuple = ()
    low: float = -INF
    high: float = INF


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def elu(alpha, scale=1, rate=1):
    return lambda x: scale * (x if x > 0 else alpha * mp.expm1(rate * x))


def leaky(slope):
    return lambda x: x if x > 0 else slope * x


def clip(low, high):
    return lambda x: min(max(x, low), high)


def gelu_tanh(x):
    return x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def ndtri(x):
    return mp.sqrt(2) * mp.erfinv(2 * x - 1)


def beside(x):
    """A second operand that moves too."""
    return 0.5 - x / 2


def full(x, value):
    return x.new_full((), value)


def same(function, *kinks, **domain):
    return Case(function, function, kinks, **domain)


def steps(function, definition):
    """Jumps at halves and whole numbers, of which all the points far out are."""
    return Case(function, definition, (-1, 0, 0.5, 1), -4, 4)


SELU = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946
POSITIVE, UNIT = {"low": 1e-7}, {"low": -1, "high": 1}
CASES = {
    "abs": same(abs, 0),
    "acos": Case(torch.acos, mp.acos, **UNIT),
    "acosh": Case(torch.acosh, mp.acosh, low=1),
    "add": Case(lambda x: x.add(beside(x), alpha=3), lambda x: x + 3 * beside(x)),
    "addcdiv": Case(lambda x: x.addcdiv(x, 2 + x * x), lambda x: x + x / (2 + x * x)),
    "addcmul": Case(lambda x: x.addcmul(x, beside(x), value=3), lambda x: x + 3 * x * beside(x)),
    "angle": Case(torch.angle, lambda x: mp.pi * (x < 0), (0,)),
    "asin": Case(torch.asin, mp.asin, **UNIT),
    "asinh": Case(torch.asinh, mp.asinh),
    "atan": Case(torch.atan, mp.atan),
    "atan2": Case(lambda x: x.atan2(beside(x)), lambda x: mp.atan2(x, beside(x))),
    "atanh": Case(torch.atanh, mp.atanh, **UNIT),
    "ceil": steps(torch.ceil, mp.ceil),
    "celu": Case(lambda x: F.celu(x, 0.5), elu(0.5, 1, 2), (0,)),
    "clamp": Case(lambda x: x.clamp(-1, 2), clip(-1, 2), (-1, 2)),
    "clamp_max": Case(lambda x: x.clamp_max(0), clip(-INF, 0), (0,)),
    "clamp_min": Case(lambda x: x.clamp_min(0), clip(0, INF), (0,)),
    "copysign": Case(lambda x: x.copysign(-1), lambda x: -abs(x), (0,)),
    "cos": Case(torch.cos, mp.cos),
    "cosh": Case(torch.cosh, mp.cosh, low=-40, high=40),
    "deg2rad": Case(torch.deg2rad, mp.radians),
    "digamma": Case(torch.digamma, mp.digamma, low=1e-5),
    "div": same(lambda x: x / 4 + x / (1 + x * x)),
    "elu": Case(F.elu, elu(1), (0,)),
    "elu in place": Case(lambda x: F.elu(x * 1, 1.25, True), elu(1.25), (0,)),
    "entr": Case(special.entr, lambda x: -x * mp.log(x), **POSITIVE),
    "erf": Case(torch.erf, mp.erf),
    "erfc": Case(torch.erfc, mp.erfc),
    "erfcx": Case(special.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x), low=-5),
    "erfinv": Case(torch.erfinv, mp.erfinv, **UNIT),
    "exp": Case(torch.exp, mp.exp, high=40),
    "exp2": Case(torch.exp2, lambda x: 2**x, high=40),
    "expm1": Case(torch.expm1, mp.expm1, high=40),
    "floor": steps(torch.floor, mp.floor),
    "fmax": Case(lambda x: x.fmax(-x), abs, (0,)),
    "fmin": Case(lambda x: x.fmin(full(x, 1)), clip(-INF, 1), (1,)),
    "fmod": steps(lambda x: x.fmod(1), lambda x: x - int(x)),
    "frac": steps(torch.frac, lambda x: x - int(x)),
    "gelu": Case(F.gelu, lambda x: x * mp.ncdf(x)),
    "gelu_tanh": Case(lambda x: F.gelu(x, approximate="tanh"), gelu_tanh),
    "hardshrink": Case(F.hardshrink, lambda x: x * (abs(x) > 0.5), (-0.5, 0.5)),
    "hardsigmoid": Case(F.hardsigmoid, lambda x: clip(0, 1)(x / 6 + 0.5), (-3, 3)),
    "hardswish": Case(F.hardswish, lambda x: x * clip(0, 1)(x / 6 + 0.5), (-3, 3)),
    "hardtanh": Case(F.hardtanh, clip(-1, 1), (-1, 1)),
    "hypot": Case(lambda x: x.hypot(beside(x)), lambda x: mp.hypot(x, beside(x))),
    "i0": Case(torch.i0, lambda x: mp.besseli(0, x), low=-40, high=40),
    "i0e": Case(special.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), (0,)),
    "i1": Case(special.i1, lambda x: mp.besseli(1, x), low=-40, high=40),
    "i1e": Case(special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), (0,)),
    "igamma": Case(lambda x: full(x, 3).igamma(x), lambda x: mp.gammainc(3, 0, x) / 2, low=1e-7),
    "igammac": Case(lambda x: full(x, 3).igammac(x), lambda x: mp.gammainc(3, x) / 2, low=1e-7),
    "ldexp": Case(lambda x: x.ldexp(full(x, 3)), lambda x: 8 * x),
    "leaky_relu": Case(lambda x: F.leaky_relu(x, 0.25), leaky(0.25), (0,)),
    "lerp": Case(lambda x: x.lerp(beside(x), x), lambda x: x + x * (beside(x) - x)),
    "lgamma": Case(torch.lgamma, mp.loggamma, **POSITIVE),
    "log": Case(torch.log, mp.log, **POSITIVE),
    "log10": Case(torch.log10, mp.log10, **POSITIVE),
    "log1p": Case(torch.log1p, mp.log1p, low=-1),
    "log2": Case(torch.log2, lambda x: mp.log(x, 2), **POSITIVE),
    "log_ndtr": Case(special.log_ndtr, lambda x: mp.log(mp.ncdf(x))),
    "logaddexp": Case(lambda x: x.logaddexp(-x), lambda x: mp.log(2 * mp.cosh(x))),
    "logaddexp with -inf": Case(lambda x: x.logaddexp(full(x, -torch.inf)), lambda x: x),
    "logaddexp2": Case(lambda x: x.logaddexp2(-x), lambda x: mp.log(2**x + 2**-x, 2)),
    "logit": Case(torch.logit, lambda x: mp.log(x / (1 - x)), low=1e-7, high=1),
    "logsigmoid": Case(F.logsigmoid, lambda x: -softplus(-x)),
    "masked_fill": Case(lambda x: x.masked_fill(x > 1, 2), lambda x: 2 if x > 1 else x, (1,)),
    "maximum": Case(lambda x: x.maximum(2 * x), lambda x: max(x, 2 * x), (0,)),
    "minimum": Case(lambda x: x.minimum(x * x), lambda x: min(x, x * x), (0, 1)),
    "mish": Case(F.mish, lambda x: x * mp.tanh(softplus(x))),
    "mul": same(lambda x: 3 * x * beside(x)),
    "mvlgamma": Case(
        lambda x: x.mvlgamma(2), lambda x: mp.loggamma(x) + mp.loggamma(x - 0.5), low=0.5
    ),
    "nan_to_num": Case(torch.nan_to_num, lambda x: x),
    "ndtr": Case(special.ndtr, mp.ncdf),
    "ndtri": Case(special.ndtri, ndtri, low=1e-7, high=1),
    "neg": same(lambda x: -x),
    "polygamma": Case(lambda x: x.polygamma(2), lambda x: mp.psi(2, x), low=1e-3),
    **{f"pow {power}": same(lambda x, power=power: x**power) for power in (0, 1, 3)},
    **{f"pow {power}": same(lambda x, p=power: x**p, **POSITIVE) for power in (-2, 0.5, 1.5)},
    **{
        f"pow tensor {power}": Case(lambda x, p=power: x ** full(x, p), lambda x, p=power: x**p)
        for power in (0, 1, 2, 3)
    },
    "pow of 0": Case(lambda x: 0.0**x, lambda x: 0 * x, low=0),
    "pow of 2": same(lambda x: 2**x, high=40),
    "pow of itself": same(lambda x: x**x, low=1e-7, high=10),
    "prelu": Case(lambda x: F.prelu(x, full(x, 0.25)), leaky(0.25), (0,)),
    "rad2deg": Case(torch.rad2deg, mp.degrees),
    "reciprocal": Case(torch.reciprocal, lambda x: 1 / x, **POSITIVE),
    "relu": Case(F.relu, leaky(0), (0,)),
    "relu6": Case(F.relu6, clip(0, 6), (0, 6)),
    "remainder": steps(lambda x: x % 1, mp.frac),
    "round": Case(torch.round, mp.nint, (-0.5, 0.5), -4, 4),
    "rrelu": Case(lambda x: F.rrelu(x, 0.25, 0.5), leaky(0.375), (0,)),
    "rsqrt": Case(torch.rsqrt, lambda x: x**-0.5, **POSITIVE),
    "rsub": same(lambda x: 2 - x),
    "selu": Case(F.selu, elu(*SELU), (0,)),
    "sgn": Case(torch.sgn, mp.sign, (0,)),
    "sigmoid": Case(torch.sigmoid, sigmoid),
    "sign": Case(torch.sign, mp.sign, (0,)),
    "silu": Case(F.silu, lambda x: x * sigmoid(x)),
    "sin": Case(torch.sin, mp.sin),
    "sinc": Case(torch.sinc, mp.sincpi),
    "sinh": Case(torch.sinh, mp.sinh, low=-40, high=40),
    "softplus": Case(
        lambda x: F.softplus(x, 2, 3), lambda x: x if x > 1.5 else softplus(2 * x) / 2, (1.5,)
    ),
    "softshrink": Case(F.softshrink, lambda x: x - clip(-0.5, 0.5)(x), (-0.5, 0.5)),
    "softsign": Case(F.softsign, lambda x: x / (1 + abs(x)), (0,)),
    "sqrt": Case(torch.sqrt, mp.sqrt, **POSITIVE),
    "square": Case(torch.square, lambda x: x * x),
    "sub": same(lambda x: x - beside(x)),
    "tan": Case(torch.tan, mp.tan),
    "tanh": Case(torch.tanh, mp.tanh),
    "tanhshrink": Case(F.tanhshrink, lambda x: x - mp.tanh(x)),
    "threshold": Case(lambda x: F.threshold(x, 1, -2), lambda x: x if x > 1 else -2, (1,)),
    "trunc": steps(torch.trunc, lambda x: mp.mpf(int(x))),
    "where": Case(lambda x: x.where(x > 0, x * x), lambda x: x if x > 0 else x * x, (0,)),
    "xlog1py": Case(lambda x: special.xlog1py(x, x), lambda x: x * mp.log1p(x), low=-1),
    "xlog1py of 0": Case(lambda x: special.xlog1py(full(x, 0), x - 1), lambda x: 0 * x),
    "xlogy": Case(lambda x: x.xlogy(2 + x * x), lambda x: x * mp.log(2 + x * x)),
    "xlogy of 0": Case(lambda x: full(x, 0).xlogy(x), lambda x: 0 * x),
    "zeta": Case(lambda x: special.zeta(3.0, x), lambda x: mp.zeta(3, x), low=1e-3, high=20),
}


def autograd(function, point):
    """Both derivatives by plain autograd. One that it lacks is 0."""
    x = torch.tensor([[point]], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    try:
        return slope.item(), torch.autograd.grad(slope.sum(), x)[0].nan_to_num().item()
    except RuntimeError:
        return slope.item(), 0.0


@functools.cache
def reference(name):
    """Points that float32 holds exactly, and both derivatives at each: ``(B, 3)``."""
    case, pick = CASES[name], random.Random(name)
    sizes = [*NEAR, *FAR, *(pick.uniform(0, 1) * reach for reach in (1, 1, 3, 3))]
    close = [kink + step for kink in case.kinks for step in (0, -(2**-12), 2**-12)]
    points = torch.tensor([0, *close, *sizes, *(-size for size in sizes)]).unique().tolist()
    rows, step = [], mp.mpf(2) ** -90
    for x in (x for x in points if case.low < x < case.high):
        if x in case.kinks:
            rows.append((x, *autograd(case.function, x)))
            continue
        with mp.workprec(280):
            low, middle, high = (mp.mpf(case.definition(x + k * step)) for k in (-1, 0, 1))
            slope, bend = (high - low) / (2 * step), (high - 2 * middle + low) / step**2
        rows.append((x, float(slope), float(bend)))
    return torch.tensor(rows, dtype=torch.float64)


def derivatives(function, points, target=None, **options):
    """``(B, 2)``: the terms that pair the op with ``x`` and ``x²/2`` are its two derivatives."""
    first, second = sv.curvature(with_probes(function, target), points, **options)
    return torch.stack([first[:, 2, 0], second[:, 2, 1]], 1).cpu()


@functools.cache
def with_probes(function, target=None):
    """One model for each instruction set, since its plans are made for one."""
    return lambda x, target=target: torch.cat([x, x * x / 2, function(x)], 1)


def assert_derivatives(got, name, dtype, where):
    table, (rtol, atol) = reference(name), TOLERANCE[dtype]
    if name in ("digamma", "lgamma", "mvlgamma"):
        rtol = max(rtol, 1e-9)  # Torch's trigamma has no more digits.
    wrong = ~((got - table[:, 1:]).abs() <= rtol * table[:, 1:].abs() + atol).all(1)
    assert not wrong.any(), f"{where}: x, want, got\n{torch.cat([table, got], 1)[wrong]}"


@pytest.mark.parametrize("dtype", TOLERANCE, ids=["f32", "f64"])
@pytest.mark.parametrize("name", CASES)
def test_both_derivatives_by_value(name, dtype, device, monkeypatch):
    function, x = CASES[name].function, reference(name)[:, :1].to(device, dtype)
    for strategy in ("autodiff", "jets", "sweep"):
        got = derivatives(function, x, strategy=strategy, backend="torch")
        assert_derivatives(got, name, dtype, strategy)
    loaded = _native.extension()
    for target in set(loaded.targets) - {"cuda"}:
        monkeypatch.setattr(_native, "extension", lambda t=target: loaded._replace(cpu_target=t))
        for strategy in ("jets", "sweep"):
            got = derivatives(function, x, target, strategy=strategy, backend="native")
            assert_derivatives(got, name, dtype, (target, strategy))
    if name in FUNCTIONS and device.type == "cpu":
        assert "fused" in str(sv.explain(with_probes(function), x))


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
@pytest.mark.parametrize("dtype", TOLERANCE, ids=["f32", "f64"])
@pytest.mark.parametrize("group", range(GROUPS))
def test_both_derivatives_by_value_in_triton(group, dtype, device):
    """The interpreter is slow for each sample and launch, so one sample holds many points."""
    names = list(CASES)[group::GROUPS]
    points = [reference(name)[:, 0].to(device, dtype) for name in names]

    def model(x):
        parts = (CASES[name].function(x + at) for name, at in zip(names, points, strict=True))
        return torch.cat([x, x * x / 2, *parts], 1)

    x = torch.zeros(1, 1, dtype=dtype, device=device)
    strategy = ("jets", "sweep")[(group + (dtype is torch.float64)) % 2]
    first, second = sv.curvature(model, x, strategy=strategy, backend="triton")
    got = torch.stack([first[0, 2:, 0], second[0, 2:, 1]], 1).cpu()
    for name, part in zip(names, got.split(list(map(len, points))), strict=True):
        assert_derivatives(part, name, dtype, (name, strategy))


def test_no_elementwise_op_is_left_out():
    """An op counts if autograd can differentiate it in some argument."""
    covered = {name.split()[0] for name in CASES} | {"norm"}  # test_singular_points.py has that
    assert covered >= {*AFFINE, *CURVED, *PIECEWISE, *FUNCTIONS}
    aliases = {"clip", "clone", "conj_physical", "float_power", "max", "min", "positive"}
    aliases |= {"true_divide", "frexp", "nextafter"}
    x = torch.full((2,), 0.5, requires_grad=True)
    for name in {*dir(torch), *dir(special)} - covered - aliases:
        packet = getattr(torch.ops.aten, name if hasattr(torch, name) else f"special_{name}", None)
        public = name == name.strip("_") and hasattr(packet, "overloads")
        overloads = packet.overloads() if public else ()
        if not any(torch.Tag.pointwise in getattr(packet, one).tags for one in overloads):
            continue
        for operands in ((x,), (x, x), (x.detach(), x)):
            try:
                torch.autograd.grad(packet(*operands).sum(), x)
            except (RuntimeError, AttributeError):
                continue
            pytest.fail(f"{name} has no case")
