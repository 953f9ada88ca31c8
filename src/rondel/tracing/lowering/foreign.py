"""Operators that programs lack. torch runs them outside the loop, on all steps' rows at once."""

import math

import torch
from torch import Tensor

from rondel.backends.reference.evaluate import Argument, RowAxis, TorchCall
from rondel.ir.ops import Op
from rondel.ir.values import Value, detach, make
from rondel.tracing.entries import Entry, Window
from rondel.tracing.lowering.memory import Ids, Memory, is_dense
from rondel.tracing.refusal import Unfusable, mixes_sequences

_TRIAL_ROWS, _MOST_TRIAL_ROWS = 8, 4096


def varying_axis(window: Window, other: Window, rows: int, what: str) -> RowAxis | None:
    """Returns the axis that is longer or shorter in a trace of other rows."""
    axes = [axis for axis, n in enumerate(window.shape) if n != other.shape[axis]]
    if len(axes) > 1 or any(window.shape[axis] % rows for axis in axes):
        raise mixes_sequences(what)
    return RowAxis(axes[0]) if axes else None


def one_rows_shape(window: Window, axis: RowAxis | None, rows: int) -> tuple[int, ...]:
    return tuple(n // rows if axis and k == axis.axis else n for k, n in enumerate(window.shape))


def has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def foreign_results(
    entry: Entry, other: Entry, memory: Memory, first: int
) -> tuple[list[Value], list[Ids | Value | Unfusable]]:
    """Returns the values of its results from `first` on, and what their buffers hold."""
    name = entry.name.strip("_")
    if torch.Tag.nondeterministic_seeded in entry.operator.tags:
        raise Unfusable(
            f"{name} draws random numbers in a way that rondel lacks",
            "build it from rand, randn or bernoulli",
        )
    if name == "one_hot" and (*entry.args, entry.kwargs.get("num_classes", -1))[1] < 0:
        raise mixes_sequences("one_hot without num_classes")
    if name == "embedding" and any(entry.args[3:4]):
        raise Unfusable("scale_grad_by_freq mixes sequences", "embed the input outside the cell")
    operands: list[Value] = []
    arguments: list[Argument] = []

    def argument(item: object) -> object:
        if isinstance(item, list):
            return list(map(argument, item))
        if not isinstance(item, Window):
            return item
        value, described = _argument(
            item, other.windows[len(operands)], len(operands), memory, name
        )
        operands.append(value)
        arguments.append(described)
        return described

    args = tuple(map(argument, entry.args))
    kwargs = {key: argument(item) for key, item in entry.kwargs.items()}
    has_rows = any(arg.rows for arg in arguments)
    values: list[Value] = []
    contents: list[Ids | Value | Unfusable] = []
    for k, (window, twin) in list(enumerate(zip(entry.results, other.results, strict=True)))[
        first:
    ]:
        rows = window and twin and varying_axis(window, twin, memory.rows, name)
        call = TorchCall(
            entry.operator, args, kwargs, k if entry.several else None, rows or None, entry.mutates
        )
        if (
            window is None
            or bool(rows) != has_rows
            or (rows and not first and not _keeps_rows_apart(call, operands, arguments))
        ):
            contents.append(mixes_sequences(name))  # which matters only if something reads it
            continue
        shape = one_rows_shape(window, call.rows, memory.rows)
        values.append(make(Op.TORCH, math.prod(shape), operands, call))
        content = values[-1] if has_gradient(window.dtype) else detach(values[-1])
        contents.append(memory.ids(memory.floats(content, shape), call.rows) if rows else content)
    return values, contents


def _argument(
    window: Window, twin: Window, position: int, memory: Memory, name: str
) -> tuple[Value, Argument]:
    shared, rows = memory.is_shared(window), varying_axis(window, twin, memory.rows, name)
    if shared and not rows:
        value, offset, strides = memory.shared(window)
        whole = value.width == math.prod(window.shape) and is_dense(window.shape, strides)
        return value, Argument(
            position, window.dtype, window.shape, None, None if whole else (offset, strides)
        )
    (floats,), rows = memory.one_row([memory.read(window)], name, rows if shared else None)
    if rows is None:
        raise Unfusable(f"{name} reads noise that all rows share", "draw noise for each row")
    return memory.value(floats), Argument(position, window.dtype, floats.shape, rows, None)


def _keeps_rows_apart(call: TorchCall, operands: list[Value], arguments: list[Argument]) -> bool:
    """Whether, on random numbers, each row alone gives what it gives among others. There are
    more rows than any integer argument, which may be a place among them, as in `triu(-9)`."""
    places = [abs(n) for n in (*call.args, *call.kwargs.values()) if type(n) is int]
    rows = _TRIAL_ROWS + min(max(places, default=0), _MOST_TRIAL_ROWS)
    checked = [*range(_TRIAL_ROWS // 2), *range(rows - _TRIAL_ROWS // 2, rows)]
    call = call._replace(kwargs={k: v for k, v in call.kwargs.items() if k != "check_errors"})
    generator = torch.Generator().manual_seed(0)

    def random(value: Value, argument: Argument) -> Tensor:
        x = torch.rand(rows if argument.rows else 1, value.width, generator=generator, device="cpu")
        return 0.1 + 0.8 * x if has_gradient(argument.dtype) else x.round()

    samples = list(map(random, operands, arguments))
    try:
        together = call(samples, rows)[checked]
        alone = [call([x[row % len(x)][None] for x in samples], 1) for row in checked]
        return torch.allclose(together + 0.0, torch.cat(alone) + 0.0, 1e-4, 1e-4, True)
    except (RuntimeError, ValueError, IndexError):
        return False
