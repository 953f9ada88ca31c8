"""What stands before and after the recurrent stack when a model runs as a stream."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rondel.data.folder import Arrays, Card
from rondel.data.scaling import Scaling
from rondel.data.vocabulary import split

Floats = NDArray[np.float32]


def _probabilities(y: Floats, weight: Floats, bias: Floats) -> Floats:
    """One output stands for two classes, of which the first has the logit 0."""
    logits = y @ weight.T + bias
    if len(bias) == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], -1)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class LanguageEnds:
    """A token in, as text or as its number; the next token's probabilities out."""

    frame_shape: tuple[int, ...] = ()

    def __init__(self, card: Card, weights: Arrays) -> None:
        self._vocabulary = card.vocabularies["tokens"]
        self.labels = self._vocabulary.tokens
        self._embedding = weights["embedding.weight"]
        self._narrow = weights.get("head.narrow.weight")
        self._weight, self._bias = weights.get("head.weight", self._embedding), weights["head.bias"]
        if not len(self._embedding) == len(self._weight) == len(self._bias) == len(self.labels):
            raise ValueError("the vocabulary and the weights differ in size")

    def read(self, tokens: Any, sequence: bool) -> NDArray[Any]:
        if sequence and isinstance(tokens, str):
            tokens = list(split(tokens, self._vocabulary.kind))
        numbers, last = np.asarray(tokens), len(self.labels) - 1
        if numbers.dtype.kind == "U" or numbers.size == 0:
            texts = np.asarray(tokens, object)
            return np.array(self._vocabulary.encode(texts.flat), int).reshape(texts.shape)
        if numbers.dtype.kind not in "iu" or not 0 <= numbers.min() <= numbers.max() <= last:
            raise ValueError(f"expected tokens or numbers from 0 to {last}, got {tokens!r}")
        return numbers

    def before(self, numbers: NDArray[Any]) -> Floats:
        return self._embedding[numbers]

    def after(self, y: Floats) -> Floats:
        y = y if self._narrow is None else y @ self._narrow.T
        return _probabilities(y, self._weight, self._bias)


class FrameEnds:
    """A row of features in, as the data had them; each label's probability out."""

    def __init__(self, card: Card, weights: Arrays) -> None:
        self._scaling = Scaling(**card.facts["scaling"])
        self.frame_shape = (len(self._scaling.features),)
        self.labels = list(map(str, card.facts["classes"]))
        self._weight, self._bias = weights["head.weight"], weights["head.bias"]
        if max(len(self._bias), 2) != len(self.labels):
            raise ValueError("the classes and the weights differ in number")

    def read(self, frames: Any, sequence: bool) -> NDArray[Any]:
        return np.asarray(frames, np.float64)

    def before(self, frames: NDArray[Any]) -> Floats:
        return self._scaling.apply(frames)

    def after(self, y: Floats) -> Floats:
        return _probabilities(y, self._weight, self._bias)


Ends = LanguageEnds | FrameEnds
