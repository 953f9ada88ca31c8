"""Finds the frames that repeat earlier ones, as when a test rig plays one excitation many times.

The search is by seed and extend. The signs of a band of one input make short fingerprints, and two
places with the same fingerprint are a seed. It grows to a run for as long as the two correlate, so
noise and gain do not matter. A run is a repeat if it has too many degrees of freedom to be a sine,
a trend or a daily cycle.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rondel.arrays import Floats, Integers
from rondel.store.scaling import LIMIT, moments
from rondel.tasks.splitting.holdout import array_bytes

_CHANNELS = 8  # that are searched; more inputs are summed into so many
_LEAST_POWER = 0.01  # of a band, as a share of its channel's
_BITS, _BLOCK = 24, 32  # samples in a fingerprint, and in a block that is correlated
_CORRELATION = 0.8  # of each block of a run
_QUIET = 0.05  # the power of a pause, as a share of the seed's
_FREEDOM = 40  # the least degrees of freedom of a repeat
_SEED_COST, _LEAST_BUDGET = 2000, 200_000  # in frames


def first_occurrences(inputs: Sequence[Floats], labels: Floats) -> Integers:
    """Returns for each frame of the joined recordings the first frame that it repeats, or itself.

    `labels` are [frames, any]. They only help to find smooth data that was pasted several times.
    """
    bounds = np.cumsum([0, *map(len, inputs)])
    earlier, firsts = np.arange(bounds[-1]), dict[bytes, int]()
    for start, frames in zip(bounds.tolist(), inputs, strict=False):
        earlier[start:][: len(frames)] += firsts.setdefault(array_bytes(frames), start) - start
    for signal in _signals(_standardised(np.concatenate(inputs)), _standardised(labels)):
        _link_repeats(signal, bounds, earlier)
    while ((further := earlier[earlier]) != earlier).any():
        earlier = further
    return earlier


def _standardised(values: Floats) -> Floats:
    """Returns the columns that vary, with 0 for a missing value."""
    values = values[:, np.fmax.reduce(values) > np.fmin.reduce(values)]
    means, scales = moments(values)
    return np.nan_to_num((values - means) / scales).clip(-LIMIT, LIMIT)


def _signals(inputs: Floats, labels: Floats) -> Iterator[Floats]:
    """Yields each channel's bands, from fine ones on, and then the ups and downs of whole rows."""
    for first in range(min(inputs.shape[1], _CHANNELS)):
        channel = inputs[:, first::_CHANNELS].sum(1)
        width = 1
        while width * _FREEDOM * 2 <= len(channel):
            band = _moving_mean(channel, width) - _moving_mean(channel, 8 * width)
            if band.var() > _LEAST_POWER * channel.var():
                yield band
            width *= 4
    yield np.sign(np.diff(inputs.sum(1) + labels.sum(1), prepend=0))


