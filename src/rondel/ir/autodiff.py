"""A step's backward pass, which is a program too: its state is the gradient of the state."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

from rondel.ir import values
from rondel.ir.values import (
    Block,
    Program,
    Value,
    join,
    make,
    number,
    order,
    part,
    placed,
    pointwise,
    repeat,
    source,
    substitute,
    where,
)

Piece = tuple[int, Value]  # a contribution to a gradient, from this offset on
Formula = Callable[..., Sequence[Value | None]]


class MatrixGradient(NamedTuple):
    """The sum over frames of the outer product of two values."""

    weight: int
    block: Block
    operand: Value
    d_result: Value


class Derivative(NamedTuple):
    """Its input k is the gradient of output k, and its state k that of state k after the step.
    `recalled` stands for the forward values that it reads."""

    states: list[Value]
    sources: dict[Value, Value]  # the gradient of each input and constant that has one
    vectors: list[tuple[int, int, Value]]  # a weight, an offset in it, and what is summed there
    matrices: list[MatrixGradient]


def recalled(value: Value) -> Value:
    """A forward value, as backward reads it."""
    if value.depends < values.Depends.INPUT:
        return value
    return make("recalled", value.width, [source("record", -1, 0)], (value,))


def _maximum(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [pointwise("maximum_back", g, a, b), pointwise("maximum_back", g, b, a)]


def _bell(g: Value, a: Value, height: float) -> list[Value]:
    return [pointwise("exp", -(a * a)) * (height / math.sqrt(math.pi)) * g]


def _power(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    slope = where(b, g * b * pointwise("pow", a, b - 1.0), 0.0)
    flat = pointwise("equal", a, 0.0) * (b >= 0.0)
    return [slope, where(flat, 0.0, g * y * pointwise("log", a))]


# From the gradient g of the result y, and the operands, to the operands' gradients.
_POINTWISE: dict[str, Formula] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -(g / b * y)],
    "pow": _power,
    "fmod": lambda g, y, a, b: [g, g * pointwise("round", (y - a) / b)],
    "maximum": _maximum,
    "minimum": lambda g, y, a, b: _maximum(g, y, a, b)[::-1],
    "where": lambda g, y, c, a, b: [None, where(c, g, 0.0), where(c, 0.0, g)],
    "abs": lambda g, y, a: [g * ((a > 0.0) - (a < 0.0))],
    "sqrt": lambda g, y, a: [g * 0.5 / y],
    "exp": lambda g, y, a: [g * y],
    "expm1": lambda g, y, a: [g * (y + 1.0)],
    "log": lambda g, y, a: [g / a],
    "log1p": lambda g, y, a: [g / (a + 1.0)],
    "sin": lambda g, y, a: [g * pointwise("cos", a)],
    "cos": lambda g, y, a: [-(g * pointwise("sin", a))],
    "atan": lambda g, y, a: [g / (a * a + 1.0)],
    "erf": lambda g, y, a: _bell(g, a, 2),
    "erfc": lambda g, y, a: _bell(g, a, -2),
    "relu": lambda g, y, a: [pointwise("relu_back", g, y)],
    "softplus": lambda g, y, a: [g * pointwise("sigmoid", a)],
    "sigmoid": lambda g, y, a: [pointwise("sigmoid_back", g, y)],
    "tanh": lambda g, y, a: [pointwise("tanh_back", g, y)],
}


def _contract(value: Value, g: Value, a: Value, b: Value) -> list[Value]:
    groups, m, k, n, a_transposed, b_transposed = value.attrs
    if a_transposed:
        d_a = values.contract(b, g, (groups, k, n, m), (b_transposed, True))
    else:
        d_a = values.contract(g, b, (groups, m, n, k), (False, not b_transposed))
    if b_transposed:
        return [d_a, values.contract(g, a, (groups, n, m, k), (True, a_transposed))]
    return [d_a, values.contract(a, g, (groups, k, m, n), (not a_transposed, False))]


def _operand_gradients(value: Value, g: Value) -> Sequence[Value | None]:
    y, args = recalled(value), [recalled(arg) for arg in value.args]
    match value.op:
        case "repeat":
            return [values.reduce("sum", g, *value.attrs[1:])]
        case "sum":
            return [repeat(g, *value.attrs[1:])]
        case "max":
            winners = pointwise("equal", args[0], repeat(y, *value.attrs[1:]))
            share = g / values.reduce("sum", winners, *value.attrs[1:])
            return [winners * repeat(share, *value.attrs[1:])]
        case "lerp":  # forward may keep the difference, in place of both ends
            return [(1.0 - args[2]) * g, g * args[2], recalled(value.args[1] - value.args[0]) * g]
        case "gather":
            return [make("scatter", args[0].width, [g], value.attrs)]
        case "contract":
            return _contract(value, g, *args)
        case "product":
            return [values.product(g, args[2:], [block.transposed() for block in value.attrs]), g]
        case "custom":
            gradients = value.attrs[0].gradients
            given = [g, recalled(value.args[0]), *args[1 + len(gradients) :]]
            named = {source("argument", i, arg.width): arg for i, arg in enumerate(given)}
            return [None, *substitute(gradients, named)]
    return _POINTWISE[value.op](g, y, *args)


def _total(pieces: Sequence[Piece], width: int) -> Value:
    cuts = sorted({0, width, *(at for start, g in pieces for at in (start, start + g.width))})

    def between(begin: int, end: int) -> Value:
        terms = (
            part(g, begin - start, end - begin)
            for start, g in pieces
            if start <= begin < start + g.width
        )
        return functools.reduce(operator.add, terms, number(0, end - begin))

    return join(itertools.starmap(between, itertools.pairwise(cuts)))


def _contributions(value: Value, pieces: Sequence[Piece]) -> Iterator[tuple[Value, Piece]]:
    if value.op == "slice":
        yield from ((value.args[0], (value.attrs[0] + start, g)) for start, g in pieces)
        return
    g = _total(pieces, value.width)
    if value.op == "join":
        yield from ((arg, (0, part(g, start, arg.width))) for start, arg in placed(value.args))
        return
    for arg, d_arg in zip(value.args, _operand_gradients(value, g), strict=False):
        if d_arg is not None and not values.is_number(d_arg, 0):
            yield arg, (0, d_arg)


def differentiate(program: Program, wanted: Set[Value]) -> Derivative:
    """`wanted` holds the weights, inputs and constants whose gradients are asked for."""
    forward, reaching = order(program.results), set(wanted)
    for value in forward:
        if value.op == "state" or (value.differentiable and not reaching.isdisjoint(value.args)):
            reaching.add(value)

    pieces: dict[Value, list[Piece]] = defaultdict(list)
    for kind, results in (("input", program.outputs), ("state", program.states)):
        for k, result in enumerate(results):
            pieces[result].append((0, source(kind, k, result.width)))

    found = Derivative([number(0, state.width) for state in program.states], {}, [], [])
    for value in reversed(forward):
        shares = pieces[value]
        if value not in reaching or not shares:
            continue
        if value.op == "weight":
            found.vectors.extend((value.attrs[0], start, g) for start, g in shares)
        elif value.op == "state":
            found.states[value.attrs[0]] = _total(shares, value.width)
        elif value in wanted:
            found.sources[value] = _total(shares, value.width)
        else:
            for arg, piece in _contributions(value, shares):
                pieces[arg].append(piece)
        if value.op == "product":
            operand, g = recalled(value.args[0]), _total(shares, value.width)
            found.matrices.extend(
                MatrixGradient(
                    weight.attrs[0], block, operand, part(g, block.column, block.columns)
                )
                for weight, block in zip(value.args[2:], value.attrs, strict=True)
                if weight in wanted
            )
    return found
