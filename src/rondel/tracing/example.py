"""One call of a cell, known by its shapes, which can be made for any number of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rondel.tracing.purity.guard import Guard
from rondel.tracing.structure import StepResult, Structure, read_result, with_leaves


class RowSpec(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: torch.dtype
    axis: int = 0  # of the rows

    def with_rows(self, rows: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], rows, *self.shape[self.axis :])

    def example(self, rows: int) -> Tensor:
        """Ones are in the domain of most functions, and 0 is an index into any table."""
        fill = torch.ones if self.dtype.is_floating_point else torch.zeros
        return fill(self.with_rows(rows), dtype=self.dtype, device="cpu")


RowAxes = tuple[tuple[int, int], ...]  # each constant that has rows, and their axis in it


class Example(NamedTuple):
    cell: nn.Module
    arguments: Structure  # of (frame, state, *constants)
    inputs: tuple[RowSpec, ...]
    states: tuple[RowSpec, ...]
    constants: Sequence[object]  # the leaves of `passed`, or what takes their places
    with_rows: RowAxes
    passed: tuple[object, ...] = ()  # the constants as the caller passed them

    def specs(self) -> list[tuple[str, int, RowSpec]]:
        """The kind, the index and the spec of each tensor that has rows."""
        constants = [
            RowSpec((*constant.shape[:axis], *constant.shape[axis + 1 :]), constant.dtype, axis)
            for k, axis in self.with_rows
            if isinstance(constant := self.constants[k], Tensor)
        ]
        kinds = {"input": self.inputs, "state": self.states, "constant": constants}
        return [(kind, k, spec) for kind in kinds for k, spec in enumerate(kinds[kind])]

    def tensors(self, rows: int) -> list[Tensor]:
        """They ask for gradients, so that it shows where those would flow."""
        made = [spec.example(rows) for _, _, spec in self.specs()]
        grad = torch.is_grad_enabled()
        return [
            x.requires_grad_().clone() if grad and (x.is_floating_point() or x.is_complex()) else x
            for x in made
        ]

    def step(self, tensors: Sequence[Tensor], guard: Guard | None) -> StepResult:
        """A step may change the containers of its frame and state, which are new each time."""
        structures, constants = self.arguments.children[:2], self.passed
        if constants:
            count, leaves = len(self.inputs) + len(self.states), list(self.constants)
            for (k, _), tensor in zip(self.with_rows, tensors[count:], strict=True):
                leaves[k] = tensor
            constants = with_leaves(constants, iter(leaves))
        remaining, own = iter(tensors), list[object](tensors)
        cell, arguments = self.cell, [each.build_from(remaining, own) for each in structures]
        arguments += constants
        if guard is None:
            return read_result(cell(*arguments), structures[1])
        return read_result(guard.run(lambda: cell(*arguments), own), structures[1])
