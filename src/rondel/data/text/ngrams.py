"""The n-grams of texts, as numbers: of words, of characters, and of the letters of Hangul.

Models store these numbers, so the way that they are made must never change.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rondel.arrays import Integers
from rondel.data.text.token_features import split_text

KINDS = 3
KIND_SHIFT = 42  # a key is its kind, and then so many bits of a hash
_ROW_SHIFT = KIND_SHIFT + 2
_CHUNK = 2000  # texts
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HANGUL = re.compile("[가-힣]")


class Ngrams(NamedTuple):
    """The distinct n-grams of each text, one text after another."""

    keys: Integers
    counts: Integers  # of each text


def ngrams_of(texts: Sequence[str]) -> Iterator[Ngrams]:
    """Yields the n-grams of a chunk of texts at a time."""
    for start in range(0, len(texts), _CHUNK):
        lines = [split_text(text, "char") for text in texts[start : start + _CHUNK]]
        padded = [f" {line} " if line else "" for line in lines]
        letters = [unicodedata.normalize("NFD", t) if _HANGUL.search(t) else "" for t in padded]
        words = [split_text(line, "word") for line in padded]
        codes = [zlib.crc32(word.encode(errors="replace")) for tokens in words for word in tokens]
        keys = np.concatenate(
            [
                *_runs(0, np.array(codes, np.uint64), words, longest=2),
                *_runs(1, _code_points(padded), padded, longest=4),
                *_runs(2, _code_points(letters), letters, longest=5),
            ]
        )
        keys.sort()  # np.unique takes many times as long
        keys = keys[np.diff(keys, prepend=-1) != 0]
        counts = np.bincount(keys >> _ROW_SHIFT, minlength=len(lines))
        yield Ngrams(keys & ((1 << _ROW_SHIFT) - 1), counts)


def _code_points(texts: Sequence[str]) -> NDArray[np.uint64]:
    return np.frombuffer("".join(texts).encode("utf-32-le", "replace"), "<u4").astype(np.uint64)


def _runs(
    kind: int, codes: NDArray[np.uint64], texts: Sequence[Sequence[str]], longest: int
) -> Iterator[Integers]:
    """Yields for each length the keys of the runs of codes inside a text, its row in front."""
    rows = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    hashes = np.ones_like(codes)
    for back in range(longest):
        count = max(len(codes) - back, 0)
        hashes = (hashes[:count] + codes[back:]) * _MIXER
        hashes ^= hashes >> np.uint64(29)
        keys = ((hashes * _MIXER) >> np.uint64(64 - KIND_SHIFT)).astype(np.int64)
        yield (rows[:count] << _ROW_SHIFT | kind << KIND_SHIFT | keys)[rows[:count] == rows[back:]]
