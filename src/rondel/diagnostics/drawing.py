"""The report's pictures, as SVG."""

import io
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from rondel.data.output.plots import legend_of, styled

Draw = Callable[[Axes], None]

_NARROW, _WIDE = (4.6, 3.1), (10.4, 3.0)  # inches
_MOST_NAMED = 8  # curves in a legend
_MOST_DOTS = 1500  # past which pixels take less room than shapes
_LETTERS_AN_INCH = 13.5


class Picture(NamedTuple):
    title: str
    note: str
    svg: bytes  # which is legible on a phone
    wide: bytes = b""  # the same for the whole width of a larger screen


def picture(title: str, note: str, draw: Draw, wide: bool = False) -> Picture:
    return Picture(title, note, _svg(draw, _NARROW), _svg(draw, _WIDE) if wide else b"")


def _svg(draw: Draw, size: tuple[float, float]) -> bytes:
    with styled(), warnings.catch_warnings():
        # A script that the fonts lack is still legible in the title, which the browser sets.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=size, layout="constrained")
        draw(axes := figure.add_subplot())
        for line in axes.lines:
            dots = line.get_marker() != "None" and np.size(line.get_xdata()) > _MOST_DOTS
            line.set_rasterized(dots)
        if axes.get_yscale() == "log":  # the default labels are mathematics, which is turned off
            low, high = axes.get_ylim()
            if high < 200 * low:
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if 0 < len(named := legend_of(axes)) <= _MOST_NAMED:
            room = _LETTERS_AN_INCH * size[0] // (max(map(len, named)) + 7)
            figure.legend(named.values(), named, loc="outside upper left", ncols=int(max(room, 1)))
        figure.savefig(content := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    return content.getvalue()
