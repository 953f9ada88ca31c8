"""A class for each example."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rondel.data.readers.examples import Examples, Input
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.tasks.base import Figures
from rondel.tasks.classify.base import Encoded, ManyToOne, design_inputs, split_examples
from rondel.tasks.classify.network import InputFacts
from rondel.tasks.shared.batches import integers
from rondel.tasks.shared.graph import Graph
from rondel.tasks.shared.labels import (
    ClassCounts,
    Classes,
    count_classes,
    mean_loss,
    selection_error,
)
from rondel.tasks.shared.metrics import label_scores
from rondel.training.job import Validation


@dataclass
class ClassifyFacts(InputFacts, ClassCounts):
    pass


class Classify(ManyToOne[str, ClassifyFacts]):
    facts_type = ClassifyFacts

    def __init__(self, config: ModelConfig[ClassifyFacts]) -> None:
        super().__init__(config)
        self.classes = Classes(self.facts)

    @classmethod
    def split(
        cls, data: Examples[Input, str], options: Options
    ) -> tuple[Examples[Input, str], Examples[Input, str]]:
        count_classes(data)  # which refuses labels that are no classes
        return split_examples(data, options, strata=data.labels)

    @classmethod
    def design(cls, data: Examples[Input, str], options: Options) -> ModelConfig[ClassifyFacts]:
        counted = count_classes(data)
        options, inputs, vocabularies = design_inputs(data, options, class_weights=counted.skewed)
        facts = ClassifyFacts(**vars(counted), **vars(inputs))
        return ModelConfig("classify", options, facts, vocabularies)

    def targets(self, labels: list[str]) -> Tensor:
        return integers(self.classes.numbers(labels))

    def columns(self, outputs: Tensor) -> dict[str, Sequence[object]]:
        probabilities = outputs.softmax(-1).amax(-1).double().round(decimals=6)
        return {"prediction": self._likeliest(outputs), "probability": probabilities.tolist()}

    def _likeliest(self, outputs: Tensor) -> list[str]:
        return [self.classes.names[number] for number in outputs.argmax(-1).tolist()]

    def validate(self, examples: Encoded[str]) -> Validation:
        outputs = self.outputs(examples.inputs)
        scores = label_scores(self.classes.respelt(examples.labels), self._likeliest(outputs))
        loss = mean_loss(outputs.log_softmax(-1), examples.targets)
        error = selection_error((scores["accuracy"] + scores["macro_f1"]) / 2, loss)
        return Validation({"loss": loss, "accuracy": scores["accuracy"], "error": error})

    def evaluate(self, data: Examples[Input, str]) -> Figures:
        self.classes.warn_of_unseen(data)
        true = self.classes.respelt(data.labels)
        scores = label_scores(true, self._likeliest(self.outputs(self.encode(data).inputs)))
        baseline = label_scores(true, [self.classes.commonest] * len(true))
        return {
            **scores,
            "examples": len(true),
            "baseline": {"method": "majority class", **baseline},
        }

    def graph(self) -> Graph:
        bare = self.graph_of_outputs()
        return Graph(
            lambda *inputs: [bare.compute(*inputs)[0].softmax(-1)],
            bare.inputs,
            ["probabilities"],
            {"labels": self.classes.names, **bare.about},
        )
