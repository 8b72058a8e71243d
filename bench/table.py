"""Renders the report of ``pytest bench --report FILE`` as one Markdown table."""

import argparse
import itertools
import json
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

FORMAT = 1
HEADER = [
    "Case",
    "Ours",
    "Fastest peer",
    "Speed-up",
    "Target",
    "Peak MB, ours / peer",
    "Over floor",
    "First call, ours / peer",
]
_MARKERS = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.{2 if value < 1 else 3}g}"


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_digits(seconds * scale)} {unit}"


def _megabytes(entry: dict) -> str:
    size = entry["peak_bytes"]
    return "?" if size is None else f"{size / 1e6:,.{0 if size >= 1e7 else 1}f}"


def _fastest(row: dict, against: str = "") -> str | None:
    names = [name for name in row["peers"] if name.startswith(against)]
    return min(names, key=lambda name: row["peers"][name]["median"], default=None)


def _speed_up(row: dict, against: str = "") -> float | None:
    name = _fastest(row, against)
    return None if name is None else row["peers"][name]["median"] / row["ours"]["median"]


def _verdict(bound: str, met: bool) -> str:
    return bound if met else f"{bound} **missed**"


def _race(row: dict, flops_per_second: float) -> list[str]:
    ours, name = row["ours"], _fastest(row)
    both = [ours] if name is None else [ours, row["peers"][name]]
    verdicts = []
    for target in row["targets"]:
        if not target["mean"] and (ratio := _speed_up(row, target["against"])):
            bound = f"≥ {target['ratio']:.2g}"
            if target["against"]:
                bound = f"{target['against']}: {_digits(ratio)} {bound}"
            verdicts.append(_verdict(bound, ratio >= target["ratio"]))
    return [
        row["case"],
        _time(ours["median"]),
        f"{_time(both[1]['median'])}, {name}" if name else "",
        f"{_digits(ratio)}x" if (ratio := _speed_up(row)) else "",
        "; ".join(verdicts),
        " / ".join(map(_megabytes, both)),
        f"{_digits(ours['median'] * flops_per_second / row['flops'])}x" if row["flops"] else "",
        " / ".join(_time(entry["first_call"]) for entry in both),
    ]


def _figure(row: dict) -> list[str]:
    bound = _verdict(f"≤ {row['at_most']:,g} {row['unit']}", row["value"] <= row["at_most"])
    value = f"{row['value']:,}" if isinstance(row["value"], int) else _digits(row["value"])
    return [row["case"], f"{value} {row['unit']}", "", "", bound]


def _means(rows: list[dict]) -> Iterator[list[str]]:
    targets = [target for row in rows for target in row.get("targets", ()) if target["mean"]]
    for least, against in dict.fromkeys((t["ratio"], t["against"]) for t in targets):
        if ratios := [r for row in rows if "ours" in row and (r := _speed_up(row, against))]:
            mean = statistics.geometric_mean(ratios)
            verdict = _verdict(f"≥ {least:.2g}", mean >= least)
            yield [f"geometric mean of {len(ratios)}", "", against, f"{_digits(mean)}x", verdict]


def render(report: dict, aligned: bool = False) -> str:
    """The machine, the table, and the peers that were left out. ``aligned`` pads the cells."""
    machine = report["machine"]
    groups: dict[str, list[dict]] = {}
    for row in report["rows"]:
        groups.setdefault(row["group"], []).append(row)
    cells = [HEADER, ["---"] * len(HEADER)]
    for group, rows in groups.items():
        cells.append([f"**{group}**"])
        rate = machine["flops_per_second"]
        cells += [_race(row, rate) if "ours" in row else _figure(row) for row in rows]
        cells += _means(rows)
    widths = [aligned * max(map(len, c)) for c in itertools.zip_longest(*cells, fillvalue="")]
    lines = [
        f"| {' | '.join(c.ljust(w) for c, w in itertools.zip_longest(row, widths, fillvalue=''))} |"
        for row in cells
    ]

    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    threads = f", {machine['instruction_set']}, {machine['threads']} threads"
    title = (
        f"{machine['hardware']}{threads * (machine['device'] == 'cpu')}; {versions}. A large matrix"
        f" product ran at {machine['flops_per_second'] / 1e9:,.0f} GFLOP/s. Seed {report['seed']}."
    )
    if report["quick"]:
        title += " **A rehearsal: these times mean nothing.**"
    if not report["finished"]:
        title += " **The run was cut short, or a test failed.**"
    notes = [
        f"- Left out of {row['group']}, {row['case']}: {name} {reason}."
        for row in report["rows"]
        for name, reason in row.get("excluded", {}).items()
    ]
    return "\n\n".join(filter(None, [title, "\n".join(lines), "\n".join(notes)])) + "\n"


def _setting(report: dict) -> dict:
    """What the parts of one table must agree on."""
    return (
        report["machine"] | {"flops_per_second": None} | {k: report[k] for k in ("seed", "quick")}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+", help="one run, or the parts of one")
    parser.add_argument("--into", type=Path, help="replace the table in this Markdown page")
    arguments = parser.parse_args()
    parts = [json.loads(path.read_text(encoding="utf-8")) for path in arguments.reports]
    for path, part in zip(arguments.reports, parts, strict=True):
        if part.get("format") != FORMAT:
            parser.error(f"{path} is not a report of format {FORMAT}")
        if _setting(part) != _setting(parts[0]):
            parser.error(f"{path} has another machine, seed or versions than the first report")
        if part["quick"] and arguments.into:
            parser.error(f"{path} is from a rehearsal (--quick), and is not for publishing")
    # A case that was run again replaces its earlier rows.
    rows: list[dict] = []
    for part in parts:
        again = {(row["group"], row["case"]) for row in part["rows"]}
        rows = [row for row in rows if (row["group"], row["case"]) not in again] + part["rows"]
    report = parts[0] | {"rows": rows, "finished": all(part["finished"] for part in parts)}
    if arguments.into is None:
        print(render(report, aligned=True), end="")
        return
    page, found = _MARKERS.subn(lambda _: render(report), arguments.into.read_text("utf-8"))
    if not found:
        parser.error(f"{arguments.into} lacks the lines <!-- table --> and <!-- end of table -->")
    arguments.into.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
