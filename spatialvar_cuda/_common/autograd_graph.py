"""Walks the graph that autograd has recorded."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def autograd_nodes(output: Tensor) -> Iterator[Any]:
    """Each node of ``output``'s autograd graph."""
    seen, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            stack.extend(child for child, _ in node.next_functions)
