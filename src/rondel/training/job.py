"""What the loop needs to know of a task."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn


class Loss(NamedTuple):
    total: Tensor  # summed over the batch
    terms: int  # what `total` is divided by
    tokens: int  # the steps that were read, for the throughput
    state: Any = None  # carried into the next batch, without its gradient


class Epoch(NamedTuple):
    batches: Iterable[Any]  # tuples of tensors; the state starts from zero at the first
    size: int


@dataclass
class Job:
    network: nn.Module  # network(batch, state) gives a Loss
    epoch: Callable[[np.random.Generator], Epoch]
    # Figures by name. The weights with the least "error", or else "loss", are the ones kept.
    validate: Callable[[], dict[str, float]]
    epochs: float  # the budget if none is given
    average: bool = False  # whether to validate and keep a moving average of the weights
