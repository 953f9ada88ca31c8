"""Long files and DataFrames are held in arrays, and read just as lists of cells do."""

import numpy as np
import pandas as pd
import pytest

from rondel import RondelError
from rondel.data.readers import read
from rondel.data.tables import load
from rondel.data.tables.formats import bulk
from rondel.data.tables.table import Column, as_text
from rondel.data.tables.typed import ArrowColumn, column_of
from rondel.options import Options

HEADER = "text,amount,label"
ROWS = [f'"so, ""well"" {i}",{i % 97}.50,{"ab"[i % 2]}' for i in range(1200)]
BARE = [f"so well {i},{i % 97},{'ab'[i % 2]}" for i in range(1200)]


def with_row(row, rows=ROWS):
    return [HEADER, *rows[:800], row, *rows[800:]]


def outcome(path):
    try:
        table = load.read_table(path, Options())
    except RondelError as error:
        return str(error), False
    columns = [(column.name, column.named, column.cells) for column in table.columns]
    in_bulk = isinstance(table.columns[0], ArrowColumn)
    return (columns, list(table.lines), table.blanks, table.reading), in_bulk


@pytest.mark.parametrize(
    ("lines", "in_bulk"),
    [
        ([HEADER, *ROWS], True),
        (ROWS, True),
        (["Sales of 2024", "", HEADER, *ROWS[:9], "", *ROWS[9:], "", "Source: our own"], True),
        ([row + ",," for row in [HEADER, *ROWS]], True),
        ([row.replace(",", "\t") for row in [HEADER, *BARE]], True),
        ([HEADER, *(row.replace(" ", "\n") for row in ROWS)], True),
        (with_row('a 5" disk,007,a'), True),
        (with_row(" ,,a"), True),
        (with_row(""), False),
        (with_row(" , ,"), False),
        (with_row(HEADER), False),
        (with_row("too few,1"), False),
        (with_row("too, many,1,a"), False),
        (with_row('"a "b" c",1,a'), False),
        (with_row('"never closed,1,a'), False),
        (with_row(r'"a \"b\", c",1,a'), False),
        (with_row('"stray,1,a\nquotes",2,b', BARE), False),
        ([row + "," + "late" * (i == 800) for i, row in enumerate(ROWS)], False),
    ],
)
def test_a_long_file_reads_as_it_does_row_by_row(tmp_path, monkeypatch, lines, in_bulk):
    (path := tmp_path / "a.csv").write_text("\n".join(lines) + "\n")
    expected, _ = outcome(path)
    monkeypatch.setattr(load, "_LONG", 0)
    monkeypatch.setattr(bulk, "_HEAD", 200)
    monkeypatch.setattr(bulk, "_TAIL", 50)
    assert outcome(path) == (expected, in_bulk)


def test_a_long_table_of_series_makes_no_text_cells(tmp_path, monkeypatch):
    days = pd.date_range("1990-01-01", periods=9000)
    frame = pd.DataFrame({"day": days.repeat(3), "store": strings(*"abc" * 9000)})
    frame["sales"] = np.arange(len(frame)) + 0.25
    frame.to_csv(tmp_path / "a.csv", index=False)
    for kind in (ArrowColumn, type(column_of("day", frame.day))):
        monkeypatch.setattr(kind, "cells", property(lambda _: pytest.fail("cells were made")))
    for source in (tmp_path / "a.csv", frame):
        series = read("forecast", source, Options(group="store")).series
        np.testing.assert_array_equal(series["b"].values[:, 0], frame.sales[1::3])


def strings(*cells):
    return pd.Series(cells, dtype="string[pyarrow]")


@pytest.mark.parametrize(
    "values",
    [
        strings("1.5", "-2", "1e-3", "007", "0.1", "inf", "1.5"),
        strings("1.5", "", None, " NA ", "1,25", "$3", "1_0", "x", "1.234,5", "1,234", " 1.5"),
        strings("2024-01-31", "2024-02-01 06:30", "2024-02-01T06:30:01.25", "9999-12-31"),
        strings("2024-03-31T01:00+01:00", "2024-03-31 03:00:00-0230", "2024-04-01T00:00Z", ""),
        strings("2024-02-30", "2024-01-31 24:00", "2024-01-30"),
        strings("01/02/2024", "13/02/2024", "02/13/2024", "02/13/2024"),
        strings("01/02/2024 9:05", "NA", "01/03/2024 12:00:30 AM", "01/03/2024 1:15 PM"),
        strings("31.01.69 24:00", "31.01.68 00:00", "32.01.68 00:00"),
        strings("", "NA", "\xa0\u3000\x1c\x85", "\u200b"),
        pd.Series([1.125, np.nan, -np.inf, 3.0, 1.125, 1e-9]),
        pd.Series([0.1, 2], dtype="float32"),
        pd.Series([2**53 + 1, None, 7], dtype="Int64"),
        pd.Series(np.array([1, 2, 1], ">i4")),
        pd.Series([1.5, None, 2], dtype="double[pyarrow]"),
        pd.Series([True, False, True]),
        pd.Series([1, True, [1, 2], None, "a"]),
        pd.Series(["b", None, "a", "b"], dtype="category"),
        pd.Series(pd.to_datetime(["2024-01-31 00:00", None, "2024-02-01 06:30"])),
        pd.Series(pd.date_range("2024-03-30", periods=4, freq="12h", tz="Europe/Berlin")),
    ],
)
def test_an_array_answers_as_its_cells_do(values):
    def answers(column):
        cells, codes = column.factorized
        return [
            [column.cells, column.at(np.array([1, 0])), column.at(slice(1, 9, 2)), column.cell(1)],
            [cells[code] for code in codes],
            [column.distinct, column.missing, column.sample, column.kind, column.stripped()],
            [column.numbers("point"), column.numbers("comma")],
            [column.times(None), column.times("mdy")],
        ]

    plain = Column("a", list(map(as_text, values.tolist())))
    np.testing.assert_equal(answers(column_of("a", values)), answers(plain))
