"""The readers of classify, regress and tag."""

from pathlib import Path
from typing import Any

import numpy as np

from rondel.data import conll
from rondel.data.columns import Roles, arrays, is_array
from rondel.data.examples import Examples, class_names
from rondel.data.numbers import is_missing
from rondel.data.sources import read_table
from rondel.data.table import Column, Table
from rondel.data.uea import read_ts
from rondel.errors import RondelError
from rondel.options import Options


def read_classify(source: Any, options: Options, labelled: bool) -> Examples:
    return _read_whole("classify", source, options, labelled)


def read_regress(source: Any, options: Options, labelled: bool) -> Examples:
    return _read_whole("regress", source, options, labelled)


def read_tag(source: Any, options: Options, labelled: bool) -> Examples:
    if (found := conll.read_conll(source, options, labelled)) is not None:
        return found
    table = read_table(source, options)
    roles = Roles(table, "tag", options, labelled)
    labels = _labels("tag", table, roles.label)
    places = roles.sequences(breaks=roles.text is not None)
    tags = [[labels[row] for row in rows] for rows in places]
    if roles.text:
        words = [[roles.text.cells[row].strip() for row in rows] for rows in places]
        return Examples(table.reading, "words", words, tags, [], table, places)
    matrix, features = roles.matrix()
    frames = [matrix[rows] for rows in places]
    return Examples(table.reading, "frames", frames, tags, features, table, places)


def _read_whole(task: str, source: Any, options: Options, labelled: bool) -> Examples:
    """Examples with one label each."""
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".ts":
        table, inputs = read_ts(source, options, labelled)
        labels = _labels(task, table, table.columns[1] if labelled else None)
        return _kept(
            Examples(table.reading, "sequences", inputs, labels, _channels(inputs), table), labelled
        )
    table = read_table(source, options)
    bare = options.text and not labelled and not table.columns[0].named and table.separator == ","
    if bare and not options.separator and not table.reading.name.lower().endswith(".csv"):
        table = read_table(source, options.but(separator="none"))  # texts, some with commas
    roles = Roles(table, task, options, labelled)
    labels = _labels(task, table, roles.label)
    found = Examples(table.reading, "text", [], labels, [], table)
    if roles.text:
        if roles.group:
            raise RondelError(
                "--group joins rows of numbers into sequences; it cannot go with a text"
            )
        found.inputs = [cell.strip() for cell in roles.text.cells]
        table.note("empty texts", (row for row, text in enumerate(found.inputs) if not text))
    elif len(roles.features) == 1 and is_array(roles.features[0]):
        found.kind, found.inputs = "sequences", arrays(table, roles.features[0])
        found.features = _channels(found.inputs)
    else:
        matrix, found.features = roles.matrix()
        found.kind, found.inputs = "rows", list(matrix[:, None])
        if roles.group:
            places = roles.sequences()
            found.kind, found.inputs = "sequences", [matrix[rows] for rows in places]
            found.labels = [_one_label(task, table, labels, rows) for rows in places]
            shown = [roles.group, *filter(None, [roles.label or table.lookup(options.label or "")])]
            columns = [Column(c.name, [_last(c, rows) for rows in places]) for c in shown]
            found.table = Table(
                table.reading, columns, [table.lines[r[0]] for r in places], options
            )
    return _kept(found, labelled)


def _labels(task: str, table: Table, column: Column | None) -> list[Any]:
    if column is None:
        return [None] * len(table)
    if task == "regress":
        if column.kind != "number":
            raise RondelError(
                f"--label: column {column.name!r} does not hold numbers; try classify"
            )
        return [None if np.isnan(value) else value for value in table.numbers(column).tolist()]
    marks = set(table.options.missing or [])
    numeric = column.kind == "number"  # among words, NA or None may be a class
    cells = [
        "" if cell.strip() in marks or (numeric and is_missing(cell)) else cell
        for cell in column.cells
    ]
    labels = class_names(cells, table.reading)
    if not any(labels):
        raise RondelError(f"{table.reading.name}: column {column.name!r} holds no labels")
    if task == "tag":
        table.note(
            "steps with no label, read but not scored",
            (i for i, own in enumerate(labels) if own is None),
        )
    return labels


def _one_label(task: str, table: Table, labels: list[Any], rows: Any) -> Any:
    """For regress the last, as with a remaining life that falls from row to row."""
    own = [(labels[row], table.lines[row]) for row in rows if labels[row] is not None]
    if task == "classify" and (other := next((pair for pair in own if pair[0] != own[0][0]), None)):
        raise RondelError(
            f"{table.reading.name}, line {other[1]}: the label changes from {own[0][0]!r} to "
            f"{other[0]!r} within a group; use tag for a label on each row"
        )
    return own[-1][0] if own else None


def _last(column: Column, rows: Any) -> str:
    return next((column.cells[row] for row in rows[::-1] if column.cells[row].strip()), "")


def _channels(inputs: list[Any]) -> list[str]:
    return [f"channel {i + 1}" for i in range(inputs[0].shape[1])]


def _kept(examples: Examples, labelled: bool) -> Examples:
    if not labelled or examples.table is None:
        return examples
    absent = [label is None for label in examples.labels]
    examples.table.note("rows with no label skipped", np.flatnonzero(absent))
    return examples.take([i for i, skipped in enumerate(absent) if not skipped])
