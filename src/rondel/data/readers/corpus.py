"""Running text, from a file or a folder, as one memory-mapped array of numbers."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rondel.data.reading import Known, Reading, counted
from rondel.data.tables.source import Source
from rondel.data.text.decode import BinaryFileError, TextFile
from rondel.data.waiting import watched
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.paths import existing, files_in
from rondel.store.vocabulary import END, split

_SLICE = 1 << 22
_MOST_CHARACTERS = 1 << 16
NOUNS = {"char": "character", "word": "word", "byte": "byte"}


@dataclass
class Corpus:
    """Tokens are numbered as they first appear, so reading needs one pass and no vocabulary."""

    reading: Reading
    kind: str
    tokens: list[str]
    numbers: NDArray[np.integer]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> "Corpus":
        return Corpus(self.reading, self.kind, self.tokens, self.numbers[part])

    def hold_out(self, size: int, pieces: int) -> tuple["Corpus", "Corpus"]:
        """Cuts `size` tokens from the ends of equal parts of the text, so that they stand for all
        of it and not for its last chapter. They move to the array's end, in place."""
        size //= pieces
        ends = [len(self) * (i + 1) // pieces for i in range(pieces)]
        held = np.concatenate([self.numbers[end - size : end] for end in ends])
        for i in range(1, pieces):
            kept = self.numbers[ends[i - 1] : ends[i] - size]
            self.numbers[ends[i - 1] - i * size :][: len(kept)] = kept
        self.numbers[-len(held) :] = held
        return self[: -len(held)], self[-len(held) :]

    def counts(self) -> dict[str, int]:
        total = np.zeros(len(self.tokens), np.int64)
        for start in range(0, len(self), _SLICE):
            total += np.bincount(self.numbers[start : start + _SLICE], minlength=len(total))
        return {token: n for token, n in zip(self.tokens, total.tolist(), strict=True) if n}

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.tokens).encode())
        digest.update(self.numbers.data)
        return digest.hexdigest()

    def summary(self) -> str:
        return f"{counted(len(self), NOUNS[self.kind])}, {len(self.tokens):,} of them distinct"

    def preview(self) -> dict[str, object]:
        first = [self.tokens[number] for number in self.numbers[:40]]
        return {"examples": len(self), "distinct": len(self.tokens), "first": first}


def read_corpus(source: Source, options: Options, labelled: bool, known: Known) -> Corpus:
    if not isinstance(source, str | Path):
        raise RondelError(
            f"lm reads a file or a folder; expected a path, got {type(source).__name__}"
        )
    path, kind = existing(source), options.tokens or "char"
    reading = Reading(str(path), choices={"tokens": kind})
    numberer = _Words() if kind == "word" else _Characters(path)
    with tempfile.TemporaryFile() as store:
        for text in _texts(path, options.encoding, kind, reading):
            store.write(numberer.number(split(text, kind)).tobytes())
        if not any(token.strip() for token in numberer.tokens):
            raise RondelError(f"{path} is empty: it holds no text")
        store.flush()
        return Corpus(reading, kind, list(numberer.tokens), np.memmap(store, numberer.dtype, "r+"))


def _texts(path: Path, encoding: str | None, kind: str, reading: Reading) -> Iterator[str]:
    """Yields blocks that no token crosses. Each of a folder's files starts on a new line."""
    paths = files_in(path) if path.is_dir() else [path]
    binaries, encodings = [], set()
    for _, member in watched(enumerate(paths), f"Reading {path}", lambda at: at[0] / len(paths)):
        file, started = TextFile(member, encoding), False
        try:
            for text in _whole_words(file, close=kind == "word" or member != paths[-1]):
                started = True
                yield text
            encodings.add(str(file.encoding))
        except BinaryFileError:
            if started or not path.is_dir():
                raise
            binaries.append(member.relative_to(path))
    files = counted(len(paths) - len(binaries), "text file") if path.is_dir() else "text"
    reading.form = ", ".join([files, *sorted(encodings)])
    reading.note("binary files skipped", binaries, "file")


def _whole_words(blocks: Iterable[str], close: bool) -> Iterator[str]:
    rest, last = "", END
    for block in filter(None, blocks):
        cut = max(block.rfind(END), block.rfind(" ")) + 1 or len(block) * (len(rest) > _SLICE)
        if cut:
            yield rest + block[:cut]
        rest, last = block[cut:] if cut else rest + block, block[-1]
    yield rest + END * (close and last != END)


class _Characters:
    dtype = np.uint16

    def __init__(self, path: Path) -> None:
        self.tokens: list[str] = []
        self._path, self._table = path, np.full(0x110000, -1, np.int32)

    def number(self, text: Sequence[str]) -> NDArray[np.integer]:
        points = np.frombuffer(str(text).encode("utf-32-le"), np.uint32)
        numbers = self._table.take(points)
        if numbers.min(initial=0) < 0:
            fresh, places = np.unique(points[numbers < 0], return_index=True)
            fresh = fresh[places.argsort()]
            self._table[fresh] = len(self.tokens) + np.arange(len(fresh))
            self.tokens += map(chr, fresh)
            if len(self.tokens) > _MOST_CHARACTERS:
                raise RondelError(
                    f"{self._path} has over {_MOST_CHARACTERS:,} distinct characters; "
                    "use --tokens byte"
                )
            numbers = self._table.take(points)
        return numbers.astype(self.dtype)


class _Words:
    dtype = np.int32

    def __init__(self) -> None:
        self.tokens: dict[str, int] = {}

    def number(self, words: Iterable[str]) -> NDArray[np.integer]:
        known = self.tokens
        return np.array([known.setdefault(word, len(known)) for word in words], self.dtype)
