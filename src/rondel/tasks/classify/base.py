"""What classify and regress share."""

import abc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import pandas as pd
from torch import Tensor

from rondel.arrays import Floats, Hashes, Integers
from rondel.data import readers
from rondel.data.output.tables import Predictions, beside
from rondel.data.readers.examples import Examples, Input, LabelSet, Record, texts_of
from rondel.data.reading import Known
from rondel.data.records import table_of_rows
from rondel.data.tables.source import Source
from rondel.data.text.token_features import default_tokens, split_text
from rondel.errors import RondelError, RondelWarning
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.store.scaling import Scaling
from rondel.tasks.base import Task
from rondel.tasks.classify.design import MAX_LENGTH
from rondel.tasks.classify.network import InputMetadata, PoolingNetwork, PoolingOptions, WholeReader
from rondel.tasks.classify.records import encode_records
from rondel.tasks.shared import encoders
from rondel.tasks.shared.batches import Ragged, buckets
from rondel.tasks.shared.encoders import TextEncoder
from rondel.tasks.shared.layers import Head
from rondel.tasks.splitting.holdout import Holdout, array_bytes, hashes_of, text_bytes
from rondel.training.job import Epoch, Job, Validation

Label = TypeVar("Label")
Metadata = TypeVar("Metadata", bound=InputMetadata)
# A batch at a time, with its rows: those of all rows and classes may not fit in memory.
Outputs = Iterable[tuple[Integers, Tensor]]


class Encoded(NamedTuple, Generic[Label]):
    inputs: Ragged
    targets: Tensor
    labels: list[Label]
    weights: Floats | None = None

    def batch(self, rows: Integers) -> tuple[Tensor, Tensor, Tensor]:
        return *self.inputs.pad(rows), self.targets[rows]


