"""What decides a pose run's results, and the presets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from ...pose import Augmentation, HourglassConfig


@dataclass(frozen=True)
class Settings:
    """All that affects a trial's result.

    Attributes:
        margin: a plain crop's side, in extents of the joints.
        sigma: of the heatmap targets, in heatmap pixels.
        schedule: the rate falls on a plateau of the eval-mode error, or along a cosine.
        warmup_epochs: on the heatmap loss alone, once for all of a trial's methods.
        batch_size: over all ranks together.
        ranks: they matter, since each normalises its own share of a batch.
    """

    sets: list[str]
    trials: int
    epochs: int
    lr: float
    schedule: Literal["plateau", "cosine"]
    warmup_epochs: int
    warmup_lr: float
    batch_size: int
    held_out: bool
    max_rows: int | None
    seed: int
    hourglass: HourglassConfig
    margin: float
    augmentation: Augmentation
    sigma: float
    mixed_precision: bool
    device: str
    threads: int
    ranks: int


PAPER: dict[str, Any] = {
    "sets": ["lsp", "lspet", "mpii"],
    "trials": 5,
    "epochs": 150,
    "lr": 1e-2,
    "schedule": "plateau",
    "warmup_epochs": 0,
    "warmup_lr": 1e-2,
    "held_out": False,
    "channels": 64,
    "stacks": 2,
    "heatmap_size": 64,
    "stem_channels": 64,
    "margin": 1.75,
    "augmentation": Augmentation(),
    "sigma": 1.75,
}

CPU: dict[str, Any] = PAPER | {
    "sets": ["lsp"],
    "trials": 1,
    "epochs": 8,
    "lr": 1e-3,  # At 5e-3 the Diagonal loss spikes tenfold, and its mean does not recover.
    "schedule": "cosine",
    "warmup_epochs": 100,
    "held_out": True,
    "channels": 32,
    "stacks": 1,
    "heatmap_size": 16,
    "stem_channels": 16,
    "margin": 1.25,
    "augmentation": Augmentation(margin=(1.1, 1.4), scale=0.0, shift=0.08, rotation=20.0),
    "sigma": 1.0,
}

QUICK: dict[str, Any] = CPU | {"epochs": 2, "warmup_epochs": 20, "max_rows": 300}

PRESETS = {"paper": PAPER, "cpu": CPU}
