"""``spatialvar reproduce uci``: the paper's Table 2."""

import argparse
from pathlib import Path

from ..common.methods import METHODS
from ..common.results import digest
from ..data.uci import NAMES, Table, load, split_columns
from . import runner
from .figures import draw_uci
from .protocol import PaperSettings, TrialData, split_rows

PAPER = PaperSettings()
QUICK = PaperSettings(trials=3, epochs=15, max_rows=1000)

# CMAE on the training rows, in the order of METHODS. The MSE column is from the ICML version.
_TABLE_2 = {
    "abalone": (2.54, 5.49, 3.28, 2.85, 2.96, 1.83),
    "air": (4.31, 8.03, 3.42, 5.67, 3.27, 2.27),
    "appliances": (1.79, 11.71, 2.41, 4.89, 1.79, 1.39),
    "concrete": (6.15, 7.86, 4.16, 7.21, 3.93, 2.82),
    "electrical": (7.91, 10.06, 7.14, 8.41, 7.36, 4.89),
    "energy": (4.40, 7.12, 5.10, 6.17, 2.90, 2.34),
    "turbine": (4.74, 7.07, 3.40, 5.03, 3.29, 2.40),
    "naval": (0.56, 4.31, 0.18, 1.15, 0.20, 0.28),
    "parkinson": (2.32, 8.56, 1.86, 5.48, 1.68, 2.54),
    "power": (6.01, 8.16, 6.22, 6.73, 5.81, 3.87),
    "red_wine": (5.97, 7.96, 5.81, 6.96, 5.74, 4.05),
    "white_wine": (6.32, 8.44, 7.26, 7.08, 6.89, 4.60),
}
PUBLISHED = {name: dict(zip(METHODS, row, strict=True)) for name, row in _TABLE_2.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runner.add_arguments(parser, PAPER)
    parser.add_argument(
        "--sets", nargs="+", choices=NAMES, metavar="NAME", help=f"of {', '.join(NAMES)}"
    )
    parser.add_argument(
        "--data", type=Path, help="holds uci/<set>/ (default: $SPATIALVAR_DATA, or a download)"
    )


def run(args: argparse.Namespace) -> int:
    settings = runner.settings_from(args, QUICK if args.quick else PAPER)
    sets = args.sets or (("concrete", "energy") if args.quick else NAMES)
    families = [draw_trials(load(name, args.data), settings) for name in dict.fromkeys(sets)]
    if results := runner.reproduce("uci", args, settings, families):
        draw_uci(results, NAMES, PUBLISHED)
        tables = [results.table("CMAE", NAMES, "train", "cmae", PUBLISHED)]
        if settings.held_out:
            tables.append(results.table("CMAE", NAMES, "held_out", "cmae"))
        results.publish([*tables, results.table("NLL", NAMES, results.parts[-1], "nll")])
    return 0


def draw_trials(table: Table, settings: PaperSettings) -> list[TrialData]:
    """Each trial has its own shuffle of the columns."""
    data = digest(table.values.astype("<f4").tobytes())
    family = []
    for seed in settings.seeds:
        split = split_columns(table, seed)
        rows = split_rows(split.x, split.y, seed, settings)
        details = {"data": data, "inputs": list(split.inputs)}
        family.append(TrialData(table.name, seed, rows, details=details))
    return family