def _moving_mean(signal: Floats, width: int) -> Floats:
    sums = np.pad(signal, (width // 2 + 1, (width - 1) // 2), "edge").cumsum()
    return (sums[width:] - sums[:-width]) / width


def _link_repeats(signal: Floats, bounds: Integers, earlier: Integers) -> None:
    """Points the frames of each repeat at their earlier ones. Seeds that fail have a budget."""
    rises = np.flatnonzero((signal[:-1] <= 0) & (signal[1:] > 0)) + 1
    if len(rises) < _FREEDOM:
        return
    stride = max(round(float(np.median(np.diff(rises))) / 3), 1)
    block, budget = _BLOCK * stride, max(2 * len(signal), _LEAST_BUDGET)
    for seed, lag in _seeds(signal, rises, stride):
        if earlier[seed] != seed:
            continue
        low, high = _overlap(bounds, seed, lag)
        now, then, at = signal[low:high], signal[low - lag : high - lag], seed - low
        quiet = [_QUIET * np.mean(side[at : at + block] ** 2) for side in (now, then)]
        back, ahead = (now[:at][::-1], then[:at][::-1]), (now[at:], then[at:])
        before, after = _matching(*back, block, quiet), _matching(*ahead, block, quiet)
        period = slice(at - min(before, lag), at + min(after, max(lag - before, 0)))
        if _degrees_of_freedom(now[period]) < _FREEDOM:
            if (budget := budget - before - after - _SEED_COST) < 0:
                return
            continue
        start = seed - _exact_end(*back, before, block)
        end = seed + _exact_end(*ahead, after, block)
        lag += _best_shift(now[period], then[period], stride)
        low, high = _overlap(bounds, seed, lag)
        run = np.arange(max(start, low), min(end, high))
        run = run[earlier[run] == run]  # a finer band has placed the others better
        earlier[run] = run - lag


def _seeds(signal: Floats, rises: Integers, stride: int) -> Iterator[tuple[int, int]]:
    """Yields frames with the lag back to the same fingerprint, the commonest lags first."""
    fingerprints = np.zeros(len(rises), np.int64)
    for bit in range(_BITS):
        fingerprints = 2 * fingerprints + (signal.take(rises + bit * stride, mode="clip") > 0)
    order = fingerprints.argsort(kind="stable")
    pairs = np.flatnonzero(np.diff(fingerprints[order]) == 0)
    then, now = rises[order[pairs]], rises[order[pairs + 1]]
    # Most chance matches differ in the samples just before the fingerprint.
    agreeing = np.zeros(len(pairs))
    for back in range(stride, (_BITS + 1) * stride, stride):
        agreeing += (
            signal.take(now - back, mode="clip") * signal.take(then - back, mode="clip") >= 0
        )
    likely = (agreeing >= 0.75 * _BITS) & (now - then >= _FREEDOM * stride)
    now, lags = now[likely], (now - then)[likely]
    order = np.lexsort([now, lags, -np.bincount(lags)[lags]])
    return zip(now[order].tolist(), lags[order].tolist(), strict=True)


def _overlap(bounds: Integers, seed: int, lag: int) -> tuple[int, int]:
    """Returns the frames around the seed that lie in one recording, and do so when lagged."""
    now, then = bounds.searchsorted([seed, max(seed - lag, 0)], "right")
    return max(bounds[now - 1], bounds[then - 1] + lag), min(bounds[now], bounds[then] + lag)


def _matching(now: Floats, then: Floats, block: int, quiet: Sequence[float]) -> int:
    """Counts the frames before the first block in which the two neither correlate nor pause."""
    done = 0
    while done < len(now):
        a, b = (side[done : 2 * done + 4 * block] for side in (now, then))
        starts = np.arange(0, len(a), block)
        aa, bb, ab = (np.add.reduceat(terms, starts) for terms in (a * a, b * b, a * b))
        paused = (aa <= quiet[0] * block) & (bb <= quiet[1] * block)
        if not (alike := paused | (ab > _CORRELATION * np.sqrt(aa * bb))).all():
            return done + int(starts[alike.argmin()])
        done += len(a)
    return done


def _exact_end(now: Floats, then: Floats, matching: int, block: int) -> int:
    """Returns the frame, within a block of `matching`, at which the two stop being alike."""
    if len(now) - matching <= block:  # the filters blur a recording's end
        return len(now)
    start = max(matching - block, 0)
    a, b = (side[start : matching + block] for side in (now, then))
    a, b = (side / (np.linalg.norm(side[:block]) or 1) for side in (a, b))
    return start + int(np.cumsum(np.r_[0, 4 * a * b - a * a - b * b]).argmax())


def _degrees_of_freedom(signal: Floats) -> float:
    """Counts the frequencies that share the power, and fewer where a few frames hold most of it."""
    if len(signal) < _FREEDOM or not (power := (signal - signal.mean()) ** 2).any():
        return 0
    spectrum = np.abs(np.fft.rfft(signal)[1:]) ** 2
    kurtosis = np.mean(power**2) / np.mean(power) ** 2
    return float(2 * spectrum.sum() ** 2 / (spectrum**2).sum() * min(3 / kurtosis, 1))


def _best_shift(now: Floats, then: Floats, most: int) -> int:
    """Returns what to add to a lag, which noise at the seed may have moved by a few frames."""
    correlations = np.fft.irfft(np.fft.rfft(now) * np.fft.rfft(then).conj(), len(now))
    shifts = np.arange(-most, most + 1)
    return int(shifts[correlations[shifts].argmax()])