class ManyToOne(Task[Examples[Input, Label], Metadata]):
    options_type = PoolingOptions
    rowwise = True
    options: PoolingOptions
    network: WholeReader

    def __init__(self, config: ModelConfig[Metadata]) -> None:
        super().__init__(config)
        self.network = self.new_network()
        self.encoder = self.metadata.scaling or TextEncoder(self.options, config.vocabularies)

    def new_network(self) -> WholeReader:
        return PoolingNetwork(self.config, self.options, self.new_head)

    @abc.abstractmethod
    def new_head(self, width: int) -> Head:
        """Builds the head. It is called before a subclass's `__init__` has gone on."""

    @abc.abstractmethod
    def targets(self, labels: list[Label]) -> Tensor: ...

    @abc.abstractmethod
    def columns(self, sequences: Ragged) -> dict[str, Sequence[object]]:
        """Returns what `predict` adds to the table."""

    def check(self) -> None:
        if self.metadata.scaling:
            self.metadata.scaling.check()
        if self.metadata.fields:
            self.metadata.fields.check()

    def known(self) -> Known:
        return Known(features=self.metadata.scaling.features if self.metadata.scaling else ())

    def initialise(self, train: Examples[Input, Label], valid: Examples[Input, Label]) -> None:
        if isinstance(self.network, PoolingNetwork):
            self.network.take_vectors(self.config)

    def encode(self, data: Examples[Input, Label]) -> Encoded[Label]:
        if not len(data):
            raise RondelError(f"{data.reading.name} has no labelled examples")
        inputs = self.inputs(data.inputs, data.features)
        return Encoded(inputs, self.targets(data.labels), data.labels, data.weights)

    def inputs(self, inputs: Sequence[object], features: list[str] | None = None) -> Ragged:
        texts = [item for item in inputs if isinstance(item, str)]
        records = any(isinstance(item, Record) for item in inputs)
        if isinstance(self.encoder, Scaling):
            if texts or records:
                raise RondelError("this model reads numbers, not texts")
            return encoders.encode_frames(self.encoder, inputs, features)
        if fields := self.metadata.fields:
            scaled = fields.scaled(self.as_records(inputs), features)
            tokens, cut = encode_records(self.encoder, scaled)
        elif records:
            raise RondelError("this model reads one text; give --text once")
        elif len(texts) < len(inputs):
            raise RondelError("this model reads texts, not numbers")
        else:
            tokens, cut = self.encoder(texts)
        if cut:
            most = self.options.max_length
            message = f"texts read only up to their first {most:,} tokens (--max-length): {cut:,}"
            warnings.warn(message, RondelWarning, stacklevel=2)
        return tokens

    def read(self, source: Source, labelled: bool = True) -> Examples[Input, Label]:
        options: Options = self.options.but(of_model=True)
        known, unused = self.known(), []
        if fields := self.metadata.fields:
            options, known = fields.named_in(options), known._replace(features=fields.features)
        elif options.text and not self.metadata.scaling:
            options, unused = options.but(features=None), options.features or []
        data = readers.read(self.config.task, source, options, labelled, known)
        data.reading.note("columns not used by this model", map(repr, unused), "column")
        return cast(Examples[Input, Label], data)

    def as_records(self, rows: Sequence[object]) -> Sequence[object]:
        """Reads rows that come from Python, as dicts or tuples, like those of a table."""
        if all(isinstance(row, str | Record) for row in rows):
            return rows
        data = self.read(table_of_rows(rows, self.options), labelled=False)
        for note in data.reading.notes:
            warnings.warn(note, RondelWarning, stacklevel=2)
        return data.inputs

    def job(self, train: Examples[Input, Label], valid: Examples[Input, Label]) -> Job:
        held_out = self.encode(as_weighed(valid))
        return self.job_on(self.encode(train), lambda: self.validate(held_out))

    def job_on(self, examples: Encoded[Label], validate: Callable[[], Validation]) -> Job:
        def epoch(random: np.random.Generator) -> Epoch:
            drawn = drawn_by(examples.weights, len(examples.inputs), random)
            lengths = examples.inputs.lengths[drawn]
            batches = [drawn[rows] for rows in buckets(lengths, self.options.batch_size, random)]
            return Epoch.of(examples.batch, batches)

        return Job(self.network, epoch, validate, self.default_epochs(examples))

    def default_epochs(self, examples: Encoded[Label]) -> float:
        """Returns at least 1,500 steps."""
        enough = 1500 * self.options.batch_size // len(examples.inputs)
        return max(40 if self.metadata.scaling else 8, min(300, enough))

    def validate(self, examples: Encoded[Label]) -> Validation:
        return self.validation_of(examples, self.outputs(examples.inputs))

    @abc.abstractmethod
    def validation_of(self, examples: Encoded[Label], outputs: Outputs) -> Validation: ...

    def outputs(self, sequences: Ragged) -> Outputs:
        for rows in buckets(sequences.lengths, 256):
            # Matmuls of a few rows sum in another order, which would change a row's last digit.
            padding = -len(rows) % 32 if self.metadata.kind.startswith("row") else 0
            batch = sequences.pad(np.resize(rows, len(rows) + padding))
            yield rows, self.network.outputs(*self.network.placed(batch))[: len(rows)].cpu()

    def predict(self, data: Examples[Input, Label]) -> Predictions:
        return beside(data.table, self._all_columns(data.inputs, data.features))

    def tabulate(self, inputs: Sequence[object], first_row: int = 1) -> Predictions:
        """Texts stand beside their answers. For a model of numbers they are lines of stdin."""
        examples, fields = self._parsed(inputs), self.metadata.fields
        names = fields.texts if fields else [] if self.metadata.scaling else ["text"]
        shown = {name: [texts_of(x)[i] for x in examples] for i, name in enumerate(names)}
        columns = self._all_columns(examples, None)
        shown = {name + "_input" * (name in columns): texts for name, texts in shown.items()}
        return Predictions(pd.DataFrame(shown | columns))

    def _all_columns(
        self, inputs: Sequence[object], features: list[str] | None
    ) -> dict[str, Sequence[object]]:
        columns = self.columns(self.inputs(inputs, features))
        return columns | (
            {"explanation": self.explanations(inputs)} if self.options.explain else {}
        )

    def explanations(self, inputs: Sequence[object]) -> list[str]:
        raise RondelError("--explain names the words of a text, and this model reads numbers")

    def answer(self, inputs: Sequence[object]) -> Sequence[object]:
        return self.columns(self.asked(inputs))["prediction"]

    def asked(self, inputs: Sequence[object]) -> Ragged:
        """Encodes what `answer` is given."""
        return self.inputs(self._parsed(inputs) if self.metadata.fields else inputs)

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            columns = self.columns(self.inputs(self._parsed([line])))
            answers = (columns[name][0] for name in columns if name.startswith("prediction"))
            yield ",".join(map(str, answers))  # several numbers, as in a typed frame

    def _parsed(self, lines: Sequence[object]) -> Sequence[object]:
        """Parses lines of stdin. A line is a text, a record with tabs between its cells, or frames
        of numbers with semicolons between them."""
        if not all(isinstance(line, str) for line in lines):
            return self.as_records(lines) if self.metadata.fields else lines
        if self.metadata.fields:
            return self.as_records([str(line).split("\t") for line in lines])
        if scaling := self.metadata.scaling:
            return [[encoders.parse_frame(scaling, f) for f in str(x).split(";")] for x in lines]
        return lines


