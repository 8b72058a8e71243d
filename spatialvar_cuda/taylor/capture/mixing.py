"""Finds out from a model's ops, whatever the values, whether one sample can reach another.

Each number carries bits that say which rows of the inputs it came from. An elementwise op passes
on the bits of all its operands, so a gate that is shut or a ``nan_to_num`` hides nothing. Any
other op is run again with NaN in place of the marked numbers, to see where they go.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..._common.torch_private import OpOverload, outside_modes, schema
from ..errors import MixesSamples, Unsupported
from .problem import Problem
from .watch import FILLS, Watch, bind, map_nested, storage_of, tensors_in, written

aten = torch.ops.aten

ROWS = 3  # are followed, and each row of x has a bit
_FIXED = 2**ROWS  # The bits of what is held fixed, such as the context, are those times this.
_ELEMENTWISE = frozenset({"where", "masked_fill", "_to_copy", "clone", "copy", "fill"})
_INDICES = ("index", "indices")
# Reductions that would lose a NaN. A sum over the same axes shows where they read.
_COUNTS = frozenset({"any", "all", "argmax", "argmin", "count_nonzero", "nansum"})


def check_independence(problem: Problem) -> None:
    """Refuse a model that mixes rows of ``x``. Raises ``Unsupported`` if it mixes fixed values."""
    head, tracker = problem.rows(slice(ROWS)), _Tracker()
    head = head.map_rows(lambda rows: tracker.mark(rows, 1 if rows is head.x else _FIXED))
    shared = Unsupported("a context tensor with B rows, or a flag, is shared by all samples")
    try:
        mean = head.mean(lambda point: tracker.mark(point, 1), tracker)
    except Exception as error:  # it needs the whole batch, or the whole of a context tensor
        if any(problem.per_sample[1:]):
            raise shared from error
        return
    if (marks := tracker.marks(mean)) is None:
        return
    foreign = marks & ~(_row_bits(mean) * (1 + _FIXED))
    if (foreign % _FIXED).any():
        raise (
            Unsupported("its steps depend on the whole batch") if tracker.steered else MixesSamples
        )
    if foreign.any():
        raise shared


def _row_bits(rows: Tensor) -> Tensor:
    bits = 2 ** torch.arange(len(rows), dtype=torch.uint8, device=rows.device)
    return bits.view(-1, *[1] * (rows.ndim - 1))


class _Tracker(Watch):
    def __init__(self) -> None:
        super().__init__()
        self._marks: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def marks(self, tensor: Tensor) -> Tensor | None:
        """A view of the bits of each element, or None if its storage has none."""
        storage = storage_of(tensor)
        flat = None if storage is None else self._marks.get(storage)
        if flat is None or len(flat) * tensor.element_size() != storage.nbytes():
            return None
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def mark(self, rows: Tensor, factor: int) -> Tensor:
        """A copy that also has the bit of each row, times ``factor``."""
        rows = rows.clone()
        with outside_modes():
            bits, known = _row_bits(rows) * factor, self.marks(rows)
            self._set(rows, bits if known is None else bits | known)
        return rows

    def _set(self, tensor: Tensor, bits: Tensor | None) -> None:
        if (marks := self.marks(tensor)) is not None:
            marks.zero_() if bits is None else marks.copy_(bits)
        elif bits is not None and (storage := storage_of(tensor)) is not None:
            size = storage.nbytes() // tensor.element_size()
            self._marks[storage] = tensor.new_zeros(size, dtype=torch.uint8)
            self._set(tensor, bits)

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = bind(op, args, kwargs)
        operands = list(tensors_in(list(named.values())))
        if op.is_view or all(self.marks(operand) is None for operand in operands):
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__.removesuffix("_")
        probed = not (torch.Tag.pointwise in op.tags or name in _ELEMENTWISE or name in FILLS)
        if not probed:
            overwrites = name in FILLS or name == "copy"
            found = [self._union(operands[1:] if overwrites else operands)]
        else:
            found = self._probe(op, name, named)
        result = op(*args, **kwargs)
        inputs = set(map(storage_of, operands)) - set(map(storage_of, written(op, args, kwargs)))
        for index, tensor in enumerate(tensors_in(result)):
            # Indices that come with values, as from max or sort, have the marks of those.
            bits = found[index if tensor.is_floating_point() and index < len(found) else 0]
            if storage_of(tensor) not in inputs and _fits(bits, tensor):
                self._set(tensor, None if bits is None else _settled(bits, tensor, probed))
        return result

    def _union(self, tensors: list[Tensor]) -> Tensor | None:
        union = None
        for marks in map(self.marks, tensors):
            if marks is not None:
                union = marks if union is None else union | marks
        return None if union is None else union.clone()

    def _probe(self, op: OpOverload, name: str, named: dict[str, Any]) -> list[Tensor | None]:
        """The marks of each result, or none if the op does not take such operands."""
        present = 0
        for marks in map(self.marks, tensors_in(list(named.values()))):
            for bits in () if marks is None else marks.unique().tolist():
                present |= bits
        found: list[Any] = []
        try:
            for bit in (2**k for k in range(2 * ROWS) if present & 2**k):
                spread = [out.isnan().byte() * bit for out in self._spoiled(op, name, named, bit)]
                found = [a | b for a, b in zip(found, spread, strict=True)] if found else spread
        except (RuntimeError, IndexError):
            return [None]
        return found or [None]

    def _spoiled(self, op: OpOverload, name: str, named: dict[str, Any], bit: int) -> list[Tensor]:
        """The op's results, with NaN for the numbers that have ``bit``."""

        def spoil(value: Tensor) -> Tensor:
            inexact = value.is_floating_point() or value.is_complex()
            marks, dtype = self.marks(value), value.dtype if inexact else torch.float32
            if marks is None and inexact and not schema(op).is_mutable:
                return value
            copy = value.to(dtype, memory_format=torch.contiguous_format, copy=True)
            return copy if marks is None else copy.masked_fill_((marks & bit).bool(), torch.nan)

        given = {
            key: value if key in _INDICES else map_nested(spoil, value)
            for key, value in named.items()
        }
        if name in _COUNTS:
            return [given["self"].sum(given.get("dim"), given.get("keepdim", False))]
        keywords = {a.name: given.pop(a.name) for a in schema(op).arguments if a.kwarg_only}
        return list(tensors_in(op(*given.values(), **keywords)))


def _settled(bits: Tensor, result: Tensor, probed: bool) -> Tensor:
    """No derivative passes through a flag or an index, and a NaN that is real proves nothing."""
    if not (result.is_floating_point() or result.is_complex()):
        return bits % _FIXED * _FIXED | bits // _FIXED * _FIXED
    return bits * ~result.isnan() if probed else bits


def _fits(bits: Tensor | None, tensor: Tensor) -> bool:
    if bits is None:
        return True
    sizes = zip(bits.shape[::-1], tensor.shape[::-1], strict=False)
    return bits.ndim <= tensor.ndim and all(size in (1, full) for size, full in sizes)
