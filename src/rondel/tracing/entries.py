"""What a tape holds: torch's operators, on windows into numbered buffers.

Views leave no entry, as they only make other windows. An operator that works in place has the
window that it writes as its result.
"""

from typing import Any, NamedTuple

import torch

from rondel.torch_private import OpOverload, mutates


class Window(NamedTuple):
    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    tracked: bool  # whether a gradient would flow into it


class Entry(NamedTuple):
    operator: OpOverload
    args: tuple[Any, ...]  # the operator's, with a Window or a Known for each tensor
    kwargs: dict[str, Any]
    results: tuple[Window | None, ...]
    several: bool  # whether it returns a tuple or a list

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__.removesuffix("_")

    @property
    def mutates(self) -> bool:
        return mutates(self.operator)

    @property
    def windows(self) -> list[Window]:
        """The windows among its arguments."""
        nested = (
            arg if isinstance(arg, list) else [arg] for arg in (*self.args, *self.kwargs.values())
        )
        return [item for items in nested for item in items if isinstance(item, Window)]


class CustomFunction(NamedTuple):
    """Follows the entries of an autograd.Function's forward. Its results get new buffers."""

    name: str
    computed: list[Window]
    results: list[Window]
    inputs: list[Window]
    # Its backward: from seeds, one for each result, to a gradient for each input.
    seeds: list[Window]
    backward: list[Entry]
    gradients: list[Window | None]
