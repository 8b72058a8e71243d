"""Times one of our interfaces beside its peers. Tests get a :class:`Race` as the fixture ``race``.

::

    def test_gram(race, device, quick):
        rows = torch.randn(32, 9, 64 if quick else 4096, device=device)
        race(
            "hessian_gram", "B=32 n=9",
            lambda: ours(rows),
            {"bmm": lambda: rows @ rows.mT},
            targets=[Target(1)],
        )

A missed target is marked in the table. Only a failed parity check fails a test.
"""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import measure
import numpy as np
import torch

Function = Callable[[], Any]
OURS = "spatialvar"
_TURNS = 3
_MOST_ROUNDS = 700  # of one turn
_WARM_UP_SHARE = 0.15
_FAR_BEHIND = 3
_COSTLY_SECONDS = 0.1  # A slower peer that is far behind another takes no turns.
_SLOW_SECONDS = 2.0  # Nor does any slower call. One that is far behind is not even run again.
_VERY_SLOW_SECONDS = 10.0  # A slower first call is the measurement, unless it compiles.


class Target(NamedTuple):
    """The peer's time over ours is to be at least ``ratio``; so "at most 1.5x" is ``1 / 1.5``.

    The peer is the fastest of those whose name starts with ``against``. With ``mean``, the target
    is for the geometric mean over the group's cases.
    """

    ratio: float
    against: str = ""
    mean: bool = False


@dataclass
class Contender:
    """A function with more to say. ``refresh`` runs untimed before each call."""

    run: Function
    refresh: Function | None = None
    compiles: bool = False


def nudger(*modules: torch.nn.Module) -> Function:
    """A ``between`` that changes every weight in place, as an optimiser does, without drifting."""
    weights = [weight for module in modules for weight in module.parameters()]
    factor = 1.01

    @torch.no_grad()
    def nudge() -> None:
        nonlocal factor
        torch._foreach_mul_(weights, factor)
        factor = 1 / factor

    return nudge


class Race:
    def __init__(
        self, benchmark: Any, rows: list[dict], device: torch.device, budget: float, graphs: bool
    ) -> None:
        self._benchmark, self._rows = benchmark, rows
        self._device, self._budget, self._graphs = device, budget, graphs

    def __call__(
        self,
        group: str,
        case: str,
        ours: Function | Contender,
        peers: Mapping[str, Function | Contender],
        *,
        targets: Sequence[Target] = (),
        flops: float | None = None,
        between: Function | None = None,
        tolerance: float | None = 1e-3,
        reference: Any = None,
    ) -> dict:
        """Check parity, time everyone, and add a row to the table, which is also returned.

        Args:
            group, case: the interface and the shape. A group's cases share its mean targets.
            ours, peers: functions of no arguments that return a tensor, or a sequence of them.
                There may be no peers.
            flops: the least arithmetic that the job takes, for the distance from the floor.
            between: runs untimed before every call; see :func:`nudger`.
            tolerance: the largest relative error in the norm of any result. None skips the check,
                for peers that do a different job.
            reference: the right results, or a function that gives them; by default the first
                peer's. We must match it. Other peers that differ or raise are left out, by name.
        """
        field = {
            name: one if isinstance(one, Contender) else Contender(one)
            for name, one in {OURS: ours, **peers}.items()
        }
        # We start before the weights change, so that a stale cache would fail the parity check.
        entries = {OURS: self._first_call(field[OURS])[0]}
        if between:
            between()
        want = reference() if callable(reference) else reference
        excluded = {}
        for name in peers:
            try:
                entry, got = self._first_call(field[name])
            except (RuntimeError, ValueError, MemoryError) as error:
                if want is None and tolerance is not None:
                    raise
                excluded[name] = f"raised {type(error).__name__}"
                continue
            want = got if want is None else want
            if tolerance is None or (error := _relative_error(got, want, 0.01)) <= tolerance:
                entries[name] = entry
            else:
                excluded[name] = f"wrong by {error:.1e}"
        if tolerance is not None and want is not None:
            error = _relative_error(self._first_call(field[OURS])[1], want)
            assert error <= tolerance, f"{group}, {case}: we differ from the reference by {error}"

        timers = {name: _Timer(field[name], between, self._device) for name in entries}
        self._time(group, case, timers, entries, {"", *(target.against for target in targets)})
        row = {
            "group": group,
            "case": case,
            "ours": entries.pop(OURS),
            "peers": entries,
            "excluded": excluded,
            "targets": [target._asdict() for target in targets],
            "flops": flops,
        }
        self._rows.append(row)
        return row

    def figure(self, group: str, case: str, value: float | None, unit: str, at_most: float) -> None:
        """Add a row for a bound that is no race, such as one on memory. None is left out."""
        if value is not None:
            row = {"group": group, "case": case, "value": value, "unit": unit, "at_most": at_most}
            self._rows.append(row)

    def _first_call(self, contender: Contender) -> tuple[dict, Any]:
        if contender.refresh:
            contender.refresh()
        with measure.peak_memory(self._device) as peak:
            seconds, result = measure.seconds_of(contender.run, self._device)
        return {"first_call": seconds, "peak_bytes": peak.bytes}, _copies(result)

    def _time(
        self,
        group: str,
        case: str,
        timers: Mapping[str, "_Timer"],
        entries: Mapping[str, dict],
        classes: set[str],
    ) -> None:
        """Everyone takes turns, so that a spell of noise on the machine cannot decide a race."""
        warm: dict[str, float] = {}

        def beaten(name: str, seconds: float) -> bool:
            """Whether a peer is far behind in each class that a target compares us with."""
            return name != OURS and all(
                any(
                    other != OURS and other.startswith(prefix) and seconds > _FAR_BEHIND * theirs
                    for other, theirs in warm.items()
                )
                for prefix in classes
                if name.startswith(prefix)
            )

        def expected(name: str) -> float:
            return 0.0 if timers[name].contender.compiles else entries[name]["first_call"]

        for name in sorted(timers, key=expected):
            timer, entry, seconds = timers[name], entries[name], expected(name)
            if seconds <= (_SLOW_SECONDS if beaten(name, seconds) else _VERY_SLOW_SECONDS):
                timer.prepare()
                with measure.peak_memory(self._device) as peak:
                    seconds, _ = measure.seconds_of(timer.contender.run, self._device)
                entry["peak_bytes"], warm[name] = peak.bytes, seconds
            entry |= {"median": seconds, "iqr": 0.0, "rounds": 1}
        repeated = {
            name: timers[name]
            for name, seconds in warm.items()
            if self._budget
            and seconds <= (_COSTLY_SECONDS if beaten(name, seconds) else _SLOW_SECONDS)
        }
        for timer in repeated.values() if self._graphs else ():
            timer.capture()
        share = self._budget / _TURNS
        for turn in range(_TURNS):
            for name, timer in repeated.items():
                # pytest-benchmark's fixture times one function, so each turn gets a copy of it.
                fixture = copy.copy(self._benchmark)
                fixture.group, fixture.name = group, f"{case}: {name}, turn {turn + 1}"
                fixture.fullname = f"{group}, {fixture.name}"
                rounds = timer.warm_up(share) if entries[name]["median"] < share else 1
                fixture.pedantic(timer.run, setup=timer.prepare, rounds=rounds)
                timer.seconds += fixture.stats.stats.data
        for name, timer in repeated.items():
            low, median, high = np.quantile(timer.seconds, [0.25, 0.5, 0.75]).tolist()
            entries[name] |= {"median": median, "iqr": high - low, "rounds": len(timer.seconds)}


