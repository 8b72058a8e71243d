"""Pictures of predicted distributions. Each function draws on ``ax``, or on new axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from torch import Tensor

from ._distributions.base import Predictive
from .calibration import Region, ellipses, scored_levels

__all__ = ["plot_calibration", "plot_correlations", "plot_ellipses"]

_MAX_LABELLED_TARGETS = 12


def plot_ellipses(
    dist: Predictive | Region,
    pair: tuple[int, int] = (0, 1),
    *,
    level: float = 0.9,
    ax: Axes | None = None,
    label: str | None = None,
    **style: Any,
) -> Axes:
    """One ellipse per row, on the two targets of ``pair``.

    Args:
        dist: A distribution, drawn at ``level``, or a calibrated region, which has its own level.
        style: Properties of ``matplotlib.patches.Ellipse``.
    """
    shapes = dist.ellipses(*pair) if isinstance(dist, Region) else ellipses(dist, *pair, level)
    ax = ax or pyplot.subplots()[1]
    style = {"fill": "facecolor" in style, "edgecolor": "C0"} | style
    centres, sizes = (part.reshape(-1, 2).tolist() for part in (shapes.centre, shapes.semi_axes))
    for (x, y), (a, b), angle in zip(centres, sizes, shapes.angle.flatten().tolist(), strict=True):
        ax.add_patch(Ellipse((x, y), 2 * a, 2 * b, angle=math.degrees(angle), label=label, **style))
        label = None
    ax.autoscale_view()
    ax.set(xlabel=f"target {pair[0]}", ylabel=f"target {pair[1]}")
    return ax


def plot_correlations(
    dist: Predictive, names: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """The correlation matrix, averaged over rows. Pass ``dist[i]`` for one row's."""
    n = dist.event_shape[0]
    if names is not None and len(names) != n:
        raise ValueError(f"names must name all {n} targets, got {len(names)}.")
    covariance = dist.covariance_float64.detach().reshape(-1, n, n)
    deviation = covariance.diagonal(dim1=1, dim2=2).sqrt()
    matrix = (covariance / deviation[:, :, None] / deviation[:, None, :]).nanmean(0).cpu().numpy()
    ax = ax or pyplot.subplots(layout="constrained")[1]
    image = ax.imshow(matrix, vmin=-1, vmax=1, cmap="RdBu_r")
    ax.figure.colorbar(image, ax=ax, label="correlation")
    if names is not None or n <= _MAX_LABELLED_TARGETS:
        labels = [str(name) for name in (range(n) if names is None else names)]
        ax.set_xticks(range(n), labels, rotation=0 if names is None else 90)
        ax.set_yticks(range(n), labels)
    if n <= _MAX_LABELLED_TARGETS:
        for (i, j), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 else "black"
            ax.text(j, i, f"{value:.2f}", ha="center", va="center", color=colour, size="x-small")
    return ax


def plot_calibration(
    dists: Predictive | Mapping[str, Predictive], target: Tensor, *, ax: Axes | None = None
) -> Axes:
    """The share of rows inside each ellipsoid, against the mass that it claims.

    Below the diagonal the predictions are overconfident.
    """
    ax = ax or pyplot.subplots()[1]
    claimed = torch.linspace(0, 1, 101, dtype=torch.float64)
    ax.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    for name, dist in (dists if isinstance(dists, Mapping) else {"prediction": dists}).items():
        levels = scored_levels(dist, target).cpu().sort().values
        inside = torch.searchsorted(levels, claimed, right=True) / len(levels)
        ax.plot(claimed.numpy(), inside.numpy(), label=name)
    ax.set(xlabel="claimed coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    ax.legend(frameon=False)
    return ax
