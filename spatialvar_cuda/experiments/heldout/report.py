"""The tables of the held-out study, from its records."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from ...estimator import Difference
from ..common.reports import markdown
from ..common.results import TrialRecord
from .splits import NOISE

BASELINES = ("constant", "diagonal", "cholesky", "wasserstein")
LEVEL = 0.9
MISSING = 0.3

_SCORES = {"nll": "NLL", "cmae": "CMAE"}

#: Each set's records, one for each seed.
Sets = dict[str, list[TrialRecord]]


def report(records: Sequence[TrialRecord]) -> str:
    """Markdown. Every figure is a mean over the seeds."""
    complete: Sets = {}
    missing: Sets = {}
    for record in records:
        part = complete if record["method"] == "complete" else missing
        part.setdefault(record["case"], []).append(record)
    sections = {title: _score_table(complete, score) for score, title in _SCORES.items()}
    real = {name: runs for name, runs in complete.items() if name != NOISE}
    if real:
        sections["Against the constant covariance"] = _against_constant(real)
        sections["Coverage"] = _coverage(real, missing)
    if any(run["ngboost_crash"] or "ngboost" in run["nll"] for run in _runs(real)):
        sections["Against NGBoost"] = _against_ngboost(real)
    return "\n".join(f"## {title}\n\n{text.strip()}\n" for title, text in sections.items())


def _runs(sets: Sets) -> list[TrialRecord]:
    return [run for runs in sets.values() for run in runs]


def _mean(runs: Sequence[TrialRecord], field: str, method: str) -> float:
    return fmean(run[field][method] for run in runs)


def _difference(runs: Sequence[TrialRecord], baseline: str, score: str) -> Difference:
    """Spatial Variance less the baseline. The error is that of the test rows, not of the seeds."""
    means, errors = zip(*(run["spatial_less"][baseline][score] for run in runs), strict=True)
    return Difference(fmean(means), math.hypot(*errors) / len(runs))


def _score_table(sets: Sets, score: str) -> str:
    methods = [name for name in BASELINES if name in _runs(sets)[0][score]]
    versus = [name for name in ("constant", "cholesky") if name in methods]
    table = [["set", "rows", *methods, "spatial", *(f"spatial less {name}" for name in versus)]]
    for name, runs in sets.items():
        means = (f"{_mean(runs, score, method):.3f}" for method in (*methods, "spatial"))
        gaps = (str(_difference(runs, baseline, score)) for baseline in versus)
        table.append([name, str(runs[0]["rows"]), *means, *gaps])
    return markdown(table)


def _against_constant(sets: Sets) -> str:
    lines = []
    for score, title in _SCORES.items():
        by_set = [_difference(runs, "constant", score) for runs in sets.values()]
        by_run = [_difference([run], "constant", score) for run in _runs(sets)]
        counts = (
            f"lower on {sum(d.mean < 0 for d in each)} of {len(each)} {what}, and over a standard "
            f"error higher on {sum(d.mean > d.error for d in each)}"
            for what, each in (("sets", by_set), ("single runs", by_run))
        )
        lines.append(f"- {title}: {'; '.join(counts)}.")
    return "\n".join(lines)


def _coverage(complete: Sets, missing: Sets) -> str:
    columns: dict[str, Callable[[str], float]] = {
        "Gaussian ellipsoid": lambda name: _mean(complete[name], "coverage", "spatial"),
        "conformal": lambda name: fmean(run["conformal"] for run in complete[name]),
    }
    if missing:
        title = f"conformal, {MISSING:.0%} missing"
        columns[title] = lambda name: fmean(run["conformal"] for run in missing[name])
    table = [[f"inside the {LEVEL:.0%} region", *columns]]
    table += [[name, *(f"{of(name):.1%}" for of in columns.values())] for name in complete]
    table.append(["mean", *(f"{fmean(map(of, complete)):.1%}" for of in columns.values())])
    return markdown(table)


def _against_ngboost(sets: Sets) -> str:
    """Over the seeds on which NGBoost finished."""
    finished = {
        name: [run for run in runs if "ngboost" in run["nll"]] for name, runs in sets.items()
    }
    pairs = [(field, who) for field in (*_SCORES, "seconds") for who in ("spatial", "ngboost")]
    titles = [f"{_SCORES.get(field, 'fit, s')}: {who}" for field, who in pairs]
    table = [["set", "crashes", *titles, "speed-up"]]
    for name, runs in finished.items():
        cells = ["-"] * (len(pairs) + 1)
        if runs:
            means = [_mean(runs, *pair) for pair in pairs]
            cells = [f"{mean:.3f}" for mean in means[:-2]] + [f"{s:.1f}" for s in means[-2:]]
            cells.append(f"{means[-1] / means[-2]:.1f}x")
        table.append([name, f"{len(sets[name]) - len(runs)} of {len(sets[name])}", *cells])
    finished = {name: runs for name, runs in finished.items() if runs}
    lines = [markdown(table).strip(), ""]
    for score, title in _SCORES.items():
        wins = sum(_difference(runs, "ngboost", score).mean < 0 for runs in finished.values())
        lines.append(f"- {title} is lower on {wins} of the {len(finished)} sets that NGBoost fits.")
    if finished:
        ours, theirs = (_mean(_runs(finished), "seconds", who) for who in ("spatial", "ngboost"))
        lines.append(f"- A fit takes {ours:.1f} s against {theirs:.1f} s: {theirs / ours:.1f}x.")
    lines += [
        f"- Crash on {run['case']}, seed {run['trial']}: {run['ngboost_crash']}"
        for run in _runs(sets)
        if run["ngboost_crash"]
    ]
    return "\n".join(lines)
