"""What every task supplies. The loop, saving, the report and the commands are shared."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
from torch import Tensor

from rondel.arrays import Flags, Hashes
from rondel.data import readers
from rondel.data.reading import Known
from rondel.data.tables.source import Source
from rondel.errors import RondelError
from rondel.options import Options, ResolvedOptions, Value
from rondel.store.config import ModelConfig, StoredConfig
from rondel.store.schema import converted
from rondel.store.vocabulary import Vocabulary
from rondel.tasks.shared.graph import Graph
from rondel.tasks.shared.inheriting import inherit_weights
from rondel.tasks.shared.layers import TaskNetwork
from rondel.tasks.shared.sample_batch import Alignment, SampleBatch
from rondel.tasks.splitting.holdout import Holdout
from rondel.training.checkpoint import load_weights, weights_of
from rondel.training.job import Epoch, Job, Tensors, Validation, on_device

if TYPE_CHECKING:
    from rondel.data.output.tables import Predictions

Data = TypeVar("Data", bound=readers.Data)  # what the task's reader gives
Encoded = TypeVar("Encoded")  # the same as numbers
Metadata = TypeVar("Metadata")  # a dataclass of what `design` learns from the data
Metrics = dict[str, object]  # the keys of `eval --json`


class Task(abc.ABC, Generic[Data, Encoded, Metadata]):
    """A subclass builds its `network` in `__init__`, from the config alone."""

    metadata_type: ClassVar[type]
    options_type: ClassVar[type[ResolvedOptions]] = ResolvedOptions
    average: ClassVar[bool] = True  # whether a moving average of the weights is what is kept
    rowwise: ClassVar[bool] = False  # whether a row's prediction rests on that row alone
    plots: ClassVar[bool] = False  # whether its predictions have panels to draw
    further_rate: ClassVar[float] = 0.5  # a child's default, as a share of a new model's
    further_budget: ClassVar[float] = 0.5  # likewise
    stepwise: bool = False  # whether its graph is the stream's step, and not `graph`
    network: TaskNetwork

    def __init__(self, config: ModelConfig[Metadata]) -> None:
        self.config, self.facts = config, config.facts
        self.options = self.options_type.of(config.options)

    # A new model

    @classmethod
    @abc.abstractmethod
    def split(cls, data: Data, options: Options, holdout: Holdout) -> tuple[Data, Data]:
        """A part to train on, and a part to validate on."""

    @classmethod
    def hashes(cls, data: Data) -> Hashes:
        """Returns hashes by which other data's copies of these examples are known."""
        return np.empty(0, np.uint64)

    @classmethod
    def copies(cls, train: Data, valid: Data) -> Flags:
        """Marks the examples of `valid` that are in `train` too."""
        return np.isin(cls.hashes(valid), cls.hashes(train))

    def learnt_data(self, train: Data, valid: Data) -> Data:
        """Returns the data that the finished model has been fitted to."""
        return train

    @classmethod
    @abc.abstractmethod
    def design(cls, data: Data, options: Options) -> ModelConfig[Metadata]:
        """Fits vocabularies and scales to the training part, and settles every option."""

    def completed_config(self, train: Data, valid: Data) -> ModelConfig[Metadata]:
        """The config, with the facts that rest on the validation part too."""
        return self.config

    def initialise(self, data: Data) -> None:
        """Sets the parts of a new network that come from the training data."""

    # A child of a trained model. All that a parent has keeps its place, and what is new follows.

    def as_parent(self, options: Options) -> Self:
        """The same network, with its child's options."""
        parent = copy.copy(self)
        parent.config = dataclasses.replace(self.config, options=options)
        parent.options = self.options_type.of(options)
        return parent

    def read_further(self, source: Source) -> Data:
        """The child's data. It must come out alike from the parent and from the resumed child."""
        return self.read(source)

    def check_further(self, data: Data) -> None:
        """Refuses data on which fine-tuning would forget what this model knows."""

    def split_further(self, data: Data, holdout: Holdout) -> tuple[Data, Data]:
        """As `split`, and likewise. The data need not be enough for a new model."""
        return self.split(data, self.options, holdout)

    def vocabularies_of(self, data: Data) -> Mapping[str, Vocabulary]:
        """Those of the data alone, for each of this model's that may grow."""
        return {}

    def grown(self, data: Data) -> ModelConfig[Metadata]:
        """In the place of `design`: the parent's config, with the data's tokens and classes."""
        known, found = self.config.vocabularies, self.vocabularies_of(data)
        joined = {name: known[name].joined(own) for name, own in found.items()}
        return dataclasses.replace(self.config, vocabularies={**known, **joined})

    def completed_from(self, parent: Self, train: Data, valid: Data) -> ModelConfig[Metadata]:
        """In the place of `completed_config`."""
        return self.config

    def inherit(self, parent: Self, train: Data, valid: Data) -> None:
        """In the place of `initialise`."""
        inherit_weights(self.network, parent.network)

    def inherited_state(self) -> dict[str, Tensor]:
        """Returns what a resumed run needs of its base model, for the resume state."""
        return weights_of(self.network)

    def load_inherited_state(self, tensors: dict[str, Tensor]) -> None:
        load_weights(self.network, tensors, strict=False)

    # Training

    @abc.abstractmethod
    def encode(self, data: Data) -> Encoded: ...

    @abc.abstractmethod
    def epoch(self, examples: Encoded, random: np.random.Generator) -> Epoch: ...

    @abc.abstractmethod
    def default_epochs(self, examples: Encoded) -> float: ...

    @abc.abstractmethod
    def validate(self, examples: Encoded) -> Validation: ...

    def job(self, train: Data, valid: Data) -> Job:
        held_out = self.encode(valid)
        return self._job(self.encode(train), lambda: self.validate(held_out))

    def _job(self, examples: Encoded, validate: Callable[[], Validation]) -> Job:
        epoch = functools.partial(self.epoch, examples)
        return Job(self.network, epoch, validate, self.default_epochs(examples), self.average)

    def finish(self, train: Data, valid: Data, refit: Callable[[Job], None]) -> list[str]:
        """Called with the best weights, which `refit` trains a little more. Returns what to say."""
        return []

    # A stored model

    @classmethod
    def restored(cls, stored: StoredConfig) -> Self:
        """Raises a FormatError that names what is wrong with the config."""
        task = cls(stored.with_metadata(converted(stored.facts, cls.metadata_type)))
        task.check()
        return task

    def check(self) -> None:
        """Raises a FormatError if stored facts do not fit each other, or the options."""

    def using(self, changes: Mapping[str, Value]) -> Self:
        """The same network, with other options for reading or searching."""
        changed = copy.copy(self)
        changed.options = self.options.but(**changes)
        return changed

    def read(self, source: Source, labelled: bool = True) -> Data:
        """Other data, read so that it fits the model."""
        options = self.options.but(of_model=True)
        return cast(Data, readers.read(self.config.task, source, options, labelled, self.known()))

    def read_validation(self, source: Source, train: Data) -> Data:
        """Reads the data of --valid, before the model has learnt all that `train` holds."""
        return self.read(source)

    def known(self) -> Known:
        """What the reader must know of the model."""
        return Known()

    @abc.abstractmethod
    def evaluate(self, data: Data) -> Metrics:
        """Has "examples", and "baseline": a "method" and some of the same figures."""

    def backtest(self, data: Data) -> tuple[Metrics, "Predictions"]:
        """The same figures, and every forecast that they score."""
        raise RondelError(
            f"only a forecast has a backtest, and this is a {self.config.task} model; use predict"
        )

    def with_future(self, data: Data, future: Source) -> Data:
        raise RondelError(f"--future is for a forecast, and this is a {self.config.task} model")

    def predict(self, data: Data) -> "Predictions":
        raise self._no_predictions()

    def answer(self, inputs: Sequence[object]) -> Sequence[object]:
        """The bare prediction for each text or array."""
        raise self._no_predictions()

    def is_one_sequence(self, shape: Sequence[int]) -> bool:
        """Whether an array of this shape is a single example, and no list of them."""
        channels = len(self.known().features)
        return tuple(shape[1:]) == (channels,) or (len(shape), channels) == (1, 1)

    def tabulate(self, inputs: Sequence[object], first_row: int = 1) -> "Predictions":
        """In the place of `answer` and `reply`, where an option of the group Answer is given."""
        raise self._no_predictions()

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        """One line for each line, at once."""
        return (str(self.answer([line])[0]) for line in lines)

    def _no_predictions(self, remedy: str = "give it a file, a Path or a DataFrame") -> RondelError:
        return RondelError(f"a model for {self.config.task} cannot predict this way; {remedy}")

    # The report and export

    @abc.abstractmethod
    def sample_batch(self, data: Data, steps: int) -> SampleBatch:
        """One batch of about so many steps in all, for the report."""

    def alignments(self, sample_batch: SampleBatch) -> list[Alignment]:
        """Where its attention looks, for a few of the specimen's rows."""
        return []

    def graph(self) -> Graph:
        """The network as `to_onnx` writes it."""
        raise RondelError(f"a {self.config.task} model cannot be exported")

    def graph_inputs(self, texts: Sequence[object]) -> dict[str, Tensor]:
        """What stands for these texts in that graph."""
        raise RondelError("only models that classify, score or tag texts need their inputs made")

    def graph_inputs_of(self, data: Data) -> dict[str, Tensor]:
        """What stands for a file's or a table's data in that graph."""
        raise RondelError("only a forecast's inputs are made from a table; give a list of texts")

    def placed(self, batch: Tensors) -> Tensors:
        """The batch, on the network's device."""
        return on_device(batch, next(self.network.parameters()).device)


AnyTask = Task[Any, Any, Any]
