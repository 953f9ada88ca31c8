"""Figures for labels, spans and numbers. They equal scikit-learn's and conlleval's."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from rondel.arrays import Floats

Tags = Sequence[str | None]  # None where a step has no label


class LabelScores(TypedDict):
    accuracy: float
    macro_f1: float
    per_class: dict[str, dict[str, float]]
    confusion: list[list[int]]  # a row for each true class


def _f1(hits: int, true: int, predicted: int) -> float:
    return 2 * hits / (true + predicted) if hits else 0.0


def label_scores(true: Sequence[str], predicted: Sequence[str]) -> LabelScores:
    """Over every class that is true or predicted."""
    pairs = Counter(zip(true, predicted, strict=True))
    trues, guesses = Counter(true), Counter(predicted)
    classes = sorted(trues | guesses)
    per_class = {
        c: {
            "precision": pairs[c, c] / max(guesses[c], 1),
            "recall": pairs[c, c] / max(trues[c], 1),
            "f1": _f1(pairs[c, c], trues[c], guesses[c]),
            "support": trues[c],
        }
        for c in classes
    }
    return {
        "accuracy": sum(pairs[c, c] for c in classes) / len(true),
        "macro_f1": sum(scores["f1"] for scores in per_class.values()) / len(classes),
        "per_class": per_class,
        "confusion": [[pairs[a, b] for b in classes] for a in classes],
    }


def marks_spans(tags: Sequence[str]) -> bool:
    """Whether the tags are BIO or BIOES."""
    marked = [tag for tag in tags if tag != "O"]
    return (
        bool(marked)
        and all(tag[0] in "BIES" and tag[1:2] in ("-", "_", "") for tag in marked)
        and any(tag[0] in "BI" for tag in marked)
    )


def continues(before: str | None, tag: str | None) -> bool:
    """Whether `tag` goes on with the span that `before` is in."""
    return bool(before and tag and before[0] in "BI" and tag[0] in "IE" and before[1:] == tag[1:])


def spans(tags: Tags) -> list[tuple[str, int, int]]:
    """An I that continues nothing starts a span."""
    found: list[tuple[str, int, int]] = []
    for i, tag in enumerate(tags):
        if i and continues(tags[i - 1], tag):
            found[-1] = (*found[-1][:2], i)
        elif tag and tag != "O":
            found.append((tag[2:], i, i))
    return found


def span_f1(true: Sequence[Tags], predicted: Sequence[Tags]) -> float:
    trues, guesses = (
        {(i, *span) for i, sentence in enumerate(tags) for span in spans(sentence)}
        for tags in (true, predicted)
    )
    return _f1(len(trues & guesses), len(trues), len(guesses))


def number_scores(true: Floats, predicted: Floats) -> dict[str, float]:
    mse, variance = float(np.square(predicted - true).mean()), float(true.var())
    r2 = 1 - mse / variance if variance else float(mse == 0)
    return {"mae": float(np.abs(predicted - true).mean()), "mse": mse, "r2": r2}
