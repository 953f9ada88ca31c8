"""What tagging words and tagging numeric frames share."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rondel.data.output.tables import Predictions, beside
from rondel.data.readers.examples import Tagged
from rondel.errors import RondelError
from rondel.store.config import ModelConfig
from rondel.tasks.base import Figures, Task
from rondel.tasks.shared.batches import Ragged, integers
from rondel.tasks.shared.labels import (
    ClassCounts,
    Classes,
    count_classes,
    mean_loss,
    selection_error,
)
from rondel.tasks.shared.metrics import LabelScores, Tags, label_scores, marks_spans, span_f1
from rondel.tasks.tag.spans import penalties, viterbi, well_formed
from rondel.training.job import Validation


@dataclass
class TagFacts(ClassCounts):
    kind: Literal["words", "frames"]


class WithLabels(Protocol):
    @property
    def labels(self) -> Sequence[Tags]: ...


Input = TypeVar("Input")
Encoded = TypeVar("Encoded", bound=WithLabels)
Facts = TypeVar("Facts", bound=TagFacts)
Item = TypeVar("Item")


class Tag(Task[Tagged[Input], Encoded, Facts]):
    def __init__(self, config: ModelConfig[Facts]) -> None:
        super().__init__(config)
        self.classes = Classes(self.facts)
        self.spanned = marks_spans(self.classes.names)

    @abc.abstractmethod
    def examples(
        self, inputs: Sequence[object], labels: Sequence[Tags], features: list[str] | None
    ) -> Encoded: ...

    @abc.abstractmethod
    def log_probabilities(self, examples: Encoded) -> list[Tensor]:
        """[T, classes] for each sequence."""

    @abc.abstractmethod
    def usual_tags(self, examples: Encoded) -> list[int]:
        """The baseline's, for all steps."""

    def encode(self, data: Tagged[Input]) -> Encoded:
        if data.kind != self.facts.kind:
            raise RondelError(
                f"this model tags {self.facts.kind}, and {data.reading.name} holds {data.kind}"
            )
        return self.examples(data.inputs, data.labels, data.features)

    def targets(self, labels: Sequence[Tags]) -> Ragged:
        tags = _flat(map(well_formed, labels) if self.spanned else labels)
        return Ragged(np.array(self.classes.numbers(tags), np.int64), list(map(len, labels)))

    def validate(self, examples: Encoded) -> Validation:
        logs = self.log_probabilities(examples)
        scores, span_scores = self._scores(examples.labels, self._decode(logs))
        loss = mean_loss(torch.cat(logs), integers(self.classes.numbers(_flat(examples.labels))))
        name, score = (
            ("span_f1", span_scores["span_f1"])
            if self.spanned
            else ("accuracy", scores["accuracy"])
        )
        return Validation({"loss": loss, name: score, "error": selection_error(score, loss)})

    def evaluate(self, data: Tagged[Input]) -> Figures:
        def figures(numbers: list[list[int]]) -> Figures:
            scores, span_scores = self._scores(data.labels, numbers)
            return {**scores, **span_scores}

        examples = self.encode(data)
        self.classes.warn_of_unseen(data)
        usual = iter(self.usual_tags(examples))
        baseline = figures([[next(usual) for _ in tags] for tags in data.labels])
        return figures(self._decode(self.log_probabilities(examples))) | {
            "examples": data.size,
            "baseline": {"method": "most frequent tag", **baseline},
        }

    def predict(self, data: Tagged[Input]) -> Predictions:
        logs = self.log_probabilities(self.encode(data))
        numbers = integers(_flat(self._decode(logs)))
        chances = torch.cat(logs).gather(1, numbers[:, None])[:, 0].double().exp().round(decimals=6)
        back = np.argsort(np.concatenate(data.places))  # from the sequences' order to the file's
        tags = [self.classes.names[number] for number in numbers[back].tolist()]
        frame = beside(data.table, {"prediction": tags, "probability": chances[back].tolist()})
        return Predictions(frame, data.with_tags(tags) if data.with_tags else None)

    def answer(self, inputs: Sequence[object]) -> list[list[str]]:
        logs = self.log_probabilities(self.examples(inputs, [], None))
        return [[self.classes.names[number] for number in path] for path in self._decode(logs)]

    def _decode(self, logs: list[Tensor]) -> list[list[int]]:
        if not self.spanned:
            return [steps.argmax(-1).tolist() for steps in logs]
        costs = penalties(self.classes.names)
        return [viterbi(steps.numpy(), costs) for steps in logs]

    def _scores(
        self, labels: Sequence[Tags], numbers: list[list[int]]
    ) -> tuple[LabelScores, dict[str, float]]:
        """Over the steps that have a label; and the same for spans, if the tags mark any."""
        distinct = list({tag for tags in labels for tag in tags if tag})
        if not distinct:
            raise RondelError(
                "none of the steps to be scored has a label; add labels, or give another --valid"
            )
        spelling = dict(zip(distinct, self.classes.respelt(distinct), strict=True))
        true = [[spelling[tag] if tag else None for tag in tags] for tags in labels]
        guessed = [
            [self.classes.names[n] if tag else None for tag, n in zip(tags, path, strict=True)]
            for tags, path in zip(true, numbers, strict=True)
        ]
        scores = label_scores(list(filter(None, _flat(true))), list(filter(None, _flat(guessed))))
        return scores, {"span_f1": span_f1(true, guessed)} if self.spanned else {}


def count_tags(data: Tagged[Input]) -> ClassCounts:
    if marks_spans(list(data.class_counts())):
        data = dataclasses.replace(data, labels=list(map(well_formed, data.labels)))
    return count_classes(data)


def _flat(nested: Iterable[Iterable[Item]]) -> list[Item]:
    return [item for items in nested for item in items]
