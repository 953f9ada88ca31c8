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

from rondel.data.output.panels import ErrorPanel, Panel, SeriesPanel, Stretch
from rondel.errors import RondelError, RondelWarning
from rondel.store.writing import write_whole

PICTURES = (".png", ".svg")
_TRUTH, _FORECAST, _OUTSIDE = "#334155", "#2563eb", "#dc2626"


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


def draw_forecast(panels: Sequence[Panel], path: Path) -> None:
    """A forecast, or a backtest."""
    if path.suffix.lower() not in PICTURES:
        raise RondelError(f"--plot: expected a .png or .svg file, got {path.name!r}")
    drawn = [panel for panel in panels if isinstance(panel, SeriesPanel)]
    if not drawn:
        raise RondelError("--plot: there is no forecast to draw")
    with styled():
        figure = Figure(figsize=(10, 1.2 + 2.2 * len(panels)), layout="constrained")
        if drawn[0].among > len(drawn):
            shown = f"the first {len(drawn)} of {drawn[0].among:,} series"
            warnings.warn(f"the plot shows {shown}", RondelWarning, stacklevel=2)
            figure.suptitle(shown.capitalize(), x=0.99, ha="right", size="medium", color=_TRUTH)
        every = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, panel in zip(every, panels, strict=True):
            axes.set_title(panel.title, loc="left")
            if isinstance(panel, ErrorPanel):
                _draw_errors(axes, panel)
            else:
                _draw_series(axes, panel)
        handles, labels = every[0].get_legend_handles_labels()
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


def _draw_errors(axes: Axes, panel: ErrorPanel) -> None:
    axes.plot(np.arange(len(panel.errors)) + 1, panel.errors, ".-", color=_FORECAST)
    axes.set_xlabel("steps ahead")
    axes.set_ylim(0, 1.1 * np.fmax.reduce(panel.errors, initial=0) or 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
