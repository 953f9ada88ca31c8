"""One answer for each text, numeric sequence or plain row: a class, or a number."""

import abc
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.data.examples import Examples
from rondel.data.folder import Card
from rondel.data.lexicon import default_tokens
from rondel.data.numbers import rounded
from rondel.data.output import Predictions, beside
from rondel.data.scaling import Scaling, moments
from rondel.errors import RondelError, RondelWarning
from rondel.options import Options, flag
from rondel.tasks import inputs
from rondel.tasks.batches import Ragged, buckets, live_steps, random_split
from rondel.tasks.classes import Classes, ClassHead, count_classes, mean_loss, selection_error
from rondel.tasks.parts import last_state, locked_dropout, recurrent
from rondel.tasks.scores import label_scores, number_scores
from rondel.tasks.task import Task, integers, with_defaults
from rondel.training.job import Epoch, Loss


class NumberHead(nn.Linear):
    """Predicts the standardised label."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs[:, 0], targets, reduction="sum")


class Network(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        options: Any = card.options
        self.dropout, self.pooling = options.dropout, options.pooling
        self.embedding, self.noise = None, 0.2 * (card.facts["kind"] == "sequences")
        if card.vocabularies:
            self.embedding = inputs.TraitEmbedding(
                card.vocabularies, options.embedding, options.dropout / 2
            )
        width = options.embedding if self.embedding else Scaling(**card.facts["scaling"]).width
        self.rnn = recurrent(options, width, cut=options.bptt)
        width = self.rnn.output_size * (2 if self.pooling == "both" else 1)
        self.head = ClassHead(width, card) if card.task == "classify" else NumberHead(width, 1)

    def outputs(self, x: Tensor, lengths: Tensor) -> Tensor:
        if self.embedding:
            x = locked_dropout(self.embedding(x), self.dropout, self.training)
        elif self.training and self.noise:
            x = inputs.jitter(x, self.noise, self.noise / 2)
        y, _ = self.rnn(x, lengths=lengths)
        pools = [last_state(self.rnn, y, lengths)] if self.pooling == "last" else []
        if self.pooling in ("mean", "both"):
            pools.append(y.sum(0) / lengths.clamp(min=1)[:, None])
        if self.pooling in ("max", "both"):
            padding = ~live_steps(lengths.clamp(min=1), y.shape[0])[..., None]
            pools.append(y.masked_fill(padding, -torch.inf).max(0).values)
        return self.head(F.dropout(torch.cat(pools, -1), self.dropout, self.training))

    def forward(self, batch: tuple[Tensor, Tensor, Tensor], state: None) -> Loss:
        x, lengths, targets = batch
        return Loss(
            self.head.loss(self.outputs(x, lengths), targets), len(targets), int(lengths.sum())
        )


class Encoded(NamedTuple):
    inputs: Ragged
    targets: Tensor
    labels: list[Any]


class ManyToOne(Task):
    name: ClassVar[str]
    rowwise = True
    network: Network

    @classmethod
    @abc.abstractmethod
    def label_facts(cls, data: Examples) -> dict[str, Any]: ...

    @abc.abstractmethod
    def targets(self, labels: list[Any]) -> Tensor: ...

    @abc.abstractmethod
    def columns(self, outputs: Tensor) -> dict[str, Any]:
        """What `predict` adds to the table."""

    @classmethod
    def split(cls, data: Examples, options: Options) -> tuple[Examples, Examples]:
        strata = data.labels if "classes" in cls.label_facts(data) else None
        train, held = random_split(len(data), options.seed, strata)
        if not held:
            raise RondelError(
                f"{data.reading.name} has too few examples to hold any out; "
                "add some, or give --valid"
            )
        return data.take(train), data.take(held)

    @classmethod
    def design(cls, data: Examples, options: Options) -> Card:
        facts = cls.label_facts(data) | {"kind": data.kind}
        rows = int(np.clip(2 ** round(np.log2(len(data)) / 2 - 1.5), 8, 128))
        shared = {"bidirectional": data.kind != "rows", "batch_size": rows, "pooling": "both"}
        if "counts" in facts:
            shared["class_weights"] = max(facts["counts"]) > 10 * min(facts["counts"])
        if data.kind == "text":
            tokens = options.tokens or ("word" if options.vectors else default_tokens(data.inputs))
            own = {
                "tokens": tokens,
                "max_length": 1000,
                "embedding": 64,
                "hidden": 96,
                "dropout": 0.45,
                "weight_decay": 0.1,
                "lr": 0.005,
            }
            options = with_defaults(
                options, **shared | own | inputs.vector_options(options, tokens == "word")
            )
            return Card(cls.name, options, facts, inputs.fit_texts(data.inputs, options))
        for name in ("tokens", "embedding", "max_length", "vectors"):
            if getattr(options, name):
                raise RondelError(
                    f"{flag(name)} is for texts, and the inputs here are numbers; see --text"
                )
        scaling = Scaling.fit(np.concatenate(data.inputs), data.features, options.categorical or [])
        own = {"hidden": 64, "dropout": 0.2, "lr": 0.005, "weight_decay": 0.05}
        if data.kind == "rows":
            own |= {"hidden": 128, "layers": 2, "pooling": "last", "dropout": 0.1}
        return Card(
            cls.name,
            with_defaults(options, **shared | own),
            facts | {"scaling": dataclasses.asdict(scaling)},
        )

    def build(self) -> Network:
        self.texts = inputs.TextEncoder(self.card) if self.card.vocabularies else None
        return Network(self.card)

    def initialise(self, data: Examples) -> None:
        if self.options.vectors and self.network.embedding:
            self.network.embedding.take_vectors(
                self.options.vectors, self.card.vocabularies["word"]
            )

    def encode(self, data: Examples) -> Encoded:
        if not len(data):
            raise RondelError(f"{data.reading.name} has no labelled examples")
        return Encoded(
            self.inputs(data.inputs, data.features), self.targets(data.labels), data.labels
        )

    def inputs(self, given: list[Any], features: list[str] | None = None) -> Ragged:
        if any(isinstance(own, str) != bool(self.texts) for own in given):
            raise RondelError(
                f"this model reads {'texts, not numbers' if self.texts else 'numbers, not texts'}"
            )
        if not self.texts:
            return inputs.encode_frames(Scaling(**self.card.facts["scaling"]), given, features)
        found, cut = self.texts(given)
        if cut:
            most = self.options.max_length
            message = (
                f"texts read only up to their first {most:,} tokens (--max-length): {len(cut):,}"
            )
            warnings.warn(message, RondelWarning, stacklevel=2)
        return found

    def epoch(self, examples: Encoded, random: np.random.Generator) -> Epoch:
        found = buckets(examples.inputs.lengths, self.options.batch_size, random)
        return Epoch.of(lambda rows: (*examples.inputs.pad(rows), examples.targets[rows]), found)

    def default_epochs(self, examples: Encoded) -> float:
        """At least 1,500 steps."""
        return max(
            8 if self.texts else 40,
            min(300, 1500 * self.options.batch_size // len(examples.inputs)),
        )

    def outputs(self, sequences: Ragged) -> Tensor:
        found = torch.empty(
            len(sequences), max(self.network.head.out_features, 1 + (self.name == "classify"))
        )
        batches = buckets(sequences.lengths, 256)
        for rows, batch in zip(batches, self.placed(map(sequences.pad, batches)), strict=True):
            found[rows] = self.network.outputs(*batch).cpu()
        return found

    def predict(self, data: Examples) -> Predictions:
        assert data.table is not None
        return Predictions(
            beside(data.table, self.columns(self.outputs(self.inputs(data.inputs, data.features))))
        )

    def answer(self, inputs: list[Any]) -> list[Any]:
        return self.columns(self.outputs(self.inputs(inputs)))["prediction"]

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        """A line is a text, or frames of numbers with semicolons between them."""
        if not self.texts:
            scaling = Scaling(**self.card.facts["scaling"])
            return (str(self.answer([[*map(scaling.parse, line.split(";"))]])[0]) for line in lines)
        return super().reply(lines)


class Classify(ManyToOne):
    name = "classify"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.classes = Classes(card)

    @classmethod
    def label_facts(cls, data: Examples) -> dict[str, Any]:
        return count_classes(data)

    def targets(self, labels: list[Any]) -> Tensor:
        return integers(self.classes.numbers(labels))

    def columns(self, outputs: Tensor) -> dict[str, Any]:
        probabilities, numbers = outputs.softmax(-1).max(-1)
        names = [self.classes.names[number] for number in numbers.tolist()]
        return {
            "prediction": names,
            "probability": probabilities.double().round(decimals=6).tolist(),
        }

    def validate(self, examples: Encoded) -> dict[str, float]:
        outputs = self.outputs(examples.inputs)
        scores = label_scores(
            self.classes.respelt(examples.labels), self.columns(outputs)["prediction"]
        )
        loss = mean_loss(outputs.log_softmax(-1), examples.targets)
        error = selection_error((scores["accuracy"] + scores["macro_f1"]) / 2, loss)
        return {"loss": loss, "accuracy": scores["accuracy"], "error": error}

    def evaluate(self, data: Examples) -> dict[str, Any]:
        self.classes.warn_of_unseen(data)
        true = self.classes.respelt(data.labels)
        scores = label_scores(
            true, self.columns(self.outputs(self.encode(data).inputs))["prediction"]
        )
        baseline = label_scores(true, [self.classes.commonest] * len(true))
        return scores | {
            "examples": len(true),
            "baseline": {"method": "majority class", **baseline},
        }


class Regress(ManyToOne):
    name = "regress"

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._mean, self._scale = float(card.facts["mean"]), float(card.facts["scale"])

    @classmethod
    def label_facts(cls, data: Examples) -> dict[str, Any]:
        if len(set(data.labels)) < 2:
            raise RondelError(
                f"{data.reading.name}: training needs labels of two values or more; check --label"
            )
        mean, scale = moments(np.array(data.labels))
        return {"mean": float(mean), "scale": float(scale)}

    def targets(self, labels: list[Any]) -> Tensor:
        return torch.from_numpy((np.array(labels) - self._mean) / self._scale).float()

    def columns(self, outputs: Tensor) -> dict[str, Any]:
        values = outputs[:, 0].double().numpy() * self._scale + self._mean
        return {"prediction": rounded(values, self._scale).tolist()}

    def validate(self, examples: Encoded) -> dict[str, float]:
        errors = self.outputs(examples.inputs)[:, 0] - examples.targets
        return {
            "loss": errors.square().mean().item(),
            "mae": errors.abs().mean().item() * self._scale,
        }

    def evaluate(self, data: Examples) -> dict[str, Any]:
        true = np.array(data.labels)
        scores = number_scores(
            true, np.array(self.columns(self.outputs(self.encode(data).inputs))["prediction"])
        )
        baseline = number_scores(true, np.full_like(true, self._mean))
        return scores | {"examples": len(true), "baseline": {"method": "mean", **baseline}}
