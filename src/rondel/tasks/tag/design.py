"""The word tagger's defaults."""

import numpy as np

from rondel.data.readers.examples import Tagged
from rondel.data.text.spans import Scheme
from rondel.tasks.shared.labels import ClassCounts
from rondel.tasks.tag.crf import MOST_TAGS


def has_crf(counted: ClassCounts, scheme: Scheme) -> bool:
    return scheme.marks_spans and len(counted.classes) <= MOST_TAGS


def word_defaults(
    data: Tagged[list[str]], counted: ClassCounts, scheme: Scheme
) -> dict[str, object]:
    # A few entities are soon learnt by heart, and missing them all costs little loss.
    spans_are_rare = scheme.marks_spans and max(counted.counts) > 0.9 * sum(counted.counts)
    return {
        "bidirectional": True,
        "hidden": 128,
        "embedding": 64,
        "dropout": 0.45 if spans_are_rare else 0.3,
        "lr": 0.005,
        "batch_size": int(np.clip(len(data) // 100, 4, 48)),
        "weight_decay": 0.3 if spans_are_rare else 0.05,
        "class_weights": spans_are_rare,
    }
