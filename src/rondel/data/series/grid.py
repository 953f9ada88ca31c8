"""Puts a table's rows on the steps of a calendar, and refuses times that do not fit one."""

import shlex

import numpy as np

from rondel.arrays import Flags, Floats, Integers
from rondel.data.reading import counted
from rondel.data.tables.table import Table
from rondel.data.tables.time_columns import Timing
from rondel.data.time.calendar import Calendar, iso
from rondel.errors import RondelError

_MOST_REPEATS = 0.02  # of the rows; a few come from the hour that a clock change repeats
_SPARSEST = 20  # steps of the grid for each row


def agreed(table: Table, inferred: Calendar, wanted: Calendar | None, rows: int) -> Calendar:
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


def step_numbers(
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


def on_grid(numbers: Integers, values: Floats, coded: Flags) -> Floats:
    """A row for each step. A repeated time has the mean of its numbers, and its last category."""
    steps = numbers - numbers[0]
    shape = (steps[-1] + 1, values.shape[1])
    sums, counts = np.zeros(shape), np.zeros(shape)
    np.add.at(sums, steps, np.nan_to_num(values))
    np.add.at(counts, steps, ~np.isnan(values))
    means = sums / np.where(counts, counts, np.nan)
    for column in np.flatnonzero(coded & (counts > 1).any(0)):
        rows = np.flatnonzero(~np.isnan(values[:, column]))
        last = rows[np.diff(steps[rows], append=-1) != 0]
        means[steps[last], column] = values[last, column]
    return means
