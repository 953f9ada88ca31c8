"""The report's plots, as SVG."""

import io
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rondel.data.output.plots import styled
from rondel.diagnostics.activity import Array
from rondel.diagnostics.figures import Measurements
from rondel.store.folder import History

_MOST_NAMED = 8  # curves in a legend


def charts(
    figures: Measurements, history: History, memory: Array | None, bptt: int | None
) -> dict[str, bytes]:
    layers, steps = figures["layers"], f"{figures['step']}s"

    def curves(axes: Axes, **labels: str) -> None:
        for key, label in labels.items():
            points = [(line["step"], line[key]) for line in history]
            axes.plot(*zip(*points, strict=True), ".-", label=label)
        axes.set_xlabel("training step")
        axes.locator_params("x", nbins=5)

    def flow(axes: Axes) -> None:
        for layer in layers:
            norms = np.array(layer["gradient_norms"])
            if norms.size and norms[0]:
                axes.semilogy((norms / norms[0]).clip(1e-9), label=layer["name"])
        axes.axhline(0.01, color="grey", linestyle=":", label="1%")
        axes.set(xlabel=f"{steps} back in time", ylabel="relative norm")

    def truncation(axes: Axes) -> None:
        errors = figures["truncation"]
        axes.semilogx(list(map(int, errors)), list(errors.values()), ".-", base=2, label="error")
        if bptt:
            axes.axvline(bptt, color="grey", linestyle=":", label=f"--bptt {bptt}")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=f"window, in {steps}", ylabel="relative error", ylim=(0, None))

    def contributions(axes: Axes) -> None:
        for name, norms in figures["contributions"].items():
            axes.plot(norms, linewidth=1, label=name)
        axes.set(xlabel=figures["step"], ylabel="norm", ylim=(0, None))

    def times(axes: Axes) -> None:
        assert memory is not None
        for layer, spans in zip(layers, memory, strict=True):
            axes.semilogy(np.sort(spans)[::-1], label=layer["name"])
        axes.set(xlabel="units, longest first", ylabel=f"memory time, in {steps}")

    plots: dict[str, Callable[[Axes], None]] = {
        "flow": flow,
        "truncation": truncation,
        "contributions": contributions,
    }
    if history:
        plots["loss"] = lambda axes: curves(axes, train_loss="training", valid_loss="validation")
        plots["norm"] = lambda axes: curves(axes, grad_norm="mean norm", clipped="share clipped")
    if memory is not None:
        plots["memory"] = times
    return {name: _svg(draw) for name, draw in plots.items()}


def _svg(draw: Callable[[Axes], None]) -> bytes:
    with styled():
        figure = Figure(figsize=(4.8, 3))
        axes = figure.add_axes((0.15, 0.16, 0.82, 0.81))
        draw(axes)
        if axes.get_yscale() == "log":  # the default labels are mathematics, which is turned off
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if len(axes.lines) <= _MOST_NAMED:
            axes.legend()
        figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return content.getvalue()
