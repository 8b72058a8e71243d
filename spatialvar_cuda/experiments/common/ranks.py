"""The processes that work on one run together, under ``torchrun`` or alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run on ``count`` threads inside."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Ranks:
    """This process among ``count``. Rank 0 leads: it alone writes the report."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    @contextmanager
    def joined(
        cls, device: torch.device, threads: int = 1, in_step: bool = False
    ) -> Iterator[Self]:
        """Join the processes that ``torchrun`` started, if there are others.

        Args:
            in_step: they train one model together. Otherwise they only exchange records, may
                share a GPU, and may finish hours apart.
        """
        ranks = cls(device, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if ranks.count > 1:
            backend = "nccl" if in_step and device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=None if in_step else timedelta(days=30))
        try:
            with torch_threads(threads):
                yield ranks
            # Gloo's threads need the GIL to free the last gather's tensors. If Python exits first,
            # the rank aborts, and torchrun kills rank 0 before it has written the report.
            if ranks.count > 1:
                dist.barrier()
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
