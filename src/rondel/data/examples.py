"""Labelled examples, as the readers of classify, regress and tag give them."""

import dataclasses
import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rondel.data.reading import Reading, counted
from rondel.data.sources import as_text
from rondel.data.table import Table
from rondel.data.vocabulary import normal

_NOUNS = {
    "text": "text",
    "rows": "row",
    "sequences": "sequence",
    "words": "sentence",
    "frames": "frame",
}


@dataclass
class Examples:
    reading: Reading
    # A text or an array [T, features] with one label; a list of words or an array with one a step.
    kind: Literal["text", "rows", "sequences", "words", "frames"]
    inputs: list[Any]
    labels: list[Any]  # None where there is none
    features: list[str] = field(default_factory=list)
    table: Table | None = None  # the input's own rows, which predictions go beside
    places: list[Any] = field(default_factory=list)  # of each example's steps among those
    document: Any = None  # for CoNLL, which goes back out as it came

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def stepwise(self) -> bool:
        return self.kind in ("words", "frames")

    def take(self, chosen: Sequence[int]) -> "Examples":
        inputs, labels = ([own[i] for i in chosen] for own in (self.inputs, self.labels))
        return dataclasses.replace(self, inputs=inputs, labels=labels)

    def all_labels(self) -> list[Any]:
        labels = [label for own in self.labels for label in own] if self.stepwise else self.labels
        return [label for label in labels if label is not None]

    @property
    def size(self) -> int:
        """What `examples` counts: rows, or sentences."""
        return sum(map(len, self.inputs)) if self.kind == "frames" else len(self)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.labels).encode())
        for own in self.inputs:
            digest.update(own.tobytes() if isinstance(own, np.ndarray) else repr(own).encode())
        return digest.hexdigest()

    def summary(self) -> str:
        labels, choices = Counter(self.all_labels()), self.reading.choices
        parts = [counted(self.size, _NOUNS[self.kind])]
        if self.features:
            parts[0] += f" of {counted(len(self.features), 'feature')} ({_some(self.features)})"
        parts += [
            f"{name} {choices[name]!r}" for name in ("text", "group", "label") if choices.get(name)
        ]
        if labels and isinstance(next(iter(labels)), str):
            shares = [f"{label} {count:,}" for label, count in labels.most_common()]
            parts.append(f"{counted(len(labels), 'class')} ({_some(shares)})")
        elif labels:
            parts.append(f"values from {min(labels):g} to {max(labels):g}")
        return "; ".join(parts)

    def preview(self) -> dict[str, Any]:
        first = [
            {"input": _shown(own), "label": label[:20] if self.stepwise else label}
            for own, label in zip(self.inputs[:5], self.labels, strict=False)
        ]
        labels = Counter(label for label in self.all_labels() if isinstance(label, str))
        return {
            "examples": self.size,
            "kind": self.kind,
            "labels": dict(labels.most_common()),
            "first": first,
        }


def class_names(cells: Sequence[str], reading: Reading) -> list[str | None]:
    """Labels that differ in spaces, letter case or a decimal zero are one class. Empty is none."""
    counts = Counter(cells)
    spellings: dict[str, str] = {}
    for cell, _ in counts.most_common():
        spellings.setdefault(class_key(cell), _tidy(cell))
    changed = [repr(cell) for cell in counts if _tidy(cell) != spellings[class_key(cell)]]
    reading.note("labels joined with another spelling", changed, "label")
    names = {cell: spellings[class_key(cell)] or None for cell in counts}
    return [names[cell] for cell in cells]


def class_key(label: str) -> str:
    """Single letters keep their case: a and A are classes in handwriting."""
    label = unicodedata.normalize("NFKC", _tidy(label))
    if any(map(str.isalpha, label)):
        label = label.removesuffix(".")
    return label.casefold() if len(label) > 1 else label


def _tidy(cell: str) -> str:
    whole, mark, decimals = (label := normal(cell.strip())).replace(",", ".").partition(".")
    return whole if mark and whole.lstrip("-").isdecimal() and decimals in ("0", "00") else label


def _some(items: Sequence[str]) -> str:
    return ", ".join(item[:30] for item in items[:6]) + ", …" * (len(items) > 6)


def _shown(own: Any) -> Any:
    if isinstance(own, np.ndarray):
        return [[float(as_text(v)) if v == v else None for v in step[:12]] for step in own[:3]]
    return own[:200] if isinstance(own, str) else own[:20]
