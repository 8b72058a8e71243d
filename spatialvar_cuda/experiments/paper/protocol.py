"""The paper's settings, and one trial's data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.synthetic import Array, Multivariate, Sinusoid

HELD_OUT_SHARE = 0.2

#: The distribution that synthetic targets were drawn from.
Truth = Sinusoid | Multivariate


@dataclass(frozen=True)
class PaperSettings:
    """All that affects a trial's result, beside its case and method. See ``--help``."""

    trials: int = 10
    epochs: int = 100
    lr: float = 3e-4
    batch_size: int = 32
    seed: int = 0
    held_out: bool = False
    max_rows: int | None = None
    stack: int | None = None
    device: str = "cpu"
    threads: int = 1

    @property
    def seeds(self) -> range:
        """Each trial's."""
        return range(self.seed, self.seed + self.trials)


@dataclass(frozen=True)
class TrialData:
    """The data of one trial on one case.

    Attributes:
        seed: of the trial's data, its row order and its starting weights.
        rows: float32 ``(x, y)`` under ``"train"`` and, on request, under ``"held_out"``.
        grid: inputs at which the record keeps the prediction, for a plot.
        details: entries for the record, such as a digest of the ``data`` that was read.
    """

    case: str
    seed: int
    rows: Mapping[str, tuple[Tensor, Tensor]]
    truth: Truth | None = None
    grid: Tensor | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def known(self) -> dict[str, Any]:
        """What its record holds before any training."""
        return {"data": "generated", "seed": self.seed, **self.details}


def split_rows(
    x: Array, y: Array, seed: int, settings: PaperSettings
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
