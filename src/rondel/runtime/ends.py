"""What stands before and after the recurrent stack when a model runs as a stream."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rondel.data.folder import Arrays, Card
from rondel.data.vocabulary import UNKNOWN, split

Floats = NDArray[np.float32]


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class LanguageEnds:
    """A token in, as text or as its number; the next token's probabilities out."""

    frame_shape: tuple[int, ...] = ()

    def __init__(self, card: Card, weights: Arrays) -> None:
        self.vocabulary = card.vocabularies["tokens"]
        self.labels = self.vocabulary.tokens
        self._embedding = weights["embedding.weight"]
        self._narrow = weights.get("head.narrow.weight")
        self._weight, self._bias = weights.get("head.weight", self._embedding), weights["head.bias"]
        if not len(self._embedding) == len(self._weight) == len(self._bias) == len(self.labels):
            raise ValueError("the vocabulary and the weights differ in size")

    def before(self, tokens: Any, sequence: bool) -> Floats:
        if sequence and isinstance(tokens, str):
            tokens = list(split(tokens, self.vocabulary.kind))
        numbers = np.asarray(tokens)
        if numbers.dtype.kind == "U" or numbers.size == 0:
            known, texts = self.vocabulary.numbers, np.asarray(tokens, object)
            numbers = np.array([known.get(t, UNKNOWN) for t in texts.flat], int).reshape(
                texts.shape
            )
        elif numbers.dtype.kind not in "iu" or not 0 <= numbers.min() <= numbers.max() < len(
            self.labels
        ):
            raise ValueError(
                f"expected tokens or numbers from 0 to {len(self.labels) - 1}, got {tokens!r}"
            )
        return self._embedding[numbers]

    def after(self, y: Floats) -> Floats:
        y = y if self._narrow is None else y @ self._narrow.T
        return softmax(y @ self._weight.T + self._bias)
