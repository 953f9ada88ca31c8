"""The layout of a PackedSequence: its frames lie step by step, the longest sequence first."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """The fields of a PackedSequence other than its data."""

    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    @property
    def batch(self) -> int:
        return int(self.batch_sizes[0])

    def lengths(self) -> Tensor:
        """Returns the sequences' lengths, in the caller's order."""
        counts, order = self._live().sum(0), self.unsorted_indices
        return counts if order is None else counts[order.cpu()]

    def sort(self, x: Tensor) -> Tensor:
        """Orders a batch as the packed frames are."""
        return x if self.sorted_indices is None else x.index_select(0, self.sorted_indices)

    def unsort(self, x: Tensor) -> Tensor:
        return x if self.unsorted_indices is None else x.index_select(0, self.unsorted_indices)

    def places(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the time step of each frame, and its sequence in the caller's order."""
        times, ranks = self._live().nonzero().to(device).unbind(1)
        return times, ranks if self.sorted_indices is None else self.sorted_indices[ranks]

    def pad(self, frames: Tensor) -> Tensor:
        """Takes one copy, where the backward of `pad_packed_sequence` takes one for each length."""
        padded = frames.new_zeros(len(self.batch_sizes), self.batch, *frames.shape[1:])
        return padded.index_put(self.places(frames.device), frames)

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self.places(padded.device)]

    def _live(self) -> Tensor:
        return torch.arange(self.batch, device="cpu") < self.batch_sizes[:, None]
