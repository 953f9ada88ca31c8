"""Tables with a series in each row: tells them from upright ones, and stacks them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from rondel.data.reading import Reading
from rondel.data.series.headings import Heading, heading_of, names_a_step, stem
from rondel.data.series.stacked import Line, stacked
from rondel.data.tables import column_names
from rondel.data.tables.delimited import Row
from rondel.data.tables.numbers import is_missing, is_number, to_number
from rondel.data.tables.table import Column, Table
from rondel.data.tables.time_columns import YEAR
from rondel.errors import RondelError
from rondel.options import Options, each

LOOKED_AT = 200  # rows
_LEAST_STEPS = 4
_SMOOTHER = 3  # times, along one direction than along the other

Lie = Literal["rows", "columns", "either"]


def read_sideways(
    rows: list[Row], reading: Reading, options: Options, separator: str
) -> Table | None:
    """None if each row is a time."""
    filled = (
        row for row in rows if any(row.cells) and not 0 < row.line <= (options.skip_rows or 0)
    )
    head = [_stripped(row) for row in itertools.islice(filled, LOOKED_AT)]
    sheet = Sheet.of([row for row in head if row.cells], options)
    if sheet is None or not sheet.lies_in_rows(reading):
        return None
    reading.form += ", a series in each row"
    reading.note("title rows skipped", (row.line for row in sheet.titles))
    body = [row for row in map(_stripped, rows) if row.line >= sheet.body[0].line and row.cells]
    return sheet.stacked(body, reading, separator)


def _stripped(row: Row) -> Row:
    """Without the empty cells at its end."""
    cells = [cell.strip() for cell in row.cells]
    while cells and not cells[-1]:
        cells.pop()
    return Row(row.line, cells)


def _cell(row: Row, place: int) -> str:
    return row.cells[place] if place < len(row.cells) else ""


class Sheet:
    """The top of a table, as it would be if each row were a series."""

    def __init__(
        self, rows: list[Row], start: int, top: list[str], heading: Heading | None, options: Options
    ) -> None:
        self.options, self.top, self.heading = options, top, heading
        self.titles, self.body = rows[:start], rows[start + bool(top) :]
        width = max(len(row.cells) for row in rows[start:])
        self.columns = [
            Column(_cell(Row(0, top), i) or str(i + 1), [_cell(row, i) for row in self.body])
            for i in range(width)
        ]
        self.dated = heading is not None and heading.kind in ("dates", "digits")
        # A run such as V1, V2, V3 may begin above the names.
        counted = heading.places if heading else range(width)
        first = next((i for i in counted if self.columns[i].kind in ("number", "empty")), width)
        self.places = [i for i in counted if i >= first]
        self.label_places = sorted(set(range(len(top) if heading else first)) - set(self.places))
        self.label_places = [i for i in self.label_places if self.columns[i].kind != "empty"]
        self.labels = [self.columns[i] for i in self.label_places]
        months = heading is not None and heading.kind == "months"
        self.year = next((c for c in self.labels if months and _holds_years(c)), None)

    @classmethod
    def of(cls, rows: list[Row], options: Options) -> "Sheet | None":
        """None if it cannot be read so."""
        if options.series_in == "columns" or not rows:
            return None
        told = options.series_in == "rows"
        widest = max(sum(map(bool, row.cells)) for row in rows)
        for start, row in enumerate(rows):
            heading = heading_of(row.cells, 1 if told else 3) if start + 1 < len(rows) else None
            if heading and options.header is not False and not _a_series(row, rows[start + 1]):
                return cls(rows, start, row.cells, heading, options)
            numbers = sum(map(is_number, row.cells[:50]))
            if numbers > 1 or 2 * sum(map(bool, row.cells)) > widest:
                worded = options.header if options.header is not None else not numbers
                if worded and (not told or start + 1 == len(rows)):
                    return None
                return cls(rows, start, row.cells if worded else [], None, options)
        return None

    def lies_in_rows(self, reading: Reading) -> bool:
        lie = self._told() or self._seen()
        if lie == "either":
            raise RondelError(
                f"{reading.name} could have a series in each row, or in each column; "
                "say which with --series-in rows or --series-in columns"
            )
        if lie == "rows" and self.options.series_in is None:
            reading.notes.append("each row is read as a series; --series-in columns changes that")
        return lie == "rows"

    def _told(self) -> Lie | None:
        """By the options. A model that was trained on rows still reads an upright table."""
        options = self.options
        if options.series_in == "rows" and not options.of_model:
            return "rows"
        names = {column_names.key(column.name) for column in self.columns}
        asked = [*each(options.target), *each(options.time)]
        if any(column_names.key(name) in names or name.isdecimal() for name in asked):
            return "columns"
        if options.series_in == "rows":
            return "rows" if self.places else "columns"
        timed = self.dated or self.year
        return "columns" if (options.of_model or options.time) and not timed else None

    def _seen(self) -> Lie:
        kinds = Counter(self.columns[i].kind for i in self.places)
        if not kinds["number"] or kinds["number"] + kinds["empty"] < 0.9 * len(self.places):
            return "columns"
        if self.year:
            return "rows"
        first = self.columns[0] if self.label_places[:1] == [0] else None
        timed = first is not None and first.kind in ("date", "clock")
        # Without dates above them, M1 and Q1 are more often names, as in the M4 competition.
        stepped = first is not None and (
            column_names.names_a_time(first.name)
            or first.name.lower() in ("t", "step")
            or all(names_a_step(cell, initials=self.dated) for cell in first.sample)
        )
        if self.heading and self.dated:
            if timed:  # below it, 2001 and 2002 may be the numbers of products
                return "columns" if self.heading.kind == "digits" else "either"
            return "either" if stepped else "rows"
        if timed or stepped or len(self.places) < _LEAST_STEPS:
            return "columns"
        return self._seen_without_times()

    def _seen_without_times(self) -> Lie:
        ragged = self._ragged()
        if not ragged and any(column.kind in ("date", "clock") for column in self.labels):
            return "columns"
        unique = [c for c in self.labels if c.distinct == len(self.body)]
        if self.heading and self.heading.kind in ("steps", "months"):
            return "rows" if unique or not self.labels else "either"
        if not any(column.kind == "text" for column in unique):
            flat = len(self.places) > max(2 * len(self.body), 20) and len(self.body) < 30
            return "either" if ragged or flat else "columns"
        if ragged:
            return "rows"
        along, down = self._roughness()
        if _SMOOTHER * along < down:
            return "rows"
        return "columns" if _SMOOTHER * down < along else "either"

    def _ragged(self) -> bool:
        """Whether rows end here and there. Columns of unequal length make them end in order."""
        values = [[not is_missing(_cell(row, i)) for i in self.places] for row in self.body]
        filled = np.array([own for own in values if any(own)])
        ends = filled.shape[1] - filled[:, ::-1].argmax(1)
        whole = (filled.sum(1) == ends).mean() > 0.9
        return bool(whole and len(set(ends)) > 2 and (np.diff(ends) != 0).mean() > 0.3)

    def _roughness(self) -> tuple[float, float]:
        """The usual change from a value to the next one in its row, and in its column."""
        cells = [self.columns[i].cells for i in self.places[:LOOKED_AT]]
        numbers = [[to_number(c, "point") or to_number(c, "comma") for c in own] for own in cells]
        values = np.array(numbers, float)
        values[np.isinf(values)] = np.nan
        changes = (abs(np.diff(values, axis=axis)) for axis in (0, 1))
        along, down = (own[~np.isnan(own)] for own in changes)
        return (np.median(along), np.median(down)) if len(along) and len(down) else (1, 1)

    def stacked(self, body: list[Row], reading: Reading, separator: str) -> Table:
        times = self.heading.times if self.heading and (self.dated or self.year) else []
        places = self.heading.places if self.heading and times else self.places
        self._check_times(times, reading)
        labels = [i for i in self.label_places if self.columns[i] is not self.year]
        lines, skipped = [], []
        for row in body:
            if self.heading is None:
                values = row.cells[places[0] :] if places else []
            elif len(row.cells) > len(self.top):
                raise RondelError(
                    f"{reading.name}, line {row.line}: {len(row.cells)} cells where the header has "
                    f"{len(self.top)}; give every column its heading"
                )
            else:
                values = [row.cells[i] for i in places if i < len(row.cells)]
            if row.cells == self.top or not any(map(is_number, values)):
                skipped.append(row.line)
                continue
            first = next(i for i, cell in enumerate(values) if not is_missing(cell))
            end = next(i for i in range(len(values), 0, -1) if not is_missing(values[i - 1]))
            own = times[first:end]
            if self.year:
                own = [f"{_cell(row, self.columns.index(self.year))}-{month}" for month in own]
            lines.append(Line(row.line, [_cell(row, i) for i in labels], own, values[first:end]))
        reading.note("rows without values skipped", skipped)
        if not lines:
            raise RondelError(f"{reading.name} has no row of numbers to read as a series")
        names = [self.columns[i].name for i in labels]
        if self.year:
            lines, names = _years_joined(lines, [self.columns[i] for i in labels], reading)
        return stacked(lines, names, reading, self.options, separator)

    def _check_times(self, times: Sequence[str], reading: Reading) -> None:
        counts = Counter(times)
        if twice := [time for time, count in counts.items() if count > 1]:
            raise RondelError(
                f"{reading.name} has {counts[twice[0]]} columns for {twice[0]}; keep one column "
                "for each time, or give each series a row of its own"
            )


def _a_series(row: Row, below: Row) -> bool:
    """Whether it is named as the next row is, as S20 and S21 are, whatever its numbers say."""
    name = stem(row.cells[0])
    return bool(name) and name == stem(below.cells[0]) and is_number(row.cells[-1])


def _holds_years(column: Column) -> bool:
    years = all(len(cell) == 4 and "1500" < cell < "2200" for cell in column.sample)
    return column.kind == "number" and (years or column.called(YEAR))


def _years_joined(
    lines: list[Line], labels: list[Column], reading: Reading
) -> tuple[list[Line], list[str]]:
    """A line for each series, from a line for each of its years. A number beside the months is
    the year's total or mean, and names nothing."""
    naming = [
        i for i, c in enumerate(labels) if c.kind != "number" or column_names.names_an_id(c.name)
    ]
    unused = (repr(c.name) for i, c in enumerate(labels) if i not in naming)
    reading.note("columns not used", unused, "column")
    years: dict[tuple[str, ...], list[Line]] = {}
    for line in lines:
        years.setdefault(tuple(line.labels[i] for i in naming), []).append(line)
    joined = [
        Line(
            own[0].number,
            list(name),
            [time for line in own for time in line.times],
            [value for line in own for value in line.values],
        )
        for name, own in years.items()
    ]
    return joined, [labels[i].name for i in naming]