class _Timer:
    def __init__(self, contender: Contender, between: Function | None, device: torch.device):
        self.contender, self._between, self._device = contender, between, device
        self._function = contender.run
        self.seconds: list[float] = []

    def prepare(self) -> None:
        for step in (self._between, self.contender.refresh):
            if step:
                step()
        measure.synchronize(self._device)

    def run(self) -> None:
        self._function()
        measure.synchronize(self._device)

    def capture(self) -> None:
        """Replay a CUDA graph from now on, unless the contender changes between calls."""
        if not self.contender.refresh:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._function()
            self._function = graph.replay

    def warm_up(self, seconds: float) -> int:
        """Returns the number of rounds that fit in ``seconds``."""
        start, calls = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < _WARM_UP_SHARE * seconds or not calls:
            self.prepare()
            self.run()
            calls += 1
        return min(max(int(seconds * calls / spent), 1), _MOST_ROUNDS)


def _copies(result: Any) -> list[np.ndarray]:
    if result is None:
        return []
    if isinstance(result, tuple | list):
        return [array for part in result for array in _copies(part)]
    if isinstance(result, torch.Tensor):
        result = result.detach().cpu().double().numpy()
    return [np.array(result, dtype=np.float64)]


def _relative_error(got: Any, want: Any, spared: float = 0) -> float:
    """Without the worst rows, if a share of them is ``spared``.

    Rounding can put a unit on the other side of a kink, and that must not cost us a fast peer.
    """
    errors = [0.0]
    for ours, theirs in zip(_copies(got), _copies(want), strict=True):
        assert ours.shape == theirs.shape, f"shapes {ours.shape} and {theirs.shape} differ"
        squares = np.square(np.atleast_1d(ours - theirs))
        rows = np.sort(squares.reshape(len(squares), -1).sum(1))
        kept = rows[: len(rows) - int(spared * len(rows))]
        errors.append(np.sqrt(kept.sum()) / max(np.linalg.norm(theirs), 1e-300))
    return float(np.max(errors))
