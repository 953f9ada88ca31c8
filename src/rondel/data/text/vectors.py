"""Pretrained word vectors, from a word2vec or GloVe text file."""

import itertools
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rondel.data.text.decode import TextFile
from rondel.errors import RondelError
from rondel.store.paths import existing
from rondel.store.vocabulary import normal

_FIRST = 30_000  # such files list their words by falling frequency


def _entries(path: str | Path) -> Iterator[tuple[int, str]]:
    """The numbered lines, without word2vec's first one, which counts the words."""
    for number, line in enumerate(TextFile(existing(path), None).lines(), 1):
        fields = line.split() if number == 1 else []
        if line.strip() and not (len(fields) == 2 and all(map(str.isdigit, fields))):
            yield number, line.rstrip().replace("\t", " ")


def vector_size(path: str | Path) -> int:
    if size := next((line.count(" ") for _, line in _entries(path)), 0):
        return size
    raise RondelError(
        f"--vectors: {path} holds no vectors; expected a word and its numbers on each line"
    )


def read_vectors(path: str | Path, wanted: Container[str] | None) -> dict[str, NDArray[np.float32]]:
    """Those of the wanted lower-case words, or of the first ones. The first spelling wins."""
    size, found = vector_size(path), {}
    for number, line in itertools.islice(_entries(path), _FIRST if wanted is None else None):
        word, _, numbers = line.partition(" ")
        word = normal(word).lower()
        if (
            (wanted is None or word in wanted) and word not in found and numbers.count(" ") < size
        ):  # else it is a phrase
            try:
                found[word] = np.array(numbers.split(" "), np.float32).reshape(size)
            except ValueError:
                raise RondelError(
                    f"{path}, line {number}: expected a word and {size} numbers"
                ) from None
    if not found:
        raise RondelError(f"--vectors: {path} has none of the training data's words")
    return found
