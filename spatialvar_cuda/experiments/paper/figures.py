"""The experiments' plots, written into the run's folder."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..common.reports import LABELS, PARTS, Results
from ..common.results import write_with
from .protocol import TrialData

# Okabe and Ito's colours, which stay apart under colour blindness, and a marker each.
_STYLES = {
    "mse": ("#999999", "o"),
    "diagonal": ("#E69F00", "s"),
    "nll": ("#56B4E9", "^"),
    "beta_nll": ("#CC79A7", "v"),
    "faithful": ("#009E73", "D"),
    "spatial": ("#D55E00", "o"),
    "constant": ("#8C7B00", "x"),
    "wasserstein": ("#6A3D9A", "+"),
    "estimator": ("#0072B2", "*"),
    "truth": ("#000000", ""),
}


def draw_univariate(results: Results, trials: Sequence[TrialData]) -> None:
    """A row for each method and a column for each sinusoid, as in Figures 1 and 3."""
    methods = [method for method in results.methods if method != "truth"]
    figure = Figure((0.6 + 3.6 * len(trials), 0.9 + 1.6 * len(methods)), layout="constrained")
    grid = figure.subplots(len(methods), len(trials), sharex=True, sharey=True, squeeze=False)
    for row, method in zip(grid, methods, strict=True):
        row[0].set_ylabel(LABELS[method])
        for axes, trial in zip(row, trials, strict=True):
            _draw_sinusoid(axes, results, trial, method)
    for top, bottom, trial in zip(grid[0], grid[-1], trials, strict=True):
        top.set_title(f"{trial.case} amplitude")
        bottom.set(xlabel="x", xlim=(-5, 5), ylim=(-13, 13))
    figure.suptitle("Mean ± one standard deviation: predicted in colour, true in black", size=10)
    _save(figure, results)


def _draw_sinusoid(axes: Axes, results: Results, trial: TrialData, method: str) -> None:
    x, y = trial.rows["train"]
    axes.plot(x[:1500].numpy(), y[:1500].numpy(), ".", color="0.8", markersize=1.5, zorder=0)
    for name in ("truth", method):
        records = results.trials(trial.case, name)
        if not records or records[0]["diverged"]:
            axes.text(0, 9, "diverged" if records else "not run", ha="center")
            continue
        grid, mean, spread = (np.array(records[0]["curve"][k]) for k in ("x", "mean", "deviation"))
        colour = _STYLES[name][0]
        if name == "truth":
            axes.plot(grid, mean, color=colour, linewidth=0.7)
            axes.plot(grid, mean - spread, grid, mean + spread, color=colour, linewidth=0.3)
        else:
            axes.plot(grid, mean, color=colour, linewidth=1.5)
            axes.fill_between(grid, mean - spread, mean + spread, color=colour, alpha=0.3, lw=0)


def draw_multivariate(results: Results, cases: Sequence[str], scores: Mapping[str, str]) -> None:
    """Each score against the dimension, with standard errors, as in Figure 4."""
    figure = Figure((4.2 * len(scores), 0.6 + 3.4 * len(results.parts)), layout="constrained")
    grid = figure.subplots(len(results.parts), len(scores), squeeze=False)
    dimensions = [int(case) for case in cases]
    for row, part in zip(grid, results.parts, strict=True):
        for axes, (score, title) in zip(row, scores.items(), strict=True):
            for method in results.methods:
                if method == "truth" and score != "cmae":
                    continue  # zero by definition
                means, errors = np.array([results.summary(c, method, part, score) for c in cases]).T
                colour, marker = _STYLES[method]
                axes.plot(dimensions, means, color=colour, marker=marker, label=LABELS[method])
                axes.vlines(dimensions, means - errors, means + errors, color=colour, lw=0.8)
            if score != "cmae" and axes.has_data() and axes.dataLim.y1 > 0:
                axes.set_yscale("log")
            axes.set(xlabel="dimension", xticks=dimensions)
            axes.set_title(f"{title}, {PARTS[part]}", size=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    _save(figure, results)


def draw_uci(
    results: Results, names: Sequence[str], published: Mapping[str, Mapping[str, float]]
) -> None:
    """A bar for each set and method, with its standard error and the published figure."""
    cases = [name for name in names if name in results.cases]
    size = (max(8.0, 1.3 * len(cases)), 0.8 + 3.2 * len(results.parts))
    figure = Figure(size, layout="constrained")
    column = figure.subplots(len(results.parts), squeeze=False)[:, 0]
    width = 0.85 / len(results.methods)
    for axes, part in zip(column, results.parts, strict=True):
        for i, method in enumerate(results.methods):
            means, errors = np.array([results.summary(c, method, part, "cmae") for c in cases]).T
            places = np.arange(len(cases)) + (i + 0.5) * width - 0.425
            axes.bar(places, means, width, color=_STYLES[method][0], label=LABELS[method])
            axes.vlines(places, means - errors, means + errors, color="0.2", lw=0.8)
            if part == "train":
                paper = [published[case].get(method, np.nan) for case in cases]
                label = None if i else "Published"
                axes.plot(places, paper, "D", color="k", mfc="w", markersize=4, label=label)
        axes.set_xticks(range(len(cases)), cases)
        axes.set_ylabel(f"CMAE, {PARTS[part]}")
    figure.legend(*column[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, results)


def _save(figure: Figure, results: Results) -> None:
    path = results.run.folder / f"{results.run.header['experiment']}.png"
    write_with(figure.savefig, path, format="png", dpi=100)
