"""The default network, window and budget, from the data's size and from how slowly it moves."""

import numpy as np

from rondel.arrays import Floats
from rondel.data.readers.signals import Signals
from rondel.options import Options
from rondel.tasks.shared.defaults import with_defaults
from rondel.tasks.shared.recordings import FrameOptions

_WINDOWS = (128, 256, 512, 1024, 2048)
_FEWEST_WINDOWS = 128  # in the data, for a longer one than the shortest
_SMALL, _LARGE = 20_000, 50_000  # labelled frames
# In multiply-adds of one gate: about a minute's work, and what a frame and a step cost besides.
_WORK, _FRAME_COST, _STEP_COST = 1.2e11, 1000, 2.5e6
_FEWEST_STEPS, _MOST_STEPS, _MOST_EPOCHS = 2000, 10_000, 1500


def settle_options(data: Signals, options: Options) -> FrameOptions:
    """Resolves the options, with no dropout and no noise: they would cap the precision on a clean
    system."""
    labelled = int((~np.isnan(data.label_values())).any(1).sum())
    window = options.bptt or _window(data)
    defaults = {
        "cell": "gru",
        "hidden": 32 if labelled < _LARGE else 64 if window < 512 else 48,
        "bptt": window,
        "batch_size": 16 if window < 512 else 8,
        "lr": 0.01,
        "weight_decay": round(0.2 * min(_SMALL / labelled, 1) ** 2, 3),
    }
    return FrameOptions.of(with_defaults(options, **defaults)).within(data.size)


def default_epochs(options: FrameOptions, frames: int, inputs: int) -> int:
    batch = options.batch_size * options.bptt
    cost = batch * (options.hidden * (options.hidden + inputs) + _FRAME_COST) + _STEP_COST
    affordable = _WORK / cost / (1 + bool(options.bidirectional))
    steps = max(min(affordable, frames / 5, _MOST_STEPS), _FEWEST_STEPS)
    return int(np.clip(steps // -(-frames // batch), 1, _MOST_EPOCHS))


def _window(data: Signals) -> int:
    """Returns a window about as long as the slowest label takes to move by its standard deviation.
    With a much shorter one the gradient misses what drives the label, and training never
    settles."""
    longest = max(map(len, data.labels))
    if data.size < 16 * _WINDOWS[0]:
        return _WINDOWS[0] // 2
    filled = [_interpolated(labels) for labels in data.labels]
    variances = np.nanvar(np.concatenate(filled), 0)
    for window in _WINDOWS[:-1]:
        if window >= longest or data.size < 2 * window * _FEWEST_WINDOWS:
            return window
        moves = np.concatenate([values[window:] - values[:-window] for values in filled])
        if (np.nansum(moves**2, 0) >= variances * (~np.isnan(moves)).sum(0)).all():
            return window
    return _WINDOWS[-1]


def _interpolated(labels: Floats) -> Floats:
    """Straight lines stand in for missing labels, where a recording has any."""
    filled, steps = labels.copy(), np.arange(len(labels))
    for column in filled.T:
        if (present := ~np.isnan(column)).any():
            column[:] = np.interp(steps, steps[present], column[present])
    return filled
