"""Cells written in plain PyTorch: checks `rondel.Recurrent` against its peers, then times them.

`plain` sets an LSTM and a GRU written as modules against the built-in layers. `catalogue` sets
`rondel.cells` against the Python loop, that loop under TorchScript, and jax.lax.scan. `large` and
`signals` time the cells of `science.py`; `large` needs xlstm and a C compiler.
"""

import argparse
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import large_states
import scans
import science
import torch
from grid import GRID, Shape, Step, check, inference, output_gradient, training
from table import bold, header, row
from timing import race, ratio, use_cores
from torch import Tensor, nn

import rondel

PEERS = ["loop", "TorchScript", "JAX"]
LARGE = ["LRU", "Mamba", "MLSTM", "DeltaNet"]  # which return an output beside their state


class PlainLSTM(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.hidden_size = layer.hidden_size
        self.w_x, self.w_h, self.b_x, self.b_h = layer.parameters()

    def initial_state(self, batch: int) -> tuple[Tensor, Tensor]:
        return torch.zeros(batch, self.hidden_size), torch.zeros(batch, self.hidden_size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = (x @ self.w_x.T + self.b_x + h @ self.w_h.T + self.b_h).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class PlainGRU(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.hidden_size = layer.hidden_size
        self.w_x, self.w_h, self.b_x, self.b_h = layer.parameters()

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_r, x_z, x_n = (x @ self.w_x.T + self.b_x).chunk(3, 1)
        h_r, h_z, h_n = (h @ self.w_h.T + self.b_h).chunk(3, 1)
        r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
        return (1 - z) * torch.tanh(x_n + r * h_n) + z * h


class Loop(nn.Module):
    """As its user would write it."""

    def __init__(self, cell: nn.Module, step: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.cell, self.steps = cell, [step or cell]
        self.has_output = type(cell).__name__ in LARGE

    def first_state(self, batch: int) -> Any:
        cell: Any = self.cell
        if hasattr(cell, "initial_state"):
            return cell.initial_state(batch)
        return torch.zeros(batch, cell.hidden_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Any]:
        state, outputs = self.first_state(x.shape[1]), []
        for frame in x.unbind():
            y = state = self.steps[0](frame, state)
            if self.has_output:
                y, state = y
            outputs.append(y[0] if isinstance(y, tuple) else y)
        return torch.stack(outputs), state


def scripted(cell: nn.Module) -> Loop | None:
    """torch.compile is left out: it would unroll the loop, which takes minutes for each length."""
    if not hasattr(torch.jit, "script"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return Loop(cell, torch.jit.script(cell))
    except (RuntimeError, torch.jit.frontend.FrontendError):
        return None


def row_with_mean(title: str, ratios: list[float]) -> None:
    row(title, *ratios, bold(statistics.geometric_mean(ratios)))


def plain(flags: argparse.Namespace) -> None:
    header("Time over the built-in layer's", *flags.shapes, "Mean")
    for kind, written in [(rondel.LSTM, PlainLSTM), (rondel.GRU, PlainGRU)]:
        for run in (training, inference):
            ratios = []
            for shape in map(GRID.get, flags.shapes):
                layer, x = shape.layer(kind), shape.input()
                steps = {
                    "built-in": run(layer, x),
                    "custom": run(rondel.Recurrent(written(layer), strict=True), x),
                }
                check(*steps.values())
                times = race(steps, flags.seconds)
                ratios.append(ratio(times["custom"], times["built-in"]))
            row_with_mean(f"{kind.__name__}, {run.__name__}", ratios)


def contenders(name: str, shape: Shape, peers: list[str]) -> dict[str, Step]:
    torch.manual_seed(0)
    cell = getattr(rondel.cells, name)(shape.width, shape.hidden)

    def steps(x: Tensor) -> dict[str, Step]:
        named = {"rondel": training(rondel.Recurrent(cell, strict=True), x)}
        if "loop" in peers:
            named["loop"] = training(Loop(cell), x)
        if "TorchScript" in peers and (script := scripted(cell)):
            named["TorchScript"] = training(script, x)
        if "JAX" in peers and name in scans.STEPS:
            named["JAX"] = scans.training(cell, Loop(cell).first_state(shape.batch), x)
        return named

    # Over a few steps: where rounding moves a spike or a ReLU across its edge, the runs part.
    ours, *others = steps(shape.input()[:8]).values()
    for peer in others:
        check(ours, peer)
    return steps(shape.input())


def catalogue(flags: argparse.Namespace) -> None:
    ratios: dict[str, dict[str, list[float]]] = {peer: {} for peer in flags.peers}
    for name in flags.cells:
        for shape in flags.shapes:
            steps = contenders(name, GRID[shape], flags.peers)
            times = race(steps, flags.seconds, pools="JAX" in steps)
            for peer in list(steps)[1:]:
                ratios[peer].setdefault(name, []).append(ratio(times[peer], times["rondel"]))
    header("Training, times as fast as the loop", *flags.shapes, "Mean")
    for name, gains in ratios.get("loop", {}).items():
        row_with_mean(name, gains)
    for peer, cells in ratios.items():
        if small := [gains for name, gains in cells.items() if name not in LARGE]:
            means = list(map(statistics.geometric_mean, zip(*small, strict=True)))
            row_with_mean(bold(f"{len(small)} cells with small states, over {peer}"), means)


def step_of(case: science.Case, outputs: Callable[[science.Case], Tensor], train: bool) -> Step:
    """Training gives the gradients of the frames and the weights."""
    leaves = [*(x.requires_grad_() for x in case.frames), *case.cell.parameters()]
    y = outputs(case)
    dy = output_gradient(y.shape).to(y)

    def step() -> list[Tensor]:
        with torch.inference_mode(not train):
            y = outputs(case)
            return [y, *(torch.autograd.grad(y, leaves, dy) if train else ())]

    return step


def cases(
    title: str, makers: dict[str, Callable[[], science.Case]], peers: list[str], seconds: float
) -> None:
    header(title, "rondel, ms", *(f"× {peer}" for peer in peers))
    for (name, make), train in itertools.product(makers.items(), (False, True)):
        torch.manual_seed(0)
        case = make()
        layer = rondel.Recurrent(case.cell, strict=True)
        authors = large_states.BY_THEIR_AUTHORS.get(type(case.cell))
        steps = {
            "rondel": step_of(case, lambda case, layer=layer: layer(*case[1:])[0], train),
            "the loop": step_of(case, science.looped, train),
            "JAX": large_states.in_jax(case, train),
            "its authors' form": authors and step_of(case, authors, train),
            "C": None if train else large_states.in_c(case),
        }
        present = {peer: step for peer, step in steps.items() if step}
        for step in present.values():
            check(present["rondel"], step)
        times = race(present, 4 * seconds, pools="JAX" in present)
        ratios = (ratio(times[peer], times["rondel"]) if peer in times else "" for peer in peers)
        work = "training" if train else "inference"
        row(f"{name}, {work}", statistics.median(times["rondel"]), *ratios)


def large(flags: argparse.Namespace) -> None:
    peers = ["the loop", "JAX", "its authors' form", "C"]
    cases("Large states", science.LARGE_STATES, peers, flags.seconds)


def signals(flags: argparse.Namespace) -> None:
    cases("Signals", science.SIGNALS, ["the loop"], flags.seconds)


def overhead(flags: argparse.Namespace) -> None:
    """What a call costs besides its steps. Run it alone, for a first call that is the process's."""
    header("Milliseconds more than rondel.LSTM", "First call", "Later: training", "inference")
    shape = Shape(1, 2, 16, 16)
    built_in, x = shape.layer(rondel.LSTM), shape.input()
    training(built_in, x)()
    for name in flags.cells:
        layer = rondel.Recurrent(getattr(rondel.cells, name)(shape.width, shape.hidden))
        start = time.perf_counter()
        training(layer, x)()
        extra = [1000 * (time.perf_counter() - start)]
        for run in (training, inference):
            times = race({"custom": run(layer, x), "built-in": run(built_in, x)}, flags.seconds)
            extra.append(statistics.median(times["custom"]) - statistics.median(times["built-in"]))
        row(name, *extra)


def main() -> None:
    tables = {table.__name__: table for table in (overhead, plain, catalogue, large, signals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument(
        "--cells", nargs="+", choices=rondel.cells.__all__, default=rondel.cells.__all__
    )
    parser.add_argument("--shapes", nargs="+", choices=GRID, default=list(GRID))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    flags = parser.parse_args()
    use_cores(flags.threads)
    for name in flags.tables:
        tables[name](flags)


if __name__ == "__main__":
    main()
