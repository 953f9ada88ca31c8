"""Finds a table's time, in one column or several, and reads it."""

import re
from typing import NamedTuple

import numpy as np

from rondel.arrays import Flags, Integers
from rondel.data.tables import column_names
from rondel.data.tables.table import Column, Table
from rondel.data.time.calendar import Calendar, Moments
from rondel.data.time.parse import Stamps, to_times
from rondel.data.time.zone import Zone
from rondel.errors import RondelError
from rondel.options import Options

_PARTS = [
    frozenset(part.split())
    for part in (
        "year yr 년 연 연도 년도",
        "month mon 월",
        "day 일",
        "hour hr 시 시간 시각",
        "minute 분",
    )
]
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


class Timing(NamedTuple):
    columns: list[Column]
    times: Moments
    known: Flags  # the rows that have one
    zone: Zone | None = None  # if the times are UTC


def read_timing(
    table: Table, options: Options, groups: Integers, taken: list[Column], wanted: Calendar | None
) -> Timing | None:
    """None if rows are steps."""
    columns = _columns(table, options, [c for c in table.columns if c not in taken])
    if options.time or not options.of_model:
        table.reading.choices["time"] = ",".join(map(table.reference, columns)) or "none"
    if not columns:
        return None
    if len(columns) == 1 and columns[0].kind == "number" and not _spells_dates(columns[0]):
        return _counted(table, columns[0])
    cells = _joined(columns)
    readings, offsets = to_times(cells, None if options.of_model else options.date_order)
    times = _settle_order(table, options, readings, groups, cells)
    known = ~np.isnat(times)
    if known.mean() < 0.6:
        row = int(known.argmin())
        raise RondelError(
            f"{table.reading.name}, line {table.lines[row]}: "
            f"{cells[row][:40]!r} is not a time that "
            "rondel reads; write it like 2024-01-31, or name another column with --time"
        )
    zoned, gaps = ~np.isnan(offsets) & known, np.diff(np.unique(times[known]))
    daily = not len(gaps) or np.median(gaps) >= np.timedelta64(1, "D")
    if not zoned.any() or (not wanted.within_days if wanted else daily):
        return Timing(columns, times, known)  # days are local days, whatever the zone
    if (known & ~zoned).any():
        line = table.lines[int((known & ~zoned).argmax())]
        raise RondelError(
            f"{table.reading.name}, line {line}: this time names no zone and others do; "
            "give all one"
        )
    zone = Zone.seen(times[known], offsets[known].astype(np.int64), None)
    return Timing(columns, times - np.nan_to_num(offsets).astype("timedelta64[s]"), known, zone)


def _columns(table: Table, options: Options, free: list[Column]) -> list[Column]:
    if options.time:
        if found := table.lookup(options.time):
            columns = [found]
        elif options.time.lower() == "none":
            return []
        else:
            return [table.find("time", name.strip()) for name in options.time.split(",")]
    else:
        dates = [
            c
            for c in free
            if (c.kind == "date" and not _is_clock(c))
            or (c.kind == "number" and _spells_dates(c) and _leads(table, c))
        ]
        parts = [
            next((c for c in free if c.called(part) and c.kind == "number"), None)
            for part in _PARTS
        ]
        if parts[0] and parts[1] and all(c in parts for c in dates):
            return [c for c in parts[: [*parts, None].index(None)] if c]
        dates = [c for c in dates if c.distinct == max(other.distinct for other in dates)]
        counters = [c for c in free if c.kind == "number" and _counts_steps(table, c)]
        columns = (dates or counters or [c for c in free if c.kind == "clock"])[:1]
        if not dates:
            return columns
    clocks = [
        c
        for c in free
        if _is_clock(c) or (c.called(_PARTS[3]) and c.kind == "number" and c.distinct <= 25)
    ]
    timed = any(":" in cell for cell in columns[0].sample)
    return columns + ([] if timed else [c for c in clocks if c not in columns][:1])


def _is_clock(column: Column) -> bool:
    """18.00.00 is spelt like a date, but no day or month is 00."""
    dotted = [re.fullmatch(r"([012]?\d)\.([0-5]\d)\.[0-5]\d", c.strip()) for c in column.sample]
    return column.kind == "clock" or (
        all(dotted) and any(match and "00" in match.groups() for match in dotted)
    )


