"""What a reader can be given."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Union

from rondel.data.tables.layout import Layout
from rondel.data.text.decode import TextFile

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass
class Piece(TextFile):
    """Some whole rows of a file."""

    text: str
    start: int  # the lines before it
    last: bool
    layouts: dict[str | None, Layout]  # what the first piece showed, for each --separator tried

    def __iter__(self) -> Iterator[str]:
        yield self.text


Source = Union[str, Path, Piece, "DataFrame"]
