"""Predictions as a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from rondel.data.output.panels import Panel
from rondel.data.tables.table import Table


class Predictions(NamedTuple):
    frame: pd.DataFrame
    untyped: int = 0  # its first columns, which hold the input's cells as they were written
    text: str | None = None  # a file that goes back out as it came
    panels: Sequence[Panel] = ()  # what a plot draws


def beside(table: Table, added: Mapping[str, Sequence[object]]) -> Predictions:
    """Returns the table with more columns. An input column of the same name becomes "…_input"."""
    if table.frame is not None:
        frame = table.frame.copy()
    else:
        frame = pd.DataFrame(dict(enumerate(c.cells for c in table.columns)), dtype=object)
        frame.columns = [column.name for column in table.columns]
    frame = frame.rename(columns={name: f"{name}_input" for name in added})
    columns = {name: pd.Series(values).to_numpy() for name, values in added.items()}
    frame = pd.concat([frame, pd.DataFrame(columns, frame.index)], axis=1)
    return Predictions(frame, len(table.columns) if table.frame is None else 0)


def joined(parts: Iterable[Predictions]) -> pd.DataFrame:
    """Concatenates the parts, and infers each input column's type from all its cells."""
    first, *others = parts
    frame = first.frame
    if others:
        frame = pd.concat([frame, *(part.frame for part in others)], ignore_index=True)
    if not first.untyped:
        return frame
    columns = [cells for _, cells in frame.items()]
    typed = [*map(_typed, columns[: first.untyped]), *columns[first.untyped :]]
    return pd.concat(typed, axis=1)


def _typed(column: pd.Series) -> pd.Series:
    """Returns numbers if writing them back gives the very same cells: 007 and 1.50 stay text."""
    cells = column.tolist()
    for kind, spell in ((int, str), (float, repr)):
        try:
            values = list(map(kind, cells))
        except ValueError:
            continue
        if list(map(spell, values)) == cells and all(abs(value) < 1e15 for value in values):
            return pd.Series(values, name=column.name)
    return column
