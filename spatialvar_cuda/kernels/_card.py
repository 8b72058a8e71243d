"""What planning needs to know of a GPU."""

import functools
from typing import NamedTuple

import torch

_FULL_RATE_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}  # compute capabilities


class Card(NamedTuple):
    name: str
    multiprocessors: int
    shared_bytes: int  # the most that a block may ask for
    memory_bytes: int
    float64: float  # the time of a float64 multiply-add, in float32 ones


H100 = Card("NVIDIA H100", 132, 227 << 10, 79 << 30, 2)


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """None for any device but a GPU. With no GPU, ``H100`` stands in for one."""
    if device.type != "cuda":
        return None
    if not torch.cuda.is_available():
        return H100
    found = torch.cuda.get_device_properties(device)
    shared = getattr(found, "shared_memory_per_block_optin", 48 << 10)  # ROCm has none
    float64 = 2 if (found.major, found.minor) in _FULL_RATE_FLOAT64 else 64
    return Card(found.name, found.multi_processor_count, shared, found.total_memory, float64)


def free_bytes(device: torch.device, card: Card) -> int:
    """What torch could allocate now, from the driver or from the blocks that it keeps for reuse."""
    if device.type != "cuda" or card is H100 or not torch.cuda.is_available():
        return card.memory_bytes
    free, total = torch.cuda.mem_get_info(device)
    try:
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        reachable = min(free + torch.cuda.memory_reserved(device), allowed)
        return max(0, reachable - torch.cuda.memory_allocated(device))
    except RuntimeError:  # A pluggable allocator keeps no such figures.
        return free
