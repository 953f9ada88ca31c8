"""Forecasting: the next `horizon` values of each target, with intervals."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rondel.arrays import Integers
from rondel.data.output.forecasts import Bands, backtest_rows, forecast_rows
from rondel.data.output.tables import Predictions
from rondel.data.readers.series import Series, SeriesSet, read_future
from rondel.data.reading import Known
from rondel.data.tables.source import Source
from rondel.errors import RondelError, RondelWarning
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.store.scaling import moments
from rondel.tasks.base import Metrics, Task
from rondel.tasks.forecast import blending, pieces, totals, validation
from rondel.tasks.forecast.design import (
    MOST_LEARNT,
    ForecastMetadata,
    ForecastOptions,
    design,
    only_inputs,
)
from rondel.tasks.forecast.forecasts import (
    Forecasts,
    as_bands,
    every_series,
    forecasts,
    joined,
    windows_at_once,
)
from rondel.tasks.forecast.heuristics import lag_errors
from rondel.tasks.forecast.networks.anchored import AnchoredNetwork
from rondel.tasks.forecast.networks.counts import CountNetwork
from rondel.tasks.forecast.networks.ensemble import EnsembleNetwork, Forecaster
from rondel.tasks.forecast.records import SeriesStatistics, Tail
from rondel.tasks.forecast.scoring import Backtest
from rondel.tasks.forecast.totals import Forecasted
from rondel.tasks.forecast.windows import Piece, Windows
from rondel.tasks.splitting.holdout import Holdout, SplitRule
from rondel.training.job import Epoch, Job, Validation

FINE_TUNING_BUDGET = 0.1  # as a share of a new model's
_VALIDATION_WINDOWS, _VERDICT_WINDOWS, _REFIT_WINDOWS = 3000, 12_000, 300
_DEFAULT_STEPS, _MOST_EPOCHS = 1200, 100
# That a base model's calibration counts for, beside a fine-tuned model's validation part.
_BASE_HORIZONS = 50
_REFIT_BATCHES = 10  # that count as an epoch of the refit
_MOST_BACKTEST_ROWS = 50_000_000


def _split(data: SeriesSet, options: Options, holdout: Holdout) -> tuple[SeriesSet, SeriesSet]:
    return pieces.held_out_ends(
        data if holdout.procedure.blank_ends else without_blank_ends(data), options, {}
    )


class Forecast(Task[SeriesSet, ForecastMetadata]):
    metadata_type, options_type = ForecastMetadata, ForecastOptions
    splitting = SplitRule(_split, repeats=pieces.repeated_rows)
    plots = True
    options: ForecastOptions
    network: Forecaster
    # The base model's tails of the series that a fine-tuned model's data goes on from. They are
    # in the resume state alone.
    base_tails: dict[str, Tail]

    def __init__(self, config: ModelConfig[ForecastMetadata]) -> None:
        super().__init__(config)
        self.metadata.check(self.options)
        self.base_tails = self.metadata.base_tails or {}
        kind = CountNetwork if self.metadata.sales else EnsembleNetwork
        self.network = (AnchoredNetwork if self.metadata.anchored else kind)(
            self.options, self.metadata
        )

    def known(self) -> Known:
        metadata, levels = self.metadata, self.metadata.categories(self.options)
        ends = {name: start + len(rows) for name, (start, rows) in metadata.tails.items()}
        return Known(calendar=metadata.calendar, categories=levels, series=[*ends], ends=ends)

    # Training

    @classmethod
    def design(cls, data: SeriesSet, options: Options) -> ModelConfig[ForecastMetadata]:
        return design(data, options)

    def initialise(self, train: SeriesSet, valid: SeriesSet) -> None:
        self.record_series(train, valid)
        if isinstance(self.network, EnsembleNetwork):
            windows = self.encode(train.sample(MOST_LEARNT))
            chosen = windows.sample(4 * windows_at_once(self.options))
            self.network.start_from_the_best(*windows.take(chosen).tensors(windows.unit(chosen)))

    def record_series(self, train: SeriesSet, valid: SeriesSet) -> None:
        """Stores each series' tail and statistics, which reach into the validation part."""
        by_name: dict[str, list[Series]] = {}
        for name, series in self.stretches(train, valid):
            by_name.setdefault(name, []).append(series)
        steps = self.options.lookback
        self.metadata.tails = {name: Tail.of(parts[-1], steps) for name, parts in by_name.items()}
        self.metadata.statistics = {n: self._statistics_of(parts) for n, parts in by_name.items()}

    def job(self, train: SeriesSet, valid: SeriesSet) -> Job:
        train, valid = _sampled(train, valid)
        held_out, windows = self._held_out(train, valid), self.encode(train)

        def epoch(random: np.random.Generator) -> Epoch:
            return self._batches(windows, windows.drawn(len(windows), 1, random))

        evidence, epochs = validation.evidence_of(held_out, len(windows)), self._epochs(windows)
        most = (
            epochs
            if self.metadata.blends and evidence.errors < blending.ENOUGH_ERRORS
            else math.inf
        )
        return Job(self.network, epoch, lambda: self.validate(held_out, evidence), epochs, most)

    def encode(self, data: SeriesSet) -> Windows:
        return self._to_train_on(data, list(only_inputs(data, self.options).series.items()))

    def _epochs(self, examples: Windows) -> float:
        """A fine-tuned model that lacks its base model's rows passes once over the new ones: more
        often, and they would outweigh all the others."""
        tails, steps = self.base_tails, self.options.lookback
        lacks_rows = any(
            name in tails and len(tails[name].rows) == steps and series.start >= tails[name].start
            for name, series, _ in examples.stretches
        )
        most = 1 / FINE_TUNING_BUDGET if lacks_rows else _MOST_EPOCHS
        return min(most, _DEFAULT_STEPS * self.options.batch_size / len(examples))

    def validate(self, examples: Windows, evidence: blending.Evidence) -> Validation:
        batches = list(self._forecasts(examples, examples.sample(_VALIDATION_WINDOWS)))
        inherits = self.config.base_model and self.metadata.blends
        shares = self.network.get_buffer("shares").cpu().double().numpy() if inherits else None
        loss, fitted = validation.fitted(
            examples, batches, self.options, self.metadata, evidence, shares
        )
        buffers = {name: torch.from_numpy(array).float() for name, array in fitted.items()}
        if self.config.base_model:
            sizes = {name: tensor for name, tensor in buffers.items() if name != "shares"}
            buffers |= self._with_inherited(sizes, len(examples) / len(self.options.target))
        return Validation({"loss": loss}, buffers)

    def _with_inherited(self, fitted: dict[str, Tensor], origins: float) -> dict[str, Tensor]:
        """A few new rows say less of the errors than the base model's calibration does."""
        old = {name: self.network.get_buffer(name).cpu() for name in fitted}
        if "stretch" in fitted:  # which was fitted to spreads that had the base model's
            fitted = fitted | {"stretch": fitted["stretch"] * old["stretch"]}
        share = origins / (origins + _BASE_HORIZONS * self.options.horizon)
        return {name: old[name].lerp(tensor, share) for name, tensor in fitted.items()}

    def finish(self, train: SeriesSet, valid: SeriesSet, refit: Callable[[Job], None]) -> list[str]:
        count, (train, valid) = len(train.series), _sampled(train, valid)
        held_out = self._held_out(train, valid)
        backtest = self._backtest(held_out)
        for batch in self._forecasts(held_out, held_out.sample(_VERDICT_WINDOWS)):
            is_mean = self.options.point != "median" or not self.metadata.sales
            backtest.add(batch._replace(middle=batch.methods[0]) if is_mean else batch)
        lines = [backtest.verdict("the validation part")]
        if self.metadata.blends:
            lines.append(blending.described(self.network.get_buffer("shares").tolist()))
            counts = ", as the targets are counts with many zeros" * bool(self.metadata.sales)
            reason = counts * (self.options.point == "mean" and "point" not in self.config.asked)
            lines.append(f"It forecasts the {self.options.point}{reason}; --point changes that.")
        windows = self._to_train_on(train, self.stretches(train, valid))
        epoch = functools.partial(self._last_epoch, windows, valid)
        refit(Job(self.network, epoch, self._keeping_widths(held_out), epochs=1))
        if len(train.series) < count:
            lines.append(f"It has learnt from {len(train.series):,} of the {count:,} series.")
        rows = f"all {'their ' * (len(train.series) < count)}{windows.rows:,} rows"
        return [*lines, f"The model was then refitted on {rows}, the validation part's too."]

    def _keeping_widths(self, held_out: Windows) -> Callable[[], Validation]:
        """A refit sees the rows that the intervals were calibrated on, so they keep their size."""

        def spread() -> float:
            batches = list(self._forecasts(held_out, held_out.sample(_REFIT_WINDOWS)))
            spreads = (x.above if self.metadata.sales else x.below + x.above for x in batches)
            sizes = np.concatenate([spread.ravel() for spread in spreads])
            return float(np.exp(np.log(sizes[sizes > 0]).sum() / max((sizes > 0).sum(), 1)))

        widths, before = self.network.widths.cpu().clone(), spread()
        return lambda: Validation({}, {"widths": widths * (before / spread())})

    def _last_epoch(self, windows: Windows, valid: SeriesSet, random: np.random.Generator) -> Epoch:
        """The rows that are new to the network come more often."""
        starts = np.array(
            [valid.series[n].start if n in valid.series else 2**62 for n in windows.names]
        )
        new = windows.origins + self.options.horizon // 2 > starts[windows.pieces]
        count = min(len(windows), _REFIT_BATCHES * self.options.batch_size)
        return self._batches(windows, windows.drawn(count, 1.0 + new, random))

    def _batches(self, windows: Windows, chosen: Integers) -> Epoch:
        batches = np.array_split(chosen, -(-len(chosen) // self.options.batch_size))
        return Epoch.of(lambda rows: windows.take(rows).tensors(windows.unit(rows)), batches)

    def stretches(self, train: SeriesSet, valid: SeriesSet) -> list[tuple[str, Series]]:
        parts = only_inputs(train, self.options), only_inputs(valid, self.options)
        return pieces.stretches(*parts, self.options.lookback)

    def _to_train_on(self, data: SeriesSet, named: list[tuple[str, Series]]) -> Windows:
        options = self.options
        context = max(self.metadata.period + 2, options.horizon // 2, options.lookback // 6)
        windows = self._windows(data, pieces.to_train_on(named, context, options.horizon))
        if not len(windows):
            raise RondelError(f"{data.reading.name} has too few known values to train on")
        return windows

    def _held_out(self, train: SeriesSet, valid: SeriesSet) -> Windows:
        context = only_inputs(train, self.options).series
        return self.windows_to_score(only_inputs(valid, self.options), context, full=False)

    # A trained model

    def evaluate(self, data: SeriesSet) -> Metrics:
        return self._evaluated(data, None)[0]

    def backtest(self, data: SeriesSet, worst: bool = False) -> tuple[Metrics, Predictions]:
        """Its panels show the series of --series, or else the first or the `worst` ones."""
        kept: list[Bands] = []
        (metrics, whole), options = self._evaluated(data, kept), self.options
        return metrics, backtest_rows(whole, joined(kept), options.season, options.series, worst)

    def with_future(self, data: SeriesSet, future: Source) -> SeriesSet:
        if not self.options.known:
            raise RondelError("--future gives known columns, and the model has none; see --known")
        known = self.known()._replace(calendar=data.calendar, series=[*data.series])
        ahead = read_future(future, self.options.but(of_model=True), known)
        data.reading.notes += [f"in {ahead.reading.name}, {note}" for note in ahead.reading.notes]
        return pieces.with_future(data, ahead, self.options)

    def predict(self, data: SeriesSet) -> Predictions:
        options = self.options
        ahead = self.pieces_to_forecast(data)
        if options.total_by:
            origin = max(piece.origins.start for piece in ahead)
            windows, batches = self._totals(data, ahead, range(origin, origin + 1), scored=False)
        else:
            windows, batches = self._forecast_all(data, ahead)
        if len(windows) < len(windows.stretches) * len(data.targets):
            message = f"series with no value in their last {options.lookback} steps get no forecast"
            warnings.warn(message, RondelWarning, stacklevel=3)
        bands = every_series(windows, batches, options)
        return forecast_rows(windows.series(), bands, options.season, options.series)

    def pieces_to_forecast(self, data: SeriesSet) -> list[Piece]:
        """Returns the end of each series, and checks that its known columns reach the horizon."""
        ahead = pieces.to_forecast(data, self.tails(), self.options)
        pieces.check_future(data, ahead, self.options.horizon, self.metadata.inputs)
        return ahead

    def _forecast_all(self, data: SeriesSet, parts: list[Piece]) -> Forecasted:
        windows = self._windows(data, parts, ahead=True)
        return windows, self._forecasts(windows, np.arange(len(windows)))

    def _totals(
        self, data: SeriesSet, parts: list[Piece], origins: range, scored: bool
    ) -> Forecasted:
        forecast = functools.partial(self._forecast_all, data)
        summed = totals.totals(data, parts, origins, forecast, self.options, self.metadata, scored)
        to_forecast = [
            Piece(
                name,
                pieces.reaching(series, origins[-1]),
                range(max(origins.start, series.start + 1), origins.stop),
            )
            for name, series in summed.data.series.items()
        ]
        windows = self._windows(summed.data, to_forecast, ahead=not scored)
        return windows, iter([totals.as_forecasts(summed, windows)])

    def tails(self) -> dict[str, Series]:
        return {name: tail.series() for name, tail in self.metadata.tails.items()}

    def _windows(self, data: SeriesSet, parts: list[Piece], ahead: bool = False) -> Windows:
        return Windows(data, parts, self.options, self.metadata, ahead)

    def windows_to_score(self, data: SeriesSet, context: pieces.Context, full: bool) -> Windows:
        windows = self._windows(data, pieces.to_score(data, context, self.options, full))
        if not len(windows):
            raise RondelError(
                f"{data.reading.name} has nothing to score: that needs {self.options.horizon} "
                "known rows that follow the model's last ones, or a row of context and then as many"
            )
        return windows

    def _evaluated(self, data: SeriesSet, kept: list[Bands] | None) -> tuple[Metrics, SeriesSet]:
        """Returns the metrics, and the data with the context that it goes on from."""
        windows = self.windows_to_score(data, self.tails(), full=True)
        batches = self._forecasts(windows, np.arange(len(windows)))
        in_sample = self._share_in_sample(windows)
        if self.options.total_by:
            origins = range(windows.origins.min(), windows.origins.max() + 1)
            windows, batches = self._totals(data, windows.stretches, origins, scored=True)
        backtest = self._backtest(windows)
        for batch in batches:
            backtest.add(batch)
            if kept is not None:
                kept.append(as_bands(windows, batch))
            if kept and len(kept) * kept[0].middle.size > _MOST_BACKTEST_ROWS:
                raise RondelError(
                    f"the backtest has over {_MOST_BACKTEST_ROWS:,} rows; give it less data"
                )
        verdict = backtest.verdict(data.reading.name)
        if in_sample:
            verdict += (
                f" {max(in_sample, 0.01):.0%} of these forecasts start before the end of its "
                "training data, so it may do worse on later rows."
            )
        if backtest.outcome() == "loses to":
            warnings.warn(verdict, RondelWarning, stacklevel=4)
        return backtest.metrics() | {"verdict": verdict}, windows.series()

    def _share_in_sample(self, windows: Windows) -> float:
        """Returns the share of origins that lie before the end of their series in training."""
        tails = {name: tail for name, tail in self.tails().items() if len(tail.values)}
        sizes = len(self.options.target), self.options.lookback
        ends = [
            tails[name].end
            if name in tails and pieces.is_same_series(tails[name], series, *sizes)
            else -math.inf
            for name, series, _ in windows.stretches
        ]
        return float((windows.origins < np.array(ends)[windows.pieces]).mean())

    def _backtest(self, windows: Windows) -> Backtest:
        """A total, or a series that is new to the model, has its errors scaled by its own rows."""
        metadata, targets = self.metadata, len(self.options.target)
        if windows.series().are_totals:
            values = [series.values[:, :targets] for _, series, _ in windows.stretches]
            metadata = dataclasses.replace(
                metadata,
                statistics={},
                scales=moments(np.concatenate(values))[1].tolist(),
                naive_errors=lag_errors(values, self.options.season).tolist(),
            )
        statistics = (
            metadata.statistics.get(name) or self._statistics_of([series])
            for name, series, _ in windows.stretches
        )
        naive_errors = np.array([series.naive_errors for series in statistics])
        return Backtest(windows, naive_errors, self.options, metadata)

    def _statistics_of(self, stretches: list[Series]) -> SeriesStatistics:
        values = [series.values[:, : len(self.options.target)] for series in stretches]
        floored = ~(np.fmin.reduce(np.concatenate(values), initial=0) < 0)
        return SeriesStatistics(
            lag_errors(values, self.options.season).tolist(), list(map(bool, floored))
        )

    def _forecasts(self, windows: Windows, chosen: Integers) -> Iterator[Forecasts]:
        return forecasts(self.network, windows, chosen, self.options, self.metadata)


def _sampled(train: SeriesSet, valid: SeriesSet) -> tuple[SeriesSet, SeriesSet]:
    """Both parts keep the same series, where they have the same."""
    if (few := train.sample(MOST_LEARNT)) is train:
        return train, valid
    shared = {name: valid.series[name] for name in few.series if name in valid.series}
    return few, valid.with_series(shared) if shared else valid.sample(MOST_LEARNT)


def without_blank_ends(data: SeriesSet) -> SeriesSet:
    """Returns the data without the blank rows at each series' end."""
    filled = {n: pieces.up_to_last_value(s, len(data.targets)) for n, s in data.series.items()}
    return data.with_series({name: series for name, series in filled.items() if len(series.values)})
