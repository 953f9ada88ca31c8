"""Training on a GPU: the Triton kernels beside cuDNN, and beside the loop where cuDNN cannot serve.

Each row is printed when it is measured. One that fails or is refused says so, and the rest go on.
"""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping

import torch
from grid import Shape, Step, check, training
from timing import race, ratio
from torch import nn

import rondel

SHAPES = [
    Shape(steps, rows, units, units)
    for steps, rows, units in [
        *((512, 32, 64), (256, 32, 128), (256, 64, 256)),
        *((256, 16, 512), (256, 64, 512), (128, 32, 1024)),
    ]
]
OPTIONS = {"recurrent_dropout": 0.3, "layer_norm": True}
TOLERANCE = 5e-2  # of 16-bit results, as a share of the largest
Steps = Mapping[str, Step]  # the first is ours


class Looped(nn.Module):
    """A cell in a `for` loop, as a user writes it."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        h, outputs = x.new_zeros(x.shape[1], self.cell.hidden_size), []
        for t in range(len(x)):
            h = self.cell(x[t], h)
            outputs.append(h)
        return torch.stack(outputs), h


def on(backend: str, step: Callable[[], Step]) -> Step:
    """A step that is made and run on this backend, and waited for."""
    with rondel.backend(backend):
        inner = step()

    def run() -> list[torch.Tensor]:
        with rondel.backend(backend):
            results = inner()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return results

    return run


def replayed(step: Callable[[], Step]) -> Step:
    """The step from a CUDA graph. It is made on the stream that captures it, as autograd asks."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        inner = step()
        inner()
    with torch.cuda.graph(graph, stream=stream):
        results = inner()

    def run(_operands: Step = inner) -> list[torch.Tensor]:  # which must outlive the graph
        graph.replay()
        return results

    return run


def against_cudnn(
    cell: str, dtype: torch.dtype, ragged: bool, backend: str, shape: Shape, device: str
) -> Steps:
    theirs = shape.layer(getattr(nn, cell)).to(device, dtype)
    ours, x = rondel.accelerate(copy.deepcopy(theirs)), shape.packed() if ragged else shape.input()
    x = x.to(device, dtype)
    return {
        "ours": on(backend, lambda: training(ours, x)),
        "peer": on("auto", lambda: training(theirs, x)),
    }


def against_loop(
    make: Callable[[Shape], nn.Module], graph: bool, shape: Shape, device: str
) -> Steps:
    step = functools.partial(training, make(shape).to(device), shape.input().to(device))
    return {
        "ours": on("cuda", step),
        "peer": on("reference", functools.partial(replayed, step) if graph else step),
    }


def rows(
    dtypes: list[torch.dtype], graphs: bool
) -> Iterator[tuple[str, Callable[[Shape, str], Steps]]]:
    """The most telling come first, in case the time runs out."""
    for dtype, ragged in [*((own, False) for own in dtypes), (dtypes[0], True)]:
        kind = str(dtype).removeprefix("torch.") + ", ragged" * ragged
        for cell in ("LSTM", "GRU"):
            steps = functools.partial(against_cudnn, cell, dtype, ragged, "cuda")
            yield f"{cell}, {kind}, × cuDNN", steps
    for cell in ("LSTM", "GRU"):
        steps = functools.partial(against_cudnn, cell, dtypes[0], False, "auto")
        yield f"{cell} by default, × torch.nn", steps
    models = {"a for loop over MGU": fused_loop}
    models |= {name: functools.partial(custom_cell, name) for name in rondel.cells.__all__}
    for name, make in models.items():
        yield f"{name}, × the loop", functools.partial(against_loop, make, False)
        if graphs:
            yield f"{name}, × its CUDA graph", functools.partial(against_loop, make, True)
    for name, value in OPTIONS.items():
        layer = functools.partial(Shape.layer, kind=functools.partial(rondel.LSTM, **{name: value}))
        yield f"LSTM with {name}, × the loop", functools.partial(against_loop, layer, False)


def fused_loop(shape: Shape) -> nn.Module:
    return rondel.accelerate(Looped(rondel.cells.MGU(shape.width, shape.hidden)))


def custom_cell(name: str, shape: Shape) -> nn.Module:
    return rondel.Recurrent(getattr(rondel.cells, name)(shape.width, shape.hidden))


def seeded(step: Step) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return step()


def measured(steps: Steps, seconds: float) -> tuple[float, float]:
    """Our milliseconds, and how many times as fast as the peer that is."""
    check(lambda: seeded(steps["ours"]), lambda: seeded(steps["peer"]), TOLERANCE)
    times = race(steps, seconds)
    return statistics.median(times["ours"]), ratio(times["peer"], times["ours"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    parser.add_argument(
        "--rehearse", action="store_true", help="one tiny shape on a CPU, with TRITON_INTERPRET=1"
    )
    flags = parser.parse_args()
    shapes, device, dtypes = SHAPES, "cuda", [torch.bfloat16, torch.float16, torch.float32]
    if flags.rehearse:  # in one block, as the interpreter's blocks cannot meet at a barrier
        shapes, device, dtypes = [Shape(24, 2, 4, 4)], "cpu", [torch.float32]
    else:
        print(f"{torch.cuda.get_device_name()}; cuDNN {torch.backends.cudnn.version()}")
    print(f"torch {torch.__version__}. Each cell: times as fast (our milliseconds), by T, N, H.\n")
    names = [f"{shape.steps}, {shape.batch}, {shape.hidden}" for shape in shapes]
    print(f"| Training | {' | '.join(names)} | Mean |\n" + "| --- " * (len(names) + 2) + "|")
    for name, make in (row for row in rows(dtypes, not flags.rehearse) if flags.only in row[0]):
        cells, found = [], []
        for shape in shapes:
            try:
                milliseconds, times = measured(make(shape, device), flags.seconds)
            except (Exception, SystemExit) as error:
                cells.append(" ".join(str(error).replace("|", "/").split())[:100])
            else:
                cells.append(f"{times:.2f} ({milliseconds:.3g})")
                found.append(times)
        mean = f"**{statistics.geometric_mean(found):.2f}** of {len(found)}" if found else ""
        print(f"| {name} | {' | '.join(cells)} | {mean} |", flush=True)


if __name__ == "__main__":
    main()
