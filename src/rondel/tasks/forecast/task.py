"""Forecasting: the next `horizon` values of each target, with an 80% interval."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.arrays import Floats, Integers
from rondel.data.output.forecasts import dated
from rondel.data.output.tables import Predictions
from rondel.data.readers.series import Series, SeriesSet
from rondel.data.reading import Known
from rondel.data.tables.numbers import rounded
from rondel.errors import RondelError, RondelWarning
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.tasks.base import Figures, Task
from rondel.tasks.forecast.design import (
    ForecastFacts,
    ForecastOptions,
    Tail,
    checked_horizon,
    design,
)
from rondel.tasks.forecast.heuristics import seasonal_naive
from rondel.tasks.forecast.network import Network
from rondel.tasks.forecast.scoring import Backtest, Errors, interval_widths
from rondel.tasks.forecast.windows import WindowBatch, Windows
from rondel.tasks.shared.graph import ROWS, STEPS, Graph
from rondel.tasks.shared.specimen import Row, Specimen, rows_that_fit, share_of
from rondel.training.job import Epoch, Job, Validation

_SHORT = 1000  # steps, below which a series cannot spare its validation part
_VALIDATION_WINDOWS = 3000


class Forecasts(NamedTuple):
    """For a batch, in the data's units."""

    windows: WindowBatch
    middle: Floats  # [N, horizon]
    scale: Floats  # [N, 1]: the unit of the network's interval widths

    @property
    def errors(self) -> Floats:
        return abs(self.windows.future - self.middle)


