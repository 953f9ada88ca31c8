"""What the loop needs to know of a task."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rondel.errors import RondelError
from rondel.nn import windows
from rondel.training import team


class Loss(NamedTuple):
    total: Tensor  # summed over the batch
    terms: int  # what `total` is divided by
    tokens: int  # the steps that were read, for the throughput
    state: Any = None  # carried into the next batch, without its gradient


class Epoch(NamedTuple):
    batches: Iterable[Any]  # tuples of tensors; the state starts from zero at the first
    size: int

    @classmethod
    def of(cls, make: Callable[[Any], Any], chunks: Sequence[Any]) -> "Epoch":
        """This process's share of independent batches. The last round may repeat the first."""
        size = math.ceil(len(chunks) / team.size())
        places = range(team.rank(), size * team.size(), team.size())
        return cls((make(chunks[i % len(chunks)]) for i in places), size)

    @classmethod
    def along(
        cls, make: Callable[..., Any], parts: Sequence[Any], rows: int, length: int
    ) -> "Epoch":
        """Windows of equally long sequences, in which each process has `rows` rows of its own."""
        rows = max(min(rows, len(parts[0]) // team.size()), 1)
        steps = len(parts[0]) // (rows * team.size())
        if not steps:
            raise RondelError(f"the data is too short for {team.size()} processes")
        own = (part[team.rank() * rows * steps :][: rows * steps] for part in parts)
        return cls(map(make, *(windows(part, rows, length) for part in own)), -(-steps // length))


@dataclass
class Job:
    network: nn.Module  # network(batch, state) gives a Loss
    epoch: Callable[[np.random.Generator], Epoch]
    # Figures by name. The weights with the least "error", or else "loss", are the ones kept.
    validate: Callable[[], dict[str, float]]
    epochs: float  # the budget if none is given
    average: bool = False  # whether to validate and keep a moving average of the weights
