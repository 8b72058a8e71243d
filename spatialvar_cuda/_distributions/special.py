"""The special functions of the Student-t that torch lacks. Tensors are float64."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

# From here on, one term of Stirling's series is more accurate than a difference of lgamma.
_STIRLING = 1e3
# Terms of the incomplete beta function's fraction. For a Student-t of any df they leave a relative
# error of about 1e-6 and 1e-13. A search takes the rough one, and ends on one exact Newton step.
ROUGH, EXACT = 12, 48
_NEWTON_STEPS = 8
_TINY = 1e-150


def log_gamma_ratio(a: Tensor, h: Tensor | float) -> Tensor:
    """``log(Γ(a + h) / (Γ(a)·aʰ))``, which tends to 0 as ``a`` grows."""
    direct = torch.lgamma(a + h) - torch.lgamma(a) - h * a.log()
    ratio, total = h / a, a + h
    series = (total - 0.5) * ratio.log1p() - h - ratio / (12 * total)
    return torch.where(a < _STIRLING, direct, series)


def digamma_step(a: Tensor, h: Tensor) -> Tensor:
    """``ψ(a + h) - ψ(a)``."""
    ratio, total = h / a, a + h
    series = ratio.log1p() + ratio / total * (0.5 + (1 / a + 1 / total) / 12)
    return torch.where(a < _STIRLING, torch.digamma(total) - torch.digamma(a), series)


def mass_beyond(distance: Tensor, df: Tensor, count: Tensor, depth: int = EXACT) -> Tensor:
    """The mass of a standard Student-t in ``count`` dimensions outside the radius ``distance``.

    It is the incomplete beta function ``I_x(df / 2, count / 2)`` at ``x = df / (df + distance²)``.
    The continued fraction is written in ``a·y - b·x``, with ``y = 1 - x``, so nothing cancels
    however large ``df`` is. Its depth is fixed, so its derivative in ``df`` converges with it.
    """
    a, b = df / 2, count / 2
    log_odds = 2 * distance.clamp(_TINY, 1e300).log() - df.log()
    log_x, log_y = (torch.nn.functional.logsigmoid(odds) for odds in (-log_odds, log_odds))
    front = (a * log_x + b * (log_y + a.log()) + log_gamma_ratio(a, b) - torch.lgamma(b)).exp()
    x, y = log_x.exp(), log_y.exp()
    # I_x(a, b) = 1 - I_y(b, a), and each converges fast on its own side.
    flip = (a + 1) * y < (b + 1) * x
    a, b, x, y = (torch.where(flip, *pair) for pair in ((b, a), (a, b), (y, x), (x, y)))
    lead, rise, total = a * y - b * x + 1, 1 + y, a + b
    fraction = torch.zeros_like(x)
    for m in range(depth, 0, -1):
        below = a + (2 * m - 1)
        shared = m * (b - m) * x / below
        denominator = m + shared + (a + m) / (below + 2) * (lead + m * rise)
        fraction = shared * (a + (m - 1)) / below * (total + (m - 1)) * x / (denominator + fraction)
    value = front / (a / (a + 1) * lead + fraction)
    return torch.where(flip, 1 - value, value)


def student_cdf(z: Tensor, df: Tensor, depth: int = EXACT) -> Tensor:
    """Accurate in the lower tail. Differentiate it in ``df`` alone: in ``z``, use the density."""
    tail = mass_beyond(z.abs(), df, df.new_ones(()), depth) / 2
    return torch.where(z < 0, tail, 1 - tail)


def student_density(z: Tensor, df: Tensor) -> Tensor:
    log_odds = 2 * z.abs().clamp(min=_TINY).log() - df.log()
    falloff = (df + 1) / 2 * torch.nn.functional.logsigmoid(-log_odds)
    return (log_gamma_ratio(df / 2, 0.5) + falloff).exp() / math.sqrt(2 * math.pi)


def student_quantile(tail: float, df: Tensor) -> Tensor:
    """The point that has ``tail``, at most ½, of a standard Student-t under it."""
    if tail == 0.5:
        return 0 * df
    fixed = df.detach()
    z = torch.full_like(fixed, NormalDist().inv_cdf(tail))
    # The log of the tail is concave in asinh(z), and nearly straight where the tail is heavy.
    for _ in range(_NEWTON_STEPS):
        mass = student_cdf(z, fixed, ROUGH)
        slope = student_density(z, fixed) * z.hypot(z.new_ones(())) / mass
        z = (z.asinh() - (mass / tail).log() / slope).sinh()
    return z - (student_cdf(z, df) - tail) / student_density(z, fixed)
