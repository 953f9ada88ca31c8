"""The reader of forecast: a table to series on a regular grid, with NaN for what is missing."""

import dataclasses
import hashlib
import re
import shlex
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rondel.arrays import Floats, Integers
from rondel.data.reading import Known, Reading, counted
from rondel.data.tables.load import read_table
from rondel.data.tables.numbers import is_number
from rondel.data.tables.source import Source
from rondel.data.tables.table import Column, Table
from rondel.data.tables.time_columns import Timing, read_timing
from rondel.data.time.calendar import Calendar, Moments, iso
from rondel.data.time.parse import is_date
from rondel.errors import RondelError
from rondel.options import Options

_MOST_REPEATS = 0.02  # of the rows; a few come from the hour that a clock change repeats
_SPARSEST = 20  # steps of the grid for each row


class Series(NamedTuple):
    start: int  # its first step's number
    values: Floats  # [steps, columns]

    @property
    def end(self) -> int:
        return self.start + len(self.values)


@dataclass
class SeriesSet:
    reading: Reading
    calendar: Calendar
    series: dict[str, Series]  # by group, which is "" if there is none
    targets: list[str]
    others: list[str]  # numeric columns that may serve as inputs; in `values` after the targets
    rows: int
    offset: float | None = None  # see Timing
    kind: str = "series"

    def __len__(self) -> int:
        return self.rows

    @property
    def longest(self) -> int:
        return max(len(values) for _, values in self.series.values())

    def with_series(self, series: dict[str, Series]) -> "SeriesSet":
        return dataclasses.replace(self, series=series)

    def local_times(self, numbers: ArrayLike) -> Moments:
        times = self.calendar.times(np.asarray(numbers, np.int64))
        return np.add(times, np.timedelta64(int(self.offset), "s")) if self.offset else times

    def digest(self) -> str:
        digest = hashlib.sha256(
            repr([(name, series.start) for name, series in self.series.items()]).encode()
        )
        for series in self.series.values():
            digest.update(series.values.tobytes())
        return digest.hexdigest()

    def preview(self) -> dict[str, object]:
        earliest = min(self.series.values(), key=lambda series: series.start)
        start, end = self.local_times(
            [earliest.start, max(series.end for series in self.series.values()) - 1]
        )
        first = [
            None if np.isnan(v) else v for v in earliest.values[0, : len(self.targets)].tolist()
        ]
        about: dict[str, object] = {
            "examples": self.rows,
            "series": len(self.series),
            "frequency": self.calendar.name,
        }
        return about | {"start": iso(start), "end": iso(end), "first": first}

    def summary(self) -> str:
        about = self.preview()
        inputs = f"; possible inputs {', '.join(map(repr, self.others))}" if self.others else ""
        groups = f" in {about['series']:,} series" if self.reading.choices.get("group") else ""
        return (
            f"{counted(self.rows, 'row')}{groups}, one every {about['frequency']} from "
            f"{about['start']} to "
            f"{about['end']}; predicting {', '.join(map(repr, self.targets))}{inputs}"
        )


