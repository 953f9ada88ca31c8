"""What stands before and after the recurrent stack when a model runs as a stream."""

import numpy as np
from numpy.typing import ArrayLike

from rondel.arrays import Floats, Floats32, Integers
from rondel.store.config import StoredConfig
from rondel.store.files import Arrays
from rondel.store.scaling import Scaling
from rondel.store.vocabulary import split


def _probabilities(y: Floats32, weight: Floats32, bias: Floats32) -> Floats32:
    """One output stands for two classes, of which the first has the logit 0."""
    logits = y @ weight.T + bias
    if len(bias) == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], -1)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class LanguageEnds:
    """A token in, as text or as its number; the next token's probabilities out."""

    frame_shape: tuple[int, ...] = ()

    def __init__(self, config: StoredConfig, weights: Arrays) -> None:
        self._vocabulary = config.vocabularies["tokens"]
        self.labels = self._vocabulary.tokens
        self._embedding = weights["embedding.weight"]
        self._narrow = weights.get("head.narrow.weight")
        self._weight, self._bias = weights.get("head.weight", self._embedding), weights["head.bias"]
        if not len(self._embedding) == len(self._weight) == len(self._bias) == len(self.labels):
            raise ValueError("the vocabulary and the weights differ in size")

    def read(self, tokens: ArrayLike, sequence: bool) -> Integers:
        if sequence and isinstance(tokens, str):
            tokens = list(split(tokens, self._vocabulary.kind))
        numbers, last = np.asarray(tokens), len(self.labels) - 1
        if numbers.dtype.kind == "U" or numbers.size == 0:
            texts = np.asarray(tokens, object)
            return np.array(self._vocabulary.encode(texts.flat), int).reshape(texts.shape)
        if numbers.dtype.kind not in "iu" or not 0 <= numbers.min() <= numbers.max() <= last:
            raise ValueError(f"expected tokens or numbers from 0 to {last}, got {tokens!r}")
        return numbers

    def before(self, numbers: ArrayLike) -> Floats32:
        return self._embedding[np.asarray(numbers)]

    def after(self, y: Floats32) -> Floats32:
        y = y if self._narrow is None else y @ self._narrow.T
        return _probabilities(y, self._weight, self._bias)


class FrameEnds:
    """A row of features in, as the data had them; each label's probability out."""

    def __init__(self, config: StoredConfig, weights: Arrays) -> None:
        self._scaling = Scaling(**config.facts["scaling"])
        self.frame_shape = (len(self._scaling.features),)
        self.labels = list(map(str, config.facts["classes"]))
        self._weight, self._bias = weights["head.weight"], weights["head.bias"]
        if max(len(self._bias), 2) != len(self.labels):
            raise ValueError("the classes and the weights differ in number")

    def read(self, frames: ArrayLike, sequence: bool) -> Floats:
        return np.asarray(frames, np.float64)

    def before(self, frames: ArrayLike) -> Floats32:
        return self._scaling.apply(np.asarray(frames))

    def after(self, y: Floats32) -> Floats32:
        return _probabilities(y, self._weight, self._bias)


Ends = LanguageEnds | FrameEnds
