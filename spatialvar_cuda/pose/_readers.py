"""Readers for LSP, LSPET, MPII and COCO keypoints, each in its own layout.

Positions are kept as the files give them. People with fewer than two distinct labelled positions
are left out, since nothing says where to crop them.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from ._people import People, PoseDataError
from ._skeleton import LSP_SKELETON, Skeleton

_MPII_JOINTS = 16
# MPII's index of each LSP joint. Its upper neck is LSP's neck; pelvis and thorax are dropped.
_MPII_TO_LSP = [0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15, 8, 9]
_BAD_CONTENT = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError),
    *(MatReadError, zlib.error, NotImplementedError),  # The last is SciPy's for MATLAB 7.3.
)


def read_lsp(folder: str | Path, *, skip_missing: bool = False) -> People:
    """Leeds Sports Pose: ``joints.mat`` and ``images/``. Its flag marks occlusion, so all count.

    Args:
        skip_missing: Leave out people whose image is absent, instead of raising.
    """
    path = Path(folder, "joints.mat")
    with _reading(path, "LSP"):
        table = _joint_table(path, (3, 14)).transpose(2, 1, 0)
        images = [Path(folder, "images", f"im{i + 1:04}.jpg") for i in range(len(table))]
        return _people(LSP_SKELETON, images, table[..., :2], True, skip_missing)


def read_lspet(folder: str | Path, *, skip_missing: bool = False) -> People:
    """LSP Extended, laid out like LSP. Here flag 0 means unlabelled, and the position is junk."""
    path = Path(folder, "joints.mat")
    with _reading(path, "LSPET"):
        table = _joint_table(path, (14, 3)).transpose(2, 0, 1)
        images = [Path(folder, "images", f"im{i + 1:05}.jpg") for i in range(len(table))]
        return _people(LSP_SKELETON, images, table[..., :2], table[..., 2] > 0, skip_missing)


def read_mpii(annotations: str | Path, images: str | Path, *, skip_missing: bool = False) -> People:
    """MPII Human Pose, on LSP's 14 joints.

    Args:
        annotations: The official ``.mat``, which lists only labelled joints, or the common
            ``.json``, in which ``joints_vis`` 0 means unlabelled.
        images: The folder of images.
    """
    path = Path(annotations)
    with _reading(path, "MPII"):
        records = list(_mpii_mat(path) if path.suffix.lower() == ".mat" else _mpii_json(path))
        table = np.reshape([rows for _, rows in records], (len(records), _MPII_JOINTS, 3))
        table = table[:, _MPII_TO_LSP]
        paths = [Path(images, name) for name, _ in records]
        return _people(LSP_SKELETON, paths, table[..., :2], table[..., 2] > 0, skip_missing)


def read_coco(annotations: str | Path, images: str | Path, *, skip_missing: bool = False) -> People:
    """COCO keypoints, on the file's own joints. Flag 0 means unlabelled; crowds are left out.

    Args:
        annotations: Such as ``person_keypoints_val2017.json``.
        images: The folder of images, such as ``val2017``.
    """
    path = Path(annotations)
    with _reading(path, "COCO keypoint"):
        content = json.loads(path.read_bytes())
        categories = [each for each in content["categories"] if each.get("keypoints")]
        if len(categories) != 1:
            raise ValueError(f"one category must have keypoints, but {len(categories)} do")
        (category,) = categories
        limbs = tuple((start - 1, end - 1) for start, end in category.get("skeleton", ()))
        skeleton = Skeleton(tuple(category["keypoints"]), limbs)
        names = {image["id"]: image["file_name"] for image in content["images"]}
        records = [
            record
            for record in content["annotations"]
            if record["category_id"] == category["id"] and not record.get("iscrowd")
        ]
        table = np.array([record["keypoints"] for record in records], dtype=float)
        table = table.reshape(len(records), len(skeleton.names), 3)
        paths = [Path(images, names[record["image_id"]]) for record in records]
        return _people(skeleton, paths, table[..., :2], table[..., 2] > 0, skip_missing)


@contextmanager
def _reading(path: Path, layout: str) -> Iterator[None]:
    """Name the file in whatever goes wrong with its contents."""
    if not path.is_file():
        raise PoseDataError(f"The {layout} annotations {path} are missing.")
    try:
        yield
    except PoseDataError:
        raise
    except _BAD_CONTENT as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise PoseDataError(f"Cannot read {path} as {layout} annotations: {cause}") from error


def _joint_table(path: Path, leading: tuple[int, int]) -> np.ndarray:
    table = loadmat(path)["joints"]
    if table.ndim != 3 or table.shape[:2] != leading:
        raise ValueError(
            f"joints must have shape ({leading[0]}, {leading[1]}, N), got {table.shape}. "
            "LSP has (3, 14, N) and LSPET (14, 3, N)."
        )
    return np.asarray(table, dtype=float)


def _mpii_json(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    records = json.loads(path.read_bytes())
    if not isinstance(records, list):
        raise ValueError("it must be a list with one record for each person")
    for record in records:
        name = record["image"]
        if "joints" in record:  # The test split has none.
            yield name, np.column_stack((record["joints"], record["joints_vis"])).astype(float)


def _mpii_mat(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    release = loadmat(path, squeeze_me=True, struct_as_record=False)["RELEASE"]
    for entry in np.atleast_1d(release.annolist):
        for person in _structs(entry, "annorect"):
            rows = np.zeros((_MPII_JOINTS, 3))
            for points in _structs(person, "annopoints"):
                for point in _structs(points, "point"):
                    rows[int(point.id)] = point.x, point.y, 1
            yield str(entry.image.name), rows


def _structs(parent: Any, field: str) -> np.ndarray:
    """MATLAB stores a list of structs as an absent field, an empty one, one struct or an array."""
    return np.atleast_1d(getattr(parent, field, []))


def _people(
    skeleton: Skeleton,
    images: Sequence[Path],
    positions: np.ndarray,
    labelled: np.ndarray | bool,
    skip_missing: bool,
) -> People:
    labelled = labelled & np.isfinite(positions).all(-1)
    people = People(skeleton, images, np.where(labelled[..., None], positions, np.nan))
    people = people[people.boxes[:, 2:].max(1) > 0]
    present = np.array([image.is_file() for image in people.images], dtype=bool)
    if not present.all() and not (skip_missing and present.any()):
        hint = " To go on without them, pass skip_missing (--skip-missing)." * bool(present.any())
        raise PoseDataError(
            f"The image {people.images[int(present.argmin())]} is missing. In all, "
            f"{(~present).sum()} of {len(people)} people have no image.{hint}"
        )
    return people[present]