def read_series(source: Source, options: Options, labelled: bool, known: Known) -> SeriesSet:
    table = read_table(source, options)
    group = table.find("group", options.group) if options.group else None
    named = [
        table.find(option, name)
        for option in ("target", "features")
        for name in getattr(options, option) or []
    ]
    cells = [cell.strip() for cell in group.cells] if group else [""] * len(table)
    names, groups = np.unique(np.array(cells, object), return_inverse=True)
    timing = read_timing(table, options, groups, [*named, *filter(None, [group])])
    if timing is None and not options.time:
        _refuse_sideways(table)
    targets, others = _value_columns(
        table, options, [*(timing.columns if timing else []), *filter(None, [group])]
    )
    if timing is None:
        order = np.argsort(groups, kind="stable")
        steps = np.empty(len(table), np.int64)
        steps[order] = np.arange(len(table)) - np.searchsorted(groups[order], groups[order])
        timing = Timing([], steps, np.ones(len(table), bool))
        table.reading.notes.append("there is no time column, so rows are steps")
    table.note("rows with no time skipped", np.flatnonzero(~timing.known))
    values = np.stack([table.numbers(column) for column in targets + others], 1)
    for column, column_values in zip(targets, values.T, strict=False):
        if np.isnan(column_values).all():
            raise RondelError(
                f"--target: column {column.name!r} of {table.reading.name} holds no numbers"
            )

    rows = np.flatnonzero(timing.known)
    rows = rows[np.lexsort((timing.times[rows], groups[rows]))]
    parts = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
    if not group and (np.diff(rows) < 0).any():
        table.reading.notes.append("rows are sorted by time")
    inferred = Calendar.infer([np.unique(timing.times[part]) for part in parts])
    grid = _agreed(table, inferred, known.calendar, len(rows) // len(parts))
    numbers = _step_numbers(table, grid, timing, parts, group is not None)
    series = {names[groups[part[0]]]: _on_grid(numbers[part], values[part]) for part in parts}
    found = SeriesSet(
        table.reading,
        grid,
        series,
        *_names(table, options, targets, others),
        len(rows),
        timing.offset,
    )
    absent = np.concatenate(
        [
            np.setdiff1d(np.arange(numbers[part[0]], numbers[part[-1]]), numbers[part])
            for part in parts
        ]
    )
    table.reading.note("absent times, read as missing", map(iso, found.local_times(absent)), "time")
    if group:
        table.reading.choices["group"] = table.reference(group)
    return found


def _refuse_sideways(table: Table) -> None:
    tops = [(c.name if c.named else c.cells[0]).strip() for c in table.columns]
    years = [top for top in tops if re.fullmatch(r"(19|20)\d\d", top)]
    dates = [top for top in tops if is_date(top) and not is_number(top)]
    dates += years if set(np.diff(list(map(int, years)))) in ({1}, {-1}) else []
    if len(dates) > max(len(table.columns) / 2, 2):
        raise RondelError(
            f"{table.reading.name} has its times across the columns, such as {dates[0]!r}; "
            "transpose it, so that each row is one time"
        )


def _value_columns(
    table: Table, options: Options, taken: list[Column]
) -> tuple[list[Column], list[Column]]:
    features = [table.find("features", name) for name in options.features or []]
    numeric = [
        c for c in table.columns if c.kind == "number" and c not in taken and not table.is_id(c)
    ]
    targets = list(dict.fromkeys(table.find("target", name) for name in options.target or []))
    targets = targets or _without(numeric, features)
    if not targets:
        raise RondelError(
            f"{table.reading.name} has no column of numbers to predict; it has {table.listing}"
        )
    for column in targets + features:
        if column in taken or column.kind not in ("number", "empty"):
            example = f", such as {column.sample[0][:30]!r}" if column.sample else ""
            raise RondelError(
                f"column {column.name!r} holds no values to forecast from{example}; "
                "check --target and --time"
            )
    others = _without(features if features or options.of_model else numeric, targets)
    if not options.of_model:
        unused = [repr(c.name) for c in _without(table.columns, [*taken, *targets, *others])]
        table.reading.note("columns not used", unused, "column")
    return targets, others


def _without(columns: list[Column], others: list[Column]) -> list[Column]:
    left_out = set(others)
    return [column for column in columns if column not in left_out]


def _names(
    table: Table, options: Options, targets: list[Column], others: list[Column]
) -> tuple[list[str], list[str]]:
    table.reading.choices["target"] = list(map(table.reference, targets))
    if options.features:
        table.reading.choices["features"] = list(map(table.reference, others))
    return list(map(table.reference, targets)), list(map(table.reference, others))


def _agreed(table: Table, inferred: Calendar, wanted: Calendar | None, rows: int) -> Calendar:
    if wanted is None:
        return inferred
    daily = {inferred.name, wanted.name} == {"day", "business day"}
    if (inferred.unit == "number") != (wanted.unit == "number") or (
        inferred.name != wanted.name and rows > 4 and not daily
    ):
        raise RondelError(
            f"{table.reading.name} has a row every {inferred.name}, and the model one every "
            f"{wanted.name}"
        )
    # Another phase of the same grid is fine: weeks may start on another day.
    return (
        inferred
        if inferred.name == wanted.name and inferred.unit != "workday" and rows > 4
        else wanted
    )


def _step_numbers(
    table: Table, calendar: Calendar, timing: Timing, parts: list[Integers], grouped: bool
) -> Integers:
    rows, name = np.concatenate(parts), table.reading.name
    positions = np.zeros(len(table))
    positions[rows] = calendar.positions(timing.times[rows])
    numbers = positions.round().astype(np.int64)
    moved = rows[abs(positions - numbers)[rows] > 0.2]
    span = sum(numbers[part[-1]] - numbers[part[0]] + 1 for part in parts)
    if len(moved) > 0.1 * len(rows) or span > _SPARSEST * len(rows):
        row = (
            moved[0] if len(moved) > 0.1 * len(rows) else rows[1 + np.diff(numbers[rows]).argmax()]
        )
        raise RondelError(
            f"{name}, line {table.lines[row]}: {iso(timing.times[row])} does not fit a row every "
            f"{calendar.name}; correct or resample the times, or take rows as steps with --time "
            "none"
        )
    table.note(f"times moved to the nearest {calendar.name}", moved)
    repeats = np.concatenate([part[1:][np.diff(numbers[part]) == 0] for part in parts])
    if len(repeats) > max(_MOST_REPEATS * len(rows), 1):
        keys = [
            c for c in table.columns if c not in timing.columns and 1 < c.distinct <= len(table) / 2
        ]
        keys.sort(
            key=lambda c: (
                -len(set(zip(c.cells, numbers.tolist(), strict=True))) + c.distinct / len(table)
            )
        )
        advice = (
            f"if it holds several series, name their column: --group {shlex.quote(keys[0].name)}"
            if keys and not grouped
            else ("give each series one row for each time, and name the series with --group")
        )
        raise RondelError(
            f"{name} has {counted(len(repeats), 'repeated time')}, such as "
            f"{iso(timing.times[repeats[0]])} on line {table.lines[repeats[0]]}; {advice}"
        )
    table.note("repeated times, whose values are averaged", repeats)
    return numbers


def _on_grid(numbers: Integers, values: Floats) -> Series:
    shape = (numbers[-1] - numbers[0] + 1, values.shape[1])
    sums, counts = np.zeros(shape), np.zeros(shape)
    np.add.at(sums, numbers - numbers[0], np.nan_to_num(values))
    np.add.at(counts, numbers - numbers[0], ~np.isnan(values))
    return Series(int(numbers[0]), sums / np.where(counts, counts, np.nan))
