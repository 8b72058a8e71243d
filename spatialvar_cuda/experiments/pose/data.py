"""The pose sets of a run: finding, splitting and batching them."""

import operator
import os
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...pose import Augmentation, Crops, People, read_coco, read_lsp, read_lspet, read_mpii
from ...training import Batches
from ..common.errors import ExperimentError
from ..common.ranks import Ranks
from ..common.results import digest
from .settings import PoseSettings

#: Where each set comes from.
SETS = {
    "lsp": "http://sam.johnson.io/research/lsp.html",
    "lspet": "http://sam.johnson.io/research/lspet.html",
    "mpii": "http://human-pose.mpi-inf.mpg.de/",
    "coco": "https://cocodataset.org/#download",
}

_HELD_OUT_SHARE = 0.2


def load(names: Sequence[str], data: Path | None, skip_missing: bool = False) -> People:
    """Merge the sets in ``data/pose/``. A person that several files list counts once."""
    root = data or os.environ.get("SPATIALVAR_DATA")
    if not root:
        raise ExperimentError("Pass --data, or set SPATIALVAR_DATA, to the folder of pose/<set>/.")
    folders = [Path(root, "pose", name).expanduser() for name in names]
    people = reduce(operator.add, (part for f in folders for part in _read(f, skip_missing)))
    rows = {(image, people.joints[row].tobytes()): row for row, image in enumerate(people.images)}
    return people[list(rows.values())]


def _read(folder: Path, skip_missing: bool) -> list[People]:
    name = folder.name
    if not folder.is_dir():
        raise ExperimentError(f"There is no folder {folder}. Unpack {SETS[name]} into it.")
    if name in ("lsp", "lspet"):
        return [(read_lsp if name == "lsp" else read_lspet)(folder, skip_missing=skip_missing)]
    if name == "mpii":
        # The JSON form often comes with an mpii_gt_val.mat, which is not the official file.
        official = "mpii_human_pose*.mat"
        files = _annotations(folder, official, f"*/{official}", "annot*/*.json")
        return [read_mpii(file, folder / "images", skip_missing=skip_missing) for file in files]
    return [
        read_coco(
            file,
            folder / ("train2017" if "train" in file.name else "val2017"),
            skip_missing=skip_missing,
        )
        for file in _annotations(folder, "annotations/person_keypoints_*.json")
    ]


def _annotations(folder: Path, *patterns: str) -> list[Path]:
    """The files of the first pattern that has any."""
    for pattern in patterns:
        if files := sorted(folder.glob(pattern)):
            return files
    raise ExperimentError(f"{folder} has no annotations. Expected {' or '.join(patterns)}.")


def fingerprint(people: People) -> str:
    """Tells one set of annotations from another, wherever it is stored."""
    names = "\n".join(image.name for image in people.images).encode()
    return digest(names + people.joints.astype("<f4").tobytes())


def split(people: People, settings: PoseSettings, seed: int) -> dict[str, Crops]:
    """``"train"`` and perhaps ``"held_out"``. The people of one image stay together."""
    generator = np.random.default_rng(seed)
    people = people[np.sort(generator.permutation(len(people))[: settings.max_rows])]
    parts = {"train": people}
    if settings.held_out:
        numbers = {image: number for number, image in enumerate(dict.fromkeys(people.images))}
        places = generator.permutation(len(numbers))[[numbers[image] for image in people.images]]
        held = places < _HELD_OUT_SHARE * len(numbers)
        parts = {"train": people[~held], "held_out": people[held]}
    if len(parts["train"]) < settings.batch_size:
        raise ExperimentError(
            f"There are {len(parts['train'])} people to train on, fewer than one batch of "
            f"{settings.batch_size}. Lower --batch-size, or add data."
        )
    size = settings.hourglass.heatmap_size
    return {name: Crops(part, size, settings.margin) for name, part in parts.items()}


class TrainingBatches:
    """This rank's share of each augmented batch. It depends on the seed and the epoch alone.

    An epoch's last, incomplete batch is left out, so that all ranks have equal shares.
    """

    def __init__(
        self, crops: Crops, settings: PoseSettings, seed: int, ranks: Ranks, workers: int | None
    ) -> None:
        on_gpu = ranks.device.type == "cuda"
        if workers is None:
            workers = 4 if on_gpu else 0
        self._order = Batches(torch.arange(len(crops)), batch_size=settings.batch_size, seed=seed)
        self._size, self._ranks = settings.batch_size, ranks
        self._steps: list[tuple[int, list[int]]] = []  # The sampler stays in the main process.
        self._loader = DataLoader(
            _Augmented(crops, settings.augmentation, seed),
            batch_size=None,
            sampler=self._steps,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=on_gpu,
        )
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._order.set_epoch(epoch)
        whole = (rows[: self._size].tolist() for (rows,) in self._order if len(rows) >= self._size)
        self._steps[:] = [(epoch, self._ranks.share(rows)) for rows in whole]

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        return iter(self._loader)


class _Augmented(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, crops: Crops, augmentation: Augmentation, seed: int) -> None:
        self._crops, self._augmentation, self._seed = crops, augmentation, seed

    def __getitem__(self, step: tuple[int, list[int]]) -> tuple[Tensor, Tensor]:
        epoch, rows = step
        return self._crops.batch(rows, self._augmentation, (self._seed, epoch))


def plain_batches(crops: Crops, batch_size: int, ranks: Ranks) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share of the crops, in order and on its device."""
    rows = ranks.share(range(len(crops)))
    for start in range(0, len(rows), batch_size):
        images, joints = crops.batch(rows[start : start + batch_size])
        yield images.to(ranks.device), joints.to(ranks.device)
