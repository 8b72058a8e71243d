"""The rows that ``fit`` uses, and their folds. Neighbours are alike, so they stay together."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FOLDS = 5
_LEAST_ROWS = 2 * _FOLDS
# Each fold has this many stretches of the rows, so that rows sorted by an input do no harm.
_BLOCKS_PER_FOLD = 3


def spread_rows(count: int, most: int) -> Tensor:
    """A fixed random choice of at most ``most`` out of ``count`` rows, on the CPU."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:most]


def rows_within(rows: Tensor, row_bytes: int, cache_limit: int) -> Tensor:
    """``rows``, or as many of them as the cache holds, in order."""
    if len(rows) * row_bytes <= cache_limit:
        return rows
    if not cache_limit >= _LEAST_ROWS * row_bytes:
        raise ValueError(
            f"cache_limit must hold {_LEAST_ROWS} rows of {row_bytes:,} bytes at least, "
            f"got {cache_limit!r}."
        )
    most = int(cache_limit // row_bytes)
    warnings.warn(
        f"fit uses a random {most:,} of the {len(rows):,} rows, since all would need a "
        f"cache_limit of {len(rows) * row_bytes:,} bytes.",
        stacklevel=6,
    )
    return rows[spread_rows(len(rows), most).sort().values]


def read_groups(groups: Any, count: int) -> Tensor | None:
    """Labels of any sortable kind as integers ``(count,)`` on the CPU."""
    if groups is None:
        return None
    # As objects, since NumPy would turn a NaN among strings into the label "nan".
    labels = np.asarray(groups.tolist() if isinstance(groups, Tensor) else groups, dtype=object)
    if labels.shape != (count,):
        raise ValueError(
            f"groups must have one label for each row, shape {(count,)}, got {labels.shape}."
        )
    try:
        if missing := np.flatnonzero(labels != labels).tolist():
            raise ValueError(f"groups must label every row, got NaN in row {missing[0]}.")
        return torch.from_numpy(np.unique(labels, return_inverse=True)[1])
    except TypeError as error:
        raise TypeError("groups must hold labels of one kind, with none missing.") from error


def assign_folds(count: int, groups: Tensor | None) -> Tensor:
    """The fold of each row, ``(count,)`` on the CPU. Folds count from 0, and none is empty."""
    if count < _LEAST_ROWS:
        raise ValueError(f"fit needs at least {_LEAST_ROWS} rows with a target, got {count}.")
    if groups is None:
        blocks = min(count, _FOLDS * _BLOCKS_PER_FOLD)
        return torch.arange(count, device="cpu") * blocks // count % _FOLDS
    _, labels, sizes = np.unique(groups.numpy(), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError(
            "groups must name at least 2 groups with a target, got 1. Without groups, fit "
            "validates on blocks of consecutive rows."
        )
    # The largest group first, each into the fold that has the fewest rows.
    folds, totals = np.empty_like(sizes), np.zeros(_FOLDS, dtype=np.int64)
    for group in np.argsort(-sizes, kind="stable"):
        folds[group] = totals.argmin()
        totals[folds[group]] += sizes[group]
    return torch.from_numpy(folds[labels])
