"""Hashes of short runs of frames, by which a fine-tuned model knows its base model's data."""

import math
from typing import Any

import numpy as np

from rondel.arrays import Flags, Floats, Hashes, Integers
from rondel.data.readers.examples import Examples
from rondel.store.bloom import BloomFilter
from rondel.tasks.splitting.holdout import array_bytes

Recorded = Examples[Floats, Any]  # recordings, with numbers or a tag for each frame

_RUN = 16  # frames
_SAMPLED = np.uint64(2**64 // 8)  # the hashes below this are kept
_CHANCE = 1e-3  # that unseen frames pass for learnt ones


def label_numbers(data: Recorded) -> Floats:
    """Returns [frames, labels] of the joined recordings, with NaN where a label is missing."""
    if isinstance(data.labels[0], np.ndarray):
        return data.label_values()
    numbers = {None: np.nan} | {tag: number for number, tag in enumerate(data.class_counts())}
    return np.array([[numbers[tag]] for tags in data.labels for tag in tags], float)


def labelled_frames(data: Recorded) -> Flags:
    return np.asarray(~np.isnan(label_numbers(data)).all(1))


def sampled_hashes(data: Recorded) -> tuple[Integers, Hashes]:
    """Returns some labelled frames, and a hash of the run of inputs that each ends.

    The hash chooses the frames, so they stay the same when a recording grows or moves. Each
    recording's first labelled frame is among them. Models store filters of these hashes.
    """
    lengths = np.array(list(map(len, data.inputs)))
    starts = np.repeat(lengths.cumsum() - lengths, lengths)
    words = np.frombuffer(array_bytes(np.concatenate(data.inputs)), "<u4")
    hashes, ages = np.zeros(len(starts), np.uint64), np.arange(len(starts)) - starts
    for column in words.reshape(len(starts), -1).T:
        hashes = _mixed(hashes, column)
    for lag in 2 ** np.arange(_RUN.bit_length() - 1):
        hashes = _mixed(hashes, np.roll(hashes, lag) * (ages >= lag))
    labelled = np.flatnonzero(labelled_frames(data))
    frames = labelled[(hashes[labelled] < _SAMPLED) | (np.diff(starts[labelled], prepend=-1) > 0)]
    return frames, hashes[frames]


def _mixed(hashes: Hashes, words: np.ndarray) -> Hashes:
    mixed = (hashes * np.uint64(0x9E3779B97F4A7C15) + words + 1) * np.uint64(0xBF58476D1CE4E5B9)
    scrambled = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
    return scrambled ^ (mixed >> np.uint64(32))


def learnt_frames(data: Recorded, base: BloomFilter) -> Flags:
    """Marks the frames of the joined recordings whose labels the base model may have learnt.

    A hash that the filter lacks is unseen for certain. So are the frames from there to the next
    such hash, or to the recording's end, if no more hashes match on the way than chance explains.
    """
    if not base.examples:
        return np.zeros(data.size, bool)
    frames, hashes = sampled_hashes(data)
    missed = frames[~base.matches(hashes)]
    bounds = np.cumsum([0, *map(len, data.inputs)])
    edges = np.union1d(bounds, missed)
    by_chance = math.log(_CHANCE) / math.log(min(base.false_positive_rate, 0.9))
    beside_miss = np.isin(edges[:-1], missed) | np.isin(edges[1:], np.setdiff1d(missed, bounds))
    unseen = beside_miss & (np.diff(frames.searchsorted(edges)) <= by_chance)
    return np.repeat(~unseen, np.diff(edges))
