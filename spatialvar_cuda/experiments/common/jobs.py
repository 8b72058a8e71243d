"""Run the jobs that a run still lacks, in one process or over the ranks of ``torchrun``."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from tqdm import tqdm

from .errors import ExperimentError
from .results import Key, Record, Run


@dataclass(frozen=True)
class Job:
    """Work that one rank does in one piece.

    Attributes:
        keys: the trials that it yields.
        data: for each key, a digest of the data, which an earlier record must share.
        cost: its expected time, in any unit that the jobs have in common.
        work: returns a record for each key. It reports each fraction of the job as it is done.
    """

    keys: Sequence[Key]
    data: Sequence[str]
    cost: float
    work: Callable[[Callable[[float], object]], Sequence[Record]]


def complete(run: Run, jobs: Sequence[Job]) -> dict[Key, Record] | None:
    """Do the unfinished jobs. Rank 0 gets all of the run's records, and other ranks ``None``.

    Ranks exchange their records before and after, so machines need no shared file system.
    """
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    with _process_group(ranks):
        _check_ranks_agree(run, jobs, ranks)
        done = _exchange(run.records(), ranks)
        _check_data(run, jobs, done)
        pending = [job for job in jobs if any(key not in done for key in job.keys)]
        mine = _shares(pending, ranks)[rank]
        with tqdm(
            total=sum(job.cost for job in mine),
            disable=rank > 0 or not mine,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left{postfix}",
            smoothing=0,
            miniters=0,
            mininterval=1 if sys.stderr.isatty() else 30,  # spare log files
        ) as bar:
            for job in mine:
                bar.set_postfix_str(f"{job.keys[0].case}, {job.keys[0].method}", refresh=False)
                _do(job, run, done, bar)
        done = _exchange(done, ranks)
    if rank > 0:
        return None
    for record in done.values():
        run.save(record)
    return done


def _do(job: Job, run: Run, done: dict[Key, Record], bar: tqdm) -> None:
    end = min(bar.n + job.cost, cast(float, bar.total))
    records = job.work(lambda fraction: bar.update(min(fraction * job.cost, end - bar.n)))
    for key, data, record in zip(job.keys, job.data, records, strict=True):
        run.save(done.setdefault(key, {**key._asdict(), "data": data, **record}))
    bar.update(end - bar.n)


def _check_ranks_agree(run: Run, jobs: Sequence[Job], ranks: int) -> None:
    plans = _gather((run.header, [(job.keys, job.data) for job in jobs]), ranks)
    if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
        raise ExperimentError(
            f"Rank {others[0]} has other options or other data than rank 0. "
            "Start the same command on every machine."
        )


def _check_data(run: Run, jobs: Sequence[Job], done: Mapping[Key, Record]) -> None:
    earlier = {(key.case, key.trial): record["data"] for key, record in done.items()}
    for job in jobs:
        for key, data in zip(job.keys, job.data, strict=True):
            if earlier.get((key.case, key.trial), data) != data:
                raise ExperimentError(
                    f"{run.folder} holds results for {key.case} that came from other data. "
                    "Restore that data, or choose another --out."
                )


def _shares(jobs: Sequence[Job], ranks: int) -> list[list[Job]]:
    """Longest job first to the least loaded rank; each rank then keeps the given order."""
    loads, owners = [0.0] * ranks, {}
    for i in sorted(range(len(jobs)), key=lambda i: -jobs[i].cost):
        owners[i] = loads.index(min(loads))
        loads[owners[i]] += jobs[i].cost
    return [[job for i, job in enumerate(jobs) if owners[i] == rank] for rank in range(ranks)]


@contextmanager
def _process_group(ranks: int) -> Iterator[None]:
    if ranks == 1:
        yield
        return
    dist.init_process_group("gloo", timeout=timedelta(days=30))  # ranks finish hours apart
    try:
        yield
        # Gloo's threads need the GIL to free the last gather's tensors. If Python exits first,
        # the rank aborts, and torchrun kills rank 0 before it has written the report.
        dist.barrier()
    finally:
        dist.destroy_process_group()


def _exchange(records: dict[Key, Record], ranks: int) -> dict[Key, Record]:
    return {key: r for part in reversed(_gather(records, ranks)) for key, r in part.items()}


def _gather(value: Any, ranks: int) -> list[Any]:
    gathered = [value] * ranks
    if ranks > 1:
        dist.all_gather_object(gathered, value)
    return gathered
