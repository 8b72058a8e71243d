"""The options that ``curvature``, ``explain`` and the layer share."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from ..kernels import _card
from ..kernels._backend import Backend, check_backend

Strategy = Literal["auto", "jets", "sweep", "autodiff", "sketch"]
STRATEGIES = get_args(Strategy)
CPU_MEMORY_LIMIT = 2**30
DEFAULT_PROBES = 64


@dataclass(frozen=True)
class Options:
    """See ``curvature`` for the meaning of each."""

    strategy: Strategy = "auto"
    backend: Backend = "auto"
    at: str | None = None
    order: int = 2
    differentiable: bool = False
    memory_limit: float | None = None
    probes: int | None = None

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {STRATEGIES}, got {self.strategy!r}.")
        check_backend(self.backend)
        if self.at is not None and not isinstance(self.at, str):
            raise TypeError(f"at must be the name of a submodule, got {type(self.at).__name__}.")
        if self.order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, got {self.order!r}.")
        if not isinstance(self.differentiable, bool):
            raise TypeError(f"differentiable must be True or False, got {self.differentiable!r}.")
        limit = self.memory_limit
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"memory_limit must be a positive number of bytes, got {limit!r}.")
        if self.probes is not None:
            if self.strategy != "sketch":
                raise ValueError(
                    f'probes is for strategy="sketch" alone, got strategy={self.strategy!r}.'
                )
            if not isinstance(self.probes, int) or self.probes < 1:
                raise ValueError(f"probes must be a positive integer, got {self.probes!r}.")

    def limit_on(self, device: torch.device) -> float:
        """``memory_limit``, which on a GPU is by default a third to two thirds of what is free.

        It is a power of two there, so that a plan outlasts small changes.
        """
        if self.memory_limit is not None:
            return self.memory_limit
        if (card := _card.card_of(device)) is None:
            return CPU_MEMORY_LIMIT
        return 1 << max(1, _card.free_bytes(device, card) // 3).bit_length()
