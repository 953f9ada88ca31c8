"""The reader of each task."""

import importlib
from typing import Any, Protocol

from rondel.data.reading import Reading
from rondel.options import Options

_READERS = {
    "lm": "corpus.read_corpus",
    "classify": "labelled.read_classify",
    "regress": "labelled.read_regress",
    "tag": "labelled.read_tag",
    "forecast": "series.read_series",
    "translate": "pairs.read_pairs",
    "caption": "captions.read_captions",
}


class Data(Protocol):
    reading: Reading

    def __len__(self) -> int: ...

    def summary(self) -> str:
        """What was found, in a line."""

    def preview(self) -> dict[str, Any]:
        """The keys of `preview --json` that are the reader's own."""

    def digest(self) -> str:
        """Changes whenever the examples do."""


def read(
    task: str,
    source: Any,
    options: Options,
    labelled: bool = True,
    facts: dict[str, Any] | None = None,
) -> Data:
    """`labelled` is false for data that is only to be predicted. `facts` are its model's."""
    extra = {"calendar": facts["calendar"]} if facts and "calendar" in facts else {}
    module, function = _READERS[task].split(".")
    return getattr(importlib.import_module(f"rondel.data.{module}"), function)(
        source, options, labelled, **extra
    )


def describe(data: Data) -> list[str]:
    return [
        f"{data.reading.name}: {data.reading.form}",
        f"  {data.summary()}",
        *(f"  note: {note}" for note in data.reading.notes),
    ]
