"""A step as pieces of its values, each of which the blocks of a tile hold in their registers.

Unit u of every piece lies in the same lane of the same block, so pointwise operations need no
exchange. All others read their operands from memory: a sequence, a constant, a weight, or the
scratch buffer, to which blocks write a value before a grid barrier. One block alone multiplies and
sums in its registers. A piece of width 1 is the same in all lanes.
"""

import graphlib
import itertools
from collections import Counter
from typing import NamedTuple

from rondel.backends.triton.ops import CODE_FOR_OP
from rondel.ir.ops import Op
from rondel.ir.values import Program, Value, order, placed, source

MOST_PIECES = 2000
_LARGEST_TABLE = 1 << 24  # of the places that a scatter sums
_MOST_CHOPS = 8  # into which one value is chopped, so that a wide one does not unroll without end
IN_MEMORY = (Op.INPUT, Op.CONSTANT, Op.WEIGHT)
_MIXING = (Op.MATMUL, Op.REPEAT, Op.SUM, Op.MAX, Op.GATHER, Op.SCATTER, Op.BMM)
_KNOWN = {*IN_MEMORY, *CODE_FOR_OP, *_MIXING, Op.STATE, Op.NUMBER, Op.SLICE, Op.JOIN}


class Piece(NamedTuple):
    value: Value
    start: int
    width: int


class Needs(NamedTuple):
    pieces: list[Piece]  # in registers
    values: list[Value]  # in memory


class CannotServe(RuntimeError):
    """The kernels do not take this program, or this device."""


def refusal(reason: str) -> CannotServe:
    return CannotServe(f"the cuda backend cannot serve: {reason}")


def piece(value: Value, start: int, width: int) -> Piece:
    """Returns the same range in the value that computes it, behind any slices and joins."""
    while True:
        if value.op is Op.SLICE:
            value, start = value.args[0], start + value.start
            continue
        holders = placed(value.args) if value.op is Op.JOIN else []
        holding = [(at, arg) for at, arg in holders if at <= start <= at + arg.width - width]
        if not holding:
            return Piece(value, start, width)
        value, start = holding[0][1], start - holding[0][0]


def in_memory(value: Value) -> bool:
    return piece(value, 0, value.width).value.op in IN_MEMORY


