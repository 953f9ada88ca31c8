"""Layers on top of each other, for any cell: dropout between them, merges and skips."""

from collections.abc import Callable
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.tracing.structure import Tree

Skip = Literal["add", "concat"] | None
Merge = Literal["concat", "sum", "mean"]
Final = TypeVar("Final")


class Depth:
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

    def _next_width(self, layer: int, width: int, units: int) -> int:
        """Of what a layer passes on, if it reads `width` and each direction gives `units`."""
        added = units * (2 if self.bidirectional and self.merge == "concat" else 1)
        return added + (width if layer and self.skip == "concat" else 0)

    def _through_layers(
        self, x: Tensor, run: Callable[[int, Tensor], tuple[Tensor, Final]]
    ) -> tuple[Tensor, list[Final]]:
        """run(layer, its input) gives the directions' outputs side by side, and the final state."""
        finals = []
        for layer in range(self.num_layers):
            dropped = F.dropout(x, self.dropout) if layer and self.training and self.dropout else x
            y, final = run(layer, dropped)
            finals.append(final)
            if self.bidirectional and self.merge != "concat":
                ahead, behind = y.chunk(2, -1)
                y = ahead + behind if self.merge == "sum" else (ahead + behind) / 2
            if layer and self.skip:
                y = x + y if self.skip == "add" else torch.cat([x, y], -1)
            x = y
        return x, finals


def run_truncated(
    layer: Depth, x: Tensor, state: Tree, lengths: Tensor | None, window: int
) -> tuple[Tensor, Tree]:
    """The layer's results, with a gradient that is cut after every `window` steps."""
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
