"""The rows and columns of the held-out study."""

from dataclasses import dataclass

import numpy as np

from ..data.synthetic import Array, InputNoise
from ..data.uci import Table, split_columns

# NGBoost solves a system of n(n + 3)/2 equations per row and round, which sets these caps.
MAX_ROWS = 2000
MAX_ROWS_WIDE = 500
WIDE = 20

#: The name of the generated set.
NOISE = "input_noise"


@dataclass(frozen=True)
class Split:
    """Training rows ``x``, ``y`` and held-out rows ``x_test``, ``y_test``."""

    x: Array
    y: Array
    x_test: Array
    y_test: Array


def split_table(table: Table, seed: int, capped: bool = True) -> Split:
    """The paper's column split, with a fifth of the rows held out. Caps cut training rows only."""
    columns = split_columns(table, seed)
    order = np.random.default_rng([seed, 1]).permutation(len(columns.x))
    test, train = np.split(order, [len(order) // 5])
    if capped:
        train = train[: MAX_ROWS_WIDE if len(columns.targets) >= WIDE else MAX_ROWS]
    return Split(columns.x[train], columns.y[train], columns.x[test], columns.y[test])


def split_noise(seed: int) -> Split:
    """6,000 generated rows of 6 inputs and 12 targets, with a fifth held out."""
    source = InputNoise(6, 12, seed)
    return Split(*source.sample(4800), *source.sample(1200))


def hide_targets(split: Split, share: float, seed: int) -> Split:
    """Each target of each row becomes NaN with probability ``share``."""
    rng = np.random.default_rng([seed, 2])
    y, y_test = (np.where(rng.random(y.shape) < share, np.nan, y) for y in (split.y, split.y_test))
    return Split(split.x, y, split.x_test, y_test)
