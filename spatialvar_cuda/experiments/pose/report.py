"""A pose run's tables and pictures."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...pose import Crops, PoseModel, Skeleton, draw_crops
from ..common.methods import METHODS
from ..common.reports import Results
from ..common.results import write_with

_PICTURED = 16
_AVERAGE = "average"

# CMAE on the training images of LSP, LSPET and MPII, in the order of METHODS.
_TABLE_3 = {
    "head_top": (5.53, 5.36, 4.48, 4.63, 5.13, 3.76),
    "neck": (7.88, 7.23, 6.81, 7.14, 6.36, 5.98),
    "left_shoulder": (7.31, 6.95, 5.38, 6.74, 5.32, 4.80),
    "left_elbow": (8.73, 8.17, 5.19, 8.23, 4.94, 4.64),
    "left_wrist": (10.52, 10.01, 7.13, 9.98, 7.18, 6.34),
    "right_shoulder": (7.01, 6.48, 5.11, 6.43, 4.96, 4.46),
    "right_elbow": (8.41, 7.79, 4.86, 7.92, 4.72, 4.41),
    "right_wrist": (10.19, 9.73, 6.89, 9.65, 6.85, 6.12),
    "left_hip": (8.43, 8.11, 6.62, 8.01, 6.67, 6.09),
    "left_knee": (8.53, 8.30, 6.35, 8.13, 6.29, 5.82),
    "left_ankle": (10.53, 11.12, 8.45, 10.12, 8.39, 7.59),
    "right_hip": (8.13, 7.75, 6.43, 7.71, 6.36, 5.79),
    "right_knee": (8.37, 8.17, 6.17, 7.93, 6.22, 5.63),
    "right_ankle": (10.58, 11.20, 8.40, 10.19, 8.37, 7.55),
    _AVERAGE: (8.58, 8.32, 6.31, 8.06, 6.27, 5.64),
}
PUBLISHED = {name: dict(zip(METHODS, row, strict=True)) for name, row in _TABLE_3.items()}

_NOTE = (
    "Distances are in pixels of the paper's 64×64 heatmaps, in which a person's joints span 36.6. "
    "The paper's figures come from its own budget, data and code, and are not comparable."
)


def publish(results: Results, skeleton: Skeleton) -> None:
    """Write and print the report: Table 3, then the other scores on the last part."""
    in_paper = {*skeleton.names, _AVERAGE} == set(PUBLISHED)
    rows = list(PUBLISHED) if in_paper else [*skeleton.names, _AVERAGE]
    table, last = partial(_table, results, rows), results.parts[-1]
    results.publish(
        [
            _NOTE,
            table("CMAE", "train", "cmae", in_paper),
            *(table("CMAE", part, "cmae") for part in results.parts[1:]),
            table("Distance from the mean to the label", last, "error"),
            table("PCK at 0.2 of the torso, in percent", last, "pck"),
            table("NLL of a person", last, "nll"),
        ]
    )


def _table(
    results: Results, rows: Sequence[str], title: str, part: str, score: str, paper: bool = False
) -> str:
    """A shared table has a row for each case, so each joint is made one."""
    records = {}
    for key, record in results.records.items():
        by_row = {_AVERAGE: record.get("scores", {}), **record.get("joints", {})}
        for row in rows:
            scores = by_row.get(row, {})
            if score in scores.get(part, {}) or (record["diverged"] and row == _AVERAGE):
                records[key._replace(case=row)] = record | {"scores": scores}
    by_joint = Results(results.run, records)
    return by_joint.table(title, rows, part, score, PUBLISHED if paper else None)


def draw_batch(batch: Sequence[Tensor], skeleton: Skeleton, path: Path) -> None:
    """Some crops as the models see them in training."""
    crops, joints = (tensor[:_PICTURED] for tensor in batch)
    write_with(draw_crops(crops, skeleton, joints).save, path, format="PNG")


@torch.no_grad()
def draw_predictions(model: PoseModel, crops: Crops, path: Path) -> None:
    """The first few people of ``crops``, with the model's skeletons and ellipses."""
    images, _ = crops.batch(range(min(_PICTURED, len(crops))))
    dist = model(images.to(next(model.parameters()).device))
    sheet = draw_crops(images, model.skeleton, dist.mean, dist.covariance_float64)
    write_with(sheet.save, path, format="PNG")
