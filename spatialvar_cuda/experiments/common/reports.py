"""From a run's records to tables and a report. Nothing here knows which experiment it serves."""

import csv
import io
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..._common.files import write_atomically
from .results import Key, Run, TrialRecord, write_json

#: Every method's name in tables and plots, in their order.
LABELS = {
    "mse": "MSE",
    "diagonal": "Diagonal",
    "nll": "NLL",
    "beta_nll": "Beta-NLL",
    "faithful": "Faithful",
    "spatial": "Spatial Variance",
    "constant": "Constant",
    "average_pose": "Average pose",
    "wasserstein": "Wasserstein",
    "estimator": "Estimator",
    "truth": "Truth",
}

PARTS = {"train": "training rows", "held_out": "held-out rows"}


@dataclass(frozen=True)
class Results:
    """A run and its finished trials."""

    run: Run
    records: Mapping[Key, TrialRecord]

    @property
    def cases(self) -> set[str]:
        return {key.case for key in self.records}

    @property
    def methods(self) -> list[str]:
        present = {key.method for key in self.records}
        return [method for method in LABELS if method in present]

    @property
    def parts(self) -> list[str]:
        return list(PARTS) if self.run.header["settings"]["held_out"] else ["train"]

    def trials(self, case: str, method: str) -> list[TrialRecord]:
        return [self.records[key] for key in sorted(self.records) if key[:2] == (case, method)]

    def summary(self, case: str, method: str, part: str, score: str) -> tuple[float, float]:
        """The mean and its standard error over the trials that did not diverge, or NaN."""
        values = [r["scores"][part][score] for r in self.trials(case, method) if not r["diverged"]]
        error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else math.nan
        return statistics.fmean(values) if values else math.nan, error

    def table(
        self,
        title: str,
        cases: Sequence[str],
        part: str,
        score: str,
        published: Mapping[str, Mapping[str, float]] | None = None,
    ) -> str:
        """Markdown with a row for each case. ``published[case][method]`` goes in brackets."""
        rows = [["", *(LABELS[method] for method in self.methods)]]
        for case in cases:
            if case in self.cases:
                paper = (published or {}).get(case, {})
                cells = [self._cell(case, m, part, score, paper.get(m)) for m in self.methods]
                rows.append([case, *cells])
        note = "; the paper's in brackets" if published else ""
        return f"## {title}, {PARTS[part]}{note}\n\n{markdown(rows)}"

    def publish(self, sections: Sequence[str]) -> None:
        """Write ``results.json``, ``scores.csv`` and ``report.md``, and print the report."""
        records = [self.records[key] for key in sorted(self.records)]
        given = self.run.header["settings"].items()
        settings = ", ".join(f"{name}={value}" for name, value in given if value is not None)
        diverged = [
            f"- {r['case']}, {LABELS[r['method']]}, trial {r['trial']}: {r['diverged']}"
            for r in records
            if r["diverged"]
        ]
        if diverged:
            sections = [*sections, "## Diverged, and left out of the means", "\n".join(diverged)]
        heading = f"# {self.run.header['experiment']}\n\nMeans over trials, with {settings}."
        report = "\n\n".join([heading, *sections]) + "\n"
        write_json(self.run.folder / "results.json", {**self.run.header, "records": records})
        write_atomically(self.run.folder / "scores.csv", _scores_csv(records).encode())
        write_atomically(self.run.folder / "report.md", report.encode())
        print(f"{report}\nThe report, results and plots are in {self.run.folder}")

    def _cell(self, case: str, method: str, part: str, score: str, paper: float | None) -> str:
        trials = self.trials(case, method)
        finished = sum(not record["diverged"] for record in trials)
        planned = self.run.header["settings"]["trials"]
        if finished:
            mean = self.summary(case, method, part, score)[0]
            text = f"{mean:z.2f}" if abs(mean) < 1e4 else f"{mean:.1e}"
            text += f" [{finished} of {planned}]" if finished < planned else ""
        else:
            text = "diverged" if trials else "not run"
        return text if paper is None else f"{text} ({paper:.2f})"


def _scores_csv(records: Sequence[TrialRecord]) -> str:
    """A line for each trial and part of the rows. A trial that diverged has one, with no scores."""
    lines = [
        {
            **Key.of(record)._asdict(),
            "rows": part,
            **{name: f"{value:.6g}" for name, value in scores.items()},
        }
        for record in records
        for part, scores in ({"diverged": {}} if record["diverged"] else record["scores"]).items()
    ]
    text = io.StringIO()
    columns = list(dict.fromkeys(name for line in lines for name in line))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table that also lines up as plain text. The first row is the header."""
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        f"| {' | '.join([row[0].ljust(first), *map(str.rjust, row[1:], widths)])} |"
        for row in [rows[0], rule, *rows[1:]]
    )
