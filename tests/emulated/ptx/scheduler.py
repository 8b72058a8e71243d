"""Moves threads through a kernel's basic blocks.

Threads that are at the same block run it together. The earliest block goes first, which lets
threads that a branch has parted meet again. At a barrier, a shuffle or a matrix instruction
threads wait for the rest of their group. If all are waiting and no group is whole, that is a fault.
"""

from collections import Counter

import numpy as np

from .faults import Fault
from .instructions import decoded


class Scheduler:
    def __init__(self, kernel, threads):
        self._kernel, self._threads = kernel, threads
        self._ready = {kernel.start: threads.ids}  # by basic block, the threads that are at it
        self._waiting = {}
        self._visits = Counter()

    def run(self):
        """Returns how many threads executed each opcode."""
        while self._ready or self._waiting:
            if self._ready:
                index = min(self._ready)
                self._arrive(index, self._ready.pop(index))
            elif not any(map(self._release, sorted(self._waiting))):
                stuck = (self._kernel.blocks[index].statements[0] for index in self._waiting)
                places = "; ".join(map(str, stuck))
                raise Fault(f"divergent threads wait for others that never come, at {places}")
        self._threads.memory.end_launch()
        executed = Counter()
        for index, visits in self._visits.items():
            for statement in self._kernel.blocks[index].statements:
                executed[statement.opcode] += visits
        return executed

    def _arrive(self, index, ids):
        if decoded(self._kernel.blocks[index]).whole_groups is None:
            self._execute(index, ids)
        else:
            _join(self._waiting, index, ids)

    def _release(self, index):
        """Runs the whole groups among the threads that wait here, and says if there were any."""
        ids = self._waiting.pop(index)
        self._threads.select(ids)
        whole = decoded(self._kernel.blocks[index]).whole_groups(self._threads)
        if whole.all():
            self._execute(index, ids)
            return True
        self._waiting[index] = ids[~whole]
        if whole.any():
            self._execute(index, ids[whole])
        return whole.any()

    def _execute(self, index, ids):
        block, threads = self._kernel.blocks[index], self._threads
        code = decoded(block)
        self._visits[index] += len(ids)
        threads.select(ids)
        try:
            for step in code.steps:
                step(threads)
        except Fault as fault:
            statement = block.statements[code.steps.index(step)]
            raise Fault(f"{fault}, at `{statement}` in {self._kernel.name}") from None
        for target, leaving in code.jump(threads):
            _join(self._ready, target, leaving)


def _join(places, index, ids):
    if index in places:
        ids = np.concatenate((places[index], ids))
        ids.sort(kind="stable")  # which merges two ordered runs in linear time
    places[index] = ids
