import codecs
import gzip

import numpy as np
import pytest

from spatialvar_cuda.experiments.common.errors import ExperimentError
from spatialvar_cuda.experiments.data import uci

# rows, inputs and targets, as the paper's authors use each set
SHAPES = {
    "abalone": (4177, 2, 6),
    "air": (6941, 3, 12),
    "appliances": (19735, 7, 21),
    "concrete": (1030, 2, 7),
    "electrical": (10000, 3, 11),
    "energy": (768, 2, 8),
    "turbine": (36733, 2, 9),
    "naval": (11934, 4, 14),
    "parkinson": (1208, 6, 20),
    "power": (26208, 3, 9),
    "red_wine": (1599, 3, 9),
    "white_wine": (4898, 3, 9),
}


def is_close(a, b):
    return np.allclose(a, b, atol=1e-6)


# What each set is known to hold, which a shifted or misread column would break.
FACTS = {
    "abalone": lambda c: (c["height"] == 0).sum() == 2 and c["height"].max() == 1.13,
    "air": lambda c: (
        [c[name].max() for name in ("day", "month", "hour")] == [31, 12, 23]
        and c["CO(GT)"][0] == 2.6
        and "NMHC(GT)" not in c
        and not any((column == -200).any() for column in c.values())
    ),
    "appliances": lambda c: is_close(c["rv1"], c["rv2"]),
    "concrete": lambda c: len(np.unique(np.stack(list(c.values()), 1), axis=0)) == 1030 - 25,
    "electrical": lambda c: (
        c["stabf"].sum() == 3620 and is_close(-c["p1"], c["p2"] + c["p3"] + c["p4"])
    ),
    "energy": lambda c: is_close(c["X2"], c["X3"] + 2 * c["X4"]),
    "naval": lambda c: np.ptp(c["column 8"]) == np.ptp(c["column 11"]) == 0,
    "power": lambda c: set(c["minute"]) == {0, 20, 40} and c["month"].max() == 12,
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_set_has_the_documented_rows_and_columns(name, data_dir):
    rows, m, n = SHAPES[name]
    table = uci.load(name, data_dir)
    if name in FACTS:
        assert FACTS[name](dict(zip(table.columns, table.values.T, strict=True)))
    split = uci.split_columns(table, seed=0)
    assert (split.x.shape, split.y.shape) == ((rows, m), (rows, n))
    both = np.hstack([split.x, split.y])
    constant = 2 if name == "naval" else 0
    assert is_close(both.mean(0), 0)
    assert is_close(np.sort(both.std(0)), [0] * constant + [10] * (m + n - constant))


def test_each_seed_has_its_own_split_of_the_columns():
    table = uci.Table("made up", tuple("abcdefghijkl"), np.eye(12))
    first, again, other = (uci.split_columns(table, seed) for seed in (0, 0, 1))
    assert first.inputs == again.inputs != other.inputs
    assert sorted(first.inputs + first.targets) == list(table.columns)
    assert [table.columns[row] for row in first.x.argmax(0)] == list(first.inputs)


VALUES = np.random.default_rng(0).integers(1, 999, (1599, 12)) / 10
WINE = "\n".join(
    [";".join(f'"c {i}"' for i in range(12)), *(";".join(map(str, row)) for row in VALUES), ""]
)


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("", WINE.encode()),
        (".gz", gzip.compress(WINE.encode(), 1)),
        ("", codecs.BOM_UTF8 + WINE.replace("\n", "\r\n").encode()),
        ("", (WINE.replace("\n", ";;\n") + ";" * 13 + "\n\n").encode()),
        ("", WINE.replace(";", "; ").encode()),
    ],
    ids=["clean", "gzip", "windows", "empty cells", "spaces"],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(suffix, content, tmp_path):
    (tmp_path / f"winequality-red.csv{suffix}").write_bytes(content)
    table = uci.load("red_wine", tmp_path)
    assert table.columns[0] == "c 0"
    assert is_close(table.values, VALUES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WINE.replace(";", ","), "expected 12 columns separated by ';', found 1"),
        (WINE.replace(".", ","), "line 2, 'c 0': expected a number"),
        (WINE + "1;2;3\n", "line 1601, 'c 3': expected a number, found nothing"),
        ("\n".join(WINE.splitlines()[:100]), "has 1599 usable rows .* gave 99"),
        ("", "Cannot read"),
    ],
    ids=["commas", "decimal commas", "short line", "cut off", "empty"],
)
def test_a_damaged_file_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "winequality-red.csv").write_text(text)
    with pytest.raises(ExperimentError, match=cause):
        uci.load("red_wine", tmp_path)


@pytest.mark.parametrize(
    ("name", "file"), [("energy", "ENB2012_data.xlsx"), ("concrete", "Concrete_Data.xls")]
)
def test_a_web_page_saved_as_a_workbook_is_refused(name, file, tmp_path):
    (tmp_path / file).write_text("<html>Not found</html>")
    with pytest.raises(ExperimentError, match=f"Cannot read .*{file}"):
        uci.load(name, tmp_path)
