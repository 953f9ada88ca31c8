"""The .ts format of the UEA and UCR archives: a line a sequence, its channels parted by colons."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rondel.arrays import Integers
from rondel.data.reading import Reading
from rondel.data.tables.numbers import to_numbers
from rondel.data.tables.table import Column, Table
from rondel.data.text.decode import TextFile
from rondel.data.time.parse import to_times
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.paths import existing

_STAMPED = re.compile(r"\(([^()]*),([^(),]*)\)")  # (time,value)


def read_ts(
    source: str | Path, options: Options, labelled: bool
) -> tuple[Table, list[NDArray[np.float64]]]:
    """A table of each sequence's number and label, and the sequences as [T, channels]."""
    file = TextFile(existing(source), options.encoding)
    header: dict[str, str] = {}
    sequences: list[NDArray[np.float64]] = []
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
        found = [to_numbers(channel.split(","), "point") for channel in channels]
        expected = sequences[0].shape[1] if sequences else max(len(found), 1)
        if len(found) != expected or any(numbers.strays for numbers in found):
            raise RondelError(
                f"{file.path}, line {number}: expected {expected} channels of numbers"
            )
        sizes = [
            len(numbers.values) if cell.strip() else 0
            for numbers, cell in zip(found, channels, strict=True)
        ]
        steps = _steps(
            [time for time, _ in _STAMPED.findall(line)], sizes, f"{file.path}, line {number}"
        )
        sequences.append(
            np.full((max(rows.max(initial=0) for rows in steps) + 1, expected), np.nan)
        )
        for channel, ((values, _), rows) in enumerate(zip(found, steps, strict=True)):
            sequences[-1][rows, channel] = np.where(np.isinf(values), np.nan, values)[: len(rows)]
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


def _steps(stamps: list[str], sizes: list[int], place: str) -> list[Integers]:
    """Where each channel's values go: a step for each time that any channel has, in their order."""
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
