"""What a forecasting model knows of its series, and how that follows from the training part."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rondel.data.readers.series import Series, SeriesSet
from rondel.data.time.calendar import Calendar
from rondel.errors import RondelError
from rondel.options import Options, Settled
from rondel.store.config import ModelConfig
from rondel.store.scaling import moments
from rondel.store.schema import Number, Scale, Size, Step, check_sizes
from rondel.tasks.forecast import heuristics
from rondel.tasks.shared.defaults import with_defaults

_MOST_SEGMENTS = 32


class ForecastOptions(Settled):
    target: list[str]
    horizon: int
    lookback: int
    season: int
    embedding: int


class Tail(NamedTuple):
    """The end of a series, as JSON can hold it."""

    start: Step
    rows: list[list[Number | None]]

    @classmethod
    def of(cls, series: Series, steps: int) -> "Tail":
        rows = series.values[-steps:].tolist()
        known = [[None if math.isnan(value) else value for value in row] for row in rows]
        return cls(series.end - len(rows), known)

    def series(self) -> Series:
        return Series(self.start, np.array(self.rows, float))


@dataclass
class ForecastFacts:
    calendar: Calendar
    segment: Size  # the rows that the network reads in one step
    period: Size  # of the anchor: the season, or 1
    scales: list[Scale]  # this and the next two have an entry for each target
    naive_errors: list[Number]
    floored: list[bool]  # a quantity that stops at exactly zero is not forecast below it
    tails: dict[str, Tail]  # by series, so that later data can go on from them

    def check(self, options: ForecastOptions) -> None:
        targets, columns = len(options.target), len(options.target) + len(options.features or [])
        sizes = len(self.scales), len(self.naive_errors), len(self.floored)
        check_sizes("targets and scales", targets, *sizes)
        for tail in self.tails.values():
            check_sizes("columns and tails", columns, *map(len, tail.rows or [[]]))
        if max(self.period, self.segment / 2) > options.lookback:
            raise ValueError("its period or its segment is longer than its lookback")


def design(data: SeriesSet, options: Options) -> ModelConfig[ForecastFacts]:
    """All but the tails, which reach into the validation part."""
    horizon = checked_horizon(data, options, 1)
    options = _with_helpful_columns(data, options, horizon)
    series = [values[:, : len(data.targets)] for _, values in data.series.values()]
    season = options.season or heuristics.find_season(series, data.calendar.seasons)
    lookback = options.lookback or _lookback(horizon, season, max(map(len, series)))
    seasonal = season <= lookback and heuristics.is_seasonal(series, season)
    joined = np.concatenate(series)
    facts = ForecastFacts(
        calendar=data.calendar,
        segment=_segment(lookback, season),
        period=season if seasonal else 1,
        scales=moments(joined)[1].tolist(),
        naive_errors=heuristics.lag_errors(series, season).tolist(),
        floored=(np.fmin.reduce(joined) == 0).tolist(),
        tails={},
    )
    if joined.size < 5000:
        sizes = {"hidden": 64, "embedding": 32, "batch_size": 32, "lr": 0.004}
    else:
        sizes = {"hidden": 192, "embedding": 96, "batch_size": 128, "lr": 0.001}
    options = options.but(season=season, lookback=lookback)
    settled = with_defaults(options, cell="gru", dropout=0.4, weight_decay=1.0, **sizes)
    return ModelConfig("forecast", settled, facts)


def checked_horizon(data: SeriesSet, options: Options, parts: int) -> int:
    """Checks that the data has room for `parts` horizons."""
    if not options.horizon:
        raise RondelError("--horizon is missing: say how many steps to forecast")
    needed = parts * options.horizon + 3
    if data.longest < needed:
        raise RondelError(
            f"{data.reading.name} is too short for --horizon {options.horizon}: a series needs "
            f"{needed} rows, and the longest has {data.longest}"
        )
    return options.horizon


def _with_helpful_columns(data: SeriesSet, options: Options, horizon: int) -> Options:
    whole, targets = [values for _, values in data.series.values()], len(data.targets)
    if not options.features and (helpful := heuristics.helpful_columns(whole, targets, horizon)):
        options = options.but(features=[data.others[i - targets] for i in helpful])
    if data.others:
        used = ", ".join(options.features or ["none help"])
        data.reading.notes.append(f"other columns used as inputs: {used}")
    return options


def _lookback(horizon: int, season: int, longest: int) -> int:
    """Whole seasons, and at most a third of the longest series."""
    wanted = min(max(12 * horizon, 14 * season, 48), max(720, 2 * horizon, 2 * season))
    steps = min(wanted, max(longest // 3, season, 2))
    return steps // season * season or steps


def _segment(lookback: int, season: int) -> int:
    """Whole seasons, unless those would leave too few steps."""
    rows = math.ceil(lookback / _MOST_SEGMENTS)
    if 2 * season <= lookback and season <= 4 * max(rows, 12):
        return season * math.ceil(rows / season)
    return rows
