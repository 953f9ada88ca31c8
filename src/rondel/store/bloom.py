"""A coarse record of the examples that a model has learnt, so that `--from` validates on others."""

import base64
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rondel.arrays import Flags, Hashes
from rondel.errors import FormatError
from rondel.parsing import parsing

_BITS_AN_EXAMPLE = 2  # at least, and under twice that


@dataclass(frozen=True)
class BloomFilter:
    """A Bloom filter with one hash function and few bits.

    It never misses an example that was added. It also matches a fifth or more of all others, on
    purpose, so that a match does not prove that an example was in the data.
    """

    bits: str = "AA=="  # in base64; their number is a power of two
    examples: int = 0  # about so many were added

    def __post_init__(self) -> None:
        size = len(self._unpacked())
        if size.bit_count() != 1 or not 0 <= self.examples * _BITS_AN_EXAMPLE <= size:
            raise FormatError("its Bloom filter has an impossible size")

    def matches(self, hashes: Hashes) -> Flags:
        bits = self._unpacked()
        return bits[hashes % np.uint64(len(bits))] == 1

    @property
    def false_positive_rate(self) -> float:
        return float(self._unpacked().mean())

    def added(self, hashes: Hashes) -> Self:
        """Returns the filter with these examples. Repeating the bits keeps the earlier ones."""
        hashes, bits = np.unique(hashes), self._unpacked()
        new = (~self.matches(hashes)).sum() / max(1 - self.false_positive_rate, 0.01)
        examples = max(self.examples + min(round(new), len(hashes)), len(hashes))
        while len(bits) < examples * _BITS_AN_EXAMPLE:
            bits = np.tile(bits, 2)
        bits[hashes % np.uint64(len(bits))] = 1
        return type(self)(base64.b64encode(np.packbits(bits).tobytes()).decode(), examples)

    def _unpacked(self) -> NDArray[np.uint8]:
        with parsing(ValueError):
            packed = base64.b64decode(self.bits, validate=True)
        return np.unpackbits(np.frombuffer(packed, np.uint8))
