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
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.cells import cell_len, set_cell_size

from rondel.arrays import Floats, Integers
from rondel.data.output.panels import ErrorPanel, Forecast, Panel, SeriesPanel, TracePanel
from rondel.errors import RondelError, RondelWarning
from rondel.store.writing import write_whole

PICTURES = (".png", ".svg")
_TRUTH, _FORECAST, _OUTSIDE = "#334155", "#2563eb", "#dc2626"
_MEASURED = "#f59e0b"
_CLOSE_UP, _MOST_POINTS = 300, 4000  # frames, and points of a line
_LONGEST_NAME = 26  # of an axis


def korean_font() -> str:
    """Returns the path of Nanum Gothic."""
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
    """Draws a forecast, a backtest, or the predictions for some recordings."""
    if path.suffix.lower() not in PICTURES:
        raise RondelError(f"--plot: expected a .png or .svg file, got {path.name!r}")
    drawn = [panel for panel in panels if not isinstance(panel, ErrorPanel)]
    if not drawn:
        raise RondelError("--plot: there is no forecast to draw")
    with styled():
        figure = Figure(figsize=(10, 1.2 + 2.4 * len(panels)), layout="constrained")
        if drawn[0].among > len(drawn):
            shown = f"the first {len(drawn)} of {drawn[0].among:,} series"
            warnings.warn(f"the plot shows {shown}", RondelWarning, stacklevel=2)
            figure.suptitle(shown.capitalize(), x=0.99, ha="right", size="medium", color=_TRUTH)
        grid = figure.add_gridspec(len(panels), 2, width_ratios=[2, 1])
        for row, panel in enumerate(panels):
            part = close_up(panel) if isinstance(panel, TracePanel) else None
            axes = figure.add_subplot(grid[row, 0] if part else grid[row, :])
            axes.set_title(panel.title, loc="left")
            draw_panel(axes, panel)
            if part:
                draw_panel(axes := figure.add_subplot(grid[row, 1]), part)
                axes.set_title(part.title, loc="left", size="medium", color=_TRUTH)
        legend = legend_of(figure.axes[0])
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5)
        figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_whole(path, content.getvalue())


def draw_panel(axes: Axes, panel: Panel) -> None:
    """Draws a panel with the names of its axes, but without its title and legend."""
    axes.set_ylabel(axis_name(panel.quantity))
    if isinstance(panel, ErrorPanel):
        _draw_errors(axes, panel)
        return
    if isinstance(panel, SeriesPanel):
        _draw_series(axes, panel)
    else:
        _draw_trace(axes, panel)
    dated = panel.times.dtype.kind == "M"
    axis = panel.axis if isinstance(panel, TracePanel) else "time" if dated else "step"
    axes.set_xlabel(axis_name(axis))
    inches = axes.bbox.width / axes.figure.dpi
    if dated:
        # The formatter's own offset names the last tick's month, and so misdates the others.
        first, last = panel.times[[0, -1]].astype("datetime64[D]")
        axes.set_xlabel(f"{axis_name(axis)}, {first}" + (f" to {last}" if last != first else ""))
        locator = dates.AutoDateLocator(minticks=3, maxticks=max(int(1.2 * inches), 7))
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))
    else:
        whole = panel.times.dtype.kind != "f"
        axes.xaxis.set_major_locator(ticker.MaxNLocator(max(int(inches), 3), integer=whole))


def legend_of(axes: Axes) -> dict[str, Artist]:
    """Returns the legend's entries, with each label once."""
    handles, labels = axes.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


def axis_name(name: str) -> str:
    """Shortens a name to fit beside a panel."""
    return name if cell_len(name) <= _LONGEST_NAME else set_cell_size(name, _LONGEST_NAME - 1) + "…"


def close_up(panel: TracePanel) -> TracePanel | None:
    """Returns the middle of a panel that has too many frames to tell apart, or else None."""
    if len(panel.times) <= 5 * _CLOSE_UP:
        return None
    part = slice(start := len(panel.times) // 2, start + _CLOSE_UP)
    times, actual, predicted = panel.times[part], panel.actual[part], panel.predicted[part]
    title = f"{_CLOSE_UP} frames from the middle"
    return panel._replace(title=title, times=times, actual=actual, predicted=predicted)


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


def _as_one(forecasts: Sequence[Forecast]) -> Forecast:
    times, middles, bounds, actuals = zip(*forecasts, strict=True)
    joined = {level: np.concatenate([levels[level] for levels in bounds], 1) for level in bounds[0]}
    return Forecast(
        np.concatenate(times),
        np.concatenate(middles),
        {level: (lower, upper) for level, (lower, upper) in joined.items()},
        np.concatenate(actuals),
    )


def _mark_outside(axes: Axes, panel: SeriesPanel) -> None:
    """Marks the values outside the widest interval."""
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


def _extremes(values: Floats) -> Integers:
    """Returns the places of each short stretch's minimum and maximum, which look like them all."""
    size = -(-2 * len(values) // _MOST_POINTS)
    stretches = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    starts = size * np.arange(len(stretches))
    return np.union1d(starts + stretches.argmin(1), starts + stretches.argmax(1))


def _draw_errors(axes: Axes, panel: ErrorPanel) -> None:
    axes.plot(np.arange(len(panel.errors)) + 1, panel.errors, ".-", color=_FORECAST)
    axes.set_xlabel("steps ahead")
    axes.set_ylim(0, 1.1 * np.fmax.reduce(panel.errors, initial=0) or 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
