"""Forecasting: the next `horizon` values of each target, with an 80% interval."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rondel.data.folder import Card
from rondel.data.future import dated
from rondel.data.numbers import rounded
from rondel.data.output import Predictions
from rondel.data.scaling import moments
from rondel.data.series import Series, SeriesSet
from rondel.errors import RondelError, RondelWarning
from rondel.options import Options
from rondel.tasks import forecast_rules as rules
from rondel.tasks.forecast_network import Cut, Network, Windows
from rondel.tasks.task import Task, with_defaults
from rondel.training.job import Epoch, Job

_SHORT = 1000  # steps, below which a series cannot spare its validation part
_VALIDATION_WINDOWS = 3000
_MOST_SEGMENTS = 32

Floats = NDArray[np.float64]


class Forecast(Task):
    network: Network

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.season = int(self.options.season)
        self.floors = np.where(card.facts["floored"], 0, -np.inf)

    @classmethod
    def split(cls, data: SeriesSet, options: Options) -> tuple[SeriesSet, SeriesSet]:
        """The end of each series is held out. One too short for that only trains."""
        horizon = _horizon(data, options, 2)
        train, held = {}, {}
        for name, (start, values) in data.series.items():
            cut = len(values) - max(horizon, len(values) // 6) * (len(values) >= 2 * horizon + 3)
            train[name] = Series(start, values[:cut])
            if cut < len(values):
                held[name] = Series(start + cut, values[cut:])
        return data.with_series(train), data.with_series(held)

    @classmethod
    def design(cls, data: SeriesSet, options: Options) -> Card:
        horizon, targets = _horizon(data, options, 1), len(data.targets)
        whole = [own.values for own in data.series.values()]
        series, longest = [own[:, :targets] for own in whole], max(map(len, whole))
        season = options.season or rules.find_season(series, data.calendar.seasons)
        if not options.features and (helpful := rules.helpful_columns(whole, targets, horizon)):
            options = options.but(features=[data.others[i - targets] for i in helpful])
        if data.others:
            data.reading.notes.append(
                f"other columns used as inputs: {', '.join(options.features or ['none help'])}"
            )
        wanted = min(max(12 * horizon, 14 * season, 48), max(720, 2 * horizon, 2 * season))
        lookback = min(wanted, max(longest // 3, season, 2))
        lookback = options.lookback or (lookback // season * season or lookback)
        segment = math.ceil(lookback / _MOST_SEGMENTS)
        segment = (
            season * math.ceil(segment / season)
            if 2 * season <= lookback and season <= 4 * max(segment, 12)
            else segment
        )
        small = sum(own.size for own in series) < 5000
        sizes = (
            {"hidden": 64, "embedding": 32, "batch_size": 32, "lr": 0.004}
            if small
            else {"hidden": 192, "embedding": 96, "batch_size": 128}
        )
        defaults = {"cell": "gru", "dropout": 0.4, "lr": 0.001, "weight_decay": 1.0, **sizes}
        facts = {
            "calendar": dataclasses.asdict(data.calendar),
            "segment": segment,
            "period": season if season <= lookback and rules.is_seasonal(series, season) else 1,
            "scales": moments(np.concatenate(series))[1].tolist(),
            "naive_errors": rules.lag_errors(series, season).tolist(),
            # A quantity that stops at exactly zero is not forecast below it.
            "floored": (np.fmin.reduce(np.concatenate(series)) == 0).tolist(),
        }
        return Card(
            "forecast",
            with_defaults(options.but(season=season, lookback=lookback), **defaults),
            facts,
        )

    def build(self) -> Network:
        return Network(self.card)

    def job(self, train: SeriesSet, valid: SeriesSet) -> Job:
        train, valid = self._inputs(train), self._inputs(valid)
        held_out = self.scored(valid, train.series, full=False)
        later = {
            name: self._with_context(own, train.series.get(name))[0]
            for name, own in valid.series.items()
            if name not in train.series or own.start >= train.series[name].end
        }
        self._all = train.with_series(train.series | later)
        tails = self.card.facts["tails"] = {}
        for name, own in self._all.series.items():
            rows = own.values[-self.options.lookback :].tolist()
            tails[name] = [own.end - len(rows), [[v if v == v else None for v in r] for r in rows]]
        self._held_out = held_out
        return self._job(self.encode(train), lambda: self.validate(held_out))

    def finish(self, refit: Any) -> list[str]:
        figures = self._figures(self._held_out, self._spread(self._held_out))
        lines = [_verdict(figures, "the validation part")]
        if max(len(own.values) for own in self._all.series.values()) < _SHORT:
            refit(self._job(self.encode(self._all), dict))
            lines.append("As the series is short, the model was then refitted on all its rows.")
        return lines

    def encode(self, data: SeriesSet) -> Windows:
        series = [own.values for own in data.series.values()]
        first = max(self.card.facts["period"], self.options.lookback // 3)
        windows = Windows(
            series,
            [
                range(max(min(first, len(own) - self.options.horizon - 1), 1), len(own))
                for own in series
            ],
            self.options,
        )
        if not len(windows):
            raise RondelError(f"{data.reading.name} has too few known values to train on")
        return windows

    def epoch(self, examples: Windows, random: np.random.Generator) -> Epoch:
        found = np.array_split(
            random.permutation(len(examples)), math.ceil(len(examples) / self.options.batch_size)
        )
        return Epoch.of(lambda chosen: examples.cut(chosen).batch(), found)

    def default_epochs(self, examples: Windows) -> float:
        return max(8, min(150, 2000 * self.options.batch_size // len(examples)))

    def validate(self, examples: Windows) -> dict[str, float]:
        """Also sets the interval, which is then stored with the weights that it belongs to."""
        found = [
            (cut.column, abs(cut.future - middle), scale, cut.unit)
            for cut, middle, scale in self._forecasts(examples, self._spread(examples))
        ]
        column, errors, scale, unit = map(np.concatenate, zip(*found, strict=True))
        for target, widths in enumerate(self.network.widths):
            widths.copy_(torch.from_numpy(_interval((errors / scale)[column == target])))
        return {"loss": float(np.nanmean(errors / unit))}

    def evaluate(self, data: SeriesSet) -> dict[str, Any]:
        windows = self.scored(data, self.tails(), full=True)
        figures = self._figures(windows, np.arange(len(windows)))
        if figures["mae"] > figures["baseline"]["mae"]:
            warnings.warn(_verdict(figures, data.reading.name), RondelWarning, stacklevel=3)
        return figures

    def predict(self, data: SeriesSet) -> Predictions:
        tails, horizon = self.tails(), self.options.horizon
        series = {
            name: self._with_context(own, tails.get(name))[0] for name, own in data.series.items()
        }
        windows = Windows(
            [own.values for own in series.values()],
            [range(len(own.values), len(own.values) + 1) for own in series.values()],
            self.options,
            True,
        )
        shape = (len(series), len(data.targets), horizon)
        middle, half = np.full(shape, np.nan), np.full(shape, np.nan)
        found = [own[1:] for own in self._forecasts(windows, np.arange(len(windows)))]
        if len(windows) < shape[0] * shape[1]:
            message = (
                f"series with no value in their last {self.options.lookback} steps get no forecast"
            )
            warnings.warn(message, RondelWarning, stacklevel=3)
        if found:
            places = windows.series_of(slice(None)), windows.columns
            middle[places], scale = map(np.concatenate, zip(*found, strict=True))
            half[places] = scale * self.network.widths.cpu().numpy()[windows.columns]
        lower = np.maximum(middle - half, self.floors[:, None])
        bands = rounded(np.stack([middle, lower, middle + half]), np.fmax(half[..., :1], 1e-290))
        return dated(data.with_series(series), bands, bool(self.options.group), self.season)

    def _inputs(self, data: SeriesSet) -> SeriesSet:
        """Without the columns that the model does not read."""
        first = len(data.targets)
        features = self.options.features or []
        kept = [
            *range(first),
            *(
                first + (data.others.index(n) if n in data.others else i)
                for i, n in enumerate(features)
            ),
        ]
        return data.with_series(
            {name: Series(own.start, own.values[:, kept]) for name, own in data.series.items()}
        )

    def tails(self) -> dict[str, Series]:
        return {
            name: Series(int(start), np.array(rows, float))
            for name, (start, rows) in self.card.facts["tails"].items()
        }

    def _with_context(self, series: Series, before: Series | None) -> tuple[Series, int]:
        """The series, after `before` if it continues that; and the steps that were put in front."""
        if before is None or not 0 <= series.start - before.end <= self.options.lookback // 4:
            return series, 0
        gap = np.full((series.start - before.end, series.values.shape[1]), np.nan)
        return Series(
            before.start, np.concatenate([before.values, gap, series.values])
        ), series.start - before.start

    def scored(self, data: SeriesSet, context: dict[str, Series], full: bool) -> Windows:
        """The origins in `data`: only those with a `full` horizon, or all."""
        horizon, series, origins = self.options.horizon, [], []
        for name, own in data.series.items():
            (_, values), first = self._with_context(own, context.get(name))
            first = first or max(min(self.options.lookback, len(values) - horizon), 1)
            series.append(values)
            origins.append(range(first, len(values) - (horizon - 1) * full))
        if not len(windows := Windows(series, origins, self.options)):
            raise RondelError(
                f"{data.reading.name} has nothing to score: that needs {horizon} known rows that "
                "follow the model's last ones, or a row of context and then as many"
            )
        return windows

    def _spread(self, windows: Windows) -> NDArray[np.int64]:
        return np.random.default_rng(0).permutation(len(windows))[:_VALIDATION_WINDOWS]

    def _forecasts(
        self, windows: Windows, chosen: NDArray[np.int64]
    ) -> Iterator[tuple[Cut, Floats, Floats]]:
        """Batches of windows, with their forecasts and scales in the data's units."""
        scales = np.array(self.card.facts["scales"])
        for start in range(0, len(chosen), 512):
            cut = windows.cut(chosen[start : start + 512])
            # By the window's own range, so that nothing after its origin reaches even the rounding.
            spread = cut.centre()[..., 0] - np.fmin.reduce(cut.past[..., 0], 1, keepdims=True)
            unit = np.where(spread > 0, spread, scales[cut.column, None])
            (batch,) = self.placed([cut._replace(unit=unit).batch()[:2]])
            middle, scale = (
                own.cpu().double().numpy() * unit for own in self.network.outputs(*batch)
            )
            middle = np.maximum(middle + cut.centre()[..., 0], self.floors[cut.column, None])
            yield cut, middle, np.where(spread > 0, scale, 0.1 * unit)

    def _figures(self, windows: Windows, chosen: NDArray[np.int64]) -> dict[str, Any]:
        scales, naive = (
            np.array(self.card.facts[name], float) for name in ("scales", "naive_errors")
        )
        sums, counts, covered = np.zeros((2, 2, len(scales))), np.zeros(len(scales)), 0
        for cut, middle, scale in self._forecasts(windows, chosen):
            errors = abs(
                cut.future
                - [
                    middle,
                    rules.seasonal_naive(cut.past[..., 0], self.season, self.options.horizon),
                ]
            )
            np.add.at(sums.T, cut.column, np.nansum([errors, errors**2], -1).T)
            np.add.at(counts, cut.column, (~np.isnan(cut.future)).sum(1))
            covered += int(
                (errors[0] <= scale * self.network.widths.cpu().numpy()[cut.column]).sum()
            )

        def scores(absolute: Floats, squared: Floats) -> dict[str, Any]:
            varied = (naive > 0) & (counts > 0)  # a constant column has no error to scale by
            mase = (
                (absolute[varied] / naive[varied]).sum() / counts[varied].sum()
                if varied.any()
                else None
            )
            means = {"mae": absolute, "mse": squared, "scaled_mse": squared / scales**2}
            return {n: float(own.sum() / counts.sum()) for n, own in means.items()} | {
                "mase": mase and float(mase)
            }

        baseline = {"method": "seasonal naive", "season": self.season, **scores(*sums[:, 1])}
        origins = len(np.unique(windows.places[chosen]))
        return scores(*sums[:, 0]) | {
            "coverage": float(covered / counts.sum()),
            "examples": origins,
            "baseline": baseline,
        }


