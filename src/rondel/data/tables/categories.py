"""Cells as the names of classes, however they are spelt."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from rondel.data.reading import Reading
from rondel.store.vocabulary import normal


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
