"""The demo's measurement: how much faster this machine trains each kind of layer with rondel."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rondel.cells import PeepholeLSTM
from rondel.cli.show import show_table
from rondel.nn import Recurrent, accelerate

# Steps, rows, inputs and units: a long recording, and the demo's own kind of model.
_SHAPES = {"500 steps, 32 units": (500, 8, 8, 32), "64 steps, 256 units": (64, 24, 64, 256)}
_TURNS = 5

Layer = Callable[[Tensor], Tensor]


def show_gains() -> None:
    pairs = {"LSTM over nn.LSTM": _built_in(nn.LSTM), "GRU over nn.GRU": _built_in(nn.GRU)}
    pairs["a custom cell over its Python loop"] = _custom_cell
    rows = [
        [
            name,
            *(
                f"{_gain(*make(width, hidden), torch.randn(steps, rows, width)):.1f}×"
                for steps, rows, width, hidden in _SHAPES.values()
            ),
        ]
        for name, make in pairs.items()
    ]
    show_table(["Forward and backward, times as fast", *_SHAPES], rows)


def _built_in(kind: type[nn.LSTM | nn.GRU]) -> Callable[[int, int], tuple[Layer, Layer]]:
    def make(width: int, hidden: int) -> tuple[Layer, Layer]:
        ours = accelerate(theirs := kind(width, hidden))
        return lambda x: ours(x)[0], lambda x: theirs(x)[0]

    return make


def _custom_cell(width: int, hidden: int) -> tuple[Layer, Layer]:
    cell = PeepholeLSTM(width, hidden)
    fused = Recurrent(cell)

    def loop(x: Tensor) -> Tensor:
        state, outputs = cell.initial_state(x.shape[1]), []
        for frame in x:
            state = cell(frame, state)
            outputs.append(state[0])
        return torch.stack(outputs)

    return lambda x: fused(x)[0], loop


def _gain(ours: Layer, theirs: Layer, x: Tensor) -> float:
    """Returns the median ratio over turns."""

    def seconds(layer: Layer) -> float:
        start = time.perf_counter()
        layer(x).sum().backward()
        return time.perf_counter() - start

    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(_TURNS))
