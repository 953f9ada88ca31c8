"""Programs hold integers as floats. This finds out where those are sure to be exact."""

import math
from collections.abc import Iterable, Sequence

import torch

from rondel.backends.reference.evaluate import evaluate
from rondel.ir.ops import COMPARISONS, Axis, Op
from rondel.ir.values import Depends, Value, order

EXACT_UP_TO = 2**24  # a float32 holds every integer up to here
Span = tuple[float, float]  # the least and the most that a value can be, unless it is NaN
_ANY = (-math.inf, math.inf)
_FIXED: dict[Op, Span] = {
    **dict.fromkeys((*COMPARISONS, Op.SIGMOID), (0, 1)),
    **dict.fromkeys((Op.TANH, Op.SIN, Op.COS, Op.ERF), (-1, 1)),
}


class Spans:
    def __init__(self) -> None:
        self._known: dict[Value, Span] = {}

    def note_truths(self, values: Iterable[Value]) -> None:
        self._known |= dict.fromkeys(values, (0, 1))

    def are_small(self, values: Sequence[Value], most: int = EXACT_UP_TO - 1) -> bool:
        spans = dict(self._known)
        for value in order(values):
            spans[value] = spans.get(value) or _span(value, [spans[arg] for arg in value.args])
        return all(abs(end) <= most for value in values for end in spans[value])


def _hull(numbers: Iterable[float]) -> Span:
    listed = list(numbers)
    return _ANY if any(map(math.isnan, listed)) else (min(listed), max(listed))


def _span(value: Value, spans: Sequence[Span]) -> Span:
    match value.op, spans:
        case Op.NUMBER, _:
            return _hull([value.number])
        case Op.TORCH, _ if value.depends == Depends.NOTHING:  # such as arange
            (x,) = evaluate([value], {}, torch.empty(0, dtype=torch.float32, device="cpu"))
            return _ANY if x.is_complex() else _hull(x.flatten().tolist())
        case Op.LESS, [a, b] if a[1] < b[0]:
            return 1, 1
        case (Op.WHERE, [(1, 1), a, _]) | (Op.CUSTOM, [a, *_]):
            return a
        case (Op.WHERE, [_, *parts]) | (
            Op.SLICE | Op.JOIN | Op.REPEAT | Op.GATHER | Op.DETACH | Op.MAX,
            [*parts],
        ):
            return _hull(end for part in parts for end in part)
    return _arithmetic_span(value, spans)


def _arithmetic_span(value: Value, spans: Sequence[Span]) -> Span:
    match value.op, spans:
        case Op.FLOOR | Op.ROUND, [a]:
            return a[0] - 1, a[1] + 1
        case (Op.ABS | Op.RELU, [a]):
            return 0, max(map(abs, a))
        case Op.FMOD, [_, b]:
            return -max(map(abs, b)), max(map(abs, b))
        case Op.MAXIMUM, [a, b]:
            return max(a[0], b[0]), max(a[1], b[1])
        case Op.MINIMUM, [a, b]:
            return min(a[0], b[0]), min(a[1], b[1])
        case Op.ADD, [a, b]:
            return _hull([a[0] + b[0], a[1] + b[1]])
        case Op.SUB, [a, b]:
            return _hull([a[0] - b[1], a[1] - b[0]])
        case Op.MUL, [a, b]:
            return _hull(x * y for x in a for y in b)
        case Op.DIV, [a, b] if b[0] > 0 or b[1] < 0:
            return _hull(x / y for x in a for y in b)
        case Op.SUM, [a]:
            times = value.attributes(Axis).times
            return a[0] * times, a[1] * times
    return _FIXED.get(value.op, _ANY)
