"""Figures with matplotlib, in which Korean is legible on any machine."""

import contextlib
import importlib.metadata
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib import dates, font_manager
from matplotlib.figure import Figure

from rondel.data.output.tables import Panel
from rondel.errors import RondelError, RondelWarning
from rondel.store.writing import write_whole

PICTURES = (".png", ".svg")
_MOST_PANELS = 12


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
    if path.suffix.lower() not in PICTURES:
        raise RondelError(f"--plot: expected a .png or .svg file, got {path.name!r}")
    if len(panels) > _MOST_PANELS:
        warnings.warn(
            f"the plot shows the first {_MOST_PANELS} of {len(panels):,} series",
            RondelWarning,
            stacklevel=2,
        )
    panels = panels[:_MOST_PANELS]
    with styled():
        figure = Figure(figsize=(9, 1.2 + 2.2 * len(panels)), layout="constrained")
        for axes, (title, past, (times, middle, *bounds)) in zip(
            figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True
        ):
            axes.plot(
                *past, color="#334155", marker=".", markersize=2, linewidth=1, label="history"
            )
            axes.plot(times, middle, color="#2563eb", marker=".", markersize=3, label="forecast")
            axes.fill_between(
                times,
                *bounds,
                color="#2563eb",
                alpha=0.2,
                linewidth=4 * (len(times) == 1),
                label="80% interval",
            )
            axes.set_title(title, loc="left")
            if times.dtype.kind == "M":
                axes.xaxis.set_major_formatter(
                    dates.ConciseDateFormatter(axes.xaxis.get_major_locator())
                )
        figure.legend(
            *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3
        )
        figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_whole(path, content.getvalue())
