"""The .ts format of the UEA and UCR archives: a line a sequence, its channels parted by colons."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rondel.data.reading import Reading
from rondel.data.tables.numbers import to_numbers
from rondel.data.tables.table import Column, Table
from rondel.data.text.decode import TextFile
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.paths import existing

_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")  # (time,value)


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
        channels = _STAMPED.sub(r"\1", line).split(":")
        if "true" in (header.get("@classlabel"), header.get("@targetlabel")):
            labels.append(channels.pop())
        found = [to_numbers(channel.split(","), "point") for channel in channels]
        expected = sequences[0].shape[1] if sequences else max(len(found), 1)
        if len(found) != expected or any(numbers.strays for numbers in found):
            raise RondelError(
                f"{file.path}, line {number}: expected {expected} channels of numbers"
            )
        sequences.append(np.full((max(len(numbers.values) for numbers in found), expected), np.nan))
        for channel, (values, _) in enumerate(found):
            sequences[-1][: len(values), channel] = np.where(np.isinf(values), np.nan, values)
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
