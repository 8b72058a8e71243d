"""Run the jobs that a run still lacks, in one process or over the ranks of ``torchrun``."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from tqdm import tqdm

from .errors import ExperimentError
from .ranks import Ranks
from .reports import Results
from .results import Key, Run, TrialRecord, new_record


@dataclass(frozen=True)
class WorkItem:
    """A job: work that one rank does in one piece.

    Attributes:
        trials: those that it yields, each with what is known of its record beforehand. That
            includes ``"data"``, a digest which an earlier record must share.
        cost: its expected time, in any unit that the jobs have in common.
        work: returns the rest of each record. It reports each fraction of the job as it is done.
    """

    trials: Mapping[Key, TrialRecord]
    cost: float
    work: Callable[[Callable[[float], object]], Sequence[TrialRecord]]


def complete(run: Run, jobs: Sequence[WorkItem], ranks: Ranks) -> Results | None:
    """Do the unfinished jobs. Rank 0 gets all of the run's records, and other ranks ``None``.

    Ranks exchange their records before and after, so machines need no shared file system.
    """
    planned = {key: known["data"] for job in jobs for key, known in job.trials.items()}
    _check_ranks_agree(ranks.gather((run.header, list(planned.items()))))
    done = _exchange(run.records(), ranks)
    _check_data(run, planned, done)
    mine = _shares([job for job in jobs if job.trials.keys() - done], ranks.count)[ranks.rank]
    with tqdm(
        total=sum(job.cost for job in mine),
        disable=not (ranks.leads and mine),
        bar_format="{percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left{postfix}",
        smoothing=0,
        miniters=0,
        mininterval=1 if sys.stderr.isatty() else 30,  # spare log files
    ) as bar:
        for job in mine:
            for (key, known), found in zip(job.trials.items(), _do(job, bar), strict=True):
                run.save(done.setdefault(key, new_record(key, known | found, ranks.device)))
    done = _exchange(done, ranks)
    if not ranks.leads:
        return None
    for record in done.values():
        run.save(record)
    return Results(run, done)


def _do(job: WorkItem, bar: tqdm) -> list[TrialRecord]:
    case, method, _ = next(iter(job.trials))
    bar.set_postfix_str(f"{case}, {method}", refresh=False)
    start, end = time.process_time(), min(bar.n + job.cost, cast(float, bar.total))
    records = job.work(lambda fraction: bar.update(min(fraction * job.cost, end - bar.n)))
    bar.update(end - bar.n)
    seconds = round((time.process_time() - start) / len(records), 3)
    return [record | {"cpu_seconds": seconds} for record in records]


def _check_ranks_agree(plans: Sequence[object]) -> None:
    if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
        raise ExperimentError(
            f"Rank {others[0]} has other options or other data than rank 0. "
            "Start the same command on every machine."
        )


def _check_data(run: Run, planned: Mapping[Key, str], done: Mapping[Key, TrialRecord]) -> None:
    earlier = {(key.case, key.trial): record["data"] for key, record in done.items()}
    for key, data in planned.items():
        if earlier.get((key.case, key.trial), data) != data:
            raise ExperimentError(
                f"{run.folder} holds results for {key.case} that came from other data. "
                "Restore that data, or choose another --out."
            )


def _shares(jobs: Sequence[WorkItem], ranks: int) -> list[list[WorkItem]]:
    """Longest job first to the least loaded rank; each rank then keeps the given order."""
    loads, owners = [0.0] * ranks, {}
    for i in sorted(range(len(jobs)), key=lambda i: -jobs[i].cost):
        owners[i] = loads.index(min(loads))
        loads[owners[i]] += jobs[i].cost
    return [[job for i, job in enumerate(jobs) if owners[i] == rank] for rank in range(ranks)]


def _exchange(records: dict[Key, TrialRecord], ranks: Ranks) -> dict[Key, TrialRecord]:
    return {key: r for part in reversed(ranks.gather(records)) for key, r in part.items()}
