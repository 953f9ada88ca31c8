"""Truncated backpropagation through time: cutting a sequence, and the gradient, into windows."""

from collections.abc import Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

State = TypeVar("State")


def windows(sequence: Any, batch_size: int, length: int) -> Iterator[Tensor]:
    """Yields windows [length, batch_size, ...] of a tensor, array or list, in order.

    Row r starts at item r * (len(sequence) // batch_size), and each window goes on where the one
    before it ended, so a state can be carried along. The last window may be shorter, and the
    len(sequence) % batch_size items left over are dropped.
    """
    sequence = torch.as_tensor(sequence)
    if length < 1:
        raise ValueError(f"length: expected at least 1, got {length}")
    if not 1 <= batch_size <= len(sequence):
        raise ValueError(
            f"batch_size: expected 1 to {len(sequence)}, the sequence's length, got {batch_size}"
        )
    steps = len(sequence) // batch_size
    rows = sequence[: batch_size * steps].unflatten(0, (batch_size, steps)).transpose(0, 1)
    return (rows[start : start + length].contiguous() for start in range(0, steps, length))


def detach(state: State) -> State:
    """The same state, cut off from its history: a tensor, None, or tuples and lists of them."""
    if state is None:
        return state
    if isinstance(state, Tensor):
        return cast(State, state.detach())
    if isinstance(state, tuple | list):
        return cast(State, getattr(state, "_make", type(state))([detach(part) for part in state]))
    raise TypeError(f"state: expected a tensor, a tuple or a list, got {type(state).__name__}")
