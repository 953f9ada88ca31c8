"""Figures with matplotlib, in which Korean is legible on any machine."""

import contextlib
import importlib.metadata
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import dates, font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rondel.arrays import Floats, Integers
from rondel.data.output.panels import ErrorPanel, Panel, SeriesPanel, Stretch, TracePanel
from rondel.errors import RondelError, RondelWarning
from rondel.store.writing import write_whole

PICTURES = (".png", ".svg")
_TRUTH, _FORECAST, _OUTSIDE = "#334155", "#2563eb", "#dc2626"
_MEASURED = "#f59e0b"
_CLOSE_UP, _MOST_POINTS = 300, 4000  # frames, and points of a line


def korean_font() -> str:
    """The path of Nanum Gothic."""
    package = importlib.metadata.distribution("koreanize-matplotlib")
    return str(package.locate_file("koreanize_matplotlib/fonts/NanumGothic.ttf"))


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Texts are never read as mathematics, and fall back on the Korean font."""
    if not any(font.name == "NanumGothic" for font in font_manager.fontManager.ttflist):
        font_manager.fontManager.addfont(korean_font())
    with matplotlib.rc_context(
        {
            "font.family": ["DejaVu Sans", "NanumGothic"],
            "text.parse_math": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "svg.hashsalt": "rondel",
        }
    ):
        yield


def draw_panels(panels: Sequence[Panel], path: Path) -> None:
    """A forecast, a backtest, or the predictions for some recordings."""
    if path.suffix.lower() not in PICTURES:
        raise RondelError(f"--plot: expected a .png or .svg file, got {path.name!r}")
    drawn = [panel for panel in panels if not isinstance(panel, ErrorPanel)]
    if not drawn:
        raise RondelError("--plot: there is no forecast to draw")
    with styled():
        figure = Figure(figsize=(10, 1.2 + 2.2 * len(panels)), layout="constrained")
        if drawn[0].among > len(drawn):
            shown = f"the first {len(drawn)} of {drawn[0].among:,} series"
            warnings.warn(f"the plot shows {shown}", RondelWarning, stacklevel=2)
            figure.suptitle(shown.capitalize(), x=0.99, ha="right", size="medium", color=_TRUTH)
        grid = figure.add_gridspec(len(panels), 2, width_ratios=[2, 1])
        for row, panel in enumerate(panels):
            dense = isinstance(panel, TracePanel) and len(panel.times) > 5 * _CLOSE_UP
            axes = figure.add_subplot(grid[row, 0] if dense else grid[row, :])
            axes.set_title(panel.title, loc="left")
            if isinstance(panel, ErrorPanel):
                _draw_errors(axes, panel)
            elif isinstance(panel, SeriesPanel):
                _draw_series(axes, panel)
            else:
                _draw_trace(axes, panel)
                if dense:
                    _draw_close_up(figure.add_subplot(grid[row, 1]), panel)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        legend = dict(zip(labels, handles, strict=True))
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5)
        figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_whole(path, content.getvalue())


def _draw_series(axes: Axes, panel: SeriesPanel) -> None:
    label = "actual" if panel.backtest else "history"
    axes.plot(panel.times, panel.values, ".-", color=_TRUTH, ms=2, lw=1, label=label, zorder=3)
    forecasts = panel.forecasts
    if len(forecasts) > 1 and len(forecasts[0].times) == 1:  # dots make a line only together
        forecasts = [_as_one(forecasts)]
    for times, middle, bounds, _ in forecasts:
        axes.plot(times, middle, ".-", color=_FORECAST, ms=3, lw=1.2, label="forecast")
        for rank, level in enumerate(sorted(bounds)):
            axes.fill_between(
                times,
                *bounds[level],
                color=_FORECAST,
                alpha=0.22 / (1 + rank),
                linewidth=6 * (len(times) == 1),
                label=f"{level:g}% interval",
            )
    if panel.backtest:
        _mark_outside(axes, panel)
    if panel.times.dtype.kind == "M":
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))


def _as_one(forecasts: Sequence[Stretch]) -> Stretch:
    times, middles, bounds, actuals = zip(*forecasts, strict=True)
    joined = {level: np.concatenate([own[level] for own in bounds], 1) for level in bounds[0]}
    return Stretch(
        np.concatenate(times),
        np.concatenate(middles),
        {level: (lower, upper) for level, (lower, upper) in joined.items()},
        np.concatenate(actuals),
    )


def _mark_outside(axes: Axes, panel: SeriesPanel) -> None:
    """The values outside the widest interval."""
    times, _, bounds, actual = _as_one(panel.forecasts)
    lower, upper = bounds[level := max(bounds)]
    outside = (actual < lower) | (actual > upper)
    label = f"outside the {level:g}% interval"
    axes.plot(times[outside], actual[outside], "o", color=_OUTSIDE, ms=4, label=label, zorder=4)


def _draw_trace(axes: Axes, panel: TracePanel) -> None:
    present = np.flatnonzero(~np.isnan(panel.actual))
    if len(present):
        shown = present[_extremes(panel.actual[present])]
        style = "-" if len(present) > 0.9 * len(panel.actual) else "."
        axes.plot(
            panel.times[shown], panel.actual[shown], style, color=_MEASURED, lw=2.2, label="actual"
        )
    shown = _extremes(panel.predicted)
    style = "-" if len(shown) > 1 else "."
    axes.plot(
        panel.times[shown],
        panel.predicted[shown],
        style,
        color=_FORECAST,
        lw=0.9,
        label="prediction",
    )
    axes.set_xlabel(panel.axis)
    if panel.times.dtype.kind == "M":
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))


def _draw_close_up(axes: Axes, panel: TracePanel) -> None:
    part = slice(start := len(panel.times) // 2, start + _CLOSE_UP)
    times, actual, predicted = panel.times[part], panel.actual[part], panel.predicted[part]
    _draw_trace(axes, panel._replace(times=times, actual=actual, predicted=predicted))
    if times.dtype.kind != "M":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3))
    axes.set_title(f"{_CLOSE_UP} frames from the middle", loc="left", size="medium", color=_TRUTH)


def _extremes(values: Floats) -> Integers:
    """The places of the least and the largest value of each short stretch, which draw as all."""
    size = -(-2 * len(values) // _MOST_POINTS)
    stretches = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    starts = size * np.arange(len(stretches))
    return np.union1d(starts + stretches.argmin(1), starts + stretches.argmax(1))


def _draw_errors(axes: Axes, panel: ErrorPanel) -> None:
    axes.plot(np.arange(len(panel.errors)) + 1, panel.errors, ".-", color=_FORECAST)
    axes.set_xlabel("steps ahead")
    axes.set_ylim(0, 1.1 * np.fmax.reduce(panel.errors, initial=0) or 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
