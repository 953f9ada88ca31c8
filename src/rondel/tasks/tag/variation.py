"""Other names in the training sentences for each epoch, so that a tagger learns where entities
stand and how they look, instead of learning them by heart."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from rondel.data.text.spans import Scheme, Span, Tags

_EXCHANGED = 0.5  # the chance that an entity gives way to another of its type
_RENAMED = 0.4  # that a word of one becomes some rare word
_LOWERED = 0.05  # that a sentence is written in lower case
_RARE, _COMMON = 2, 30  # counts of a word; a common one, as "of" or "Street", is never renamed


class Variation:
    def __init__(
        self, sentences: Sequence[list[str]], labels: Sequence[Tags], scheme: Scheme, renames: bool
    ) -> None:
        self._sentences, self._labels, self._scheme = sentences, labels, scheme
        self._spans = list(map(scheme.spans, labels))
        self._counts = Counter(word.lower() for words in sentences for word in words)
        self._rare = [
            word
            for word, count in self._counts.items()
            if renames and count <= _RARE and len(word) > 2 and word.isalpha()
        ]
        self._names = defaultdict[str, list[list[str]]](list)
        for words, spans in zip(sentences, self._spans, strict=True):
            for start, end, kind in spans:
                self._names[kind].append(words[start:end])

    def drawn(self, random: np.random.Generator) -> tuple[list[list[str]], list[Tags]]:
        """Returns an epoch's sentences, and their tags."""
        pairs = [self._varied(row, random) for row in range(len(self._spans))]
        return [words for words, _ in pairs], [tags for _, tags in pairs]

    def _varied(self, row: int, random: np.random.Generator) -> tuple[list[str], Tags]:
        original, tags, spans = self._sentences[row], self._labels[row], self._spans[row]
        if not all(tags):  # an entity may go on where there is no label
            return original, tags
        words, moved, reached = list[str](), [], 0
        for start, end, kind in spans:
            name, others = original[start:end], self._names[kind]
            if random.random() < _EXCHANGED:
                name = others[random.integers(len(others))]
            words += original[reached:start]
            moved.append(Span(len(words), len(words) + len(name), kind))
            words += [self._renamed(word, random) for word in name]
            reached = end
        words += original[reached:]
        if random.random() < _LOWERED:
            words = [word.lower() for word in words]
        return words, self._scheme.tags(moved, len(words))

    def _renamed(self, word: str, random: np.random.Generator) -> str:
        fixed = len(word) < 2 or not word.isalpha() or self._counts[word.lower()] >= _COMMON
        if fixed or not self._rare or random.random() >= _RENAMED:
            return word
        other = self._rare[random.integers(len(self._rare))]
        return other.upper() if word.isupper() else other.title() if word[0].isupper() else other
