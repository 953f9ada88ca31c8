"""Checks the call of a layer over a custom cell, and brings it into one form: flat lists of
tensors, time first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rondel.backends.call import check_lengths
from rondel.backends.packing import Packing
from rondel.backends.reference.loop import Timing
from rondel.errors import RondelError
from rondel.nn.arguments import Lengths, check_packed_call, read_lengths, read_resets
from rondel.tracing.example import Example, TensorSpec
from rondel.tracing.structure import LEAF, StepResult, Structure, Tree, flatten


class Sequences(NamedTuple):
    inputs: list[Tensor]  # [T, N, ...], with the sequences in the caller's order, or packed
    structure: Structure
    lengths: Tensor | None
    resets: Tensor | None  # [T, N]
    packed: PackedSequence | None  # as it was given
    batch_first: bool
    packing: Packing | None = None  # if `inputs` are still packed

    @property
    def batch(self) -> int:
        return self.packing.batch if self.packing else self.inputs[0].shape[1]

    def padded(self) -> "Sequences":
        if (packing := self.packing) is None:
            return self
        inputs = list(map(packing.pad, self.inputs))
        return self._replace(inputs=inputs, lengths=packing.lengths(), packing=None)

    def like_input(self, y: Tensor) -> Tensor | PackedSequence:
        if self.packed is None:
            return y.transpose(0, 1) if self.batch_first else y
        return self.packed._replace(data=y if self.packing else Packing(*self.packed[1:]).pack(y))


class CellCall(NamedTuple):
    inputs: list[Tensor]  # [T, N, ...], or packed
    state: list[Tensor]
    constants: list[object]  # the leaves of `passed`, or what takes their places
    passed: tuple[object, ...]  # the constants as the caller passed them
    structure: Structure  # of (frame, state, *constants)
    restart: list[Tensor]  # what a reset restores; empty for zeros
    timing: Timing
    guessed: bool  # whether the state is zeros of the cell's hidden_size

    def example(self, cell: nn.Module) -> Example:
        inputs = tuple(TensorSpec(x.shape[self.timing.axes :], x.dtype) for x in self.inputs)
        state = tuple(TensorSpec(part.shape[1:], part.dtype) for part in self.state)
        return Example(cell, self.structure, inputs, state, self.constants, (), self.passed)

    def window(self, start: int, stop: int, state: list[Tensor]) -> "CellCall":
        """Returns the time steps from `start` to `stop` as a call. The constants are read again,
        as earlier steps may have changed a list among them."""
        constants, rest = flatten(self.passed)
        structure = Structure(tuple, (*self.structure.children[:2], *rest.children))
        inputs = [x[start:stop] for x in self.inputs]
        timing = self.timing.window(start, start + len(inputs[0]))
        return self._replace(
            inputs=inputs, state=state, timing=timing, constants=constants, structure=structure
        )

    def after(self, result: StepResult) -> "CellCall":
        """Returns the call for the next time step. As in a loop, a dict of states comes back with
        its keys in the order that it went."""
        if not result.state_structure.is_reordered():
            return self
        return self._replace(structure=self.structure.with_child(1, result.state_structure))


def joined(results: Sequence[StepResult], reverse: bool) -> StepResult:
    """Joins the results of a call's windows, which are given in the order in which they ran."""
    in_time = zip(*(result.outputs for result in results[:: -1 if reverse else 1]), strict=True)
    return results[-1]._replace(outputs=list(map(torch.cat, in_time)))


def read_sequences(
    input: Tree, lengths: Lengths | None, resets: Tensor | None, batch_first: bool
) -> Sequences:
    several = isinstance(input, tuple | list) and not isinstance(input, PackedSequence)
    packs = list(input) if several else [input]
    if packs and all(isinstance(pack, PackedSequence) for pack in packs):
        check_packed_call(lengths, resets)
        return _packed(packs, Structure(type(input), (LEAF,) * len(packs)) if several else LEAF)
    inputs, structure = flatten(input)
    if (
        not inputs
        or not all(isinstance(x, Tensor) for x in inputs)
        or any(isinstance(pack, PackedSequence) for pack in packs)
    ):
        raise TypeError("input: expected a tensor, a PackedSequence, or a tuple of either kind")
    return _padded(inputs, structure, lengths, resets, batch_first)


def _padded(
    inputs: list[Tensor],
    structure: Structure,
    lengths: Lengths | None,
    resets: Tensor | None,
    batch_first: bool,
) -> Sequences:
    if any(x.dim() < 2 or x.shape[:2] != inputs[0].shape[:2] for x in inputs):
        axes = "batch and time steps" if batch_first else "time steps and batch"
        shapes = " and ".join(str(list(x.shape)) for x in inputs)
        raise ValueError(f"input: expected the same {axes} on the first two axes, got {shapes}")
    if resets is not None:
        resets = read_resets(resets, inputs[0].shape[:2], inputs[0].device)
        resets = resets.T if batch_first else resets
    if batch_first:
        inputs = [x.transpose(0, 1) for x in inputs]
    counts = None if lengths is None else read_lengths(lengths, inputs[0].shape[1], True)
    if not torch.compiler.is_compiling() and counts is not None:
        check_lengths(torch.func.debug_unwrap(counts), inputs[0].shape[0])
    return Sequences(inputs, structure, counts, resets, None, batch_first)


def _packed(packs: Sequence[PackedSequence], structure: Structure) -> Sequences:
    packing, inputs = Packing(*packs[0][1:]), [packs[0].data]
    for pack in packs[1:]:
        other = Packing(*pack[1:])
        if not other.lengths().equal(packing.lengths()):
            raise ValueError("input: the packed sequences differ in their lengths")
        ranks = torch.arange(packing.batch, device=pack.data.device)
        alike = other.sort(ranks).equal(packing.sort(ranks))  # equal lengths may be in any order
        inputs.append(pack.data if alike else packing.pack(other.pad(pack.data)))
    return Sequences(inputs, structure, None, None, packs[0], False, packing)


def default_state(cell: nn.Module, batch: int, like: Tensor) -> Tree:
    """Returns the cell's initial_state, or zeros of its hidden_size, or else None."""
    if callable(initial_state := getattr(cell, "initial_state", None)):
        return initial_state(batch)
    if not isinstance(hidden := getattr(cell, "hidden_size", None), int):
        return None
    like = like if like.is_floating_point() else next(cell.parameters(), torch.empty(0))
    zeros = like.new_zeros(batch, hidden)
    return (zeros, torch.zeros_like(zeros)) if isinstance(cell, nn.LSTMCell) else zeros


def read_state(state: Tree, batch: int, like: Structure = LEAF) -> tuple[list[Tensor], Structure]:
    parts, structure = flatten(state, like)
    for part in parts or [state]:
        if not isinstance(part, Tensor):
            raise TypeError(
                f"state: expected a tensor or a tuple of them, got {type(part).__name__}"
            )
        if part.shape[:1] != (batch,):
            raise ValueError(
                f"state: expected a batch of {batch} on the first axis, got {list(part.shape)}"
            )
    return parts, structure


def needs_a_state(cell: nn.Module, cause: str) -> RondelError:
    return RondelError(
        f"{type(cell).__name__} {cause}; pass a state, or give the cell a method "
        "initial_state(batch_size) that returns one"
    )
