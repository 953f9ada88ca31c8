"""Guesses which of the new examples a base model has learnt, if it has no filter of them.

Such a model does store the counts of its tokens, n-grams and classes, and they say much of it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from rondel.arrays import Flags, Floats32, Hashes, Integers
from rondel.data.readers import Data
from rondel.data.readers.corpus import Corpus
from rondel.data.readers.examples import Examples
from rondel.data.readers.pairs import Pairs
from rondel.data.text.ngrams import ngrams_of
from rondel.data.text.subwords import Subwords
from rondel.data.text.token_features import FEATURES_OF, encode_token_features, split_text
from rondel.store.folder import History
from rondel.store.vocabulary import UNKNOWN, Vocabulary, normal
from rondel.tasks import AnyTask
from rondel.tasks.classify.texts import ReadingTexts
from rondel.tasks.lm.passages import find_passages
from rondel.tasks.shared.batches import Ragged
from rondel.tasks.shared.labels import ClassCounts, Classes

_TRAINING_SHARE = 0.9  # of a base model's file, at least
_ENOUGH_NGRAMS = 5  # a text, so that most new texts have an unknown one
_NOTE = (
    "the base model is of an older format, which does not record its examples; if they are in "
    "this data, put them first, or validation may use them"
)


class _Features(NamedTuple):
    """What the examples have of a base model's tokens or n-grams."""

    numbers: Ragged  # for each example; 0 for an unknown one
    counts: Integers  # of each number, in the base model's data
    complete: bool  # whether the base model kept all that it saw, even once


def guess_learnt(base: AnyTask, history: History, data: Data) -> Hashes:
    """Returns the hashes of the examples that the base model has probably learnt."""
    if isinstance(data, Corpus):
        return _passages(base.config.vocabularies["tokens"], data)
    if not isinstance(data, Examples | Pairs) or data.kind == "frames":
        return np.empty(0, np.uint64)
    hashes = base.splitting.hashes(data)
    if not (features := _features(base, data)):
        data.reading.notes.append(_NOTE)
        return hashes[_first_examples(base, history, data)]
    numbers, counts = features.numbers.values[:-1], features.counts
    owners = np.repeat(np.arange(len(data)), features.numbers.lengths)
    if features.complete:  # so an example with an unknown token is new
        return hashes[np.bincount(owners, numbers == UNKNOWN, len(data)) == 0]
    more = np.bincount(numbers, minlength=len(counts)) - counts
    if np.mean(more[1:] < 0) > 0.05:  # so the data is not the old data with new examples
        return hashes[:0]
    # A token that has not become more frequent is in old examples only.
    old = np.bincount(owners, (more[numbers] <= 0) & (numbers != UNKNOWN), len(data)) > 0
    first = _first_examples(base, history, data)
    if old.sum() >= _TRAINING_SHARE**2 * first.sum():  # so few are left to find by their place
        return hashes[old]
    return hashes[old | max(first, first[::-1], key=lambda marks: old[marks].sum())]


def _features(base: AnyTask, data: Examples[object, object] | Pairs[object]) -> _Features | None:
    vocabularies, options = base.config.vocabularies, base.options
    if data.kind == "words":
        words = vocabularies["word"]
        sentences = (map(str.lower, map(normal, s)) for s in cast(list[list[str]], data.inputs))
        numbers = Ragged.of(list(map(words.encode, sentences)))
        return _Features(numbers, np.array(words.counts), complete=not words.counts[UNKNOWN])
    texts = [example for example in data.inputs if isinstance(example, str)]
    if not texts:
        return None
    if isinstance(base, ReadingTexts) and (linear := base.linear):
        texts = list(map(str, base.read_by_path(texts)))
        return _ngrams(linear.keys.numpy(), linear.idf.numpy(), texts)
    if subwords := vocabularies.get("source") or vocabularies.get("subword"):
        texts = texts if "source" in vocabularies else list(map(str.lower, texts))
        numbers = Ragged.of(Subwords(subwords).encode(texts))
        return _Features(numbers, np.array(subwords.counts), complete=False)
    name = "word" if options.tokens == "word" else FEATURES_OF["char"][-1]
    tokens = [split_text(text, str(options.tokens))[: options.max_length] for text in texts]
    values = encode_token_features(tokens, {name: vocabularies[name]})[:, 0]
    numbers = Ragged(values, list(map(len, tokens)))
    return _Features(numbers, np.array(vocabularies[name].counts), complete=False)


