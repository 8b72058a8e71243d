"""Human pose with a covariance over all joints. Needs the ``pose`` extra."""

from ._heatmaps import heatmap_loss, heatmap_targets, soft_argmax
from ._hourglass import HourglassConfig, StackedHourglass

__all__ = ["HourglassConfig", "StackedHourglass", "heatmap_loss", "heatmap_targets", "soft_argmax"]
