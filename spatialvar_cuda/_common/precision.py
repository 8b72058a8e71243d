"""Keeps what was measured on the data out of half precision."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from .torch_private import own_buffers


class WideBuffers(nn.Module):
    """A module whose own buffers keep their dtype under ``half()`` and ``bfloat16()``.

    They are in the data's units, so float16 would overflow and bfloat16 would move the centre.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(own_buffers(self))
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = own_buffers(self)[name]
            if old is not None and new is not None and new.element_size() < 4:
                own_buffers(self)[name] = old.to(new.device)
        return self
