"""Nearest neighbour, the baseline for series. It needs the examples, so the model keeps them."""

import numpy as np
import torch
from torch import Tensor, nn

from rondel.arrays import Integers
from rondel.tasks.shared.batches import Ragged

MOST_VALUES = 1_000_000


class Neighbours(nn.Module):
    """By Euclidean distance between scaled series, stretched to one length."""

    series: Tensor
    classes: Tensor

    def __init__(self, count: int, steps: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("series", torch.zeros(count, steps, channels))
        self.register_buffer("classes", torch.zeros(count, dtype=torch.int64))

    def keep(self, sequences: Ragged, classes: Tensor) -> None:
        """In the last places. A parent's have the first."""
        self.series[-len(classes) :] = self._stretched(sequences, np.arange(len(sequences)))
        self.classes[-len(classes) :] = classes

    def nearest_classes(self, sequences: Ragged) -> list[int]:
        kept, found = self.series.cpu().flatten(1).double(), []
        for rows in np.array_split(np.arange(len(sequences)), len(sequences) // 256 + 1):
            asked = self._stretched(sequences, rows).flatten(1).double()
            found += self.classes.cpu()[torch.cdist(asked, kept).argmin(1)].tolist()
        return found

    def _stretched(self, sequences: Ragged, rows: Integers) -> Tensor:
        steps, lengths = self.series.shape[1], sequences.lengths[rows, None]
        places = (np.arange(steps) + 0.5) / steps * lengths
        places = np.where(lengths > 0, sequences.starts[rows, None] + places.astype(int), -1)
        return torch.from_numpy(sequences.values[places])
