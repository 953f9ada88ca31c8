"""What a backend is given.

T is the time steps, N the batch size, D the input size, H the hidden size, and R the output size of
one direction.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


class Call(NamedTuple):
    """One layer's inputs, in the flat form that a torch operator can take."""

    # All that has a gradient: x, the initial state, then each direction's parameters.
    # x is [T, N, D], or [frames, D] if packed; h is [directions, N, R], and c [directions, N, H].
    inputs: Sequence[Tensor]
    lengths: Tensor | None  # [N]
    batch_sizes: Tensor | None  # [T], of a packed x
    resets: Tensor | None  # [T, N]
    masks: Tensor | None  # recurrent dropout, [directions, N, R]
    cell: str  # a key of cells.CELLS
    names: str  # of one direction's parameters, separated by spaces
    recompute: bool
    precision: torch.dtype  # to which a backend may round the operands of matmuls

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def state(self) -> Sequence[Tensor]:
        return self.inputs[1 : 3 if self.cell == "lstm" else 2]

    def split(self, items: Sequence[Item]) -> tuple[Item, Sequence[Item], list[dict[str, Item]]]:
        """Sorts anything that is laid out like `inputs` into x, state and parameters."""
        names = self.names.split()
        first = 3 if self.cell == "lstm" else 2
        parameters = [
            dict(zip(names, items[start : start + len(names)], strict=True))
            for start in range(first, len(items), len(names))
        ]
        return items[0], items[1:first], parameters


def check_lengths(lengths: Tensor | None, steps: int) -> None:
    """Lengths on an accelerator are clamped there instead, as reading them would wait."""
    if lengths is None or not lengths.is_cpu:
        return
    values = lengths.flatten().tolist()
    if values and not 0 <= min(values) <= max(values) <= steps:
        wrong = min(values) if min(values) < 0 else max(values)
        raise ValueError(f"lengths: expected values from 0 to {steps}, got {wrong}")
