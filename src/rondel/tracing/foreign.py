"""Operators that programs lack. torch runs them outside the loop, on all steps' rows at once."""

import math

import torch
from torch import Tensor

from rondel.engine.evaluate import Argument, RowAxis, TorchCall
from rondel.program.values import Value, detach, make
from rondel.tracing.memory import Ids, Memory, is_dense
from rondel.tracing.refusal import Unfusable, mixes_rows
from rondel.tracing.tape import Entry, Window

_TRIAL_ROWS = 4


def varying_axis(window: Window, other: Window, rows: int, what: str) -> RowAxis | None:
    """The axis that is longer or shorter in a trace of other rows."""
    axes = [axis for axis, n in enumerate(window.shape) if n != other.shape[axis]]
    if len(axes) > 1 or any(window.shape[axis] % rows for axis in axes):
        raise mixes_rows(what)
    return RowAxis(axes[0]) if axes else None


def foreign_values(
    entry: Entry, other: Entry, memory: Memory, first: int
) -> list[tuple[Value, Ids | Value]]:
    """For each result from `first` on its value, and what its buffer holds."""
    name = entry.name.strip("_")
    if torch.Tag.nondeterministic_seeded in entry.operator.tags:
        raise Unfusable(
            f"{name} draws random numbers in a way that rondel lacks",
            "build it from rand, randn or bernoulli",
        )
    operands: list[Value] = []
    arguments: list[Argument] = []

    def argument(own: object) -> object:
        if isinstance(own, list):
            return list(map(argument, own))
        if not isinstance(own, Window):
            return own
        value, found = _argument(own, len(operands), memory, name)
        operands.append(value)
        arguments.append(found)
        return found

    args = tuple(map(argument, entry.args))
    kwargs = {key: argument(own) for key, own in entry.kwargs.items()}
    has_rows = any(own.rows for own in arguments)
    found: list[tuple[Value, Ids | Value]] = []
    for k, (window, twin) in enumerate(zip(entry.results, other.results, strict=True)):
        if k < first:
            continue
        if window is None or twin is None or not math.prod(window.shape):
            found.append((make("torch", 0), make("torch", 0)))  # nothing can read it
            continue
        rows = varying_axis(window, twin, memory.rows, name)
        call = TorchCall(
            entry.operator, args, kwargs, k if entry.several else None, rows, entry.mutates
        )
        if bool(rows) != has_rows or (
            rows and not first and not _keeps_rows_apart(call, operands, arguments)
        ):
            raise mixes_rows(name)
        value = make(
            "torch", math.prod(window.shape) // (memory.rows if rows else 1), operands, (call,)
        )
        content = value if window.dtype.is_floating_point else detach(value)
        shape = [
            n // memory.rows if rows and axis == rows.axis else n
            for axis, n in enumerate(window.shape)
        ]
        found.append((value, memory.ids(memory.floats(content, shape), rows) if rows else content))
    return found


def _argument(window: Window, position: int, memory: Memory, name: str) -> tuple[Value, Argument]:
    if memory.is_shared(window):
        value, offset, strides = memory.shared(window)
        whole = value.width == math.prod(window.shape) and is_dense(window.shape, strides)
        return value, Argument(
            position, window.dtype, window.shape, None, None if whole else (offset, strides)
        )
    (floats,), rows = memory.one_row([memory.read(window)], name)
    if rows is None:
        raise Unfusable(f"{name} reads noise that all rows share", "draw noise for each row")
    return memory.value(floats), Argument(position, window.dtype, floats.shape, rows, None)


def _keeps_rows_apart(call: TorchCall, operands: list[Value], arguments: list[Argument]) -> bool:
    """Whether, on random numbers, each row alone gives what it gives among others."""
    generator = torch.Generator().manual_seed(0)

    def random(value: Value, argument: Argument) -> Tensor:
        x = torch.rand(
            _TRIAL_ROWS if argument.rows else 1, value.width, generator=generator, device="cpu"
        )
        return 0.1 + 0.8 * x if argument.dtype.is_floating_point else x.round()

    given = list(map(random, operands, arguments))
    try:
        together = call(given, _TRIAL_ROWS)
        alone = [call([x[row % len(x)][None] for x in given], 1) for row in range(_TRIAL_ROWS)]
        return torch.allclose(together.double(), torch.cat(alone).double(), 1e-4, 1e-4, True)
    except (RuntimeError, ValueError, IndexError):
        return False
