"""Generated data: the paper's sinusoids and correlated targets, and noise on the inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

_UNITS = 32  # of InputNoise's network
_OUTPUT_NOISE = 0.02

AMPLITUDES: dict[str, Callable[[Array], Array]] = {
    "constant": lambda x: np.full_like(x, 5.0),
    "growing": lambda x: np.abs(x),
    "shrinking": lambda x: 5 - np.abs(x),
}


@dataclass(frozen=True)
class Sinusoid:
    """``y = a(x)·sin(2πx)`` plus normal noise of deviation ``|x|``, for ``x`` on ``[-5, 5]``."""

    amplitude: str

    def mean(self, x: Array) -> Array:
        return AMPLITUDES[self.amplitude](x) * np.sin(2 * np.pi * x)

    def covariance(self, x: Array) -> Array:
        return np.square(x)[:, :, None]

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """``x`` and ``y``, each ``(rows, 1)``."""
        x = rng.uniform(-5, 5, (rows, 1))
        return x, self.mean(x) + np.abs(x) * rng.standard_normal((rows, 1))


@dataclass(frozen=True)
class Multivariate:
    """``y | x ~ N(μ_{Y|X}, Σ_{Y|X} + R + diag(sqrt(|x - mean_x|)))`` with ``m = n = d``.

    Attributes:
        x_mean, x_covariance: the moments of ``x``, whose marginals are uniform.
        y_mean, slope: ``μ_{Y|X} = y_mean + slope @ (x - x_mean)``.
        noise: ``Σ_{Y|X} + R``.
    """

    x_mean: Array
    x_covariance: Array
    y_mean: Array
    slope: Array
    noise: Array

    @classmethod
    def draw(cls, d: int, rng: np.random.Generator) -> Self:
        """Condition a random joint distribution of ``(Y, X)`` on ``X``."""
        mean = rng.uniform(-d, d, 2 * d)
        joint = d * random_correlation(2 * d, rng)
        yy, xy, xx = joint[:d, :d], joint[d:, :d], joint[d:, d:]
        slope = np.linalg.solve(xx, xy).T.astype(np.float64, copy=False)
        noise = yy - slope @ xy + random_correlation(d, rng)
        return cls(mean[d:], xx, mean[:d], slope, (noise + noise.T) / 2)

    def mean(self, x: Array) -> Array:
        return self.y_mean + (x - self.x_mean) @ self.slope.T

    def covariance(self, x: Array) -> Array:
        return self.noise + self._extra_variance(x)[:, :, None] * np.eye(len(self.noise))

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """``x`` and ``y``, each ``(rows, d)``."""
        deviation = np.sqrt(np.diag(self.x_covariance))
        copula = copula_correlation(self.x_covariance / np.outer(deviation, deviation))
        normal = rng.standard_normal((3, rows, len(deviation)))
        uniform = ndtr(normal[0] @ np.linalg.cholesky(copula).T)
        x = self.x_mean + np.sqrt(12) * deviation * (uniform - 0.5)
        shared = normal[1] @ np.linalg.cholesky(self.noise).T
        return x, self.mean(x) + shared + np.sqrt(self._extra_variance(x)) * normal[2]

    def _extra_variance(self, x: Array) -> Array:
        return np.sqrt(np.abs(x - self.x_mean))


class InputNoise:
    """``y = f(x + noise) + a little more``.

    ``f`` is a random tanh network from ``m`` standard normal inputs to ``n`` targets.

    Args:
        noise: The standard deviation of the noise on each input.
    """

    def __init__(self, m: int, n: int, seed: int, noise: float = 0.2) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._first = rng.normal(size=(m, _UNITS)) * 1.5 / np.sqrt(m)
        self._bias = rng.normal(size=_UNITS) * 0.5
        self._second = rng.normal(size=(_UNITS, n)) * 1.5 / np.sqrt(_UNITS)
        self._noise = noise

    def sample(self, rows: int) -> tuple[Array, Array]:
        """Fresh inputs ``(rows, m)`` and their targets ``(rows, n)``."""
        x = self._rng.normal(size=(rows, len(self._first)))
        return x, self.observe(x)

    def observe(self, x: Array) -> Array:
        """One noisy draw of the targets at each of ``x`` ``(..., m)``."""
        moved = x + self._noise * self._rng.normal(size=x.shape)
        y = np.tanh(moved @ self._first + self._bias) @ self._second
        return y + _OUTPUT_NOISE * self._rng.normal(size=y.shape)

    def moments(self, x: Array, draws: int = 4000) -> tuple[Array, Array]:
        """The true mean ``(B, n)`` and covariance ``(B, n, n)`` at ``x``, by simulation."""
        y = self.observe(np.repeat(x[:, None], draws, axis=1))
        deviations = y - y.mean(1, keepdims=True)
        return y.mean(1), deviations.transpose(0, 2, 1) @ deviations / (draws - 1)


def random_correlation(size: int, rng: np.random.Generator) -> Array:
    """``WWᵀ`` normalised; a row of ``W`` is standard normal plus an offset of deviation 2."""
    w = rng.standard_normal((size, size)) + rng.normal(0, 2, (size, 1))
    return _unit_diagonal(w @ w.T)


def copula_correlation(correlation: Array) -> Array:
    """The correlation of normals whose uniform transforms have the given correlation.

    ``2·sin(πρ/6)`` is now and then slightly indefinite. Its eigenvalues are then raised to 1e-8.
    """
    copula = 2 * np.sin(np.pi * correlation / 6)
    values, vectors = np.linalg.eigh(copula)
    if values[0] < 1e-8:
        copula = (vectors * values.clip(min=1e-8)) @ vectors.T
    return _unit_diagonal(copula)


def _unit_diagonal(matrix: Array) -> Array:
    scale = np.sqrt(np.diag(matrix))
    return matrix / np.outer(scale, scale)
