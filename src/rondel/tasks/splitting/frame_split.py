"""Holds out frames of recordings, so that no repeat of them is learnt, nor was by a base model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from rondel.arrays import Flags, Floats, Integers
from rondel.data.text.spans import Tags
from rondel.tasks.splitting.frame_hashes import (
    Recorded,
    label_numbers,
    labelled_frames,
    learnt_frames,
)
from rondel.tasks.splitting.holdout import MOST_OF_UNSEEN, NOTHING_UNSEEN, Holdout, random_split
from rondel.tasks.splitting.repeats import first_occurrences

MANY = 10  # recordings, from which on whole ones are held out
FEWEST_FRAMES = 7  # of a recording, for a stretch of it to be held out
_UNSURE_FRAMES = 128  # so many beside new ones may be learnt, as only some frames are hashed
ALL = 1 << 60  # frames

Data = TypeVar("Data", bound=Recorded)


class FrameSplitter(Generic[Data]):
    """Frames are numbered through the joined recordings, and only those that are `scored` count.

    A split chooses among first occurrences, and their repeats go with them. `learnt` marks a base
    model's frames, where its Bloom filter does not.
    """

    def __init__(
        self, data: Data, scored: Flags, holdout: Holdout, learnt: Flags | None = None
    ) -> None:
        self._data, self._scored = data, scored
        self._bounds = np.cumsum([0, *map(len, data.inputs)])
        self._firsts = np.arange(len(scored))
        if not holdout.procedure.random_split:
            self._firsts = first_occurrences(data.inputs, label_numbers(data))
        self.has_repeats = self._note_repeats()
        # A recording that mostly repeats earlier ones is no recording of its own.
        starts = np.repeat(self._bounds[:-1], np.diff(self._bounds))
        original = [2 * new.sum() >= len(new) for new in self._apart(self._firsts >= starts)]
        distinct = np.isin(np.arange(len(scored)), self._firsts[scored])
        self._distinct = [
            start + np.flatnonzero(marks)
            for start, marks, counts in zip(
                self._bounds, self._apart(distinct), original, strict=False
            )
            if counts and marks.any()
        ]
        learnt = learnt_frames(data, holdout.base) if learnt is None else learnt
        seen = np.bincount(self._firsts, learnt & scored) > 0
        self.unseen = [frames[~seen[frames]] for frames in self._distinct]  # of each recording
        most_unseen = max(map(len, self.unseen), default=0)
        if seen.any() and most_unseen < _UNSURE_FRAMES and not self._new_recordings():
            data.reading.notes.append(NOTHING_UNSEEN)
            self.unseen = self.unseen if most_unseen >= FEWEST_FRAMES else self._distinct

    def _note_repeats(self) -> bool:
        plays = np.bincount(self._firsts)
        if len(repeated := plays[plays > 1]):
            self._data.reading.notes.append(
                f"the inputs repeat: {len(repeated):,} frames occur {round(np.median(repeated))} "
                "times; each repeat stays on its original's side of the validation split"
            )
        return bool(len(repeated))

    def _apart(self, marks: Flags) -> list[Flags]:
        return np.split(marks, self._bounds[1:-1])

    def _new_recordings(self) -> list[int]:
        pairs = enumerate(zip(self.unseen, self._distinct, strict=True))
        return [place for place, (unseen, frames) in pairs if 2 * len(unseen) > len(frames)]

    @property
    def has_many(self) -> bool:
        """Tells whether there are enough recordings to hold out whole ones."""
        return len(self.unseen) >= MANY and bool(self._new_recordings())

    def share(self, of_all: float) -> float:
        """Returns the share of the unseen frames that stands for this share of all."""
        ratio = sum(map(len, self._distinct)) / sum(map(len, self.unseen))
        return min(of_all * ratio, MOST_OF_UNSEEN)

    def with_repeats(self, chosen: Sequence[Integers]) -> Flags:
        marks = np.zeros(len(self._firsts), bool)
        for frames in chosen:
            marks[frames] = True
        return marks[self._firsts] & self._scored

    def part(self, marks: Flags, before: int = ALL, after: int = ALL, every: bool = False) -> Data:
        """Returns the recordings that have marked frames, or `every` one, with only their labels.

        Each keeps so many frames before its first marked one and after its last.
        """
        inputs, labels = [], []
        for recording, kept in enumerate(self._apart(marks)):
            if len(marked := np.flatnonzero(kept)) or every:
                first, last = marked[[0, -1]].tolist() if len(marked) else (0, -1)
                frames = slice(max(first - before, 0), last + 1 + after)
                inputs.append(self._data.inputs[recording][frames])
                labels.append(_blanked(self._data.labels[recording][frames], kept[frames]))
        return dataclasses.replace(self._data, inputs=inputs, labels=labels)

    def of_recordings(self, order: Sequence[int]) -> tuple[Data, Data]:
        """Holds out about a tenth of the recordings: the first in this order that are unseen."""
        new = set(self._new_recordings())
        count = len(random_split(len(self.unseen), 0)[1])
        count = min(count, max(int(MOST_OF_UNSEEN * len(new)), 1))
        held = self.with_repeats([self.unseen[i] for i in order if i in new][:count])
        return self.part(self._scored & ~held), self.part(held)

    def in_time_order(self, past: int = 0) -> tuple[Data, Data]:
        """Holds out the last recordings, or the last fifth of each with `past` frames before it."""
        if self.has_many:
            return self.of_recordings(range(len(self.unseen))[::-1])
        share = self.share(0.2)
        ends = [frames[-math.ceil(round(share * len(frames), 6)) :] for frames in self.unseen]
        held = self.with_repeats(ends)
        return self.part(self._scored & ~held, after=0, every=True), self.part(held, past, 0)


def _blanked(labels: Floats | Tags, kept: Flags) -> Floats | Tags:
    if isinstance(labels, np.ndarray):
        return np.where(kept[:, None], labels, np.nan)
    return [tag if keep else None for tag, keep in zip(labels, kept.tolist(), strict=True)]


def repeated_frames(train: Recorded, valid: Recorded) -> Flags:
    """Marks the labelled frames of `valid` that repeat labelled frames of `train`."""
    both = train.joined(valid)
    firsts, labelled = first_occurrences(both.inputs, label_numbers(both)), labelled_frames(both)
    learnt, scored = np.split(firsts[labelled], [labelled[: train.size].sum()])
    return np.isin(scored, learnt)
