"""Finds warps that share a word of shared memory with no barrier between them.

The interpreter runs warps in step, so such a race would seldom change a result. It is found from
a log instead: between two barriers of a block, a word that one warp writes is that warp's alone.
"""

import numpy as np

from .faults import Fault
from .threads import WARP

_WORD = 4
_NOBODY = -1


class RaceDetector:
    def __init__(self, shared, pitch, threads):
        self._start, self._pitch, self._threads = shared.ctypes.data, pitch, threads
        self._writer = np.full(len(shared) // _WORD, _NOBODY, np.int16)
        self._reads, self._writes = {}, {}  # by width, lists of (addresses, ids)

    def note(self, addresses, width, ids, writing):
        if width >= _WORD:
            log = self._writes if writing else self._reads
            log.setdefault(width, []).append((addresses, ids))

    def settle(self, blocks):
        """Check and forget the accesses of the marked blocks, which have met or ended."""
        if not self._writes and blocks.all():
            self._reads.clear()
        writes = list(self._take(self._writes, blocks))
        for words, warps in writes:
            self._writer[words] = warps
        for verb, accesses in (("writes", writes), ("reads", self._take(self._reads, blocks))):
            for words, warps in accesses:
                writers = self._writer[words]
                if (clashes := (writers != _NOBODY) & (writers != warps)).any():
                    offset = words[clashes][0] * _WORD % self._pitch
                    raise Fault(f"race: a warp {verb} shared byte {offset} while another writes it")
        for words, _ in writes:
            self._writer[words] = _NOBODY

    def _take(self, log, blocks):
        """Removes those blocks' accesses from a log, and yields them as words and warps."""
        for width in list(log):
            addresses, ids = map(np.concatenate, zip(*log.pop(width), strict=True))
            if not blocks.all():
                taken = blocks[self._threads.block_of[ids]]
                if not taken.all():
                    log[width] = [(addresses[~taken], ids[~taken])]
                addresses, ids = addresses[taken], ids[taken]
            words, warps = (addresses - self._start) // _WORD, ids // WARP
            for word in range(width // _WORD):
                yield words + word, warps
