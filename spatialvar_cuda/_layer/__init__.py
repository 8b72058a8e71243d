"""The drop-in layer."""

from .layer import SpatialVariance

__all__ = ["SpatialVariance"]
