"""``spatialvar demo``: three covariance models on generated data, and their ellipses."""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from .._distributions.gaussian import Gaussian
from ..estimator import SpatialVarianceRegressor, Verdict, compare
from ..plots import plot_ellipses
from .common.errors import ExperimentError
from .common.options import at_least
from .common.ranks import torch_threads
from .common.results import write_with
from .data.synthetic import InputNoise

_INPUTS, _TARGETS = 3, 8
_TEST_ROWS = 1000
_ELLIPSES = 14
_PANELS = {
    "constant": ("Constant covariance", "#D55E00"),
    "cholesky": ("Cholesky head", "#009E73"),
    "spatial": ("Spatial Variance", "#0072B2"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("spatialvar_demo.png"), help="default: %(default)s")
    add("--rows", type=at_least(50), default=3000, help="to train on (default: %(default)s)")
    add("--epochs", type=at_least(1), default=100, help="at most (default: %(default)s)")
    add("--seed", type=at_least(0), default=0, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() != ".png" or args.out.is_dir():
        raise ExperimentError(f"--out must name a .png file, got {args.out}.")
    print(
        f"y = f(x + noise), with {_INPUTS} inputs and {_TARGETS} targets. "
        f"Training on {args.rows} generated rows.",
        flush=True,
    )
    source = InputNoise(_INPUTS, _TARGETS, args.seed, noise=0.15)
    (x, y), test = source.sample(args.rows), source.sample(_TEST_ROWS)
    settings = SpatialVarianceRegressor(
        max_epochs=args.epochs, random_state=args.seed, verbose=True
    )
    with torch_threads(1):  # Steps this small gain nothing from more, and stall on a busy machine.
        verdict = compare(x, y, settings, test=test, methods=tuple(_PANELS))
    print(f"\n{verdict}\n")
    figure = _draw(verdict, source, test[0])
    try:
        write_with(figure.savefig, args.out, format="png", dpi=100)
    except OSError as error:
        raise ExperimentError(f"Cannot write {args.out}: {error}. Choose another --out.") from error
    print(f"Predicted and true ellipses: {args.out}")
    return 0


def _draw(verdict: Verdict, source: InputNoise, x: np.ndarray) -> Figure:
    shown = 10 * _ELLIPSES
    truth = Gaussian(*map(torch.from_numpy, source.moments(x[:shown])))
    rows = _spread_out(truth.mean[:, :2])
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    for ax, (name, (title, colour)) in zip(panels, _PANELS.items(), strict=True):
        plot_ellipses(truth[rows], ax=ax, label="true", facecolor="0.82", edgecolor="none")
        predicted = verdict.predictions[name][rows]
        plot_ellipses(predicted, ax=ax, label="predicted", edgecolor=colour, linewidth=1.5)
        ax.set_title(f"{title}: NLL {verdict.nll[name]:.2f}")
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2)
        ax.label_outer()
    figure.suptitle(f"90% ellipses of held-out rows, on 2 of the {_TARGETS} targets")
    return figure


def _spread_out(points: torch.Tensor) -> list[int]:
    """Rows far from one another, so that their ellipses overlap little."""
    rows = [0]
    while len(rows) < _ELLIPSES:
        rows.append(int(torch.cdist(points, points[rows]).amin(1).argmax()))
    return rows
