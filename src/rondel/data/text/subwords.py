"""Subwords by byte-pair encoding, which need no morphological analyser."""

import itertools
import json
from collections.abc import Sequence

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from rondel.data.text.pieces import Located
from rondel.errors import FormatError
from rondel.store.vocabulary import UNKNOWN, Vocabulary, example_key, normal

SPACE = "▁"  # starts a word's first piece
_UNKNOWN = "\0"


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    steps = [pre_tokenizers.Metaspace(SPACE), pre_tokenizers.Punctuation()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def _tidy(texts: Sequence[str]) -> list[str]:
    return [" ".join(normal(text).encode(errors="replace").decode().split()) for text in texts]


def fit_subwords(
    examples: Sequence[Sequence[str]], size: int, reserved: Sequence[str] = ()
) -> Vocabulary:
    """Fits subwords to each example's texts, with only the merges that two distinct examples use.
    The `reserved` tokens follow the unknown one, and are counted once a text."""
    texts = list(itertools.chain.from_iterable(examples))
    tokenizer = _tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=3, show_progress=False)
    tokenizer.train_from_iterator(_tidy(texts), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    shared = _shared_subwords(tokenizer, model["merges"], examples)
    learnt = sorted(model["vocab"], key=model["vocab"].get)
    tokens = ["", *reserved, *(token for token in learnt if len(token) == 1 or token in shared)]
    merges = [pair for pair in model["merges"] if "".join(pair) in shared]
    vocabulary = Vocabulary("subword", tokens, [0] * len(tokens), merges)
    vocabulary.counts[1 : 1 + len(reserved)] = [len(texts)] * len(reserved)
    for numbers in Subwords(vocabulary).encode(texts):
        for number in numbers:
            vocabulary.counts[number] += 1
    return vocabulary


def _shared_subwords(
    tokenizer: Tokenizer, merges: Sequence[Sequence[str]], examples: Sequence[Sequence[str]]
) -> set[str]:
    """Returns the subwords that two distinct examples have, alone or merged into longer ones."""
    distinct = {example_key(sorted(set(texts))): " ".join(texts) for texts in examples}
    rows: dict[str, set[int]] = {token: set() for token in tokenizer.get_vocab()}
    for row, encoding in enumerate(tokenizer.encode_batch(_tidy(list(distinct.values())))):
        for token in encoding.tokens:
            if len(rows[token]) < 2:  # which are enough to tell
                rows[token].add(row)
    for left, right in sorted(merges, key=lambda pair: -len("".join(pair))):
        rows[left] |= rows[left + right]
        rows[right] |= rows[left + right]
    return {token for token in rows if len(rows[token]) > 1}


class Subwords:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = vocabulary.tokens
        numbers = {_UNKNOWN: UNKNOWN} | vocabulary.numbers
        if any(len(pair) != 2 for pair in vocabulary.merges):
            raise FormatError("a merge of subwords is no pair")
        merges = [(left, right) for left, right in vocabulary.merges]
        if not all(part in numbers for pair in merges for part in (*pair, "".join(pair))):
            raise FormatError("a merge of subwords is not in the vocabulary")
        self._tokenizer = _tokenizer(models.BPE(numbers, merges, unk_token=_UNKNOWN))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(_tidy(texts))]

    def locate(self, texts: Sequence[str]) -> list[Located]:
        """Returns where the subwords of `encode` lie."""
        encodings = self._tokenizer.encode_batch(texts := _tidy(texts))
        return [
            Located(text, encoding.offsets) for text, encoding in zip(texts, encodings, strict=True)
        ]

    def decode(self, numbers: Sequence[int]) -> str:
        return "".join(self._tokens[number] for number in numbers).replace(SPACE, " ").strip()
