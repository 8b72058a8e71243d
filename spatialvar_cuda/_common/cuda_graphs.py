"""What a CUDA graph asks of code that keeps tensors from one call to the next.

A graph holds the addresses that its kernels read, and not the tensors. Memory that was allocated
during the capture is the graph's own, but has no values until the first replay.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_captured: dict[int, Tensor] = {}


def capturing(device: torch.device) -> bool:
    """Whether this thread's work on ``device`` goes into a graph."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def keep_if_captured(tensors: Iterable[Tensor]) -> None:
    """Call this before cached tensors are read. torch does not say when a graph has died."""
    for tensor in tensors:
        if capturing(tensor.device):
            _captured[id(tensor)] = tensor
