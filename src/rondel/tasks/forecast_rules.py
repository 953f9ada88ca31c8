"""What the training data says before any network sees it: season, anchor and helpful columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rondel.data.scaling import moments

Values = NDArray[np.float64]  # [steps, columns]

_PROBE_STEPS, _PROBE_WINDOWS = 12, 4000


def lag_errors(series: Sequence[Values], lag: int) -> Values:
    """Each column's mean change over `lag` steps; 0 if unknown."""
    return moments(np.concatenate([abs(own[lag:] - own[:-lag]) for own in series]))[0]


def find_season(series: Sequence[Values], candidates: list[int]) -> int:
    """The calendar's cycle that predicts best. Without one, a clear peak of the autocorrelation."""
    longest, scales = max(map(len, series)), moments(np.concatenate(series))[1]
    if candidates:
        fitting = [season for season in candidates if 2 * season <= longest] or [1]
        return min(fitting, key=lambda season: (lag_errors(series, season) / scales).sum())
    own = max(series, key=len)[-20_000:, 0]
    steps, known = np.arange(len(own)), ~np.isnan(own)
    if known.sum() < 12:
        return 1
    rest = (
        np.nan_to_num(own - np.polyval(np.polyfit(steps[known], own[known], 1), steps)) / scales[0]
    )
    similarity = np.fft.irfft(abs(np.fft.rfft(rest, 2 * len(own))) ** 2)[: min(len(own) // 3, 400)]
    rises = (similarity - np.minimum.accumulate(similarity)) / max(similarity[0], 1e-9)
    return int(rises.argmax()) if rises.max() > 0.5 else 1


def is_seasonal(series: Sequence[Values], season: int) -> bool:
    """Whether a season ago is a better guide than half a season ago."""
    scales = moments(np.concatenate(series))[1]
    changes = [np.diff(own, axis=0) if len(own) < 20 * season else own for own in series]
    whole, half = (
        (lag_errors(changes, lag) / scales).sum() for lag in (season, max(season // 2, 1))
    )
    return season > 1 and whole < 0.95 * half


def helpful_columns(series: Sequence[Values], targets: int, horizon: int) -> list[int]:
    """Those after the targets that cut the error of a linear model by 5%, on later windows than
    it was fitted to."""
    past, ahead = _PROBE_STEPS, min(horizon, _PROBE_STEPS)
    scales = moments(np.concatenate(series))[1]
    cut = [
        sliding_window_view(own / scales, past + ahead, 0)
        for own in series
        if len(own) >= past + ahead
    ]
    if sum(map(len, cut)) < 60 or len(scales) == targets:
        return []
    stride = max(sum(map(len, cut)) // _PROBE_WINDOWS, 1)
    parts = [
        np.concatenate([own[::stride][part(len(own[::stride]))] for own in cut])
        for part in (lambda n: slice(n * 2 // 3), lambda n: slice(n * 2 // 3, None))
    ]

    def error(columns: list[int]) -> Any:
        pairs = []
        for own in parts:
            centres = np.nan_to_num(own[:, :, :past]).mean(-1, keepdims=True)
            x, y = np.split(np.nan_to_num(own - centres), [past], -1)
            pairs.append((x[:, columns].reshape(len(x), -1), y[:, :targets].reshape(len(x), -1)))
        (x, y), (later_x, later_y) = pairs
        weights = np.linalg.solve(
            x.T @ x + (1e-3 * np.square(x).mean() * len(x) + 1e-9) * np.eye(x.shape[1]), x.T @ y
        )
        return np.square(later_x @ weights - later_y).mean()

    own = list(range(targets))
    alone = error(own) if all(map(len, parts)) else 0
    return [
        column
        for column in range(targets, len(scales))
        if alone and error([*own, column]) < 0.95 * alone
    ]


def seasonal_naive(past: Values, season: int, horizon: int) -> Values:
    """[N, steps] to [N, horizon]: the latest known value at the same point of the season, or
    failing that the latest known value."""

    def latest(values: Values) -> Values:
        places = np.where(
            np.isnan(values), 0, np.arange(values.shape[1]).reshape(-1, *[1] * (values.ndim - 2))
        )
        return np.take_along_axis(values, places.max(1, keepdims=True), 1)[:, 0]

    padded = np.pad(past, [(0, 0), (-past.shape[1] % season, 0)], constant_values=np.nan)
    last = latest(padded.reshape(len(past), -1, season))
    return np.where(np.isnan(last), latest(past)[:, None], last)[:, np.arange(horizon) % season]
