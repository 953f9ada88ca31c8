"""A label for every step: what tagging words and tagging numeric frames share."""

import abc
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rondel.data.examples import Examples
from rondel.data.folder import Card
from rondel.data.output import Predictions, beside
from rondel.errors import RondelError
from rondel.tasks.batches import Ragged
from rondel.tasks.classes import Classes, mean_loss, selection_error
from rondel.tasks.scores import continues, label_scores, marks_spans, span_f1
from rondel.tasks.task import Task, integers

Tags = list[list[Any]]


class Tag(Task):
    """Its examples are a tuple whose first part is the labels."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.classes = Classes(card)
        self.spanned = marks_spans(self.classes.names)

    @abc.abstractmethod
    def examples(self, inputs: list[Any], labels: Tags, features: list[str] | None) -> Any: ...

    @abc.abstractmethod
    def log_probabilities(self, examples: Any) -> list[Tensor]:
        """[T, classes] for each sequence."""

    @abc.abstractmethod
    def usual_tags(self, examples: Any) -> list[int]:
        """The baseline's, for all steps."""

    def encode(self, data: Examples) -> Any:
        if data.kind != self.card.facts["kind"]:
            raise RondelError(
                f"this model tags {self.card.facts['kind']}, and {data.reading.name} holds "
                f"{data.kind}"
            )
        return self.examples(data.inputs, data.labels, data.features)

    def targets(self, labels: Tags) -> Ragged:
        tags = _flat(list(map(well_formed, labels)) if self.spanned else labels)
        return Ragged(np.array(self.classes.numbers(tags), np.int64), list(map(len, labels)))

    def validate(self, examples: Any) -> dict[str, float]:
        logs = self.log_probabilities(examples)
        scores = self._scores(examples[0], self._decode(logs))
        loss = mean_loss(torch.cat(logs), integers(self.classes.numbers(_flat(examples[0]))))
        name = "span_f1" if self.spanned else "accuracy"
        return {"loss": loss, name: scores[name], "error": selection_error(scores[name], loss)}

    def evaluate(self, data: Examples) -> dict[str, Any]:
        examples = self.encode(data)
        self.classes.warn_of_unseen(data)
        usual = iter(self.usual_tags(examples))
        baseline = self._scores(data.labels, [[next(usual) for _ in own] for own in data.labels])
        scores = self._scores(data.labels, self._decode(self.log_probabilities(examples)))
        return scores | {
            "examples": data.size,
            "baseline": {"method": "most frequent tag", **baseline},
        }

    def predict(self, data: Examples) -> Predictions:
        assert data.table is not None
        logs = self.log_probabilities(self.encode(data))
        back = np.argsort(np.concatenate(data.places))  # from the sequences' order to the file's
        numbers = integers(_flat(self._decode(logs)))
        chances = (
            torch.cat(logs).gather(1, numbers[:, None])[back, 0].double().exp().round(decimals=6)
        )
        tags = [self.classes.names[number] for number in numbers[back].tolist()]
        frame = beside(data.table, {"prediction": tags, "probability": chances.tolist()})
        return Predictions(frame, data.document and data.document.with_tags(tags))

    def answer(self, inputs: list[Any]) -> list[Any]:
        logs = self.log_probabilities(self.examples(inputs, [], None))
        return [[self.classes.names[number] for number in own] for own in self._decode(logs)]

    def _decode(self, logs: list[Tensor]) -> list[list[int]]:
        if not self.spanned:
            return [own.argmax(-1).tolist() for own in logs]
        penalties = _penalties(self.classes.names)
        return [_viterbi(own.numpy(), penalties) for own in logs]

    def _scores(self, true: Tags, numbers: list[list[int]]) -> dict[str, Any]:
        spelt = iter(self.classes.respelt(_flat(true)))
        true = [[next(spelt) for _ in own] for own in true]
        guessed = [
            [self.classes.names[n] if tag else None for tag, n in zip(*pair, strict=True)]
            for pair in zip(true, numbers, strict=True)
        ]
        if not any(_flat(true)):
            raise RondelError(
                "none of the steps to be scored has a label; add labels, or give another --valid"
            )
        scores = label_scores(*([tag for tag in _flat(tags) if tag] for tags in (true, guessed)))
        return scores | ({"span_f1": span_f1(true, guessed)} if self.spanned else {})


def well_formed(tags: list[Any]) -> list[Any]:
    """A span that starts with I, as in the first IOB scheme, starts with B instead."""
    return [
        "B" + tag[1:] if tag and tag[0] == "I" and not continues(before, tag) else tag
        for before, tag in zip([None, *tags], tags, strict=False)
    ]


def for_training(data: Examples) -> Examples:
    if not marks_spans(list(set(data.all_labels()))):
        return data
    fixed = data.take(range(len(data)))
    fixed.labels = list(map(well_formed, data.labels))
    return fixed


def _flat(nested: list[list[Any]]) -> list[Any]:
    return [item for own in nested for item in own]


def _penalties(names: list[str]) -> NDArray[np.float32]:
    """From each tag to each, with the sequence's edge as one more: 0, or prohibitive."""
    closed = any(name[0] == "E" for name in names)  # then every span must be closed
    tags = [*names, "O"]
    allowed = [
        [continues(a, b) or (b[0] not in "IE" and not (closed and a[0] in "BI")) for b in tags]
        for a in tags
    ]
    return np.where(allowed, 0, -1e30).astype(np.float32)


def _viterbi(logs: NDArray[Any], penalties: NDArray[Any]) -> list[int]:
    """The likeliest tags that are well formed."""
    path = logs.argmax(-1).tolist()
    if not penalties[[-1, *path], [*path, -1]].any():
        return path
    scores, pointers = penalties[-1, :-1] + logs[0].astype(np.float64), []
    for own in logs[1:]:
        ways = scores[:, None] + penalties[:-1, :-1]
        pointers.append(ways.argmax(0))
        scores = ways.max(0) + own
    path = [int((scores + penalties[:-1, -1]).argmax())]
    for pointer in reversed(pointers):
        path.append(int(pointer[path[-1]]))
    return path[::-1]
