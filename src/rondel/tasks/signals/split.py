"""The part of some recordings that is held out for validation."""

import functools

import numpy as np

from rondel.arrays import Flags, Floats, Integers
from rondel.data.readers.signals import Signals
from rondel.errors import RondelError
from rondel.store.scaling import Scaling
from rondel.tasks.splitting.frame_hashes import labelled_frames
from rondel.tasks.splitting.frame_split import FEWEST_FRAMES, MANY, FrameSplitter
from rondel.tasks.splitting.holdout import Holdout, random_split

_STRETCHES = 4  # in all, and at least one in each recording
_SHARE = 0.15
_LONGEST = 20_000  # labels in a stretch, and frames that are read before it
_GOLDEN = 0.618  # whose multiples spread evenly
_MOST_TRIED = 2000  # recordings, among which a base model's are looked for


def split_signals(
    data: Signals, holdout: Holdout, learnt: Flags | None = None
) -> tuple[Signals, Signals]:
    """Holds out whole recordings of many, and of a few the labels of some stretches.

    The stretches lie all over the recordings, as an end may be the only place where a battery is
    empty or a motor hot. Their inputs stay in training, so that no state is broken off.
    """
    splitter = FrameSplitter(data, labelled_frames(data), holdout, learnt)
    if splitter.has_many or max(map(len, splitter.unseen), default=0) < FEWEST_FRAMES:
        if len(splitter.unseen) < 2:
            raise RondelError(
                f"{data.reading.name} has too few labels to hold any out; add some, or give --valid"
            )
        order = np.random.default_rng(holdout.seed).permutation(len(splitter.unseen))
        return splitter.of_recordings(order.tolist())
    stretches: list[Integers] = []
    share = splitter.share(_SHARE)
    # A network that has learnt a repeat by heart bridges a short gap in it.
    most = 1 if splitter.has_repeats else _STRETCHES // len(splitter.unseen)
    for frames in splitter.unseen:
        parts = max(min(most, len(frames) // FEWEST_FRAMES), 1)
        for part in np.array_split(frames, parts):
            if len(stretch := _stretch(part, share, len(stretches))):
                stretches.append(stretch)
    held = splitter.with_repeats(stretches)
    # Repeats lie all over a recording, which is then read once for all stretches.
    apart = splitter.has_repeats or len(stretches) > _STRETCHES
    pieces = [held] if apart else [splitter.with_repeats([stretch]) for stretch in stretches]
    valid = functools.reduce(Signals.joined, (splitter.part(p, _LONGEST, 0) for p in pieces))
    return splitter.part(labelled_frames(data) & ~held, every=True), valid


def split_by_means(data: Signals, holdout: Holdout, scaling: Scaling) -> tuple[Signals, Signals]:
    """Splits for a base model that has no record of the frames that it learnt.

    They are found where the data begins with them, as their inputs have the model's means.
    Otherwise new frames are likeliest at the end.
    """
    deviations = np.nan_to_num((np.concatenate(data.inputs) - scaling.means) / scaling.scales)
    deviations = np.delete(deviations, scaling.optional, 1)
    if deviations.any():
        if len(ends := np.flatnonzero(_is_zero(deviations.cumsum(0)))):
            old = np.arange(data.size) <= ends[-1]
            # The same data again is split as it was.
            return split_signals(data, holdout, None if old.all() else old)
        if (learnt := _old_recordings(data, deviations, holdout.seed)) is not None:
            return split_signals(data, holdout, learnt)
    if labelled_frames(data).sum() < FEWEST_FRAMES * len(data):
        return split_signals(data, holdout)
    return FrameSplitter(data, labelled_frames(data), holdout).in_time_order(_LONGEST)


def _old_recordings(data: Signals, deviations: Floats, seed: int) -> Flags | None:
    """Splits ever more of the first recordings at random, until the means fit."""
    lengths = np.array(list(map(len, data.inputs)))
    sums = np.add.reduceat(deviations, lengths.cumsum() - lengths)
    labelled = np.flatnonzero([not np.isnan(labels).all() for labels in data.labels])
    for count in range(MANY, min(len(labelled), _MOST_TRIED) + 1):
        train = labelled[random_split(count, seed)[0]]
        if _is_zero(sums[train].sum(0)):
            return np.repeat(np.isin(np.arange(len(data)), train), lengths)
    return None


def _is_zero(sums: Floats) -> Flags:
    return np.asarray((np.abs(sums) < 1e-6).all(-1))


def _stretch(frames: Integers, share: float, number: int) -> Integers:
    """Each one lies at another share of its part."""
    size = min(int(share * len(frames)), _LONGEST)
    start = round((len(frames) - size) * ((number + 1) * _GOLDEN % 1))
    return frames[start : start + size]
