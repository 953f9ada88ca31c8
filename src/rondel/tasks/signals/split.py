"""The part of some recordings that is held out for validation."""

import dataclasses

import numpy as np

from rondel.arrays import Floats, Integers
from rondel.data.readers.signals import Signals
from rondel.errors import RondelError
from rondel.tasks.shared.holdout import random_split
from rondel.tasks.shared.recordings import MANY

_STRETCHES = 4  # in all, and at least one in each recording
_SHARE = 0.15
_LONGEST = 20_000  # labels in a stretch, and frames that are read before it
_GOLDEN = 0.618  # whose multiples spread evenly


def split_signals(data: Signals, seed: int | None) -> tuple[Signals, Signals]:
    """Of many recordings some whole ones, and of a few the labels of some stretches.

    The stretches lie all over the recordings, as an end may be the only place where a battery is
    empty or a motor hot. Their inputs stay in training, so that no state is broken off.
    """
    labelled = [np.flatnonzero(~np.isnan(labels).all(1)) for labels in data.labels]
    useful = [i for i, steps in enumerate(labelled) if len(steps)]
    if len(useful) >= MANY or max(map(len, labelled)) < 1 / _SHARE:
        held = {useful[i] for i in random_split(len(useful), seed)[1]}
        if not held:
            raise RondelError(
                f"{data.reading.name} has too few labels to hold any out; add some, or give --valid"
            )
        return data.take([i for i in useful if i not in held]), data.take(sorted(held))
    kept = [labels.copy() for labels in data.labels]
    inputs: list[Floats] = []
    hidden: list[Floats] = []
    for i in useful:
        for part in np.array_split(labelled[i], _parts(len(labelled[i]), len(useful))):
            if len(steps := _stretch(part, len(inputs))):
                start, end = max(steps[0] - _LONGEST, 0), steps[-1] + 1
                inputs.append(data.inputs[i][start:end])
                hidden.append(np.full_like(kept[i][start:end], np.nan))
                hidden[-1][steps - start], kept[i][steps] = kept[i][steps], np.nan
    held_out = dataclasses.replace(data, inputs=inputs, labels=hidden)
    return dataclasses.replace(data, labels=kept), held_out


def _parts(labels: int, recordings: int) -> int:
    return max(min(_STRETCHES // recordings, labels // 7), 1)


def _stretch(steps: Integers, number: int) -> Integers:
    """Each one lies at another share of its part."""
    size = min(int(_SHARE * len(steps)), _LONGEST)
    start = round((len(steps) - size) * ((number + 1) * _GOLDEN % 1))
    return steps[start : start + size]
