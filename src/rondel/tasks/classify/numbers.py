"""A number for each example."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rondel.arrays import Floats
from rondel.data.readers.examples import Examples, Input
from rondel.data.tables.numbers import rounded
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.store.scaling import moments
from rondel.store.schema import Number, Scale
from rondel.tasks.base import Figures
from rondel.tasks.classify.base import Encoded, ManyToOne, design_inputs, split_examples
from rondel.tasks.classify.network import InputFacts
from rondel.tasks.shared.batches import Ragged
from rondel.tasks.shared.graph import Graph
from rondel.tasks.shared.metrics import number_scores
from rondel.training.job import Validation


@dataclass
class RegressFacts(InputFacts):
    mean: Number  # of the label
    scale: Scale


class Regress(ManyToOne[float, RegressFacts]):
    facts_type = RegressFacts

    @classmethod
    def split(
        cls, data: Examples[Input, float], options: Options
    ) -> tuple[Examples[Input, float], Examples[Input, float]]:
        _check_varied(data)
        return split_examples(data, options, strata=None)

    @classmethod
    def design(cls, data: Examples[Input, float], options: Options) -> ModelConfig[RegressFacts]:
        _check_varied(data)
        mean, scale = moments(np.array(data.labels))
        options, inputs, vocabularies = design_inputs(data, options)
        facts = RegressFacts(float(mean), float(scale), **vars(inputs))
        return ModelConfig("regress", options, facts, vocabularies)

    def targets(self, labels: list[float]) -> Tensor:
        return torch.from_numpy((np.array(labels) - self.facts.mean) / self.facts.scale).float()

    def columns(self, sequences: Ragged) -> dict[str, Sequence[object]]:
        return {"prediction": self._values(sequences).tolist()}

    def _standardised(self, sequences: Ragged) -> Tensor:
        found = torch.empty(len(sequences))
        for rows, outputs in self.outputs(sequences):
            found[rows] = outputs[:, 0]
        return found

    def _values(self, sequences: Ragged) -> Floats:
        values = self._standardised(sequences).double().numpy() * self.facts.scale + self.facts.mean
        return rounded(values, self.facts.scale)

    def validate(self, examples: Encoded[float]) -> Validation:
        errors = self._standardised(examples.inputs) - examples.targets
        mae = errors.abs().mean().item() * self.facts.scale
        return Validation({"loss": errors.square().mean().item(), "mae": mae})

    def evaluate(self, data: Examples[Input, float]) -> Figures:
        true = np.array(data.labels)
        scores = number_scores(true, self._values(self.encode(data).inputs))
        baseline = number_scores(true, np.full_like(true, self.facts.mean))
        return {**scores, "examples": len(true), "baseline": {"method": "mean", **baseline}}

    def graph(self) -> Graph:
        bare, facts = self.graph_of_outputs(), self.facts
        return bare._replace(
            compute=lambda *inputs: [bare.compute(*inputs)[0][:, 0] * facts.scale + facts.mean],
            outputs=["prediction"],
        )


def _check_varied(data: Examples[Input, float]) -> None:
    if len(set(data.labels)) < 2:
        raise RondelError(
            f"{data.reading.name}: training needs labels of two values or more; check --label"
        )
