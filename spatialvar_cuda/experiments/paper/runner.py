"""What the univariate, multivariate and UCI commands share: from options to finished records."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from ..._heads.paper import Layout
from ..common.errors import ExperimentError
from ..common.jobs import WorkItem, complete
from ..common.methods import METHODS
from ..common.options import add_common_arguments, at_least, choose_device, override
from ..common.ranks import Ranks
from ..common.reports import Results
from ..common.results import Key, Run
from .networks import NetworkPair
from .protocol import PaperSettings, TrialData
from .trials import ESTIMATORS, run_trials

# The most weights in a stack. Past the first, a CPU step is arithmetic and no longer overhead, so
# separate jobs cost no more and spread better over ranks. The second is 1.6 GB with Adam's state.
_STACK_WEIGHTS = {"cpu": 2_000_000, "cuda": 100_000_000}
# A trial's overhead in one step, in weights that take as long.
_OVERHEAD = 100_000
_RELATIVE_COST = {"mse": 0.5, "spatial": 2.0}


def add_arguments(parser: argparse.ArgumentParser, paper: PaperSettings) -> None:
    add_common_arguments(parser, [*METHODS, *ESTIMATORS], paper)
    parser.add_argument(
        "--stack", type=at_least(1), help="trials trained side by side (default: by their size)"
    )
    parser.add_argument(
        "--no-cuda-graph", action="store_true", help="launch every step's kernels one by one"
    )


def settings_from(args: argparse.Namespace, preset: PaperSettings) -> PaperSettings:
    """The preset, overridden by whatever the user gave."""
    settings = override(preset, args, device=choose_device(args.device).type)
    args.methods = args.methods or [*METHODS, *(ESTIMATORS if args.held_out else ())]
    if not args.held_out and (extra := [name for name in args.methods if name in ESTIMATORS]):
        raise ExperimentError(f"--methods {' '.join(extra)} needs --held-out.")
    if settings.seeds.stop > 2**32:
        raise ExperimentError(f"--seed plus --trials must be at most 2**32, got {args.seed}.")
    return settings


def reproduce(
    experiment: str,
    args: argparse.Namespace,
    settings: PaperSettings,
    families: Sequence[Sequence[TrialData]],
    **more_settings: Any,
) -> Results | None:
    """Finish the run. Rank 0 gets everything in its folder, and other ranks ``None``.

    Args:
        families: trials with the same shapes, which may be trained side by side.
    """
    device = choose_device(args.device)
    run = Run(args.out, experiment, asdict(settings) | more_settings)
    jobs = [
        job
        for family in families
        for job in _jobs(family, args, settings, device, experiment == "univariate")
    ]
    with Ranks.joined(device, settings.threads) as ranks:
        if device.type == "cuda":
            torch.backends.cuda.preferred_linalg_library("cusolver")  # MAGMA cannot be captured
        return complete(run, jobs, ranks)


def _jobs(
    family: Sequence[TrialData],
    args: argparse.Namespace,
    settings: PaperSettings,
    device: torch.device,
    univariate: bool,
) -> Iterator[WorkItem]:
    """Groups depend on the settings alone, so neither resuming nor ranks change a result."""
    x, y = family[0].rows["train"]
    pair = NetworkPair(x.shape[1], Layout(y.shape[1], univariate))
    stack = settings.stack or max(1, _STACK_WEIGHTS[device.type] // pair.weights)
    steps = len(x) / settings.batch_size
    cuda_graph = not args.no_cuda_graph
    truth = ["truth"] if family[0].truth else []
    for method in [*dict.fromkeys(args.methods), *truth]:
        if method in METHODS:
            size = stack
            cost = settings.epochs * steps * (pair.weights + _OVERHEAD)
            cost *= _RELATIVE_COST.get(method, 1.0)
        else:
            size, cost = 1, steps * _OVERHEAD * (1 if method == "truth" else 20)
        for start in range(0, len(family), size):
            group = family[start : start + size]
            known = {Key(t.case, method, settings.seeds.index(t.seed)): t.known for t in group}
            work = partial(run_trials, method, group, pair, settings, device, cuda_graph)
            yield WorkItem(known, cost * len(group), work)