class Forecast(Task[SeriesSet, Windows, ForecastFacts]):
    facts_type, options_type = ForecastFacts, ForecastOptions
    plots = True
    options: ForecastOptions
    network: Network

    def __init__(self, config: ModelConfig[ForecastFacts]) -> None:
        super().__init__(config)
        self.floors = np.where(self.facts.floored, 0, -np.inf)
        self.network = Network(self.options, self.facts)

    def check(self) -> None:
        self.facts.check(self.options)

    def known(self) -> Known:
        return Known(calendar=self.facts.calendar)

    @classmethod
    def split(cls, data: SeriesSet, options: Options) -> tuple[SeriesSet, SeriesSet]:
        """The end of each series is held out. One too short for that only trains."""
        horizon = checked_horizon(data, options, 2)
        train, held = {}, {}
        for name, (start, values) in data.series.items():
            cut = len(values)
            if len(values) >= 2 * horizon + 3:
                cut -= max(horizon, len(values) // 6)
                held[name] = Series(start + cut, values[cut:])
            train[name] = Series(start, values[:cut])
        return data.with_series(train), data.with_series(held)

    @classmethod
    def design(cls, data: SeriesSet, options: Options) -> ModelConfig[ForecastFacts]:
        return design(data, options)

    def completed_config(self, train: SeriesSet, valid: SeriesSet) -> ModelConfig[ForecastFacts]:
        whole = self._joined(train, valid).series
        tails = {name: Tail.of(series, self.options.lookback) for name, series in whole.items()}
        return self.config.with_facts(dataclasses.replace(self.facts, tails=tails))

    def job(self, train: SeriesSet, valid: SeriesSet) -> Job:
        held_out = self._validation_windows(train, valid)
        return self._job(self.encode(self._inputs(train)), lambda: self.validate(held_out))

    def finish(self, train: SeriesSet, valid: SeriesSet, refit: Callable[[Job], None]) -> list[str]:
        held_out, whole = self._validation_windows(train, valid), self._joined(train, valid)
        lines = [self._backtest(held_out, _sample(held_out)).verdict("the validation part")]
        if whole.longest < _SHORT:
            refit(self._job(self.encode(whole), lambda: Validation({})))
            lines.append("As the series is short, the model was then refitted on all its rows.")
        return lines

    def encode(self, data: SeriesSet) -> Windows:
        series = [values for _, values in data.series.values()]
        context = max(self.facts.period, self.options.lookback // 3)  # before the first origin
        origins = [
            range(max(min(context, len(values) - self.options.horizon - 1), 1), len(values))
            for values in series
        ]
        if not len(windows := Windows(series, origins, self.options)):
            raise RondelError(f"{data.reading.name} has too few known values to train on")
        return windows

    def epoch(self, examples: Windows, random: np.random.Generator) -> Epoch:
        count = math.ceil(len(examples) / self.options.batch_size)
        batches = np.array_split(random.permutation(len(examples)), count)
        return Epoch.of(lambda chosen: examples.take(chosen).tensors(), batches)

    def default_epochs(self, examples: Windows) -> float:
        return max(8, min(150, 2000 * self.options.batch_size // len(examples)))

    def validate(self, examples: Windows) -> Validation:
        batches = [
            (found.windows.column, found.errors / found.scale, found.errors / found.windows.unit)
            for found in self._forecasts(examples, _sample(examples))
        ]
        column, by_scale, by_unit = map(np.concatenate, zip(*batches, strict=True))
        widths = [interval_widths(by_scale[column == i]) for i in range(len(self.options.target))]
        calibration = {"widths": torch.from_numpy(np.stack(widths)).float()}
        return Validation({"loss": float(np.nanmean(by_unit))}, calibration)

    def evaluate(self, data: SeriesSet) -> Figures:
        windows = self._scored(data, self._tails(), full=True)
        found = self._backtest(windows, np.arange(len(windows)))
        if found.network.mae > found.naive.mae:
            warnings.warn(found.verdict(data.reading.name), RondelWarning, stacklevel=3)
        return found.network._asdict() | {
            "coverage": found.coverage,
            "examples": found.origins,
            "baseline": {
                "method": "seasonal naive",
                "season": found.season,
                **found.naive._asdict(),
            },
        }

    def predict(self, data: SeriesSet) -> Predictions:
        tails = self._tails()
        whole = {
            name: self._continued(tails.get(name), later) for name, later in data.series.items()
        }
        series = [values for _, values in whole.values()]
        ends = [range(len(values), len(values) + 1) for values in series]
        windows = Windows(series, ends, self.options, ahead=True)
        if len(windows) < len(series) * len(data.targets):
            steps = self.options.lookback
            message = f"series with no value in their last {steps} steps get no forecast"
            warnings.warn(message, RondelWarning, stacklevel=3)

        shape = len(series), len(data.targets), self.options.horizon
        middle, half = np.full(shape, np.nan), np.full(shape, np.nan)
        every = np.arange(len(windows))
        if batches := list(self._forecasts(windows, every)):
            places = windows.series_of(every), windows.columns
            middle[places] = np.concatenate([found.middle for found in batches])
            half[places] = np.concatenate(list(map(self._half_widths, batches)))
        lower = np.maximum(middle - half, self.floors[:, None])
        bands = rounded(np.stack([middle, lower, middle + half]), np.fmax(half[..., :1], 1e-290))
        return dated(data.with_series(whole), bands, bool(self.options.group), self.options.season)

    def specimen(self, data: SeriesSet, steps: int) -> Specimen:
        windows, segment = self._scored(data, self._tails(), full=False), self.facts.segment
        lengths = np.full(len(windows), math.ceil(self.options.lookback / segment))
        pasts, columns, _ = batch = windows.take(rows_that_fit(lengths, steps)).tensors()
        titles = [self.options.target[column] for column in columns]
        rows = [Row(title, series=past.numpy()) for title, past in zip(titles, pasts, strict=True)]
        step = f"{segment}-row segment" if segment > 1 else "step"
        return Specimen(batch, rows, share_of(len(rows), len(windows), "window"), step=step)

    def graph(self) -> Graph:
        network, options, floors = self.network, self.options, self.floors.tolist()

        def compute(past: Tensor, target: Tensor) -> list[Tensor]:
            past = F.pad(past, (0, 0, options.lookback, 0), value=torch.nan)[:, -options.lookback :]
            # Centred first, as in `_forecasts`, so that a high level costs no digits.
            highest = past.where(~past.isnan(), -torch.inf).amax(1, keepdim=True)
            past = past - highest
            varies = past[..., 0].where(~past[..., 0].isnan(), 0).amin(1, keepdim=True) < 0
            middle, scale = network.outputs(past, target)
            middle = middle + highest[..., 0].where(highest[..., 0] > -torch.inf, 0)
            scale = scale.where(varies, 0.1 * torch.tensor(self.facts.scales)[target, None])
            # No narrower than a step between two float32 numbers at that level.
            half = (network.widths[target] * scale).maximum(middle.abs() * 2.0**-23)
            floor = torch.tensor(floors)[target, None]
            middle = middle.maximum(floor)
            return [middle, (middle - half).maximum(floor), middle + half]

        inputs = {
            "past": (torch.zeros(ROWS, STEPS, 1 + len(options.features or [])), "batch time _"),
            "target": (torch.zeros(ROWS, dtype=torch.int64), "batch"),
        }
        about = {"features": options.features, "targets": options.target}
        return Graph(compute, inputs, ["prediction", "lower", "upper"], about)

    def _inputs(self, data: SeriesSet) -> SeriesSet:
        """Without the columns that the model does not read."""
        targets = len(data.targets)
        kept = list(range(targets))
        for i, name in enumerate(self.options.features or []):
            kept.append(targets + (data.others.index(name) if name in data.others else i))
        return data.with_series(
            {name: Series(start, values[:, kept]) for name, (start, values) in data.series.items()}
        )

    def _tails(self) -> dict[str, Series]:
        return {name: tail.series() for name, tail in self.facts.tails.items()}

    def _continued(self, before: Series | None, later: Series) -> Series:
        """The two as one, if the later one goes on from the other; else that one alone."""
        if before is None or not 0 <= later.start - before.end <= self.options.lookback // 4:
            return later
        gap = np.full((later.start - before.end, later.values.shape[1]), np.nan)
        return Series(before.start, np.concatenate([before.values, gap, later.values]))

    def _joined(self, train: SeriesSet, valid: SeriesSet) -> SeriesSet:
        """Each series up to its latest row in either part."""
        series = dict(self._inputs(train).series)
        for name, later in self._inputs(valid).series.items():
            if name not in series or later.start >= series[name].end:
                series[name] = self._continued(series.get(name), later)
        return train.with_series(series)

    def _validation_windows(self, train: SeriesSet, valid: SeriesSet) -> Windows:
        return self._scored(self._inputs(valid), self._inputs(train).series, full=False)

    def _scored(self, data: SeriesSet, context: Mapping[str, Series], full: bool) -> Windows:
        """The origins in `data`: only those with a `full` horizon, or all."""
        horizon, series, origins = self.options.horizon, [], []
        for name, later in data.series.items():
            start, values = self._continued(context.get(name), later)
            first = later.start - start or max(min(self.options.lookback, len(values) - horizon), 1)
            series.append(values)
            origins.append(range(first, len(values) - (horizon - 1 if full else 0)))
        if not len(windows := Windows(series, origins, self.options)):
            raise RondelError(
                f"{data.reading.name} has nothing to score: that needs {horizon} known rows that "
                "follow the model's last ones, or a row of context and then as many"
            )
        return windows

    def _forecasts(self, windows: Windows, chosen: Integers) -> Iterator[Forecasts]:
        scales = np.array(self.facts.scales)
        for start in range(0, len(chosen), 512):
            batch = windows.take(chosen[start : start + 512])
            # By the window's range, so that nothing after its origin reaches even the rounding.
            highest = batch.centre()[..., 0]
            spread = highest - np.fmin.reduce(batch.past[..., 0], 1, keepdims=True)
            unit = np.where(spread > 0, spread, scales[batch.column, None])
            past, column, _ = self.placed(batch._replace(unit=unit).tensors())
            outputs = self.network.outputs(past, column)
            middle, scale = (output.cpu().double().numpy() * unit for output in outputs)
            if not np.isfinite(middle).all():  # else they would pass for missing truths
                raise RondelError(
                    "the model's forecasts are not numbers: its weights are damaged, or training "
                    "diverged and needs a lower --lr"
                )
            middle = np.maximum(middle + highest, self.floors[batch.column, None])
            yield Forecasts(batch, middle, np.where(spread > 0, scale, 0.1 * unit))

    def _half_widths(self, found: Forecasts) -> Floats:
        return found.scale * self.network.widths.cpu().numpy()[found.windows.column]

    def _backtest(self, windows: Windows, chosen: Integers) -> Backtest:
        season, targets = self.options.season, len(self.options.target)
        ours, naive, covered = Errors(targets), Errors(targets), 0
        for found in self._forecasts(windows, chosen):
            past, future, column, _ = found.windows
            ours.add(found.errors, column)
            naive.add(abs(future - seasonal_naive(past[..., 0], season, future.shape[1])), column)
            covered += int((found.errors <= self._half_widths(found)).sum())
        origins = len(np.unique(windows.places[chosen]))
        return Backtest(
            ours.scores(self.facts), naive.scores(self.facts), season, covered / ours.count, origins
        )


def _sample(windows: Windows) -> Integers:
    """The same ones in every validation."""
    return np.random.default_rng(0).permutation(len(windows))[:_VALIDATION_WINDOWS]
