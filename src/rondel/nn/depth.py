"""Depth and directions, for built-in and custom cells alike.

A stack has a cell for each layer and direction. They are in torch's order, which is also that of
the state's first axis: layer 0 forwards, layer 0 in reverse, layer 1 forwards, and so on.
"""

from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.tracing.structure import Tree

Skip = Literal["add", "concat"] | None
Merge = Literal["concat", "sum", "mean"]
# Takes a cell's layer, whether it runs in reverse and its input width; returns its output width.
VisitCell = Callable[[int, bool, int], int]
Final = TypeVar("Final")  # one layer's final state


class Depth:
    """Orders, sizes and connects a stack's cells: dropout between layers, merges and skips."""

    input_size: int
    hidden_size: int
    num_layers: int
    dropout: float
    bidirectional: bool
    training: bool
    skip: Skip
    merge: Merge

    def _truncated(
        self, x: Tensor, state: Tree, lengths: Tensor | None, window: int
    ) -> tuple[Tensor, Tree]:
        raise NotImplementedError

    def _lay_out(self, visit: VisitCell) -> int:
        """Visits each cell in order, and returns the width of the stack's output."""
        width = self.input_size
        for layer in range(self.num_layers):
            directions = (False, True) if self.bidirectional else (False,)
            outputs = [visit(layer, reverse, width) for reverse in directions]
            merged = sum(outputs) if self.merge == "concat" else outputs[0]
            width = merged + (width if layer and self.skip == "concat" else 0)
        return width

    def _cells_of(self, layer: int) -> slice:
        directions = 2 if self.bidirectional else 1
        return slice(layer * directions, (layer + 1) * directions)

    def _through_layers(
        self,
        x: Tensor,
        run: Callable[[slice, Tensor], tuple[Tensor, Final]],
        join: Callable[[list[Final]], Iterable[Tensor]],
    ) -> list[Tensor]:
        """Returns the output, followed by each part of the final state as [cells, N, ...].

        `run` takes the slice of the cells that are one layer's, and that layer's input. It returns
        the directions' outputs side by side, and their final state. `join` joins the layers'.
        """
        finals = []
        for layer in range(self.num_layers):
            dropped = F.dropout(x, self.dropout) if layer and self.training and self.dropout else x
            y, final = run(self._cells_of(layer), dropped)
            finals.append(final)
            if self.bidirectional and self.merge != "concat":
                ahead, behind = y.chunk(2, -1)
                y = ahead + behind if self.merge == "sum" else (ahead + behind) / 2
            if layer and self.skip:
                y = x + y if self.skip == "add" else torch.cat([x, y], -1)
            x = y
        return [x, *join(finals)]


def run_truncated(
    layer: Depth, x: Tensor, state: Tree, lengths: Tensor | None, window: int
) -> tuple[Tensor, Tree]:
    """Runs the layer with truncated BPTT: the gradient is cut every `window` time steps."""
    return layer._truncated(x, state, lengths, window)


def check_wiring(skip: Skip, merge: Merge) -> None:
    for name, value, choices in [
        ("skip", skip, (None, "add", "concat")),
        ("merge", merge, ("concat", "sum", "mean")),
    ]:
        if value not in choices:
            raise ValueError(f"{name}: expected one of {choices}, got {value!r}")


def check_probability(name: str, value: float) -> None:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise ValueError(f"{name}: expected a probability from 0 to 1, got {value!r}")
