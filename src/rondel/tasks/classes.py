"""What classify and tag share: the list of classes, and the layer that chooses among them."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.data.examples import Examples, class_key
from rondel.data.folder import Card
from rondel.data.numbers import is_number
from rondel.errors import RondelError, RondelWarning

IGNORED = -100  # in place of a class's number: not scored
_MOST_CLASSES = 20_000


def count_classes(data: Examples) -> dict[str, Any]:
    """The card's facts. Refuses labels from which nothing can be learnt."""
    counts = Counter(data.all_labels())
    column = data.reading.choices.get("label")
    place = data.reading.name + (f": column {column!r}" if column else "")
    if len(counts) < 2:
        found = f"only the class {next(iter(counts))!r}" if counts else "no labels"
        raise RondelError(f"{place} has {found}, and training needs two classes; check --label")
    if len(counts) > min(max(0.9 * counts.total(), 3), _MOST_CLASSES):
        advice = (
            "use regress for numbers" if all(map(is_number, list(counts)[:50])) else "check --label"
        )
        raise RondelError(
            f"{place} has {len(counts):,} distinct values in {counts.total():,} labels, too many "
            f"for classes (the limit is {_MOST_CLASSES:,}); {advice}"
        )
    return {"classes": sorted(counts), "counts": [counts[name] for name in sorted(counts)]}


class Classes:
    def __init__(self, card: Card) -> None:
        self.names: list[str] = list(map(str, card.facts["classes"]))
        self.commonest = self.names[int(np.argmax(card.facts["counts"]))]
        self._numbers = {class_key(name): number for number, name in enumerate(self.names)}

    def numbers(self, labels: Sequence[str | None]) -> list[int]:
        known = {
            own: self._numbers.get(class_key(own), IGNORED) if own else IGNORED
            for own in set(labels)
        }
        return [known[label] for label in labels]

    def respelt(self, labels: Sequence[Any]) -> list[Any]:
        """As training spelt them."""
        return [
            own if n == IGNORED else self.names[n]
            for own, n in zip(labels, self.numbers(labels), strict=True)
        ]

    def warn_of_unseen(self, data: Examples) -> None:
        labels = data.all_labels()
        unseen = Counter(
            own for own, n in zip(labels, self.numbers(labels), strict=True) if n == IGNORED
        )
        if unseen:
            found = ", ".join(f"{name!r} ({count:,})" for name, count in unseen.most_common(5))
            message = (
                f"{data.reading.name}: labels that training never saw count as mistakes: {found}"
            )
            warnings.warn(message, RondelWarning, stacklevel=4)


class ClassHead(nn.Linear):
    """One sigmoid output for two classes, and a softmax for more."""

    def __init__(self, width: int, card: Card) -> None:
        counts = np.array(card.facts["counts"], np.float32)
        super().__init__(width, 1 if len(counts) == 2 else len(counts))
        # The root of the inverse frequency: the full inverse buys recall with too much precision.
        weights = counts**-0.5 if card.options.class_weights else np.ones_like(counts)
        self._weights = torch.from_numpy(weights * counts.sum() / (weights @ counts))

    def forward(self, input: Tensor) -> Tensor:
        """A logit for each class. That of the first of two is 0, so softmax gives the sigmoid."""
        logits = super().forward(input)
        return F.pad(logits, (1, 0)) if self.out_features == 1 else logits

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = self._weights.to(logits.device)
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), weights, reduction="sum")


def selection_error(score: float, loss: float) -> float:
    """What picks the weights: the score, as the loss rises with mere overconfidence. The loss
    breaks the ties of a small validation set."""
    return 1 - score + 0.05 * loss


def mean_loss(logs: Tensor, targets: Tensor) -> float:
    known = int((targets != IGNORED).sum())
    return F.nll_loss(logs, targets, reduction="sum").item() / max(known, 1)
