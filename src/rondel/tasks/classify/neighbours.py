"""Nearest neighbour, the baseline for numeric inputs: by Euclidean distance between scaled series,
stretched to one length. It needs the training data, which `--baseline-data` names."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rondel.arrays import Integers
from rondel.data.readers import Data
from rondel.data.readers.examples import Examples, Input
from rondel.errors import RondelError
from rondel.tasks.base import AnyTask, Metrics
from rondel.tasks.classify.classes import Classify
from rondel.tasks.classify.numbers import Regress
from rondel.tasks.shared.batches import Ragged
from rondel.tasks.shared.labels import Classes
from rondel.tasks.shared.metrics import label_metrics

MOST_VALUES = 100_000_000  # of the stretched training series
_MOST_DISTANCES = 10_000_000  # at once
_METHOD = {"method": "nearest neighbour"}


class StoredNeighbours(nn.Module):
    """The training series, in a model that holds them."""

    series: Tensor
    classes: Tensor

    def __init__(self, count: int, steps: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("series", torch.zeros(count, steps, channels))
        self.register_buffer("classes", torch.zeros(count, dtype=torch.int64))

    def metrics(self, sequences: Ragged, labels: list[str], classes: Classes) -> Metrics:
        numbers = self.classes.cpu()[_nearest(sequences, self.series.cpu())].tolist()
        return _METHOD | label_metrics(classes.respelt(labels), [classes.names[n] for n in numbers])


def nearest_neighbour_metrics(task: AnyTask, data: Data, train: Data) -> Metrics:
    """Scores the label of the closest example in `train` as the answer for each of `data`."""
    if not (isinstance(task, Classify | Regress) and task.metadata.scaling):
        raise RondelError(
            "--baseline-data is for a word tagger, or a model that gives numeric inputs one "
            "class or numbers; this model's baseline needs no data"
        )
    assert isinstance(data, Examples) and isinstance(train, Examples)
    sequences, steps = task.inputs(train.inputs, train.features), typical_steps(train.inputs)
    if (size := len(train) * steps * task.metadata.scaling.width) > MOST_VALUES:
        raise RondelError(
            f"--baseline-data has {size:,} numbers, and the limit is {MOST_VALUES:,}; give a sample"
        )
    series = _stretched(sequences, np.arange(len(train)), steps)
    nearest = train.take(_nearest(task.inputs(data.inputs, data.features), series))
    if isinstance(task, Regress):
        predicted = nearest.label_values()
        predicted = np.where(np.isnan(predicted), task.quantities.means, predicted)
        return _METHOD | task.quantities.metrics(data.label_values(), predicted)
    true, guessed = (task.classes.respelt(list(map(str, part.labels))) for part in (data, nearest))
    return _METHOD | label_metrics(true, guessed)


def typical_steps(inputs: Sequence[Input]) -> int:
    return max(int(np.median([len(series) for series in inputs])), 1)


def _nearest(sequences: Ragged, series: Tensor) -> list[int]:
    """Returns, for each sequence, the index of the closest of `series`, [N, steps, channels]."""
    candidates, indices = series.flatten(1).double(), []
    at_once = min(max(_MOST_DISTANCES // len(series), 1), 256)
    for rows in np.array_split(np.arange(len(sequences)), -(-len(sequences) // at_once)):
        queries = _stretched(sequences, rows, series.shape[1]).flatten(1).double()
        indices += torch.cdist(queries, candidates).argmin(1).tolist()
    return indices


def _stretched(sequences: Ragged, rows: Integers, steps: int) -> Tensor:
    lengths = sequences.lengths[rows, None]
    places = (np.arange(steps) + 0.5) / steps * lengths
    places = np.where(lengths > 0, sequences.starts[rows, None] + places.astype(int), -1)
    return torch.from_numpy(sequences.values[places])
