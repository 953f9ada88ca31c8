"""Predictions as a table, and a table as a file."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from rondel.arrays import Floats
from rondel.data.tables.load import as_text
from rondel.data.tables.table import Column, Table
from rondel.data.time.calendar import Moments
from rondel.errors import RondelError
from rondel.store.files import write_whole

_FORMATS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".jsonl", ".json")
_SHEET_ROWS, _CELL_CHARACTERS = 1_048_576, 32_767  # Excel's limits


class Panel(NamedTuple):
    title: str
    past: tuple[Moments, Floats]
    future: tuple[Moments, Floats, Floats, Floats]  # times, prediction, lower and upper


class Predictions(NamedTuple):
    frame: pd.DataFrame
    text: str | None = None  # a file that goes back out as it came
    panels: Sequence[Panel] = ()  # what a plot draws


def beside(table: Table, added: Mapping[str, Sequence[object]]) -> pd.DataFrame:
    """The table with more columns. An input column of the same name gives way to "…_input"."""
    if table.frame is not None:
        frame = table.frame.copy()
    else:
        frame = pd.DataFrame({i: _typed(column) for i, column in enumerate(table.columns)})
        frame.columns = [column.name for column in table.columns]
    frame = frame.rename(columns={name: f"{name}_input" for name in added})
    return frame.assign(**{name: pd.Series(values).to_numpy() for name, values in added.items()})


def _typed(column: Column) -> Sequence[object]:
    """Numbers, if writing them back gives the very same cells: 007 and 1.50 stay text."""
    if column.kind == "number":
        for kind, spell in ((int, str), (float, repr)):
            try:
                values = list(map(kind, column.cells))
            except ValueError:
                continue
            if list(map(spell, values)) == column.cells and max(map(abs, values)) < 1e15:
                return values
    return pd.Series(column.cells, dtype=object)


def joined(parts: Iterable[Predictions]) -> pd.DataFrame:
    frames = [part.frame for part in parts]
    return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)


def write_predictions(parts: Iterator[Predictions], out: Path | None) -> None:
    """Delimited text is written part by part, and replaces `out` when it is whole."""
    first, suffix = next(parts), out.suffix.lower() if out else ""
    parts = itertools.chain([first], parts)
    verbatim = first.text is not None and suffix not in set(_FORMATS) - {".tsv", ".txt"}
    if not verbatim and out and suffix not in (".csv", ".tsv", ".txt"):
        return _write_typed(joined(parts), out)
    separator = "," if suffix in ("", ".csv") else "\t"
    texts = (
        str(part.text)
        if verbatim
        else part.frame.to_csv(sep=separator, index=False, header=not i, lineterminator="\n")
        for i, part in enumerate(parts)
    )
    write_whole(out, map(str.encode, texts)) if out else sys.stdout.writelines(texts)


def _write_typed(frame: pd.DataFrame, out: Path) -> None:
    suffix = out.suffix.lower()
    if suffix == ".xlsx":
        _write_workbook(frame, out)
    elif suffix == ".parquet":
        _write_parquet(frame, out)
    elif suffix in (".jsonl", ".json"):
        if frame.columns.has_duplicates:
            raise RondelError("--out: JSON cannot hold two columns of one name; write .csv")
        frame.to_json(
            out,
            orient="records",
            lines=suffix == ".jsonl",
            force_ascii=False,
            date_format="iso",
            double_precision=15,
        )
    else:
        raise RondelError(f"--out: expected a suffix among {', '.join(_FORMATS)}, got {out.name!r}")


def _write_workbook(frame: pd.DataFrame, out: Path) -> None:
    longest = max(
        (len(cell) for cell in frame.to_numpy(object).flat if isinstance(cell, str)), default=0
    )
    if len(frame) >= _SHEET_ROWS or longest > _CELL_CHARACTERS:
        raise RondelError(
            f"--out: a workbook holds {_SHEET_ROWS:,} rows and {_CELL_CHARACTERS:,} characters in "
            "a cell, which is too little here; write .csv or .parquet"
        )
    zoned = {name: frame[name].astype(str) for name in frame.select_dtypes("datetimetz")}
    with pd.ExcelWriter(out, engine="xlsxwriter") as writer:
        sheet = writer.book.add_worksheet("predictions")
        # Whatever a text looks like, it is written as a string: never as a formula or a link.
        sheet.add_write_handler(
            str,
            lambda target, row, column, text, *style: (
                target.write_string(row, column, text, *style) if text else 0
            ),
        )
        frame.assign(**zoned).to_excel(writer, sheet_name="predictions", index=False)


def _write_parquet(frame: pd.DataFrame, out: Path) -> None:
    import duckdb

    try:
        with duckdb.connect() as connection:
            connection.from_df(frame).write_parquet(str(out.resolve()))
    except duckdb.Error as error:
        raise RondelError(f"cannot write {out}: {as_text(error).splitlines()[0]}") from None
