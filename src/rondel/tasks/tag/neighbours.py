"""Where tokens are characters, each also has traits that it shares with those around it."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rondel.data.text.spans import Scheme
from rondel.store.vocabulary import Vocabulary, normal

# The tokens that a trait joins, as a slice of five with its own in the middle.
_TRAITS = {"pair_before": slice(1, 3), "pair_after": slice(2, 4), "trio": slice(1, 4)}
_MOST = 40_000  # of a trait's values
_SINGLE = 0.98  # a few characters become two in lower case


def are_characters(tokens: Vocabulary) -> bool:
    pairs = zip(tokens.tokens[1:], tokens.counts[1:], strict=True)
    return sum(n for token, n in pairs if len(token) <= 1) > _SINGLE * sum(tokens.counts[1:])


def fit_neighbours(
    sentences: Sequence[Sequence[str]], tokens: Vocabulary, scheme: Scheme
) -> dict[str, Vocabulary]:
    if not are_characters(tokens):
        return {}
    return {
        trait: Vocabulary.fit(trait, Counter(_values(sentences, trait)), _MOST, 2)
        for trait in _TRAITS
    }


def neighbour_traits(known: Mapping[str, Vocabulary]) -> list[str]:
    return [trait for trait in _TRAITS if trait in known]


def encode_neighbours(
    sentences: Sequence[Sequence[str]], known: Mapping[str, Vocabulary]
) -> NDArray[np.int64]:
    """[all tokens, traits]."""
    columns = [known[trait].encode(_values(sentences, trait)) for trait in neighbour_traits(known)]
    return np.array(columns, np.int64).reshape(len(columns), sum(map(len, sentences))).T


def _values(sentences: Sequence[Sequence[str]], trait: str) -> list[str]:
    part, found = _TRAITS[trait], []
    for tokens in sentences:
        padded = [" ", " ", *(normal(token).lower() or " " for token in tokens), " ", " "]
        found += ["".join(padded[i + part.start : i + part.stop]) for i in range(len(tokens))]
    return found
