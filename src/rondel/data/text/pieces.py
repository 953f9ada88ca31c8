"""The pieces of a pretrained tokeniser that lie in each word or character of a text."""

import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rondel.errors import RondelError, RondelWarning
from rondel.store.token_table import TokenTable

PIECES = 6  # of a token that has more, the first are read
_TEXTS_AT_ONCE = 1000
_UNKNOWN = ("[UNK]", "<unk>")
_ENOUGH_TO_JUDGE = 500  # tokens


class Located(NamedTuple):
    """A text, and the slice of it that each token is."""

    text: str
    slices: Sequence[tuple[int, int]]

    @classmethod
    def joining(cls, tokens: Sequence[str], between: str) -> "Located":
        starts = itertools.accumulate((len(token) + len(between) for token in tokens), initial=0)
        slices = [(start, start + len(token)) for start, token in zip(starts, tokens, strict=False)]
        return cls(between.join(tokens), slices)

    def first(self, count: int) -> "Located":
        slices = self.slices[:count]
        return Located(self.text[: slices[-1][1] if slices else 0], slices)


def encode_pieces(table: TokenTable, texts: Sequence[Located]) -> NDArray[np.int32]:
    """Returns [all tokens, PIECES], padded with 0. A text is split whole, as its model does it,
    so several characters may share a piece."""
    parts = [
        _pieces(table, texts[start : start + _TEXTS_AT_ONCE])
        for start in range(0, len(texts), _TEXTS_AT_ONCE)
    ]
    pieces = np.concatenate([np.empty((0, PIECES), np.int32), *parts])
    unknown = [table.numbers[name] for name in _UNKNOWN if name in table.numbers]
    if len(pieces) >= _ENOUGH_TO_JUDGE and np.isin(pieces, unknown).any(1).mean() > 0.25:
        message = (
            "the model of --vectors does not know over a quarter of these tokens; "
            "a multilingual one may suit them better"
        )
        warnings.warn(message, RondelWarning, stacklevel=2)
    return pieces


def _pieces(table: TokenTable, texts: Sequence[Located]) -> NDArray[np.int32]:
    # With a space before it, the first word is split like any other.
    spaced = [" " + located.text.encode(errors="replace").decode() for located in texts]
    try:
        encodings = table.tokenizer.encode_batch(spaced, add_special_tokens=False)
    except Exception as error:  # the library raises nothing narrower
        raise RondelError(f"the tokeniser of --vectors failed: {str(error)[:200]}") from None
    origins = np.cumsum([0, *map(len, spaced)])[:-1]
    tokens = _end_to_end([located.slices for located in texts], origins + 1)
    pieces = _end_to_end([encoding.offsets for encoding in encodings], origins)
    numbers = np.array([number + 1 for encoding in encodings for number in encoding.ids], np.int32)
    numbers[numbers >= len(table.rows)] = 0  # added tokens that the table lacks
    first = pieces[:, 1].searchsorted(tokens[:, 0], "right")
    stop = pieces[:, 0].searchsorted(tokens[:, 1], "left")
    places = first[:, None] + np.arange(PIECES)
    return np.pad(numbers, (0, 1))[np.where(places < stop[:, None], places, -1)]


def _end_to_end(
    slices: Sequence[Sequence[tuple[int, int]]], origins: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Returns [all slices, 2], as if the texts were one."""
    flat = np.array(list(itertools.chain.from_iterable(slices)), np.int64).reshape(-1, 2)
    return flat + origins.repeat(list(map(len, slices)))[:, None]