def _horizon(data: SeriesSet, options: Options, parts: int) -> int:
    """Checks that the data has room for `parts` horizons."""
    if not options.horizon:
        raise RondelError("--horizon is missing: say how many steps to forecast")
    longest, needed = (
        max(len(own.values) for own in data.series.values()),
        parts * options.horizon + 3,
    )
    if longest < needed:
        raise RondelError(
            f"{data.reading.name} is too short for --horizon {options.horizon}: a series needs "
            f"{needed} rows, and the longest has {longest}"
        )
    return options.horizon


def _interval(errors: Floats) -> Floats:
    """For each step ahead, a bound on 80% of these errors [origins, horizon].

    A few origins say little about one step, so the bound's growth is fitted as a + b √step and its
    size is set over all steps together.
    """
    known = ~np.isnan(errors)
    if not known.any():
        return np.ones(errors.shape[1])
    roots = np.sqrt(np.arange(1, errors.shape[1] + 1))
    at, values = np.broadcast_to(roots, errors.shape)[known], errors[known]
    slope = max(np.mean((at - at.mean()) * values) / max(at.var(), 1e-9), 0)
    shape = np.maximum(values.mean() + slope * (roots - at.mean()), 0.2 * values.mean() + 1e-12)
    return shape * np.quantile((errors / shape)[known], min(0.8 * (1 + 1 / len(errors)), 0.95))


def _verdict(figures: dict[str, Any], where: str) -> str:
    ours, naive = figures["mae"], figures["baseline"]["mae"]
    outcome = "loses to" if ours > naive else "beats" if ours < naive else "ties with"
    return (
        f"On {where} the network {outcome} seasonal naive (season "
        f"{figures['baseline']['season']}): "
        f"MAE {ours:.4g} against {naive:.4g}."
        + " Repeating the last season forecasts better."
        * (ours > naive)
    )
