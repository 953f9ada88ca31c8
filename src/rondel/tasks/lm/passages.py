"""A corpus as examples, so that it can be split with a passage's copies on one side."""

import dataclasses
import math
import zlib
from typing import NamedTuple

import numpy as np

from rondel.arrays import Flags, Hashes, Integers
from rondel.data.readers.corpus import Corpus
from rondel.store.vocabulary import END
from rondel.tasks.splitting import holdout as rules
from rondel.tasks.splitting.holdout import Holdout

_MOST_TOKENS = 1 << 25  # a longer text stays on disk, and is far more than a model can memorise
_ENDS = (END, ".", "!", "?", "。")
_LONG = 16  # characters; shorter lines, such as a speaker's name, recur in any text
_LONGEST = 5000  # tokens of a typical passage, past which the text has no lines or sentences
_PIECE, _MOST_PIECES = 1000, 16


class Passages(NamedTuple):
    """A passage is a line or a sentence, with the short ones that follow it."""

    lengths: Integers  # in tokens
    hashes: Hashes  # of each one's first line or sentence


def find_passages(data: Corpus, fewest: int = rules.FEW_INPUTS + 1) -> Passages | None:
    """Returns None for a text that is too long, or has too few distinct lines and sentences."""
    if len(data) > _MOST_TOKENS:
        return None
    is_end = np.array([token.endswith(_ENDS) for token in data.tokens])
    starts = np.append(0, np.flatnonzero(is_end[data.numbers[:-1]]) + 1)
    lengths = np.diff(starts, append=len(data))
    long = lengths >= (_LONG // 4 if data.kind == "word" else _LONG)
    if 2 * lengths[long].sum() < len(data):  # a list, as of names
        long = lengths > 1
    long[0] = True
    codes = [zlib.crc32(token.encode(errors="replace")) for token in data.tokens]
    text = np.array(codes, "<u4")[data.numbers]
    spans = zip(starts[long].tolist(), lengths[long].tolist(), strict=True)
    hashes = rules.hashes_of(text[start : start + length].tobytes() for start, length in spans)
    lengths = np.diff(starts[long], append=len(data))
    if len(np.unique(hashes)) < fewest or lengths.mean() > _LONGEST:
        return None
    return Passages(lengths, hashes)


def split_corpus(data: Corpus, holdout: Holdout) -> tuple[Corpus, Corpus]:
    """Holds out the ends of equal parts of the text, whose copies are left out of training."""
    if holdout.procedure.random_split or not (passages := find_passages(data)):
        size = _held_tokens(len(data))
        return data.hold_out(size, _pieces(size))
    lengths, hashes = passages
    _, first, groups, copies = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    original = first[groups] == np.arange(len(groups))
    if lengths[~original].sum() > len(data) / 100:
        data.reading.notes.append(rules.copies_note(int((~original).sum()), "lines or sentences"))
    size = _held_tokens(int(lengths[original].sum()))
    candidates = original & ~rules.common(copies)[groups] & (lengths <= 3 * size)
    if not candidates.any():
        return data.hold_out(size, _pieces(size))
    unseen = candidates & ~holdout.base.matches(hashes)
    if not unseen.any():
        data.reading.notes.append(rules.NOTHING_UNSEEN)
        unseen = candidates
    held = _ends_of_parts(lengths, unseen, size)
    return _take(data, lengths, ~np.isin(groups, groups[held])), _take(data, lengths, held)


def count_passages(data: Corpus) -> dict[str, int]:
    """Returns for each token the number of distinct passages that have it, or else its count."""
    if not (passages := find_passages(data)):
        return data.counts()
    groups, size = np.unique(passages.hashes, return_inverse=True)[1], len(data.tokens)
    pairs = np.unique(np.repeat(groups * size, passages.lengths) + data.numbers)
    return dict(zip(data.tokens, np.bincount(pairs % size, minlength=size).tolist(), strict=True))


def _held_tokens(tokens: int) -> int:
    return min(tokens // 10, int(25 * math.sqrt(tokens)), 200_000)


def _pieces(size: int) -> int:
    return min(max(size // _PIECE, 1), _MOST_PIECES)


def _ends_of_parts(lengths: Integers, candidates: Flags, size: int) -> Flags:
    """Marks candidates with about `size` tokens in all. The last one is always among them."""
    total = int(lengths[candidates].sum())
    size = min(size, math.ceil(rules.MOST_OF_UNSEEN * total))
    following, pieces = total - (lengths * candidates).cumsum(), _pieces(size)
    return candidates & (following % math.ceil(total / pieces) < size / pieces)


def _take(data: Corpus, lengths: Integers, chosen: Flags) -> Corpus:
    return dataclasses.replace(data, numbers=data.numbers[np.repeat(chosen, lengths)])
