"""Checks rondel's layers against their peers, then times all of them in turns."""

import argparse
import importlib.util
import statistics
from pathlib import Path
from typing import NamedTuple

import peers
import torch
from grid import GRID, SHORT, STACKS, Shape, check, inference, training
from timing import race, ratio, use_cores

import rondel

ROWS = ["LSTM", "GRU", "RNN", "ragged LSTM"]
SHAPES = GRID | STACKS | SHORT
PEERS = ["torch", "JAX", "ONNX Runtime"]
MODES = ["training", "inference"]


class Timed(NamedTuple):
    milliseconds: dict[str, float]
    ratios: dict[str, float]  # each peer's time over rondel's


def measure(row: str, shape: Shape, mode: str, wanted: list[str], seconds: float) -> Timed:
    torch.manual_seed(0)
    ragged, train = row.startswith("ragged"), mode == "training"
    theirs = shape.layer(getattr(torch.nn, row.split()[-1]))
    x, run = shape.packed() if ragged else shape.input(), training if train else inference
    steps = {"rondel": run(rondel.accelerate(theirs), x), "torch": run(theirs, x)}
    if "JAX" in wanted and not ragged:
        steps["JAX"] = peers.jax_scan(theirs, x, train)
    if "ONNX Runtime" in wanted and not ragged and not train:
        steps["ONNX Runtime"] = peers.onnx_runtime(theirs, x)
    others = [name for name in steps if name != "rondel"]
    for name in others:
        check(steps["rondel"], steps[name])
    times = race(steps, seconds, pools=len(others) > 1)
    medians = {name: statistics.median(own) for name, own in times.items()}
    return Timed(medians, {name: ratio(times[name], times["rondel"]) for name in others})


def table(mode: str, flags: argparse.Namespace, rate: float) -> dict[str, dict[str, float]]:
    """Returns each row's geometric means over the grid."""
    names = ["rondel", *(name for name in PEERS[: 2 + (mode != "training")] if name in flags.peers)]
    header = [f"{mode.capitalize()}, ms", "Shape", *names, "× torch", "× fastest", "Of the limit"]
    print(f"\n| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    means = {}
    for row in flags.cells:
        found: dict[str, list[float]] = {}
        for name in flags.shapes:
            shape, ragged = SHAPES[name], row.startswith("ragged")
            if ragged and (shape.rows == 1 or name not in GRID):
                continue
            wanted = [] if name in SHORT else flags.peers
            milliseconds, ratios = measure(row, shape, mode, wanted, flags.seconds)
            ratios["fastest"] = min(ratios.values())
            for peer in ratios if name in GRID else ():
                found.setdefault(peer, []).append(ratios[peer])
            limit = shape.arithmetic(row.split()[-1], mode == "training") / rate
            cells = [f"{milliseconds[own]:.3g}" if own in milliseconds else "" for own in names]
            cells += [f"{ratios['torch']:.2f}", f"{ratios['fastest']:.2f}"]
            cells.append("" if ragged else f"{limit / milliseconds['rondel']:.0%}")
            print(f"| {row} | {name} | {' | '.join(cells)} |", flush=True)
        if found:
            own = means[row] = {peer: statistics.geometric_mean(found[peer]) for peer in found}
            bold = f"**{own['torch']:.2f}** | **{own['fastest']:.2f}**"
            print(f"| {row} | **grid mean** |{' |' * len(names)} {bold} | |")
    return means


def draw(means: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.9), layout="constrained")
    colours = dict(zip(PEERS, ["#2563eb", "#0d9488", "#d97706"], strict=True))
    panels = figure.subplots(1, len(means), sharey=True, squeeze=False)[0]
    for axes, (mode, rows) in zip(panels, means.items(), strict=True):
        for i, own in enumerate(rows.values()):
            shown = [peer for peer in PEERS if peer in own]
            for j, peer in enumerate(shown):
                place = i + 0.28 * (j - (len(shown) - 1) / 2)
                bar = axes.bar(place, own[peer], 0.26, color=colours[peer], label=peer)
                axes.bar_label(bar, fmt="%.1f", fontsize=9)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xticks=range(len(rows)), xticklabels=list(rows), title=mode.capitalize())
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("times as fast as")
    handles, labels = panels[-1].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    libraries = dict(zip(PEERS, ["torch", "jax", "onnxruntime"], strict=True))
    installed = [peer for peer in PEERS if importlib.util.find_spec(libraries[peer])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--cells", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=installed)
    parser.add_argument("--chart", type=Path, help="a picture of the grid's means")
    flags = parser.parse_args()
    flags.peers = {"torch", *flags.peers}
    use_cores(flags.threads)
    rate = peers.matrix_rate()
    print(rondel.LSTM(1, 1).explain(torch.zeros(1, 1)))
    print(f"torch {torch.__version__}; a large product runs at {2 * rate / 1e6:.0f} GFLOP/s")
    means = {mode: table(mode, flags, rate) for mode in flags.modes}
    if flags.chart:
        draw(means, flags.chart)


if __name__ == "__main__":
    main()
