"""What the univariate, multivariate and UCI commands share: from options to finished records."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import torch

from ..common.errors import ExperimentError
from ..common.jobs import Job, complete
from ..common.methods import METHODS, Layout
from ..common.options import add_common_arguments, apply_preset, at_least, choose_device
from ..common.reports import Results
from ..common.results import Key, Run
from .problems import Problem, Settings
from .trials import ESTIMATORS, Architecture, run_trials

# The most weights in a stack. Past the first, a CPU step is arithmetic and no longer overhead, so
# separate jobs cost no more and spread better over ranks. The second is 1.6 GB with Adam's state.
_STACK_WEIGHTS = {"cpu": 2_000_000, "cuda": 100_000_000}
# A trial's overhead in one step, in weights that take as long.
_OVERHEAD = 100_000
_RELATIVE_COST = {"mse": 0.5, "spatial": 2.0}


def add_arguments(parser: argparse.ArgumentParser, paper: Mapping[str, Any]) -> None:
    add_common_arguments(parser, [*METHODS, *ESTIMATORS], paper)
    parser.add_argument(
        "--stack", type=at_least(1), help="trials trained side by side (default: by their size)"
    )
    parser.add_argument(
        "--no-cuda-graph", action="store_true", help="launch every step's kernels one by one"
    )


def settings_from(
    args: argparse.Namespace, paper: Mapping[str, Any], quick: Mapping[str, Any]
) -> Settings:
    """Complete ``args`` from the presets, and pick out what affects the results."""
    apply_preset(args, {**paper, **quick} if args.quick else paper)
    apply_preset(args, {"methods": [*METHODS, *(ESTIMATORS if args.held_out else ())]})
    if not args.held_out and (extra := [name for name in args.methods if name in ESTIMATORS]):
        raise ExperimentError(f"--methods {' '.join(extra)} needs --held-out.")
    if args.seed + args.trials > 2**32:
        raise ExperimentError(f"--seed plus --trials must be at most 2**32, got {args.seed}.")
    values = {field.name: getattr(args, field.name) for field in fields(Settings)}
    values["device"] = choose_device(args.device).type
    return Settings(**values)


def reproduce(
    experiment: str,
    args: argparse.Namespace,
    settings: Settings,
    families: Sequence[Sequence[Problem]],
    **more_settings: Any,
) -> Results | None:
    """Finish the run. Rank 0 gets everything in its folder, and other ranks ``None``.

    Args:
        families: problems with the same shapes, which may be trained side by side.
    """
    device = choose_device(args.device)
    run = Run(args.out, experiment, asdict(settings) | more_settings)
    jobs = [
        job
        for family in families
        for job in _jobs(family, args, settings, device, experiment == "univariate")
    ]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.preferred_linalg_library("cusolver")  # MAGMA cannot be captured
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    try:
        records = complete(run, jobs)
    finally:
        torch.set_num_threads(threads)
    return None if records is None else Results(run, records)


def _jobs(
    family: Sequence[Problem],
    args: argparse.Namespace,
    settings: Settings,
    device: torch.device,
    univariate: bool,
) -> Iterator[Job]:
    """Groups depend on the settings alone, so neither resuming nor ranks change a result."""
    x, y = family[0].rows["train"]
    architecture = Architecture(x.shape[1], Layout(y.shape[1], univariate))
    stack = settings.stack or max(1, _STACK_WEIGHTS[device.type] // architecture.weights)
    steps = len(x) / settings.batch_size
    truth = ["truth"] if family[0].truth else []
    for method in [*dict.fromkeys(args.methods), *truth]:
        if method in METHODS:
            size = stack
            cost = settings.epochs * steps * (architecture.weights + _OVERHEAD)
            cost *= _RELATIVE_COST.get(method, 1.0)
        else:
            size, cost = 1, steps * _OVERHEAD * (1 if method == "truth" else 20)
        for start in range(0, len(family), size):
            group = family[start : start + size]
            yield Job(
                keys=[Key(problem.case, method, problem.trial) for problem in group],
                data=[problem.data for problem in group],
                cost=cost * len(group),
                work=partial(
                    run_trials,
                    method,
                    group,
                    architecture,
                    settings,
                    device,
                    not args.no_cuda_graph,
                ),
            )
