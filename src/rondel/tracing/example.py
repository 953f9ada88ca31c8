"""One call of a cell, known by its shapes, which can be made for any number of rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rondel.tracing.structure import StepResult, Structure, read_result


class RowSpec(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: torch.dtype

    def example(self, rows: int) -> Tensor:
        """Ones are in the domain of most functions, and 0 is an index into any table."""
        if self.dtype.is_floating_point:
            return torch.ones(rows, *self.shape, dtype=self.dtype, device="cpu")
        return torch.zeros(rows, *self.shape, dtype=self.dtype, device="cpu")


class Example(NamedTuple):
    cell: nn.Module
    arguments: Structure  # of (frame, state, *constants)
    inputs: tuple[RowSpec, ...]
    states: tuple[RowSpec, ...]
    constants: Sequence[object]
    with_rows: tuple[int, ...]  # the constants that have a value for each row

    def specs(self) -> list[tuple[str, int, RowSpec]]:
        """The kind, the index and the spec of each tensor that has rows."""
        own = [self.constants[k] for k in self.with_rows]
        constants = [RowSpec(tuple(c.shape[1:]), c.dtype) for c in own if isinstance(c, Tensor)]
        kinds = {"input": self.inputs, "state": self.states, "constant": constants}
        return [(kind, k, spec) for kind in kinds for k, spec in enumerate(kinds[kind])]

    def tensors(self, rows: int) -> list[Tensor]:
        """They ask for gradients, so that it shows where those would flow."""
        made = [spec.example(rows) for _, _, spec in self.specs()]
        grad = torch.is_grad_enabled()
        return [x.requires_grad_().clone() if grad and x.is_floating_point() else x for x in made]

    def step(self, tensors: Sequence[Tensor]) -> Callable[[], StepResult]:
        count, constants = len(self.inputs) + len(self.states), list(self.constants)
        for k, tensor in zip(self.with_rows, tensors[count:], strict=True):
            constants[k] = tensor
        arguments = self.arguments.build([*tensors[:count], *constants])
        return lambda: read_result(self.cell(*arguments), self.arguments.children[1])
