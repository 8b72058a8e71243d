"""``spatialvar reproduce heldout``: the estimator's defaults against baselines, on unseen rows."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ..._common.files import write_atomically
from ..._distributions.gaussian import Gaussian
from ...calibration import Conformal
from ...estimator import SpatialVarianceRegressor, Verdict, compare
from ..common.errors import ExperimentError
from ..common.jobs import WorkItem, complete
from ..common.options import at_least
from ..common.ranks import Ranks
from ..common.results import Key, Run, TrialRecord, digest
from ..data import uci
from . import peer
from .report import BASELINES, LEVEL, MISSING, report
from .splits import MAX_ROWS, MAX_ROWS_WIDE, NOISE, Split, hide_targets, split_noise, split_table

_SETS = (*uci.NAMES, NOISE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sets", nargs="+", choices=_SETS, default=_SETS, metavar="SET", help=", ".join(_SETS))
    add("--seeds", nargs="+", type=at_least(0), default=[0, 1, 2], help="default: 0 1 2")
    add("--epochs", type=at_least(1), help="at most this many (default: the estimator's)")
    add("--all-rows", action="store_true", help="lift the cap on training rows")
    add("--no-ngboost", action="store_true", help="leave out NGBoost, which takes most of the time")
    add("--only-constant", action="store_true", help="no other baseline, and no missing targets")
    add("--data", type=Path, help="a folder of data sets (default: $SPATIALVAR_DATA, or download)")
    add("--out", type=Path, default=Path("results"), help="holds a folder for each run")


def run(args: argparse.Namespace) -> int:
    ngboost = not (args.no_ngboost or args.only_constant)
    if ngboost and importlib.util.find_spec("ngboost") is None:
        raise ExperimentError("NGBoost is missing. Run pip install ngboost, or pass --no-ngboost.")
    estimator = SpatialVarianceRegressor()
    if args.epochs:
        estimator.set_params(max_epochs=args.epochs)
    settings = {
        "estimator": estimator.get_params(),
        "ngboost": peer.SETTINGS if ngboost else None,
        "max_rows": None if args.all_rows else (MAX_ROWS, MAX_ROWS_WIDE),
        "only_constant": args.only_constant,
    }
    study = Run(args.out, "heldout", settings)
    tables = {name: uci.load(name, args.data) for name in args.sets if name != NOISE}
    jobs = []
    for seed in dict.fromkeys(args.seeds):
        seeded = SpatialVarianceRegressor(**estimator.get_params() | {"random_state": seed})
        for name in dict.fromkeys(args.sets):
            real = name in tables
            split = (
                split_table(tables[name], seed, not args.all_rows) if real else split_noise(seed)
            )
            cache = study.folder / f"ngboost-{name}-{seed}.npz" if ngboost and real else None
            baselines = ("constant",) if args.only_constant else BASELINES
            work = {"complete": partial(_complete_rows, seeded, split, baselines, cache)}
            if real and not args.only_constant:
                work["missing"] = partial(_missing_targets, seeded, split)
            jobs += [_job(Key(name, part, seed), split, each) for part, each in work.items()]
    # One thread, so that CPU time is the time on one thread.
    with Ranks.joined(torch.device("cpu")) as ranks, threadpool_limits(1):
        # The first fit pays for imports.
        SpatialVarianceRegressor(max_epochs=1).fit(np.eye(8), np.eye(8))
        results = complete(study, jobs, ranks)
    if results:
        text = report([results.records[key] for job in jobs for key in job.trials])
        write_atomically(study.folder / "report.md", text.encode())
        print(f"{text}\nWritten to {study.folder}")
    return 0


def _job(key: Key, split: Split, work: Callable[[], TrialRecord]) -> WorkItem:
    known = {"data": digest(split.y.astype(np.float32).tobytes()), "rows": len(split.x)}
    return WorkItem({key: known}, split.y.size, lambda _: [work()])


def _complete_rows(
    estimator: SpatialVarianceRegressor,
    split: Split,
    baselines: tuple[str, ...],
    ngboost_cache: Path | None,
) -> TrialRecord:
    start = time.process_time()
    estimator.fit(split.x, split.y)
    seconds = {"spatial": time.process_time() - start}
    test, target = (split.x_test, split.y_test), torch.from_numpy(split.y_test)
    predictions = compare(split.x, split.y, estimator, test=test, methods=baselines).predictions
    predictions["spatial"] = ours = estimator.predict_distribution(split.x_test)
    crash = None
    if ngboost_cache is not None:
        assert isinstance(estimator.random_state, int)
        theirs = peer.cached_prediction(ngboost_cache, split, estimator.random_state)
        if "crash" in theirs:
            crash = str(theirs["crash"])
        else:
            mean, covariance = (torch.from_numpy(theirs[name]) for name in ("mean", "covariance"))
            dist = Gaussian(mean, (covariance + covariance.mT) / 2, validate_args=False)
            if dist.log_prob(target).isfinite().all():
                predictions["ngboost"], seconds["ngboost"] = dist, float(theirs["seconds"])
            else:
                crash = "a predicted covariance is not positive definite"
    return _scores(Verdict(predictions, target, LEVEL, unit=1.0)) | {
        "seconds": seconds,
        "ngboost_crash": crash,
        "terms_share": float(1 - ours.shares().residual.mean()),
    }


def _missing_targets(estimator: SpatialVarianceRegressor, split: Split) -> TrialRecord:
    """Training, calibration and test rows all lose targets."""
    assert isinstance(estimator.random_state, int)
    split = hide_targets(split, MISSING, estimator.random_state)
    dist = estimator.fit(split.x, split.y).predict_distribution(split.x_test)
    return {"conformal": _conformal_coverage(dist, torch.from_numpy(split.y_test))}


def _scores(verdict: Verdict) -> TrialRecord:
    differences = {
        name: {score: verdict.difference("spatial", name, score) for score in ("nll", "cmae")}
        for name in verdict.nll
    }
    return {
        "nll": verdict.nll,
        "cmae": verdict.cmae,
        "coverage": verdict.coverage,
        "spatial_less": differences,
        "conformal": _conformal_coverage(verdict.predictions["spatial"], verdict.target),
    }


def _conformal_coverage(dist: Gaussian, target: torch.Tensor) -> float:
    """Calibrate on one half of the held-out rows and count on the other, both ways round."""
    first, second = (~target.isnan().all(1)).nonzero().flatten().chunk(2)
    inside = [
        Conformal(dist[known], target[known]).region(dist[new], LEVEL).contains(target[new])
        for known, new in ((first, second), (second, first))
    ]
    return float(torch.cat(inside).double().mean())