def drawn_by(weights: Floats | None, count: int, random: np.random.Generator) -> Integers:
    """Returns so many rows, each as often as its weight says, give or take one."""
    if weights is None:
        return np.arange(count)
    marks = (np.arange(count) + random.random()) / count * weights.sum()
    return weights.cumsum().searchsorted(marks).clip(max=len(weights) - 1)


def as_weighed(data: Examples[Input, Label]) -> Examples[Input, Label]:
    """Returns the data with repeats in the place of weights."""
    if data.weights is None:
        return data
    return data.take(drawn_by(data.weights, 4 * len(data), np.random.default_rng(0)).tolist())


def example_hashes(data: Examples[Input, Label]) -> Hashes:
    """Hashes each example's input. The order of a file's columns makes no difference."""
    order = np.argsort(data.features)
    return hashes_of(_bytes(example, order) for example in data.inputs)


def _bytes(example: Input, order: Integers, read: Callable[[str], str] = str) -> bytes:
    """`read` gives the part of a text that counts."""
    if isinstance(example, Record):
        return text_bytes("\0".join(map(read, example.texts))) + array_bytes(example.values[order])
    return text_bytes(read(example)) if isinstance(example, str) else array_bytes(example[:, order])


def split_examples(
    data: Examples[Input, Label], options: Options, holdout: Holdout
) -> tuple[Examples[Input, Label], Examples[Input, Label]]:
    """Texts that differ only past --max-length count as copies."""
    hashes = example_hashes(data)
    learnt = holdout.base.matches(hashes)
    if data.kind.startswith("text"):
        texts = list(map(str, data.inputs))
        most, kind = options.max_length or MAX_LENGTH, options.tokens or default_tokens(texts)
        if any(len(text) > most for text in texts):
            order, read = np.argsort(data.features), lambda text: _first_tokens(text, kind, most)
            hashes = hashes_of(_bytes(example, order, read) for example in data.inputs)
    train, held = holdout.split(hashes, data.reading, _strata(data), learnt=learnt)
    if not held:
        raise RondelError(
            f"{data.reading.name} has too few examples to hold any out; add some, or give --valid"
        )
    return data.take(train), data.take(held)


def _strata(data: Examples[Input, Label]) -> list[str] | None:
    """Returns each example's class, or its rarest label, so that both parts have the rare ones."""
    if not (counts := data.class_counts()):
        return None
    sets = (label.names if isinstance(label, LabelSet) else [str(label)] for label in data.labels)
    return [min(names, key=counts.__getitem__, default="") for names in sets]


def _first_tokens(text: str, kind: str, most: int) -> str:
    """Returns the part of a text that is read, at least. A subword has at least one character."""
    if len(text) <= most:
        return text
    return "".join(split_text(text, "word" if kind == "word" else "char")[:most])
