"""Tokens to numbers, several for each token: itself, and features that it shares with others.

A network adds up their vectors, so a rare or unseen word still says something.
"""

import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rondel.data.text.pieces import Located
from rondel.store.vocabulary import Vocabulary, normal

Tokens = Sequence[str]
_MOST = 40_000  # of a feature's values
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~‐-⯿　-〿\U0001f000-\U0001faff]+|\S")


def _character_class(char: str) -> str:
    if char.isdigit():
        return "9"
    if char.isupper():
        return "X"
    if char.islower():
        return "x"
    return "가" if char.isalpha() else char


def _shape(word: str) -> str:
    """Returns a word's shape, such as Xxx for a capitalised word and 993 for three digits."""
    runs = itertools.groupby(map(_character_class, word))
    digits = str(min(len(word), 12)) if word.isdigit() else ""
    return "".join(mark * min(len(list(run)), 2) for mark, run in runs)[:8] + digits


def _each(function: Callable[[str], str]) -> Callable[[Tokens], Tokens]:
    return lambda tokens: list(map(function, tokens))


def _runs(size: int) -> Callable[[Tokens], Tokens]:
    """Returns the feature that is each character with those before it."""

    def runs(tokens: Tokens) -> Tokens:
        text = " " * (size - 1) + "".join(tokens)
        return [text[i : i + size] for i in range(len(tokens))]

    return runs


FEATURES: dict[str, Callable[[Tokens], Tokens]] = {
    "char": lambda tokens: tokens,
    "pair": _runs(2),
    "triple": _runs(3),
    "coda": _each(lambda char: unicodedata.normalize("NFD", char)[-1]),  # a Hangul syllable's end
    "word": _each(str.lower),
    "prefix": _each(lambda word: word[:3].lower()),
    "suffix": _each(lambda word: word[-3:].lower()),
    "shape": _each(_shape),
}
FEATURES_OF = {"char": ("char", "pair", "triple"), "word": ("word", "prefix", "suffix", "shape")}


def split_text(text: str, kind: str) -> Tokens:
    """Splits a text into lower-case characters, or into words and single marks."""
    return " ".join(normal(text).lower().split()) if kind == "char" else _WORD.findall(normal(text))


def locate(text: str, kind: str) -> Located:
    """Returns where the tokens of `split_text` lie."""
    if kind == "char":
        return Located.joining(split_text(text, kind), "")
    return Located(text := normal(text), [word.span() for word in _WORD.finditer(text)])


def fit_token_features(
    sequences: Sequence[Tokens], features: Sequence[str], least: int, keys: Sequence[str] = ()
) -> dict[str, Vocabulary]:
    """Values of the first feature must occur `least` times, and those of the others twice.
    Equal sequences are copies of one example, unless their `keys` differ."""
    if keys:
        sequences = [[key, *tokens] for key, tokens in zip(keys, sequences, strict=True)]

    def fitted(feature: str, least: int) -> Vocabulary:
        of_tokens = FEATURES[feature]
        values_of = (lambda keyed: of_tokens(keyed[1:])) if keys else of_tokens
        return Vocabulary.fit_shared(feature, sequences, values_of, _MOST, least)

    return {
        feature: fitted(feature, least if feature == features[0] else 2) for feature in features
    }


def encode_token_features(
    sequences: Sequence[Tokens], vocabularies: Mapping[str, Vocabulary]
) -> NDArray[np.int32]:
    """Returns the tokens' numbers as [all tokens, features]."""
    columns = [
        np.array(
            vocabulary.encode(itertools.chain.from_iterable(map(FEATURES[feature], sequences))),
            np.int32,
        )
        for feature, vocabulary in vocabularies.items()
    ]
    return np.stack(columns, 1)


def _sample(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: max(1, len(texts) // 500)]


def is_wide(texts: Sequence[str]) -> bool:
    """Tells whether they are in a script such as Korean, where spaces do not part all words."""
    letters = [c for text in _sample(texts) for c in text[:500] if c.isalpha()]
    return sum("฀" <= c <= "ᇿ" or c >= "⺀" for c in letters) > 0.3 * len(letters)


def default_tokens(texts: Sequence[str]) -> str:
    """Chooses words where spaces part them, as in English, and else characters or subwords."""
    sample, wide = _sample(texts), is_wide(texts)
    if not wide and sum(len(text.split()) for text in sample) >= 2.5 * len(sample):
        return "word"
    return "char" if sum(map(len, sample)) <= 400 * len(sample) or not wide else "subword"
