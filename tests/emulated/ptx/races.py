"""Finds warps that share a word of memory with nothing to order their accesses.

The interpreter runs warps in step, so such a race would seldom change a result. It is found from
a log instead. Between two barriers of a block, a word that one warp writes is that warp's alone.
Throughout a launch, a word that one block writes is that block's alone.
"""

import numpy as np

from .faults import Fault

_WORD = 4
_NOBODY = 0


class RaceDetector:
    """Watches ``size`` bytes for races between parties. Thread ``t`` is of ``party_of[t]``."""

    def __init__(self, title, size, party_of, block_of):
        self._title, self._party_of, self._block_of = title, party_of + 1, block_of
        self._writer = np.zeros(size // _WORD + 1, np.int16)
        self._reads, self._writes = {}, {}  # by width, lists of (offsets, ids)

    def note(self, offsets, width, ids, writing):
        if width >= _WORD:
            log = self._writes if writing else self._reads
            log.setdefault(width, []).append((offsets, ids))

    def settle(self, blocks):
        """Check and forget the accesses of the marked blocks."""
        if not self._writes and blocks.all():
            self._reads.clear()
        writes = list(self._take(self._writes, blocks))
        for words, parties in writes:
            self._writer[words] = parties
        for verb, accesses in (("writes", writes), ("reads", self._take(self._reads, blocks))):
            for words, parties in accesses:
                writers = self._writer[words]
                if ((writers != _NOBODY) & (writers != parties)).any():
                    raise Fault(f"race between {self._title}: one {verb} what another writes")
        for words, _ in writes:
            self._writer[words] = _NOBODY

    def _take(self, log, blocks):
        """Removes those blocks' accesses from a log, and yields them as words and parties."""
        for width in list(log):
            offsets, ids = map(np.concatenate, zip(*log.pop(width), strict=True))
            if not blocks.all():
                taken = blocks[self._block_of[ids]]
                if not taken.all():
                    log[width] = [(offsets[~taken], ids[~taken])]
                offsets, ids = offsets[taken], ids[taken]
            words, parties = offsets // _WORD, self._party_of[ids]
            for word in range(width // _WORD):
                yield words + word, parties
