"""The .ts format of the UEA and UCR archives: a line a sequence, its channels parted by colons."""

import re
from pathlib import Path
from typing import TypeGuard

import numpy as np

from rondel.arrays import Floats, Integers
from rondel.data.reading import Reading
from rondel.data.tables.numbers import to_numbers
from rondel.data.tables.source import Source
from rondel.data.tables.table import Column, Table
from rondel.data.text.decode import TextFile
from rondel.data.time.parse import to_times
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.paths import existing

_STAMPED = re.compile(r"\(([^()]*),([^(),]*)\)")  # (time,value)


def is_ts(source: Source) -> TypeGuard[str | Path]:
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".ts"


def read_ts(source: str | Path, options: Options, labelled: bool) -> tuple[Table, list[Floats]]:
    """Returns a table of each sequence's number and label, and the sequences as [T, channels]."""
    file = TextFile(existing(source), options.encoding)
    header: dict[str, str] = {}
    sequences: list[Floats] = []
    labels, lines = [], []
    for number, line in enumerate(map(str.strip, file.read().split("\n")), 1):
        if not line or line[0] in "#%":
            continue
        if "@data" not in header:
            name, value, *_ = *line.lower().split(), ""
            header[name] = value
            continue
        channels = _STAMPED.sub(r"\2", line).split(":")
        if "true" in (header.get("@classlabel"), header.get("@targetlabel")):
            labels.append(channels.pop())
        stamps = [time for time, _ in _STAMPED.findall(line)]
        expected = sequences[0].shape[1] if sequences else max(len(channels), 1)
        sequences.append(_sequence(channels, stamps, expected, f"{file.path}, line {number}"))
        lines.append(number)
    if not sequences or (labelled and not labels):
        raise RondelError(
            f"{file.path} has no {'labels' if sequences else 'sequences after a line @data'}"
        )
    columns = [
        Column("sequence", [str(i + 1) for i in range(len(lines))]),
        *[Column("label", labels)] * bool(labels),
    ]
    table = Table(Reading(str(file.path), f"UEA .ts, {file.encoding}"), columns, lines, options)
    table.note(
        "sequences with missing values",
        (i for i, sequence in enumerate(sequences) if np.isnan(sequence).any()),
    )
    return table, sequences


def _sequence(channels: list[str], stamps: list[str], expected: int, place: str) -> Floats:
    """Returns one line's values as [T, channels], with NaN for those that are not finite."""
    parsed = [to_numbers(channel.split(","), "point") for channel in channels]
    if len(parsed) != expected or any(numbers.strays for numbers in parsed):
        raise RondelError(f"{place}: expected {expected} channels of numbers")
    sizes = [channel.count(",") + 1 if channel.strip() else 0 for channel in channels]
    steps = _steps(stamps, sizes, place)
    sequence = np.full((max(rows.max(initial=0) for rows in steps) + 1, expected), np.nan)
    for channel, (numbers, rows) in enumerate(zip(parsed, steps, strict=True)):
        sequence[rows, channel] = numbers.values[: len(rows)]
    return np.where(np.isinf(sequence), np.nan, sequence)


def _steps(stamps: list[str], sizes: list[int], place: str) -> list[Integers]:
    """Returns the steps of each channel's values: one for each time that any channel has."""
    if not stamps:
        return [np.arange(size) for size in sizes]
    numbers, strays = to_numbers(stamps, "point")
    readings = list(to_times(stamps, None).readings.values()) if strays else []
    times = readings[0] if readings else numbers
    if len(stamps) != sum(sizes) or len(readings) > 1 or np.isnan(times).any():
        raise RondelError(f"{place}: expected a number or a time like 2024-01-31 with each value")
    steps = np.split(np.unique(times, return_inverse=True)[1], np.cumsum(sizes)[:-1])
    if any(len(set(rows)) < len(rows) for rows in steps):
        raise RondelError(f"{place}: a channel has two values for one time")
    return steps
