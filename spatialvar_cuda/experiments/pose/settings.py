"""What decides a pose run's results, and the presets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...pose import Augmentation, HourglassConfig


@dataclass(frozen=True)
class PoseSettings:
    """All that affects a trial's result. The defaults are the paper's.

    Attributes:
        margin: a plain crop's side, in extents of the joints.
        sigma: of the heatmap targets, in heatmap pixels.
        schedule: the rate falls on a plateau of the eval-mode error, or along a cosine.
        warmup_epochs: on the heatmap loss alone, once for all of a trial's methods.
        batch_size: over all ranks together.
        ranks: they matter, since each normalises its own share of a batch.
    """

    sets: Sequence[str] = ("lsp", "lspet", "mpii")
    trials: int = 5
    epochs: int = 150
    lr: float = 1e-2
    schedule: Literal["plateau", "cosine"] = "plateau"
    warmup_epochs: int = 0
    warmup_lr: float = 1e-2
    batch_size: int = 32
    held_out: bool = False
    max_rows: int | None = None
    seed: int = 0
    hourglass: HourglassConfig = HourglassConfig()
    margin: float = 1.75
    augmentation: Augmentation = Augmentation()
    sigma: float = 1.75
    mixed_precision: bool = False
    device: str = "cpu"
    threads: int = 1
    ranks: int = 1


PAPER = PoseSettings()
CPU = PoseSettings(
    sets=("lsp",),
    trials=1,
    epochs=8,
    lr=1e-3,  # At 5e-3 the Diagonal loss spikes tenfold, and its mean does not recover.
    schedule="cosine",
    warmup_epochs=100,
    held_out=True,
    hourglass=HourglassConfig(channels=32, stacks=1, heatmap_size=16, stem_channels=16),
    margin=1.25,
    augmentation=Augmentation(margin=(1.1, 1.4), scale=0.0, shift=0.08, rotation=20.0),
    sigma=1.0,
)
QUICK = replace(CPU, epochs=2, warmup_epochs=20, max_rows=300)

PRESETS = {"paper": PAPER, "cpu": CPU}
