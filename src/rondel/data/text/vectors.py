"""Pretrained word vectors: word2vec's text or binary format or GloVe's, gzipped or not."""

import contextlib
import gzip
import io
import itertools
import re
import warnings
import zlib
from collections.abc import Container, Generator, Iterator
from pathlib import Path

import numpy as np

from rondel.arrays import Floats32
from rondel.data.text.decode import TextFile
from rondel.errors import RondelError, RondelWarning
from rondel.store.paths import existing
from rondel.store.vocabulary import normal

_FIRST = 30_000  # such files list their words by falling frequency
_WIDEST, _LONGEST_WORD = 16_384, 4096
_GZIP, _FASTTEXT_MODEL = b"\x1f\x8b", b"\xba\x16\x4f\x2f"
_COUNTS = re.compile(rb"\s*\d+ (\d{1,9})\s*")  # word2vec's first line: words, and numbers in each
_NUMBERS = re.compile(rb"[-+.\deEnaif \t\r]+")
_BROKEN = "\ufffd"

# Where it stands, the word, and its numbers as they are stored.
_Entry = tuple[str, str, str | bytes]


class _VectorFile(TextFile):
    errors = "replace"  # word2vec cuts long words, even inside a character

    def open(self) -> io.BufferedIOBase:
        with self.path.open("rb") as file:
            zipped = file.read(2) == _GZIP
        return gzip.open(self.path) if zipped else super().open()


def vector_size(path: str | Path) -> int:
    with contextlib.closing(_entries(existing(path))) as entries:
        _, _, numbers = next(entries, ("", "", ""))
    if not numbers:
        raise RondelError(
            f"--vectors: {path} holds no vectors; expected a word and its numbers on each line"
        )
    size = len(numbers) // 4 if isinstance(numbers, bytes) else numbers.count(" ") + 1
    if size > _WIDEST:
        raise RondelError(
            f"--vectors: {path} has {size:,} numbers a word; the limit is {_WIDEST:,}"
        )
    return size


def read_vectors(path: str | Path, wanted: Container[str] | None) -> dict[str, Floats32]:
    """Reads the vectors of the wanted lower-case words, or the first. The first spelling wins."""
    size, vectors, broken = vector_size(path), {}, []
    with contextlib.closing(_entries(existing(path))) as entries:
        for place, spelt, numbers in itertools.islice(entries, _FIRST if wanted is None else None):
            word = normal(spelt).lower()
            phrase = isinstance(numbers, str) and numbers.count(" ") >= size
            if _BROKEN in word:
                broken.append(place)
            elif (wanted is None or word in wanted) and word not in vectors and not phrase:
                vectors[word] = _vector(numbers, size, f"{path}, {place}")
    if broken and wanted is not None:
        message = f"{path}: words with a broken character skipped: {len(broken):,} ({broken[0]})"
        warnings.warn(message, RondelWarning, stacklevel=2)
    if not vectors:
        raise RondelError(f"--vectors: {path} has none of the training data's words")
    return vectors


def _vector(numbers: str | bytes, size: int, place: str) -> Floats32:
    try:
        if isinstance(numbers, bytes):
            return np.frombuffer(numbers, "<f4").astype(np.float32).reshape(size)
        return np.array(numbers.split(" "), np.float32).reshape(size)
    except ValueError:
        raise RondelError(f"{place}: expected a word and {size} numbers") from None


def _entries(path: Path) -> Generator[_Entry, None, None]:
    source = _VectorFile(path, None)
    try:
        with source.open() as file:
            first, second = file.readline(100), file.readline(1 << 20)
            if first.startswith(_FASTTEXT_MODEL):
                raise RondelError(f"--vectors: {path} is a fastText model; give its .vec file")
            counts = _COUNTS.fullmatch(first)
            if counts and _is_binary(second, int(counts[1])):
                file.seek(len(first))
                yield from _binary_entries(file, min(int(counts[1]), _WIDEST + 1))
                return
        for number, line in enumerate(source.lines(), 1):
            if line.strip() and not (number == 1 and _COUNTS.fullmatch(line.encode())):
                word, _, numbers = line.rstrip().replace("\t", " ").partition(" ")
                yield f"line {number}", word, numbers
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise RondelError(f"--vectors: {path} is damaged ({error}); download it again") from None


def _is_binary(line: bytes, size: int) -> bool:
    """A float's bytes may spell a digit and a line end, but hardly a whole line of numbers."""
    numbers = re.sub(rb"^[^ \t]*[ \t]", b"", line.rstrip(b"\n"))
    return bool(line.strip()) and not (_NUMBERS.fullmatch(numbers) and len(numbers.split()) >= size)


def _binary_entries(file: io.BufferedIOBase, size: int) -> Iterator[_Entry]:
    """Yields the entries. Each is a word, a space and the floats, and perhaps a line end."""
    rest, start = b"", 0
    for number in itertools.count(1):
        if len(rest) - start < _LONGEST_WORD + 4 * size:
            rest, start = rest[start:] + file.read(1 << 20), 0
        space = rest.find(b" ", start)
        if space < 0:
            if rest[start:].strip():
                raise EOFError(f"it ends inside word {number:,}")
            return
        word, start = rest[start:space].lstrip(b"\n"), space + 1 + 4 * size
        if start > len(rest):
            raise EOFError(f"it ends inside word {number:,}")
        yield f"word {number}", word.decode(errors="replace"), rest[space + 1 : start]
