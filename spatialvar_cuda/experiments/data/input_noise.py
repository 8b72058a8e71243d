"""Generated data whose noise enters through the inputs: ``y = f(x + noise) + a little more``."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_UNITS = 32
_OUTPUT_NOISE = 0.02


class InputNoise:
    """``f`` is a random tanh network from ``m`` standard normal inputs to ``n`` targets.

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
