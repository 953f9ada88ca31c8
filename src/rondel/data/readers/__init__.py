"""The readers of the tasks. Each takes the arguments of `read`, but for the first."""

import pkgutil
from typing import Protocol

from rondel.data.reading import Known, Reading
from rondel.data.tables.source import Source
from rondel.options import Options
from rondel.task_list import TASKS


class Data(Protocol):
    reading: Reading

    @property
    def kind(self) -> str:
        """What its examples are, where a task reads several kinds."""

    def __len__(self) -> int: ...

    def summary(self) -> str:
        """What was found, in a line."""

    def preview(self) -> dict[str, object]:
        """The keys of `preview --json` that depend on the reader."""

    def digest(self) -> str:
        """Changes whenever the examples do."""


def read(
    task: str, source: Source, options: Options, labelled: bool = True, known: Known | None = None
) -> Data:
    """`labelled` is false for data that is only to be predicted."""
    reader = pkgutil.resolve_name(f"rondel.data.readers.{TASKS[task].reader}")
    return reader(source, options, labelled, known or Known())


def describe(data: Data) -> list[str]:
    return [
        f"{data.reading.name}: {data.reading.form}",
        f"  {data.summary()}",
        *(f"  note: {note}" for note in data.reading.notes),
    ]
