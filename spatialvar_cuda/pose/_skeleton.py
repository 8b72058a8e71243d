"""Which joints there are, and how they connect."""

from dataclasses import dataclass

_OTHER_SIDE = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class Skeleton:
    """Joint names in order, and the pairs of indices that a limb joins.

    Names that begin with ``left_`` and ``right_`` are the person's own sides, and come in pairs.
    """

    names: tuple[str, ...]
    limbs: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        if len(set(self.names)) != len(self.names):
            raise ValueError(f"names must all differ, got {self.names}.")
        if not all(0 <= joint < len(self.names) for limb in self.limbs for joint in limb):
            raise ValueError(f"limbs must index {len(self.names)} joints, got {self.limbs}.")
        if lone := [name for name in self.names if _mirrored(name) not in self.names]:
            raise ValueError(f"names must come in left and right pairs, but {lone} have none.")

    def index(self, name: str) -> int:
        """The position of the joint called ``name``."""
        if name not in self.names:
            raise ValueError(f"There is no joint {name!r}. Choose from {', '.join(self.names)}.")
        return self.names.index(name)

    @property
    def mirror(self) -> list[int]:
        """For each joint, the one that it becomes in a mirror."""
        return [self.names.index(_mirrored(name)) for name in self.names]


def _mirrored(name: str) -> str:
    side, separator, part = name.partition("_")
    return _OTHER_SIDE.get(side, side) + separator + part


#: The 14 joints that LSP, LSPET and MPII share, in LSP's order.
LSP_SKELETON = Skeleton(
    names=(
        *("right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle"),
        *("right_wrist", "right_elbow", "right_shoulder"),
        *("left_shoulder", "left_elbow", "left_wrist", "neck", "head_top"),
    ),
    limbs=(
        *((0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (2, 8), (3, 9)),
        *((6, 7), (7, 8), (8, 12), (12, 9), (9, 10), (10, 11), (12, 13)),
    ),
)
