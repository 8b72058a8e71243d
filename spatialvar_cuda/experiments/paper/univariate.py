"""``spatialvar reproduce univariate``: the paper's Figures 1 and 3."""

import argparse

import numpy as np
import torch

from ..data.synthetic import AMPLITUDES, Sinusoid
from . import runner
from .figures import draw_univariate
from .protocol import PaperSettings, TrialData, split_rows

PAPER = PaperSettings(trials=1, lr=1e-3)
QUICK = PaperSettings(trials=1, lr=1e-3, epochs=5, max_rows=12_000)

ROWS = 50_000
SCORES = {
    "mean_error": "Root mean square distance from the true mean",
    "covariance_error": "Relative error of the variance",
    "nll": "NLL",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runner.add_arguments(parser, PAPER)
    parser.add_argument(
        "--sets", nargs="+", choices=AMPLITUDES, help="the amplitudes 5, |x| and 5 - |x|"
    )


def run(args: argparse.Namespace) -> int:
    settings = runner.settings_from(args, QUICK if args.quick else PAPER)
    sets = [name for name in AMPLITUDES if name in (args.sets or AMPLITUDES)]
    # The sinusoids are trained side by side, so their choice is one of the run's settings.
    family = [trial for name in sets for trial in draw_trials(name, settings)]
    if results := runner.reproduce("univariate", args, settings, [family], sets=sets):
        draw_univariate(results, [trial for trial in family if trial.seed == settings.seed])
        part = results.parts[-1]
        results.publish([results.table(title, sets, part, s) for s, title in SCORES.items()])
    return 0


def draw_trials(amplitude: str, settings: PaperSettings) -> list[TrialData]:
    """Each trial has its own sample."""
    truth = Sinusoid(amplitude)
    grid = torch.linspace(-5, 5, 400)[:, None]
    family = []
    for seed in settings.seeds:
        rows = split_rows(*truth.sample(ROWS, np.random.default_rng([seed, 2])), seed, settings)
        family.append(TrialData(amplitude, seed, rows, truth, grid))
    return family