class Division:
    """Where a program's values are cut. `span` is the width of the widest piece."""

    def __init__(self, program: Program) -> None:
        self.program, self._cuts = program, dict[Value, set[int]]()
        values = order(program.results)
        for value in values:
            _check(value)
            self._cuts[value] = {0, value.width, *self._inner_cuts(value)}
            _check_count(len(self._cuts[value]))
        computed = [*program.results, *(value for value in values if not in_memory(value))]
        self.span = max(
            *map(self._widest, program.states), -(-max(map(self._widest, computed)) // _MOST_CHOPS)
        )
        self._new = {source(Op.STATE, k, x.width): x for k, x in enumerate(program.states)}

    def ranges(self, value: Value) -> list[tuple[int, int]]:
        """Returns the start and the width of each piece."""
        return [
            (start, min(self.span, end - start))
            for begin, end in itertools.pairwise(sorted(self._cuts[value]))
            for start in range(begin, end, self.span)
        ]

    def pieces(self, value: Value) -> list[tuple[int, Piece]]:
        """Returns each with its offset in the value. A state is cut as its successor is."""
        ranges = self.ranges(self._new.get(value, value))
        return [(start, piece(value, start, width)) for start, width in ranges]

    def _widest(self, value: Value) -> int:
        return max(end - begin for begin, end in itertools.pairwise(sorted(self._cuts[value])))

    def _inner_cuts(self, value: Value) -> set[int]:
        if value.op is Op.JOIN:
            return {at + cut for at, arg in placed(value.args) for cut in self._cuts[arg]}
        if value.op is Op.SLICE:
            moved = (cut - value.start for cut in self._cuts[value.args[0]])
            return {cut for cut in moved if 0 < cut < value.width}
        return {cut for arg in _by_unit(value) for cut in self._cuts[arg]}

    def needs(self, wanted: Piece, alone: bool) -> Needs:
        """`alone` says that one block has all units."""
        value, start, width = wanted
        pieces = [piece(arg, start, width) for arg in _by_unit(value)]
        if value.op is Op.STATE:
            carried = (start, width) in self.ranges(self._new[value])
            return Needs([], [] if carried else [value])
        if value.op is Op.JOIN:
            return Needs([], [value])
        if value.op is Op.REPEAT and value.args[0].width == 1:
            return Needs([piece(value.args[0], 0, 1)], [])
        if alone and (value.op is Op.MATMUL or (value.op in (Op.SUM, Op.MAX) and value.width == 1)):
            return Needs([*pieces, *(each for _, each in self.pieces(value.args[0]))], [])
        read = value.args[:1] if value.op is Op.MATMUL else value.args
        return Needs(pieces, list(read) if value.op in _MIXING else [])


class Schedule:
    """`rounds` has the pieces to compute between barriers, and the values to publish after them."""

    def __init__(self, division: Division, alone: bool) -> None:
        self.division, self.alone, self.needs = division, alone, dict[Piece, Needs]()
        waits: dict[Piece | Value, list[Piece | Value]] = {}
        left: list[Piece | Value] = [
            each for value in division.program.results for _, each in division.pieces(value)
        ]
        while left:
            if (item := left.pop()) in waits:
                continue
            if isinstance(item, Piece):
                needs = self.needs[item] = division.needs(item, alone)
                waits[item] = [*needs.pieces, *itertools.filterfalse(in_memory, needs.values)]
            else:
                waits[item] = [each for _, each in division.pieces(item)]
            left += waits[item]
            _check_count(len(self.needs))

        ready: dict[Piece | Value, int] = {}  # after how many barriers
        for item in graphlib.TopologicalSorter(waits).static_order():
            before = max((ready[other] for other in waits[item]), default=0)
            ready[item] = before + isinstance(item, Value)
        self.barriers = max(ready.values())
        self.rounds = [
            (
                [item for item in ready if isinstance(item, Piece) and ready[item] == k],
                [item for item in ready if isinstance(item, Value) and ready[item] == k + 1],
            )
            for k in range(self.barriers + 1)
        ]

    def operand_ranges(self, operand: Value) -> list[tuple[int, int]]:
        """Returns the ranges in which a matmul, or a sum over the row, takes it."""
        if self.alone:
            return [(start, each.width) for start, each in self.division.pieces(operand)]
        span = self.division.span
        return [
            (start, min(span, operand.width - start)) for start in range(0, operand.width, span)
        ]


def _by_unit(value: Value) -> tuple[Value, ...]:
    """Returns the arguments of which it reads each unit for the same unit."""
    return value.args[1:2] if value.op is Op.MATMUL else value.args * (value.op in CODE_FOR_OP)


def _check_count(pieces: int) -> None:
    if pieces > MOST_PIECES:
        raise refusal(f"a pass of its step has more than {MOST_PIECES:,} operations")


def _check(value: Value) -> None:
    """Only known operations and whole numbers are let through to the source of a kernel."""
    if value.op not in _KNOWN:
        raise refusal(f"the kernels lack {value.op}")
    numbers = () if value.op in (Op.NUMBER, Op.MATMUL) else value.attrs
    if value.op in (Op.GATHER, Op.SCATTER):
        numbers = value.indices
    if not all(type(number) is int for number in (value.width, *numbers)):
        raise refusal(f"a size of {value.op} is not a whole number")
    if value.op is Op.SCATTER and max(Counter(numbers).values()) * value.width > _LARGEST_TABLE:
        raise refusal(f"the gradient of an index needs more than {_LARGEST_TABLE:,} places")
    if value.op is Op.MATMUL and any(weight.op is not Op.WEIGHT for weight in value.args[2:]):
        raise refusal("a matrix in its step is not a weight")
