"""The processes that train one pose model together, under ``torchrun`` or alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among ``count``. Rank 0 leads: it alone reads and writes the run's folder."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    @contextmanager
    def joined(cls, device: torch.device) -> Iterator[Ranks]:
        """Join the processes that ``torchrun`` started, if there are others."""
        ranks = cls(device, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if ranks.count > 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield ranks
            if ranks.count > 1:
                dist.barrier()  # so that no rank exits while a collective is still being freed
        finally:
            if ranks.count > 1:
                dist.destroy_process_group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, rows: Sequence[int]) -> list[int]:
        """This rank's part of ``rows``. In the order of the ranks, the parts make up the whole."""
        start, stop = (len(rows) * rank // self.count for rank in (self.rank, self.rank + 1))
        return list(rows[start:stop])

    def replicate(self, module: nn.Module) -> nn.Module:
        """``module``, with its gradients averaged over the ranks."""
        return module if self.count == 1 else nn.parallel.DistributedDataParallel(module)

    def from_leader(self, produce: Callable[[], T]) -> T:
        """What ``produce`` returns on rank 0, where alone it runs."""
        box: list[Any] = [produce() if self.leads else None]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value``, in their order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values
