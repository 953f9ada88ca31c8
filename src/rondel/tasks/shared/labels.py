"""What classify and tag share: the list of classes, and the layer that chooses among them."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.data.readers.examples import Labelled
from rondel.data.tables.categories import class_key
from rondel.data.tables.numbers import is_number
from rondel.errors import RondelError, RondelWarning
from rondel.store.schema import Count, Name, check_sizes
from rondel.tasks.shared.layers import Head

IGNORED = -100  # in place of a class's number: not scored
_MOST_CLASSES = 20_000


@dataclass
class ClassCounts:
    classes: list[Name]
    counts: list[Count]  # in training

    @property
    def skewed(self) -> bool:
        return max(self.counts) > 10 * min(self.counts)


def count_classes(data: Labelled) -> ClassCounts:
    """Refuses labels from which nothing can be learnt."""
    counts = data.class_counts()
    column = data.reading.choices.get("label")
    place = data.reading.name + (f": column {column!r}" if column else "")
    if len(counts) < 2:
        found = f"only the class {next(iter(counts))!r}" if counts else "no labels"
        raise RondelError(f"{place} has {found}, and training needs two classes; check --label")
    if len(counts) > min(max(0.9 * counts.total(), 3), _MOST_CLASSES):
        advice = (
            "use regress for numbers" if all(map(is_number, list(counts)[:50])) else "check --label"
        )
        if any("--label-separator" in note for note in data.reading.notes):
            advice = "if a cell holds several, give --label-separator"
        raise RondelError(
            f"{place} has {len(counts):,} distinct values in {counts.total():,} labels, too many "
            f"for classes (the limit is {_MOST_CLASSES:,}); {advice}"
        )
    return ClassCounts(sorted(counts), [counts[name] for name in sorted(counts)])


class Classes:
    def __init__(self, counted: ClassCounts) -> None:
        check_sizes("classes and counts", len(set(counted.classes)), len(counted.counts))
        self.names = counted.classes
        self.commonest = self.names[int(np.argmax(counted.counts))]
        self._numbers = {class_key(name): number for number, name in enumerate(self.names)}

    def number(self, label: str | None) -> int:
        return self._numbers.get(class_key(label), IGNORED) if label else IGNORED

    def numbers(self, labels: Sequence[str | None]) -> list[int]:
        known = {label: self.number(label) for label in set(labels)}
        return [known[label] for label in labels]

    def respelt(self, labels: Sequence[str]) -> list[str]:
        """As training spelt them."""
        pairs = zip(labels, self.numbers(labels), strict=True)
        return [label if number == IGNORED else self.names[number] for label, number in pairs]

    def warn_of_unseen(self, data: Labelled) -> None:
        counts = data.class_counts()
        unseen = Counter(
            {label: counts[label] for label in counts if self.number(label) == IGNORED}
        )
        if unseen:
            found = ", ".join(f"{name!r} ({count:,})" for name, count in unseen.most_common(5))
            message = (
                f"{data.reading.name}: labels that training never saw count as mistakes: {found}"
            )
            warnings.warn(message, RondelWarning, stacklevel=4)


class ClassHead(Head):
    """One sigmoid output for two classes, and a softmax for more."""

    def __init__(self, width: int, class_counts: list[int], weighted: bool | None) -> None:
        counts = np.array(class_counts, np.float32)
        super().__init__(width, 1 if len(counts) == 2 else len(counts))
        # The root of the inverse frequency: the full inverse buys recall with too much precision.
        weights = counts**-0.5 if weighted else np.ones_like(counts)
        self._weights = torch.from_numpy(weights * counts.sum() / (weights @ counts))

    def forward(self, input: Tensor) -> Tensor:
        """A logit for each class. That of the first of two is 0, so softmax gives the sigmoid."""
        logits = super().forward(input)
        return F.pad(logits, (1, 0)) if self.out_features == 1 else logits

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        logits, weights = logits.flatten(0, -2), self._weights.to(logits.device)
        return F.cross_entropy(
            logits, targets.flatten(), weights, reduction="sum", label_smoothing=smoothing
        )


def selection_error(score: float, loss: float) -> float:
    """What picks the weights: the score, as the loss rises with mere overconfidence. The loss
    breaks the ties of a small validation set."""
    return 1 - score + 0.05 * loss


def summed_loss(logs: Tensor, targets: Tensor) -> float:
    return F.nll_loss(logs, targets, reduction="sum").item()


def mean_loss(total: float, targets: Tensor) -> float:
    return total / max(int((targets != IGNORED).sum()), 1)
