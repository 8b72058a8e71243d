"""A progress bar for the core, which depends on torch and NumPy alone."""

import sys
import time
from typing import Self

_WIDTH = 24
_SECONDS_BETWEEN_DRAWS = 0.2


class ProgressBar:
    """One line on ``stderr``, redrawn in place. ``total`` is the most steps there may be."""

    def __init__(self, title: str, total: int, enabled: bool = True) -> None:
        self._title, self._total, self._enabled = title, total, enabled
        self._done, self._note, self._drawn_at, self._length = 0, "", 0.0, 0

    def __enter__(self) -> Self:
        self._draw()
        return self

    def show(self, done: int, note: str = "") -> None:
        self._done, self._note = done, note
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            self._draw()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:  # Work that stopped early is complete.
            self._total = self._done
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        if not self._enabled or sys.stderr is None:
            return
        filled = _WIDTH * self._done // self._total if self._total else _WIDTH
        bar = ("#" * filled).ljust(_WIDTH)
        line = f"{self._title:<10} |{bar}| {self._done}/{self._total} {self._note}"
        print(f"\r{line:<{self._length}}", end=end, file=sys.stderr, flush=True)
        self._drawn_at, self._length = time.monotonic(), len(line)
