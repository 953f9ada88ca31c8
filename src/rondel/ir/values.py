"""A program's values: operations on the vectors of one row at one step.

Values never change, and equal ones are one object. So a computation that is written twice is done
once, and two programs are equal if their results are the same objects.
"""

import enum
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Depends(enum.IntFlag):
    """What a value is computed from, in the order in which these become known."""

    NOTHING = 0
    WEIGHT = 1
    CONSTANT = 2  # differs between rows, and holds for the whole call
    INPUT = 4
    STATE = 8


SOURCES = {
    "weight": Depends.WEIGHT,
    "constant": Depends.CONSTANT,
    "input": Depends.INPUT,
    "state": Depends.STATE,
    # Only in backward:
    "record": Depends.INPUT,  # what forward kept
    "argument": Depends.INPUT,  # of a Rule
}
COMPARISONS = ("less", "less_equal", "equal")  # they give 1 or 0
_UNARY = """abs floor round sqrt exp expm1 log log1p sin cos atan erf erfc relu softplus sigmoid
    tanh"""
# The number of operands of each.
POINTWISE = (
    dict.fromkeys(_UNARY.split(), 1)
    | dict.fromkeys(("add", "sub", "mul", "div", "pow", "fmod", "maximum", "minimum"), 2)
    | dict.fromkeys(COMPARISONS, 2)
    | {"where": 3, "lerp": 3}
)
_WITHOUT_GRADIENT = {"detach", "floor", "round", *COMPARISONS}

Attributes = tuple[Any, ...]  # what they are depends on the operation


