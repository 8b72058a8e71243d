"""The twelve UCI regression sets, read from their original files, and the paper's column split."""

import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from xlrd import XLRDError

from ..common.errors import ExperimentError
from .downloads import locate
from .uci_sources import SOURCES

#: The standard deviation of every column. The paper says "variance", but its figures need this.
SCALE = 10.0


@dataclass(frozen=True)
class Table:
    """The rows and columns that the paper uses, in the file's own units."""

    name: str
    columns: tuple[str, ...]
    values: NDArray[np.float64]


@dataclass(frozen=True)
class ColumnSplit:
    """Inputs ``x`` ``(rows, m)`` and targets ``y`` ``(rows, n)``, with their column names."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    inputs: tuple[str, ...]
    targets: tuple[str, ...]


def load(name: str, data: str | os.PathLike[str] | None = None) -> Table:
    """Read one of ``NAMES`` from ``data``, ``$SPATIALVAR_DATA`` or a download, in that order."""
    if name not in _READERS:
        raise ExperimentError(f"There is no UCI set {name!r}. Choose from {', '.join(NAMES)}.")
    return read(name, locate(SOURCES[name], data))


def read(name: str, paths: Sequence[Path]) -> Table:
    """Read the set ``name`` from its files. Anything but the complete set is refused."""
    reader, shape = _READERS[name]
    advice = f"Use the original from {SOURCES[name].url}"
    frames = []
    for path in paths:
        try:
            frames.append(_numbers(reader(path)))
        except (ValueError, OSError, EOFError, XLRDError, zipfile.BadZipFile, zlib.error) as error:
            raise ExperimentError(
                f"Cannot read {path} as the UCI set {name}: {str(error).strip()}\n{advice}"
            ) from error
    frame = pd.concat(frames)
    if frame.shape != shape:
        raise ExperimentError(
            f"The UCI set {name} has {shape[0]} usable rows and {shape[1]} columns, but "
            f"{', '.join(map(str, paths))} gave {frame.shape[0]} and {frame.shape[1]}.\n{advice}"
        )
    return Table(name, tuple(frame.columns), frame.to_numpy(np.float64))


def split_columns(table: Table, seed: int) -> ColumnSplit:
    """Scale each column to mean 0 and deviation 10, shuffle, and take a quarter as inputs.

    A constant column becomes 0. Rows keep their order.
    """
    values = table.values
    varies = np.ptp(values, axis=0) > 0  # rounding gives a constant column a deviation of 1e-13
    scaled = np.zeros_like(values)
    np.divide(SCALE * (values - values.mean(0)), values.std(0), out=scaled, where=varies)
    order = np.random.default_rng(seed).permutation(values.shape[1])
    inputs, targets = np.split(order, [len(order) // 4])
    return ColumnSplit(
        np.ascontiguousarray(scaled[:, inputs]),
        np.ascontiguousarray(scaled[:, targets]),
        tuple(table.columns[i] for i in inputs),
        tuple(table.columns[i] for i in targets),
    )


def _text(path: Path, columns: int, separator: str = ",", header: bool = True) -> pd.DataFrame:
    cells = pd.read_csv(
        path, sep=separator, header=None, dtype=str, skipinitialspace=True, skip_blank_lines=False
    )
    return _tidy(cells, columns, header, f" separated by {separator!r}")


def _sheet(path: Path, columns: int, engine: str) -> pd.DataFrame:
    cells = pd.read_excel(path, header=None, engine=engine)  # type: ignore[call-overload]
    return _tidy(cells, columns, True, "")


def _tidy(cells: pd.DataFrame, columns: int, header: bool, layout: str) -> pd.DataFrame:
    """Drop empty rows and columns, name the columns, and index the rows by line number."""
    cells.index += 1
    cells = cells.dropna(how="all").dropna(how="all", axis=1)
    if cells.shape[1] != columns:
        raise ValueError(f"expected {columns} columns{layout}, found {cells.shape[1]}.")
    if not header:
        return cells.set_axis([f"column {i}" for i in range(columns)], axis=1)
    return cells.iloc[1:].set_axis([" ".join(str(cell).split()) for cell in cells.iloc[0]], axis=1)


def _require(cells: pd.Series, valid: pd.Series, expected: str) -> None:
    if not valid.all():
        line = valid.index[~valid][0]
        found = "nothing" if pd.isna(cells[line]) else repr(cells[line])
        raise ValueError(f"line {line}, {cells.name!r}: expected {expected}, found {found}.")


def _numbers(cells: pd.DataFrame) -> pd.DataFrame:
    numbers = cells.apply(pd.to_numeric, errors="coerce").astype(np.float64)
    for i in range(cells.shape[1]):
        _require(cells.iloc[:, i], numbers.iloc[:, i].abs() < np.inf, "a number")
    return numbers


def _times(cells: pd.Series, pattern: str) -> pd.Series:
    times = pd.to_datetime(cells.str.strip(), format=pattern, errors="coerce")
    _require(cells, times.notna(), f"the form {pattern}")
    return times


def _abalone(path: Path) -> pd.DataFrame:
    names = "length, diameter, height, whole weight, shucked weight, viscera weight, shell weight"
    return _text(path, 9, header=False).iloc[:, 1:].set_axis([*names.split(", "), "rings"], axis=1)


def _air(path: Path) -> pd.DataFrame:
    cells = _text(path, 15, ";")
    date, time = _times(cells.iloc[:, 0], "%d/%m/%Y"), _times(cells.iloc[:, 1], "%H.%M.%S")
    # Column 4, NMHC(GT), is missing in nine rows of ten. -200 marks a missing value.
    sensors = _numbers(cells.iloc[:, [2, 3, *range(5, 15)]].replace(",", ".", regex=True))
    clock = pd.DataFrame({"day": date.dt.day, "month": date.dt.month, "hour": time.dt.hour})
    return clock.join(sensors)[(sensors != -200).all(axis=1)]


def _appliances(path: Path) -> pd.DataFrame:
    return _text(path, 29).iloc[:, 1:]


def _electrical(path: Path) -> pd.DataFrame:
    cells = _text(path, 14)
    label = cells.iloc[:, -1]
    stable = label.str.strip().str.lower().map({"stable": 1.0, "unstable": 0.0})
    _require(label, stable.notna(), "stable or unstable")
    return cells.iloc[:, :-1].join(stable)


def _parkinson(path: Path) -> pd.DataFrame:
    """The 26 voice features. Only the training file has the UPDRS column after them."""
    return _text(path, 28 if path.name.startswith("test") else 29, header=False).iloc[:, 1:27]


def _power(path: Path) -> pd.DataFrame:
    cells = _text(path, 9)
    time = _times(cells.iloc[:, 0], "%m/%d/%Y %H:%M").dt
    clock = {"month": time.month, "day": time.day, "hour": time.hour, "minute": time.minute}
    return pd.DataFrame(clock).join(cells.iloc[:, 1:]).iloc[::2]


_READERS: dict[str, tuple[Callable[[Path], pd.DataFrame], tuple[int, int]]] = {
    "abalone": (_abalone, (4177, 8)),
    "air": (_air, (6941, 15)),
    "appliances": (_appliances, (19735, 28)),
    "concrete": (partial(_sheet, columns=9, engine="xlrd"), (1030, 9)),
    "electrical": (_electrical, (10000, 14)),
    "energy": (partial(_sheet, columns=10, engine="openpyxl"), (768, 10)),
    "turbine": (partial(_text, columns=11), (36733, 11)),
    "naval": (partial(_text, columns=18, separator=r"\s+", header=False), (11934, 18)),
    "parkinson": (_parkinson, (1208, 26)),
    "power": (_power, (26208, 12)),
    "red_wine": (partial(_text, columns=12, separator=";"), (1599, 12)),
    "white_wine": (partial(_text, columns=12, separator=";"), (4898, 12)),
}

#: In the order of the paper's Table 2.
NAMES = tuple(_READERS)
