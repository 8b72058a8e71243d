"""``spatialvar reproduce multivariate``: the paper's Figure 4."""

import argparse

import numpy as np

from ..common.errors import ExperimentError
from ..common.options import at_least
from ..data.synthetic import Multivariate
from . import runner
from .figures import draw_multivariate
from .protocol import PaperSettings, TrialData, split_rows

PAPER = PaperSettings()
QUICK = PaperSettings(trials=2, epochs=6, max_rows=2000)

ROWS_PER_DIMENSION = 1000
MAX_DIMENSION = 64
SCORES = {
    "cmae": "CMAE",
    "covariance_error": "Relative error of the covariance",
    "kl": "KL divergence from the truth",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runner.add_arguments(parser, PAPER)
    parser.add_argument(
        "--dimensions", nargs="+", type=at_least(2), metavar="D", help="default: 4 6 ... 20"
    )


def run(args: argparse.Namespace) -> int:
    settings = runner.settings_from(args, QUICK if args.quick else PAPER)
    dimensions = args.dimensions or ((4, 6, 8) if args.quick else range(4, 21, 2))
    if max(dimensions) > MAX_DIMENSION:
        raise ExperimentError(
            f"--dimensions must be at most {MAX_DIMENSION}, got {max(dimensions)}. "
            "The paper's networks have 21·d⁴ weights, which is 350 million at that limit."
        )
    families = [draw_trials(d, settings) for d in dict.fromkeys(dimensions)]
    if results := runner.reproduce("multivariate", args, settings, families):
        cases = sorted(results.cases, key=int)
        draw_multivariate(results, cases, SCORES)
        results.publish(
            [
                results.table(f"{title} by dimension", cases, part, score)
                for part in results.parts
                for score, title in SCORES.items()
            ]
        )
    return 0


def draw_trials(d: int, settings: PaperSettings) -> list[TrialData]:
    """Each trial has its own distribution."""
    family = []
    for seed in settings.seeds:
        rng = np.random.default_rng([seed, 2, d])
        truth = Multivariate.draw(d, rng)
        rows = split_rows(*truth.sample(ROWS_PER_DIMENSION * d, rng), seed, settings)
        family.append(TrialData(str(d), seed, rows, truth))
    return family