def _spells_dates(column: Column) -> bool:
    """Whether its numbers are such as 20240131, 2024.01 or a year."""
    cells = [cell.strip() for cell in column.sample]
    if (
        len({len(cell.split(".")[0]) for cell in cells}) > 1
        or not "1500" <= min(cells) <= max(cells) < "2200"
    ):
        return False
    return not np.isnat(next(iter(to_times(cells, "ymd").readings.values()))).any()


def _leads(table: Table, column: Column) -> bool:
    """Whether numbers that could be dates are: prices too can lie between 1500 and 2200."""
    if column_names.names_a_time(column.name) or len(column.sample[0].strip()) >= 8:
        return True
    steps = np.diff([float(cell) for cell in column.cells[:12] if cell.strip().isdecimal()])
    return (
        column is table.columns[0]
        and len(table.columns) > 1
        and len(steps) > 1
        and bool(np.median(abs(steps)) <= 1)
    )


def _counts_steps(table: Table, column: Column) -> bool:
    timely = column_names.names_a_time(column.name) or column_names.key(column.name) in (
        "t",
        "step",
        "cycle",
    )
    values = [int(cell) for cell in column.cells[:200] if cell.strip().isdecimal()]
    steps = np.diff(np.unique(values))
    regular = (
        len(values) == len(column.cells[:200])
        and len(steps)
        and (steps == np.median(steps)).mean() > 0.5
    )
    cyclic = any(map(column.called, _PARTS[1:])) and column.distinct <= 60 < len(table)
    return bool(timely and regular and not cyclic and len(table.columns) > 1)


def _counted(table: Table, column: Column) -> Timing:
    """Numbers of steps, or seconds or milliseconds since 1970."""
    values = table.numbers(column)
    known, middle = ~np.isnan(values), np.nanmedian(values)
    for scale in (1e6, 1e3):
        if 1e14 < middle * scale < 5e15:
            return Timing([column], (np.nan_to_num(values) * scale).astype("datetime64[us]"), known)
    if (values[known] % 1).any() or np.nanmax(abs(values)) > 2**53:
        raise RondelError(
            f"--time: {column.name!r} holds neither dates nor whole numbers; "
            "--time none takes rows as steps"
        )
    return Timing([column], np.nan_to_num(values).astype(np.int64), known)


def _joined(columns: list[Column]) -> list[str]:
    """One text for each row, from a date and a time of day, or from year, month, day and hour."""
    dated = 3 if len(columns) > 1 and columns[0].called(_PARTS[0]) else 1
    dates = map("-".join, zip(*(c.cells for c in columns[:dated]), strict=True))
    if len(columns) <= dated:
        return ["1970-01-01 " * (columns[0].kind == "clock") + date for date in dates]
    clocks = map(":".join, zip(*(c.cells for c in columns[dated:]), strict=True))
    return [
        f"{date} {clock}{':00' * clock.strip().isdecimal()}"
        for date, clock in zip(dates, clocks, strict=True)
    ]


def _settle_order(
    table: Table,
    options: Options,
    readings: dict[str, Stamps],
    groups: Integers,
    cells: list[str],
) -> Stamps:
    """Of several orders that read all dates, the one that spaces the rows evenly."""
    if len(readings) > 1 and options.date_order in readings:
        return readings[options.date_order]
    order = next(iter(readings))
    if len(readings) > 1:
        shares = {candidate: _evenness(times, groups) for candidate, times in readings.items()}
        order, second = sorted(shares, key=lambda candidate: -shares[candidate])[:2]
        row = int((readings[order] != readings[second]).argmax())
        if shares[order] <= shares[second]:
            raise RondelError(
                f"{table.reading.name}, line {table.lines[row]}: {cells[row]!r} can be read "
                f"{_ORDERS[order]} or {_ORDERS[second]}; give --date-order {order} or {second}"
            )
        table.reading.notes.append(
            f"dates such as {cells[row]!r} are read {_ORDERS[order]}, which spaces the rows "
            "evenly; --date-order changes that"
        )
    if not cells[0].strip()[:4].isdigit():
        table.reading.choices["date_order"] = order
    return readings[order]


def _evenness(times: Stamps, groups: Integers) -> float:
    """The share of its grid that the longest series fills."""
    distinct = np.unique(times[(groups == np.bincount(groups).argmax()) & ~np.isnat(times)])
    if len(distinct) < 3:
        return 0
    numbers = Calendar.infer([distinct]).numbers(distinct)
    return len(set(numbers)) / max(numbers[-1] - numbers[0] + 1, len(distinct))
