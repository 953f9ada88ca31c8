"""Predictions as a file, in the format of its suffix, or as CSV on stdout."""

import datetime
import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from rondel.data.output.formulas import Guard
from rondel.data.output.tables import Predictions, joined
from rondel.data.tables.table import as_text
from rondel.errors import RondelError
from rondel.store.writing import write_whole
from rondel.terminal import write_data

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
_TYPED = (".xlsx", ".parquet", ".jsonl", ".json")
_SHEET_ROWS, _CELL_CHARACTERS = 1_048_576, 32_767  # Excel's limits


def write_predictions(parts: Iterator[Predictions], out: Path | None, verbatim: bool) -> None:
    """Delimited text is written part by part, and replaces `out` when it is whole."""
    first, suffix, guard = next(parts), out.suffix.lower() if out else "", Guard(verbatim)
    parts = itertools.chain([first], parts)
    if out and suffix in _TYPED:
        return _write_typed(joined(parts), out)
    if first.text is not None and suffix != ".csv":
        lines = first.text.split("\n")
        if suffix == ".tsv":
            lines = ["\t".join(str(guard(cell)) for cell in line.split("\t")) for line in lines]
        _write_texts(["\n".join(lines)], out)
    elif not out or suffix in _SEPARATORS:
        separator = _SEPARATORS.get(suffix, ",")
        texts = (_delimited(part.frame, separator, not i, guard) for i, part in enumerate(parts))
        _write_texts(texts, out)
    else:
        formats = ", ".join([*_SEPARATORS, *_TYPED])
        raise RondelError(f"--out: expected a suffix among {formats}, got {out.name!r}")
    guard.report()


def write_replies(pairs: Iterable[tuple[str, str]], out: Path | None, verbatim: bool) -> None:
    """Writes the bare replies, or with their input lines where the format is no text."""
    suffix, guard = out.suffix.lower() if out else "", Guard(verbatim)
    if out and suffix in _TYPED:
        frame = pd.DataFrame(list(pairs), columns=["input", "prediction"], dtype=object)
        return _write_typed(frame, out)
    replies = [reply for _, reply in pairs] if out else (reply for _, reply in pairs)
    if suffix in (".csv", ".tsv"):
        frame = pd.DataFrame({"prediction": replies}, dtype=object)
        _write_texts([_delimited(frame, _SEPARATORS[suffix], False, guard)], out)
    else:
        _write_texts((reply.replace("\n", " ") + "\n" for reply in replies), out)
    guard.report()


def _write_texts(texts: Iterable[str], out: Path | None) -> None:
    if out:
        return write_whole(out, (text.encode(errors="replace") for text in texts))
    for text in texts:
        write_data(text)


def _delimited(frame: pd.DataFrame, separator: str, header: bool, guard: Guard) -> str:
    columns = [
        # As objects, or pandas would infer a type from what it gets back.
        pd.Series([guard(_flat(cell)) for cell in cells], cells.index, object)
        if cells.dtype.kind == "O"
        else cells
        for _, cells in frame.items()
    ]
    names = list(map(guard, frame.columns)) if header else False
    table = pd.concat(columns, axis=1)
    return table.to_csv(sep=separator, index=False, header=names, lineterminator="\n")


def _flat(cell: object) -> object:
    """Returns a list as JSON: NumPy would print only their ends, and round them."""
    return as_text(cell) if isinstance(cell, list | dict | np.ndarray) else cell


def _write_typed(frame: pd.DataFrame, out: Path) -> None:
    suffix = out.suffix.lower()
    if suffix == ".xlsx":
        _write_workbook(frame, out)
    elif suffix == ".parquet":
        _write_parquet(frame, out)
    else:
        _write_json(frame, out, lines=suffix == ".jsonl")


def _write_json(frame: pd.DataFrame, out: Path, lines: bool) -> None:
    """Writes JSON without pandas, which rounds numbers to 15 decimals."""
    if frame.columns.has_duplicates:
        raise RondelError("--out: JSON cannot hold two columns of one name; write .csv")
    names = list(map(str, frame.columns))
    rows = zip(*(map(_plain, cells.tolist()) for _, cells in frame.items()), strict=True)
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=as_text).encode
    records = (encode(dict(zip(names, row, strict=True))) for row in rows)
    _write_texts((f"{text}\n" for text in records) if lines else [f"[{','.join(records)}]"], out)


def _plain(cell: object) -> object:
    """Returns the cell as a value that JSON can hold."""
    if isinstance(cell, np.generic | np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list):
        return list(map(_plain, cell))
    if cell is pd.NaT or cell is pd.NA or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    if not isinstance(cell, datetime.datetime):
        return cell
    unit = "microseconds" if cell.microsecond % 1000 else "milliseconds"
    in_utc = cell.astimezone(datetime.UTC) if cell.tzinfo else cell
    return in_utc.isoformat(timespec=unit).replace("+00:00", "Z")


class _Exact(float):
    """XlsxWriter formats a number with 16 digits, and a float may need 17."""

    def __format__(self, spec: str) -> str:
        return repr(self).upper()


def _write_workbook(frame: pd.DataFrame, out: Path) -> None:
    frame = pd.concat([_for_workbook(cells) for _, cells in frame.items()], axis=1)
    cells = frame.to_numpy(object).flat
    longest = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
    if len(frame) >= _SHEET_ROWS or longest > _CELL_CHARACTERS:
        raise RondelError(
            f"--out: a workbook holds {_SHEET_ROWS:,} rows and {_CELL_CHARACTERS:,} characters in "
            "a cell, which is too little here; write .csv or .parquet"
        )
    content, settings = io.BytesIO(), {"options": {"in_memory": True}}
    with pd.ExcelWriter(content, engine="xlsxwriter", engine_kwargs=settings) as writer:
        sheet = writer.book.add_worksheet("predictions")

        def write_text(_: object, row: int, column: int, text: str, *style: object) -> int:
            """Whatever it looks like, it is a string: never a formula or a link."""
            return sheet.write_string(row, column, text, *style) if text else 0

        def write_float(_: object, row: int, column: int, value: float, *style: object) -> int:
            return sheet.write_number(row, column, _Exact(value), *style)

        sheet.add_write_handler(str, write_text)
        sheet.add_write_handler(float, write_float)
        frame.to_excel(writer, sheet_name="predictions", index=False)
    write_whole(out, content.getvalue())


def _for_workbook(column: pd.Series) -> pd.Series:
    """A workbook has no time zones, and no integers of over 15 digits: those become text."""
    cells = column.tolist()
    long = any(isinstance(cell, int) and abs(cell) >= 10**15 for cell in cells)
    if long or any(isinstance(cell, datetime.datetime) and cell.tzinfo for cell in cells):
        return pd.Series(list(map(as_text, cells)), column.index, name=column.name)
    return column.map(_flat) if column.dtype == object else column


def _write_parquet(frame: pd.DataFrame, out: Path) -> None:
    columns: dict[str, pd.Series] = {}
    for label, column in frame.items():
        name = str(label)
        while name in columns:  # which no reader of Parquet allows
            name += "_1"
        columns[name] = _for_parquet(column)
    write_whole(out, pd.DataFrame(columns).to_parquet())


def _for_parquet(column: pd.Series) -> pd.Series:
    """A column has one type there. Cells that share none, as JSON's may, become text."""
    import pyarrow as pa

    try:
        column.to_frame("cells").to_parquet(index=False)
    except (pa.ArrowException, OverflowError, UnicodeError):
        texts = [as_text(cell).encode(errors="replace").decode() for cell in column]
        return pd.Series(texts, column.index, object).mask(column.isna())
    return column
