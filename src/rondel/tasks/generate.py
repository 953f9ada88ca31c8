"""A text for each input: what translate and caption share."""

import abc
import itertools
import math
import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from torch import Tensor

from rondel.data.folder import Card
from rondel.data.output import Predictions, beside
from rondel.data.pairs import Pairs
from rondel.data.subwords import Subwords, fit_subwords
from rondel.data.vocabulary import END, Vocabulary, normal
from rondel.errors import RondelError, RondelWarning
from rondel.options import Options
from rondel.tasks.batches import Ragged, Rows, buckets, random_split
from rondel.tasks.decoder import STOP, Decoder
from rondel.tasks.search import search
from rondel.tasks.task import Task, integers
from rondel.training.job import Epoch

DEFAULTS = {"cell": "gru", "beam": 4, "length_penalty": 1.0, "label_smoothing": 0.1}
DEFAULTS |= {"max_length": 400, "weight_decay": 0.1}
_SEARCHED = 200  # inputs, in a validation
_SEARCH_ROWS = 256


class Encoded(NamedTuple):
    inputs: Ragged
    references: list[list[str]]
    owners: Rows  # the input of each target
    targets: Ragged

    def batch(self, rows: Rows) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor]:
        return self.inputs.pad(self.owners[rows]), *self.targets.pad(rows)

    @property
    def lengths(self) -> Rows:
        return np.maximum(self.targets.lengths, self.inputs.lengths[self.owners])


def fit_side(texts: list[str], richness: float) -> Vocabulary:
    """The more text, the more subwords it can teach."""
    merges = richness * math.sqrt(sum(len(text.split()) for text in texts))
    return fit_subwords(texts, len(set("".join(texts))) + min(int(merges), 30_000), [END])


def output_facts(data: Pairs, vocabulary: Vocabulary) -> dict[str, Any]:
    texts = data.texts
    longest = max(map(len, Subwords(vocabulary).encode(sorted(texts, key=len)[-100:])))
    return {"commonest": Counter(texts).most_common(1)[0][0], "longest_output": longest}


def text_scores(outputs: list[str], references: list[list[str]]) -> dict[str, float]:
    """sacrebleu's defaults, against all of each output's references."""
    columns: Any = list(itertools.zip_longest(*(map(normal, own) for own in references)))
    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}
    return {name: own.corpus_score(outputs, columns).score for name, own in metrics.items()}


class Generate(Task):
    network: Decoder

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.subwords = Subwords(card.vocabularies["target"])

    @abc.abstractmethod
    def inputs(self, given: list[Any]) -> Ragged:
        """What the network's `begin` reads."""

    @classmethod
    def split(cls, data: Pairs, options: Options) -> tuple[Pairs, Pairs]:
        train, held = random_split(len(data), options.seed, most=1000)
        if not held:
            raise RondelError(f"{data.reading.name} has one example, and training needs two")
        return data.take(train), data.take(held)

    def encode(self, data: Pairs) -> Encoded:
        most, targets = self.options.max_length, self.subwords.encode(data.texts)
        if cut := sum(len(own) > most for own in targets):
            message = f"answers learnt only up to {most:,} tokens (--max-length): {cut:,}"
            warnings.warn(message, RondelWarning, stacklevel=2)
        owners = np.repeat(np.arange(len(data)), list(map(len, data.references)))
        ragged = Ragged.of([[*own[:most], STOP] for own in targets])
        return Encoded(self.inputs(data.inputs), data.references, owners, ragged)

    def epoch(self, examples: Encoded, random: np.random.Generator) -> Epoch:
        return Epoch.of(examples.batch, buckets(examples.lengths, self.options.batch_size, random))

    def default_epochs(self, examples: Encoded) -> float:
        return max(20, min(200, 2000 * self.options.batch_size // len(examples.targets)))

    def validate(self, examples: Encoded) -> dict[str, float]:
        """The loss alone would stop a chat model while it still gives one reply to everything."""
        batches = self.placed(map(examples.batch, buckets(examples.lengths, 128)))
        total = sum(self.network(batch, None).total.item() for batch in batches)
        loss, count = total / examples.targets.lengths.sum().item(), len(examples.inputs)
        chosen = np.arange(0, count, math.ceil(count / _SEARCHED))
        outputs = self.outputs(examples.inputs, chosen, beam=1)
        chrf = text_scores(outputs, [examples.references[i] for i in chosen])["chrf"]
        return {"loss": loss, "chrf": chrf, "error": loss - chrf / 10}

    def outputs(self, inputs: Ragged, chosen: Rows, beam: int) -> list[str]:
        """An empty input has an empty output."""
        found = dict.fromkeys(chosen.tolist(), "")
        chosen, longest = chosen[inputs.lengths[chosen] > 0], int(self.card.facts["longest_output"])
        for part in buckets(inputs.lengths[chosen], max(_SEARCH_ROWS // beam, 1)):
            rows = chosen[part]
            (batch,) = self.placed([inputs.pad(rows)])
            usual = np.maximum(2 * inputs.lengths[rows], min(longest, self.options.max_length)) + 5
            limits = integers(np.full_like(usual, self.options.max_output or usual))
            start = self.network.begin(*batch)
            numbers = search(self.network, *start, limits, beam, self.options.length_penalty)
            found |= zip(rows.tolist(), map(self.subwords.decode, numbers), strict=True)
        return list(found.values())

    def answer(self, inputs: list[Any]) -> list[Any]:
        return self.outputs(self.inputs(inputs), np.arange(len(inputs)), self.options.beam)

    def evaluate(self, data: Pairs) -> dict[str, Any]:
        baseline = text_scores([str(self.card.facts["commonest"])] * len(data), data.references)
        return text_scores(self.answer(data.inputs), data.references) | {
            "examples": len(data),
            "baseline": {"method": "most frequent output", **baseline},
        }

    def predict(self, data: Pairs) -> Predictions:
        outputs = self.answer(data.inputs)
        column = ["" if owner is None else outputs[owner] for owner in data.owners]
        return Predictions(beside(data.table, {"prediction": column}))
