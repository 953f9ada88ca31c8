"""The reader of each task."""

import importlib
from typing import Any, Protocol

from rondel.data.reading import Reading
from rondel.options import Options

_READERS = {"lm": "corpus.read_corpus"}


class Data(Protocol):
    reading: Reading

    def __len__(self) -> int: ...

    def summary(self) -> str:
        """What was found, in a line."""

    def preview(self) -> dict[str, Any]:
        """The keys of `preview --json` that are the reader's own."""

    def digest(self) -> str:
        """Changes whenever the examples do."""


def read(task: str, source: Any, options: Options) -> Data:
    module, function = _READERS[task].split(".")
    return getattr(importlib.import_module(f"rondel.data.{module}"), function)(source, options)


def describe(data: Data) -> list[str]:
    return [f"{data.reading.name}: {data.reading.form}", f"  {data.summary()}"]
