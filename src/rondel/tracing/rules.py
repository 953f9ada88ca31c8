"""A user's autograd.Function as a value that keeps its own backward."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rondel.program.values import (
    Rule,
    Value,
    custom,
    join,
    order,
    part,
    placed,
    rewrite,
    source,
    with_args,
)
from rondel.tracing.composites import Composites
from rondel.tracing.memory import Memory
from rondel.tracing.refusal import Unfusable, mixes_rows
from rondel.tracing.tape import CustomFunction, Window


def lower_function(
    function: CustomFunction,
    memory: Memory,
    composites: Composites,
    lower_backward: Callable[[], None],
) -> None:
    """Several results are joined into one, as the backward needs all their gradients at once."""
    name = function.name
    found = [memory.one_row([memory.read(window)], name) for window in function.computed]
    pieces = [memory.value(floats) for (floats,), _ in found]
    result = join(pieces)

    def define(windows: Sequence[Window], whole: Value) -> None:
        for window, (offset, piece), ((floats,), rows) in zip(
            windows, placed(pieces), found, strict=True
        ):
            own = part(whole, offset, piece.width)
            memory.define(
                window, memory.ids(memory.floats(own, floats.shape), rows) if rows else own
            )

    seed, itself = source("argument", 0, result.width), source("argument", 1, result.width)
    define(function.seeds, seed)
    define(function.results, itself)
    composites.may_sum_rows = True
    lower_backward()
    composites.may_sum_rows = False

    inputs, gradients = [], []
    for window, gradient in zip(function.inputs, function.gradients, strict=True):
        if gradient is not None and math.prod(gradient.shape):
            pair = np.broadcast_arrays(memory.read(window), memory.read(gradient))
            (own, d_own), _ = memory.one_row(pair, f"the backward of {name}")
            inputs.append(memory.value(own))
            gradients.append(_for_one_row(memory.value(d_own), inputs[-1], name))

    needed = order(gradients)
    inside = {seed, itself}
    for value in needed:
        if not inside.isdisjoint(value.args):
            inside.add(value)
    if lacking := [value for value in inside if value.op == "torch"]:
        operator = lacking[0].attrs[0].operator.overloadpacket.__name__
        raise Unfusable(
            f"the backward of {name} uses {operator}, which the loop lacks",
            "write it with pointwise functions",
        )
    outside = (arg for value in needed if value in inside for arg in value.args)
    read = [
        own
        for own in dict.fromkeys([*outside, *gradients])
        if own not in inside and own.op != "number"
    ]
    named = {own: source("argument", 2 + k, own.width) for k, own in enumerate(read)}
    rule = Rule(
        tuple(rewrite(gradients, lambda value, args: named.get(value) or with_args(value, args)))
    )
    define(function.results, custom(result, inputs, read, rule))


def _for_one_row(gradient: Value, of: Value, name: str) -> Value:
    """A weight's gradient may be summed over the rows, which the kernels do in any case."""
    if all(value.op != "row_sum" for value in order([gradient])):
        return gradient
    if not of.shared or not _is_linear_in_sums(gradient):
        raise mixes_rows(f"the backward of {name}")
    return rewrite(
        [gradient], lambda own, args: args[0] if own.op == "row_sum" else with_args(own, args)
    )[0]


def _is_linear_in_sums(value: Value) -> bool:
    if value.op == "row_sum":
        return all(own.op != "row_sum" for own in order(value.args))
    if value.op in ("mul", "div"):
        a, b = value.args
        a, b = (b, a) if value.op == "mul" and a.shared else (a, b)
        return b.shared and _is_linear_in_sums(a)
    linear = value.op in ("add", "sub", "sum", "slice", "repeat", "join", "detach")
    return linear and all(map(_is_linear_in_sums, value.args))
