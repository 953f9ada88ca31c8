"""Forecasts as dated rows, and as the panels of a plot."""

import datetime

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rondel.data.output.tables import Panel, Predictions
from rondel.data.readers.series import SeriesSet


def dated(data: SeriesSet, bands: NDArray[np.float64], grouped: bool, season: int) -> Predictions:
    """`bands` is [prediction | lower | upper, series, targets, steps after the series' end]."""
    _, count, targets, horizon = bands.shape
    times = np.stack([data.local_times(s.end + np.arange(horizon)) for s in data.series.values()])
    group, step, target = np.indices((count, horizon, targets)).reshape(3, -1)
    frame = pd.DataFrame({"time": times[group, step]})
    if data.offset is not None:
        zone = datetime.timezone(datetime.timedelta(seconds=data.offset))
        frame["time"] = frame["time"].dt.tz_localize(zone)
    if grouped:
        frame["group"] = np.array(list(data.series), object)[group]
    frame["target"] = np.array(data.targets, object)[target]
    frame[["prediction", "lower", "upper"]] = bands[:, group, target, step].T

    shown = max(5 * horizon, 3 * min(season, 60), 40)
    panels = [
        Panel(
            f"{name}: {title}" if name else title,
            (
                data.local_times(np.arange(series.start, series.end)[-shown:]),
                series.values[-shown:, c],
            ),
            (times[i], *bands[:, i, c]),
        )
        for i, (name, series) in enumerate(data.series.items())
        for c, title in enumerate(data.targets)
    ]
    return Predictions(frame, panels=panels)
