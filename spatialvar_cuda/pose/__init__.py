"""Human pose with a covariance over all joints. Needs the ``pose`` extra."""

from ._crops import Augmentation, Crops
from ._drawing import draw_crops, draw_pose
from ._head import Covariance, PoseHead
from ._heatmaps import heatmap_loss, heatmap_targets, soft_argmax
from ._hourglass import HourglassConfig, StackedHourglass
from ._model import PoseModel
from ._pck import pck
from ._people import People, PoseDataError
from ._readers import read_coco, read_lsp, read_lspet, read_mpii
from ._skeleton import LSP_SKELETON, Skeleton

__all__ = [
    "LSP_SKELETON",
    "Augmentation",
    "Covariance",
    "Crops",
    "HourglassConfig",
    "People",
    "PoseDataError",
    "PoseHead",
    "PoseModel",
    "Skeleton",
    "StackedHourglass",
    "draw_crops",
    "draw_pose",
    "heatmap_loss",
    "heatmap_targets",
    "pck",
    "read_coco",
    "read_lsp",
    "read_lspet",
    "read_mpii",
    "soft_argmax",
]