def _ngrams(keys: Integers, idf: Floats32, texts: Sequence[str]) -> _Features | None:
    """The counts follow from the IDF, 1 + log((1 + texts) / (1 + count))."""
    levels = np.unique(idf[idf > 0]).astype(np.float64)
    if len(levels) < 2:
        return None
    least = max(round(1 / math.expm1(levels[-1] - levels[-2])) - 1, 1)
    counts = np.round((1 + least) * np.exp(levels[-1] - idf) - 1).astype(np.int64)
    chunks = list(ngrams_of(texts))
    asked = np.concatenate([chunk.keys for chunk in chunks])
    owners = np.repeat(np.arange(len(texts)), np.concatenate([chunk.counts for chunk in chunks]))
    numbers = 1 + keys[1:].searchsorted(asked).clip(max=len(keys) - 2)
    numbers[keys[numbers] != asked] = UNKNOWN
    # Where room ran out, the n-grams of a single text were kept in the order of their keys.
    kept = asked <= keys[counts == 1].max(initial=0)
    if complete := bool(kept.sum() >= _ENOUGH_NGRAMS * len(texts)):
        numbers, owners = numbers[kept], owners[kept]
    return _Features(Ragged(numbers, np.bincount(owners, minlength=len(texts))), counts, complete)


def _first_examples(
    base: AnyTask, history: History, data: Examples[object, object] | Pairs[object]
) -> Flags:
    """Marks as many as the base model had, of each class, if the data has more than that."""
    numeric = data.kind in ("rows", "sequences")
    if numeric and isinstance(data, Examples) and isinstance(base.metadata, ClassCounts):
        classes = np.array(Classes(base.metadata).numbers(list(map(str, data.labels))))
        return _first(classes, base.metadata.counts)
    batches = history[-1]["step"] / max(history[-1]["epoch"], 1e-9) if history else 0
    count = batches * base.options.batch_size
    if isinstance(data, Pairs):
        count *= len(data) / len(data.texts)
    return _first(np.zeros(len(data), np.int64), [count])


def _first(strata: Integers, counts: Sequence[float]) -> Flags:
    first = np.zeros(len(strata), bool)
    for stratum, count in enumerate(counts):
        members = np.flatnonzero(strata == stratum)
        if len(members) < count:
            return np.zeros_like(first)
        first[members[: math.ceil(count / _TRAINING_SHARE) + 1]] = True
    return np.zeros_like(first) if first.all() else first


def _passages(vocabulary: Vocabulary, data: Corpus) -> Hashes:
    """The old text is taken to be the first or the last part, whichever has its tokens' counts."""
    before, size = np.array(vocabulary.counts), sum(vocabulary.counts)
    if not (passages := find_passages(data)) or len(data) < size:
        return np.empty(0, np.uint64)
    numbers = np.array(vocabulary.encode(data.tokens), np.int32)[data.numbers]
    if (np.bincount(numbers, minlength=len(before)) < before).any():
        return np.empty(0, np.uint64)
    size = math.ceil(size / _TRAINING_SHARE)

    def lacking(part: Integers) -> int:
        return int((before - np.bincount(part, minlength=len(before))).clip(min=0).sum())

    ends = passages.lengths.cumsum()
    if lacking(numbers[-size:]) < lacking(numbers[:size]):
        return passages.hashes[ends > len(data) - size]
    return passages.hashes[ends - passages.lengths < size]