class Value:
    """`width` floats. Made by `make`, or by the functions below, which say what `attrs` hold."""

    __slots__ = ("__weakref__", "args", "attrs", "depends", "differentiable", "op", "width")

    def __init__(self, op: str, width: int, args: tuple["Value", ...], attrs: Attributes) -> None:
        self.op, self.width, self.args, self.attrs = op, width, args, attrs
        self.depends: Depends = SOURCES.get(op, Depends.NOTHING)
        for arg in args:
            self.depends |= arg.depends
        self.differentiable: bool = op in SOURCES or op == "custom"
        if op not in _WITHOUT_GRADIENT:
            self.differentiable |= any(arg.differentiable for arg in args)

    @property
    def shared(self) -> bool:
        """Whether it is the same for all rows and steps."""
        return self.depends <= Depends.WEIGHT

    def __add__(self, other: "Operand") -> "Value":
        return pointwise("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return pointwise("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return pointwise("sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return pointwise("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return pointwise("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return pointwise("div", other, self)

    def __neg__(self) -> "Value":
        return self * -1.0

    def __lt__(self, other: "Operand") -> "Value":
        return pointwise("less", self, other)

    def __le__(self, other: "Operand") -> "Value":
        return pointwise("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Value":
        return pointwise("less", other, self)

    def __ge__(self, other: "Operand") -> "Value":
        return pointwise("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | float


class Block(NamedTuple):
    """A rectangle of a product's matrix, and where it lies in a weight."""

    row: int
    column: int
    rows: int
    columns: int
    offset: int
    row_stride: int
    column_stride: int

    def runs_across(self) -> bool:
        """Whether its rows are runs of floats that do not overlap."""
        return self.column_stride == 1 and self.row_stride >= (self.columns if self.rows > 1 else 1)

    def is_plain(self) -> bool:
        """Whether a product can take it."""
        return self.runs_across() or self.transposed().runs_across()

    def transposed(self) -> "Block":
        row, column, rows, columns, offset, row_stride, column_stride = self
        return Block(column, row, columns, rows, offset, column_stride, row_stride)


class Rule(NamedTuple):
    """A hand-written derivative. Its argument 0 is the result's gradient, 1 the result, and the
    others are the values that `custom` was told it reads."""

    gradients: tuple[Value, ...]  # of each input


class Program(NamedTuple):
    """One step. The widths are those of the sources that its values may read."""

    inputs: tuple[int, ...]
    constants: tuple[int, ...]
    weights: tuple[int, ...]
    outputs: tuple[Value, ...]
    states: tuple[Value, ...]  # after the step

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs + self.states

    def with_results(self, results: Sequence[Value]) -> "Program":
        count = len(self.outputs)
        return self._replace(outputs=tuple(results[:count]), states=tuple(results[count:]))


_made: weakref.WeakValueDictionary[object, Value] = weakref.WeakValueDictionary()


def make(op: str, width: int, args: Sequence[Value] = (), attrs: Attributes = ()) -> Value:
    # By their text, as 1 == 1.0 and NaN != NaN.
    key = op, width, tuple(args), repr(attrs)
    return _made.get(key) or _made.setdefault(key, Value(op, width, tuple(args), attrs))


def source(kind: str, index: int, width: int) -> Value:
    return make(kind, width, (), (index,))


def number(value: float, width: int) -> Value:
    return make("number", width, (), (float(value),))


def is_number(value: Value, which: float) -> bool:
    return value.op == "number" and value.attrs[0] == which


def pointwise(op: str, *operands: Operand) -> Value:
    width = next(operand.width for operand in operands if isinstance(operand, Value))
    args = [
        operand if isinstance(operand, Value) else number(operand, width) for operand in operands
    ]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if op == "sub" and repr(args[1].attrs) == "(-0.0,)":  # which turns -0 into 0
        neutral = None
    if neutral is not None and is_number(args[1], neutral):
        return args[0]
    if neutral is not None and op in ("add", "mul") and is_number(args[0], neutral):
        return args[1]
    return make(op, width, args)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return pointwise("where", condition, chosen, otherwise)


def detach(x: Value) -> Value:
    return make("detach", x.width, [x]) if x.differentiable else x


def custom(result: Value, inputs: Sequence[Value], read: Sequence[Value], rule: Rule) -> Value:
    """`result`, whose gradient goes to `inputs` by the rule."""
    return make("custom", result.width, [result, *inputs, *read], (rule,))


def part(x: Value, start: int, width: int) -> Value:
    """x[start : start + width]."""
    if width == x.width:
        return x
    if x.op == "number":
        return number(x.attrs[0], width)
    if x.op == "slice":
        return part(x.args[0], x.attrs[0] + start, width)
    if x.op == "join":
        for offset, piece in placed(x.args):
            if offset <= start and start + width <= offset + piece.width:
                return part(piece, start - offset, width)
    return make("slice", width, [x], (start,))


def placed(pieces: Iterable[Value]) -> list[tuple[int, Value]]:
    """Each piece, with its offset if they are joined."""
    found, offset = [], 0
    for piece in pieces:
        found.append((offset, piece))
        offset += piece.width
    return found


def join(pieces: Iterable[Value]) -> Value:
    joined: list[Value] = []
    for piece in (each for item in pieces for each in (item.args if item.op == "join" else [item])):
        merged = _merged(joined[-1], piece) if joined else None
        if merged:
            joined[-1] = merged
        else:
            joined.append(piece)
    return joined[0] if len(joined) == 1 else make("join", sum(p.width for p in joined), joined)


def _merged(left: Value, right: Value) -> Value | None:
    width = left.width + right.width
    if left.op == right.op == "number" and repr(left.attrs) == repr(right.attrs):
        return number(left.attrs[0], width)
    adjacent = left.op == right.op == "slice" and left.attrs[0] + left.width == right.attrs[0]
    return (
        part(left.args[0], left.attrs[0], width) if adjacent and left.args == right.args else None
    )


def repeat(x: Value, times: int, inner: int = 1) -> Value:
    """result[o, t, i] = x[o, i], for `times` t and `inner` i."""
    if x.op == "number":
        return number(x.attrs[0], x.width * times)
    if times == 1:
        return x
    return make("repeat", x.width * times, [x], (x.width // inner, times, inner))


def reduce(op: str, x: Value, times: int, inner: int = 1) -> Value:
    """result[o, i] = the "sum" or the "max" over t of x[o, t, i]."""
    width = x.width // times
    return x if times == 1 else make(op, width, [x], (width // inner, times, inner))


def gather(x: Value, indices: Sequence[int]) -> Value:
    return make("gather", len(indices), [x], tuple(indices))


def contract(
    a: Value, b: Value, sizes: tuple[int, int, int, int], transposed: tuple[bool, bool]
) -> Value:
    """For sizes (g, m, k, n), the g products of an m × k by a k × n matrix within a row."""
    groups, rows, _, columns = sizes
    return make("contract", groups * rows * columns, [a, b], (*sizes, *map(int, transposed)))


def product(
    x: Value, weights: Sequence[Value], blocks: Sequence[Block], addend: Value | None = None
) -> Value:
    """x times a matrix, plus the addend. Each block lies in the shared value that goes with it."""
    width = blocks[-1].column + blocks[-1].columns
    return make("product", width, [x, addend or number(0, width), *weights], tuple(blocks))


def lookup(token: Value, table: Value, width: int) -> Value:
    """The table's row of that number, or its first for a number that it lacks. No derivative."""
    return make("lookup", width, [token, table])


def order(results: Iterable[Value]) -> list[Value]:
    """All that the results need, each after its arguments."""
    done: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(results))]
    while stack:
        value, ready = stack.pop()
        if ready:
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            stack += ((arg, False) for arg in reversed(value.args))
    return list(done)


def uses(results: Sequence[Value]) -> Counter[Value]:
    return Counter([*results, *(arg for value in order(results) for arg in value.args)])


def with_args(value: Value, args: Sequence[Value]) -> Value:
    if value.op == "slice":
        return part(args[0], value.attrs[0], value.width)
    if value.op == "join":
        return join(args)
    return value if tuple(args) == value.args else make(value.op, value.width, args, value.attrs)


def rewrite(
    results: Sequence[Value], change: Callable[[Value, Sequence[Value]], Value]
) -> list[Value]:
    """Replaces each value by change(the value, its replaced arguments)."""
    new: dict[Value, Value] = {}
    for value in order(results):
        new[value] = change(value, [new[arg] for arg in value.args])
    return [new[value] for value in results]


def substitute(results: Sequence[Value], changes: Mapping[Value, Value]) -> list[Value]:
    return rewrite(results, lambda value, args: changes.get(value) or with_args(value, args))


def forward_only(results: Sequence[Value]) -> list[Value]:
    """Without the marks that only steer gradients."""

    def strip(value: Value, args: Sequence[Value]) -> Value:
        return args[0] if value.op in ("detach", "custom") else with_args(value, args)

    return rewrite(results, strip)
