"""One trial's data, and the settings that it is trained with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HELD_OUT_SHARE = 0.2


class Truth(Protocol):
    """The distribution that synthetic targets were drawn from."""

    def mean(self, x: NDArray[np.float64]) -> NDArray[np.float64]: ...

    def covariance(self, x: NDArray[np.float64]) -> NDArray[np.float64]: ...


@dataclass(frozen=True)
class Settings:
    """All that affects a trial's result, beside its case and method. See ``--help``."""

    trials: int
    epochs: int
    lr: float
    batch_size: int = 32
    seed: int = 0
    held_out: bool = False
    max_rows: int | None = None
    stack: int | None = None
    device: str = "cpu"
    threads: int = 1


@dataclass(frozen=True)
class Problem:
    """The data of one trial on one case.

    Attributes:
        seed: of the trial's data, its row order and its starting weights.
        rows: float32 ``(x, y)`` under ``"train"`` and, on request, under ``"held_out"``.
        grid: inputs at which the record keeps the prediction, for a plot.
        data: a digest of the data that was read, if any.
        details: further entries for the record.
    """

    case: str
    trial: int
    seed: int
    rows: Mapping[str, tuple[Tensor, Tensor]]
    truth: Truth | None = None
    grid: Tensor | None = None
    data: str = "generated"
    details: Mapping[str, Any] = field(default_factory=dict)


def split_rows(
    x: NDArray[np.float64], y: NDArray[np.float64], seed: int, settings: Settings
) -> dict[str, tuple[Tensor, Tensor]]:
    """Shuffle the rows, keep at most ``max_rows``, and hold a fifth out if asked to."""
    order = np.random.default_rng([seed, 1]).permutation(len(x))[: settings.max_rows]
    parts = {"train": order}
    if settings.held_out:
        cut = len(order) - round(HELD_OUT_SHARE * len(order))
        parts = {"train": order[:cut], "held_out": order[cut:]}
    return {
        name: (torch.from_numpy(x[rows]).float(), torch.from_numpy(y[rows]).float())
        for name, rows in parts.items()
    }
