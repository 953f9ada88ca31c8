"""What every task supplies. Splitting by flag, the loop, saving and the command are shared."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import nn

from rondel.data.folder import Card
from rondel.errors import RondelError
from rondel.options import Options
from rondel.training.budget import DEFAULT_MINUTES
from rondel.training.job import Epoch, Job
from rondel.training.loop import on_device
from rondel.training.optimizer import RATES

if TYPE_CHECKING:
    from rondel.data.output import Predictions

# What two cores multiply and add in a minute of training. Default sizes rest on this constant,
# not on a measurement, so that a command makes the same network on every machine.
_WORK_A_MINUTE = 4e12


class Task(abc.ABC):
    """`data` is what the task's reader gives; `examples` are the same as numbers."""

    average: ClassVar[bool] = True  # whether a moving average of the weights is what is kept
    rowwise: ClassVar[bool] = False  # whether a row's prediction rests on that row alone

    def __init__(self, card: Card) -> None:
        self.card = card
        self.options: Any = card.options  # complete: `design` has filled in the defaults
        self.network = self.build()

    @classmethod
    @abc.abstractmethod
    def split(cls, data: Any, options: Options) -> tuple[Any, Any]:
        """A part to train on, and a part to validate on."""

    @classmethod
    @abc.abstractmethod
    def design(cls, data: Any, options: Options) -> Card:
        """Fits vocabularies and scales to the training part, and settles every option."""

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """The network, whose forward takes a batch and a state and gives a `Loss`."""

    @abc.abstractmethod
    def encode(self, data: Any) -> Any: ...

    @abc.abstractmethod
    def epoch(self, examples: Any, random: np.random.Generator) -> Epoch: ...

    @abc.abstractmethod
    def default_epochs(self, examples: Any) -> float: ...

    @abc.abstractmethod
    def validate(self, examples: Any) -> dict[str, float]: ...

    @abc.abstractmethod
    def evaluate(self, data: Any) -> dict[str, Any]:
        """The keys of `eval --json`."""

    def initialise(self, data: Any) -> None:  # noqa: B027
        """Sets the parts of a new network that come from the training data."""

    def predict(self, data: Any) -> "Predictions":
        raise self._no_predictions()

    def answer(self, inputs: list[Any]) -> list[Any]:
        """The bare prediction for each text or array."""
        raise self._no_predictions()

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        """One line for each line, at once."""
        return (str(self.answer([line])[0]) for line in lines)

    def _no_predictions(self) -> RondelError:
        remedy = "use sample" if self.card.task == "lm" else "give it a file, a Path or a DataFrame"
        return RondelError(f"a model for {self.card.task} cannot predict this way; {remedy}")

    def job(self, train: Any, valid: Any) -> Job:
        held_out = self.encode(valid)
        return self._job(self.encode(train), lambda: self.validate(held_out))

    def finish(self, refit: Callable[[Job], None]) -> list[str]:
        """Called with the best weights, which `refit` trains a little more. Returns what to say."""
        return []

    def _job(self, examples: Any, validate: Callable[[], dict[str, float]]) -> Job:
        epoch = functools.partial(self.epoch, examples)
        return Job(self.network, epoch, validate, self.default_epochs(examples), self.average)

    def placed(self, batches: Any) -> Iterator[Any]:
        """The batches, on the network's device."""
        device = next(self.network.parameters()).device
        return (on_device(batch, device) for batch in batches)


def with_defaults(options: Options, **defaults: Any) -> Options:
    """Fills in a task's defaults, then those that all tasks share."""
    if options.optimizer in RATES:
        if options.weight_decay:
            raise RondelError(f"--weight-decay is for adamw, not for {options.optimizer}")
        defaults |= {"lr": RATES[options.optimizer], "weight_decay": 0.0}
    if options.skip:
        defaults["layers"] = max(defaults.get("layers", 2), 2)
    shared = {"cell": "lstm", "layers": 1, "dropout": 0.0, "seed": 0, "clip": 1.0}
    options = options.otherwise(**shared | {"optimizer": "adamw", "weight_decay": 0.01} | defaults)
    if options.merge and not options.bidirectional:
        raise RondelError("--merge joins two directions, so it needs --bidirectional")
    if options.skip and options.layers == 1:
        raise RondelError("--skip connects layers, so it needs --layers 2 or more")
    return options


def work_budget(options: Options) -> float:
    """The multiply-adds that default sizes may count on."""
    return _WORK_A_MINUTE * (options.minutes or DEFAULT_MINUTES)


def integers(values: Any) -> torch.Tensor:
    return torch.as_tensor(np.asarray(values, np.int64))
