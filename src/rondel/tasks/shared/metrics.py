"""Figures for labels, spans and numbers. They equal scikit-learn's and conlleval's."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from rondel.arrays import Floats
from rondel.data.text.spans import Scheme, Tags


class LabelScores(TypedDict):
    accuracy: float
    macro_f1: float
    per_class: dict[str, dict[str, float]]


def _f1(hits: int, true: int, predicted: int) -> float:
    return 2 * hits / (true + predicted) if hits else 0.0


def _scores(hits: int, true: int, predicted: int) -> dict[str, float]:
    return {
        "precision": hits / max(predicted, 1),
        "recall": hits / max(true, 1),
        "f1": _f1(hits, true, predicted),
        "support": true,
    }


def label_scores(true: Sequence[str], predicted: Sequence[str]) -> LabelScores:
    """Returns the scores over every class that is true or predicted."""
    pairs = Counter(zip(true, predicted, strict=True))
    trues, guesses = Counter(true), Counter(predicted)
    classes = sorted(trues | guesses)
    per_class = {c: _scores(pairs[c, c], trues[c], guesses[c]) for c in classes}
    return {
        "accuracy": sum(pairs[c, c] for c in classes) / len(true),
        "macro_f1": sum(scores["f1"] for scores in per_class.values()) / len(classes),
        "per_class": per_class,
    }


def confusion(true: Sequence[str], predicted: Sequence[str]) -> list[list[int]]:
    """Returns the confusion matrix, with a row for each true class, in the order of `per_class`."""
    places = {name: i for i, name in enumerate(sorted({*true, *predicted}))}
    rows = [[0] * len(places) for _ in places]
    for (a, b), count in Counter(zip(true, predicted, strict=True)).items():
        rows[places[a]][places[b]] = count
    return rows


def label_metrics(true: Sequence[str], predicted: Sequence[str]) -> dict[str, object]:
    """Returns the metrics for `eval`. Only the confusion matrix grows with the square of the
    classes."""
    return {**label_scores(true, predicted), "confusion": confusion(true, predicted)}


def _span_counts(
    true: Sequence[Tags], predicted: Sequence[Tags], scheme: Scheme
) -> list[Counter[str]]:
    """Counts by type the spans that are right, the true ones and the predicted ones."""
    trues, guesses = (
        {(i, span) for i, tags in enumerate(side) for span in scheme.spans(tags)}
        for side in (true, predicted)
    )
    return [Counter(span.type for _, span in spans) for spans in (trues & guesses, trues, guesses)]


def span_f1(true: Sequence[Tags], predicted: Sequence[Tags], scheme: Scheme) -> float:
    return _f1(*(counts.total() for counts in _span_counts(true, predicted, scheme)))


def span_metrics(
    true: Sequence[Tags], predicted: Sequence[Tags], scheme: Scheme
) -> dict[str, object]:
    """Returns the metrics of spans, for `eval`."""
    hits, trues, guesses = _span_counts(true, predicted, scheme)
    return {
        "span_f1": _f1(hits.total(), trues.total(), guesses.total()),
        "per_type": {t: _scores(hits[t], trues[t], guesses[t]) for t in sorted(trues | guesses)},
    }


def number_scores(true: Floats, predicted: Floats) -> dict[str, float]:
    mse, variance = float(np.square(predicted - true).mean()), float(true.var())
    r2 = 1 - mse / variance if variance else float(mse == 0)
    return {"mae": float(np.abs(predicted - true).mean()), "mse": mse, "rmse": mse**0.5, "r2": r2}
