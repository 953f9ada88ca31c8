"""Texts to tokens, and tokens to numbers."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from rondel.errors import FormatError

UNKNOWN = 0
END = "\n"  # the token that ends a line


def normal(text: str) -> str:
    """Returns one spelling for characters that Unicode can write in two, such as Hangul saved on a
    Mac."""
    return unicodedata.normalize("NFC", text)


def split(text: str, kind: str) -> Sequence[str]:
    """Splits a text into tokens. A byte is the Latin-1 character of its value. Words are what lies
    between white space."""
    text = normal(text)
    if kind == "word":
        return [word for line in text.split(END) for word in (*line.split(), END)][:-1]
    return text.encode(errors="replace").decode("latin-1") if kind == "byte" else text


def example_key(texts: Iterable[str]) -> str:
    """Returns what an example's copies have in common: its text without case and spaces."""
    return "".join(normal("".join(texts)).lower().split())


class Vocabulary:
    """Tokens by falling frequency, a base model's first. Number 0 stands for every token that is
    not listed."""

    def __init__(
        self,
        kind: str,
        tokens: Sequence[str],
        counts: Sequence[int],
        merges: Sequence[Sequence[str]] = (),
    ) -> None:
        if len(tokens) != len(counts):
            raise FormatError("a vocabulary needs one text and one count for each token")
        if kind == "byte" and max("".join(tokens), default="") > "\xff":
            raise FormatError("its tokens are no bytes")
        self.kind, self.tokens, self.counts = kind, list(tokens), [int(n) for n in counts]
        self.merges = list(merges)  # of subwords
        self.numbers = {token: number for number, token in enumerate(tokens) if number}

    @classmethod
    def fit(cls, kind: str, counts: Mapping[str, int], size: int, least: int = 1) -> "Vocabulary":
        """Keeps the `size` most frequent tokens that occur at least `least` times."""
        ranked = sorted(counts, key=lambda token: (-counts[token], token))
        kept = [token for token in ranked[:size] if counts[token] >= least]
        kept_counts = [counts[token] for token in kept]
        return cls(kind, ["", *kept], [sum(counts.values()) - sum(kept_counts), *kept_counts])

    @classmethod
    def fit_shared(
        cls,
        kind: str,
        examples: Iterable[Sequence[str]],
        values_of: Callable[[Sequence[str]], Sequence[str]],
        size: int,
        least: int = 2,
    ) -> "Vocabulary":
        """Works as `fit`, for the values that two distinct examples have, and for single
        characters. Any other value could give its example away."""
        counts, example_counts, seen = Counter[str](), Counter[str](), set[str]()
        for tokens in examples:
            counts.update(values := values_of(tokens))
            if (key := example_key(tokens)) not in seen:
                seen.add(key)
                example_counts.update(set(values))
        shared = {v: n for v, n in counts.items() if len(v) <= 1 or example_counts[v] > 1}
        vocabulary = cls.fit(kind, shared, size, least)
        vocabulary.counts[UNKNOWN] += counts.total() - sum(shared.values())
        return vocabulary

    def joined(self, other: "Vocabulary") -> "Vocabulary":
        """Returns this one with the other's new tokens at the end, and the counts of both. Of
        subwords, the other's merges must begin with these."""
        tokens = self.tokens + [token for token in other.numbers if token not in self.numbers]
        both = Vocabulary(
            self.kind, tokens, self.counts + [0] * (len(tokens) - len(self)), other.merges
        )
        for number, count in zip(
            [UNKNOWN, *both.encode(other.tokens[1:])], other.counts, strict=True
        ):
            both.counts[number] += count
        return both

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [self.numbers.get(token, UNKNOWN) for token in tokens]

    def to_json(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "tokens": self.tokens,
            "counts": self.counts,
            "merges": self.merges,
        }
