"""A step's backward pass, which is a program too: its state is the gradient of the state."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from rondel.ir import values
from rondel.ir.ops import Axis, Block, Bmm, Indices, Op, Recalled, Rule
from rondel.ir.values import (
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
)

Piece = tuple[int, Value]  # a contribution to a gradient, from this offset on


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
    """Returns a forward value, as backward reads it."""
    if value.depends < values.Depends.INPUT:
        return value
    return make(Op.RECALLED, value.width, [source(Op.RECORD, -1, 0)], Recalled(value))


def _bmm_gradients(value: Value, g: Value, a: Value, b: Value) -> list[Value]:
    groups, m, k, n, a_transposed, b_transposed = value.attributes(Bmm)
    if a_transposed:
        d_a = values.bmm(b, g, (groups, k, n, m), (bool(b_transposed), True))
    else:
        d_a = values.bmm(g, b, (groups, m, n, k), (False, not b_transposed))
    if b_transposed:
        return [d_a, values.bmm(g, a, (groups, n, m, k), (True, bool(a_transposed)))]
    return [d_a, values.bmm(a, g, (groups, k, m, n), (not a_transposed, False))]


def _operand_gradients(value: Value, g: Value) -> Sequence[Value | None]:
    y, args = recalled(value), [recalled(arg) for arg in value.args]
    match value.op:
        case Op.REPEAT:
            axis = value.attributes(Axis)
            return [values.reduce(Op.SUM, g, axis.times, axis.inner)]
        case Op.SUM:
            axis = value.attributes(Axis)
            return [repeat(g, axis.times, axis.inner)]
        case Op.MAX:
            _, times, inner = value.attributes(Axis)
            winners = pointwise(Op.EQUAL, args[0], repeat(y, times, inner))
            share = g / values.reduce(Op.SUM, winners, times, inner)
            return [winners * repeat(share, times, inner)]
        case Op.GATHER:
            return [make(Op.SCATTER, args[0].width, [g], Indices(value.indices))]
        case Op.BMM:
            return _bmm_gradients(value, g, *args)
        case Op.MATMUL:
            return [values.matmul(g, args[2:], [block.transposed() for block in value.blocks]), g]
        case Op.CUSTOM:
            gradients = value.attributes(Rule).gradients
            read = [g, recalled(value.args[0]), *args[1 + len(gradients) :]]
            named = {source(Op.ARGUMENT, i, arg.width): arg for i, arg in enumerate(read)}
            return [None, *substitute(gradients, named)]
        case Op.LERP:  # forward may keep the difference, in place of both ends
            start, end, _ = value.args
            args[:2] = number(0, value.width), recalled(end - start)
    assert value.op.derivative is not None
    return value.op.derivative(g, y, *args)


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
    if value.op is Op.SLICE:
        yield from ((value.args[0], (value.start + start, g)) for start, g in pieces)
        return
    g = _total(pieces, value.width)
    if value.op is Op.JOIN:
        yield from ((arg, (0, part(g, start, arg.width))) for start, arg in placed(value.args))
        return
    for arg, d_arg in zip(value.args, _operand_gradients(value, g), strict=False):
        if d_arg is not None and not values.is_number(d_arg, 0):
            yield arg, (0, d_arg)


def differentiate(program: Program, wanted: Set[Value]) -> Derivative:
    """Derives a step's backward pass. `wanted` holds the weights, inputs and constants whose
    gradients are asked for."""
    forward, reaching = order(program.results), set(wanted)
    for value in forward:
        if value.op is Op.STATE or (value.differentiable and not reaching.isdisjoint(value.args)):
            reaching.add(value)

    pieces: dict[Value, list[Piece]] = defaultdict(list)
    for kind, results in ((Op.INPUT, program.outputs), (Op.STATE, program.states)):
        for k, result in enumerate(results):
            pieces[result].append((0, source(kind, k, result.width)))

    derivative = Derivative([number(0, state.width) for state in program.states], {}, [], [])
    for value in reversed(forward):
        shares = pieces[value]
        if value not in reaching or not shares:
            continue
        if value.op is Op.WEIGHT:
            derivative.vectors.extend((value.position, start, g) for start, g in shares)
        elif value.op is Op.STATE:
            derivative.states[value.position] = _total(shares, value.width)
        elif value in wanted:
            derivative.sources[value] = _total(shares, value.width)
        else:
            for arg, piece in _contributions(value, shares):
                pieces[arg].append(piece)
        if value.op is Op.MATMUL:
            operand, g = recalled(value.args[0]), _total(shares, value.width)
            derivative.matrices.extend(
                MatrixGradient(
                    weight.position, block, operand, part(g, block.column, block.columns)
                )
                for weight, block in zip(value.args[2:], value.blocks, strict=True)
                if weight in wanted
            )
    return derivative
