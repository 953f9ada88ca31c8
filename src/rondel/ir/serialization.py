"""A cell's program as JSON. What is read comes from a stranger, so every number is checked."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from rondel.errors import FormatError
from rondel.ir.built_in import BuiltIn
from rondel.ir.values import (
    POINTWISE,
    Block,
    Depends,
    Program,
    Rule,
    Value,
    make,
    order,
    source,
)
from rondel.parsing import Json, entry, fits, parsing

MOST_VALUES = 20_000
MOST_FLOATS = 1 << 24  # of one row, over all values but the weights
_LARGEST_WEIGHT = 1 << 30
_NAME = re.compile(r"[\w.]{1,200}")
_READ_IN_PLACE = ("product", "slice", "lookup", "cell")
_Values = list[tuple[str, int, list[int], list[object]]]  # operation, width, arguments, attributes


class StoredCell(NamedTuple):
    """A step with one input and one output. Its weights and its first state are stored beside it,
    as `weights.K` and `initial.K`."""

    name: str  # of the class that it came from
    weight_names: tuple[str, ...]
    program: Program

    def sizes(self) -> dict[str, int]:
        """Of each tensor that goes with it."""
        weights = {f"weights.{k}": size for k, size in enumerate(self.program.weights)}
        return weights | {f"initial.{k}": part.width for k, part in enumerate(self.program.states)}

    def to_json(self) -> Json:
        program = self.program
        values, results = _write_values(program.results)
        about = {"name": self.name, "input": program.inputs[0]}
        weights = [list(pair) for pair in zip(self.weight_names, program.weights, strict=True)]
        return about | {
            "weights": weights,
            "values": values,
            "output": results[0],
            "states": results[1:],
        }

    @classmethod
    def from_json(cls, stored: Json, whole_model: bool = False) -> "StoredCell":
        """Raises a FormatError unless all fits. A whole model's step may also look tokens up,
        and hold built-in cells."""
        names = tuple(name for name, _ in entry(stored, "weights", list[tuple[str, int]]))
        _require(all(map(_NAME.fullmatch, (entry(stored, "name", str), *names))), "name")
        weights = tuple(_whole(size, 1, _LARGEST_WEIGHT) for _, size in stored["weights"])
        inputs = (_whole(entry(stored, "input"), 1, MOST_FLOATS),)
        values = _Reader(whole_model).read(entry(stored, "values", _Values))
        results = entry(stored, "output"), *entry(stored, "states", list)
        output, *states = (_item(values, k) for k in results)
        _require(bool(states), "state")
        widths = {"weight": weights, "input": inputs, "state": [part.width for part in states]}
        _check_sources(values, widths)
        return cls(stored["name"], names, Program(inputs, (), weights, (output,), tuple(states)))


def _write_values(results: Sequence[Value]) -> tuple[list[Json], list[int]]:
    places = {value: k for k, value in enumerate(order(results))}

    def attributes(value: Value) -> Json:
        if value.op == "custom":
            return list(_write_values(value.attrs[0].gradients))
        # As text, since JSON has no infinity.
        return [repr(value.attrs[0])] if value.op == "number" else list(value.attrs)

    written = [
        [value.op, value.width, [places[arg] for arg in value.args], attributes(value)]
        for value in places
    ]
    return written, [places[value] for value in results]


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise FormatError(f"its program has a wrong {what}")


def _whole(number: Json, low: int, high: int) -> int:
    _require(type(number) is int and low <= number <= high, "number")
    return number


def _item(values: Sequence[Value], index: Json) -> Value:
    return values[_whole(index, 0, len(values) - 1)]


def _check_sources(values: Sequence[Value], widths: dict[str, Sequence[int]]) -> None:
    known = {source(kind, k, n) for kind in widths for k, n in enumerate(widths[kind])}
    _require(
        all(value in known for value in values if not value.args and value.op != "number"), "source"
    )


class _Reader:
    def __init__(self, whole_model: bool) -> None:
        self._whole_model = whole_model
        self._values = self._floats = 0

    def read(self, stored: Json, depth: int = 0) -> list[Value]:
        """A user's backward is one rule deep, and the operators in it may have rules too."""
        values: list[Value] = []
        for op, width, places, attributes in stored:
            args = [_item(values, k) for k in places]
            self._values += 1 + len(args) // 4
            self._floats += _whole(width, 1, _LARGEST_WEIGHT) * (op != "weight")
            self._floats += sum(
                arg.width for arg in args if arg.op == "weight" and op not in _READ_IN_PLACE
            )
            if self._values > MOST_VALUES or self._floats > MOST_FLOATS:
                raise FormatError(
                    f"its program is past the limit of {MOST_VALUES:,} operations "
                    f"on {MOST_FLOATS:,} numbers"
                )
            if op == "custom" and depth < 2:
                attrs: tuple[object, ...] = (self._rule(attributes, width, args, depth),)
            elif op in ("lookup", "cell") and self._whole_model:
                attrs = _of_model(op, width, args, attributes)
            else:
                attrs = _attributes(op, width, args, attributes)
            values.append(make(op, width, args, attrs))
        return values

    def _rule(self, attributes: Json, width: int, args: list[Value], depth: int) -> Rule:
        _require(fits(attributes, tuple[_Values, list[int]]), "gradient")
        values = self.read(attributes[0], depth + 1)
        gradients = tuple(_item(values, k) for k in attributes[1])
        widths, count = [arg.width for arg in args], len(gradients)
        _require(
            widths[: 1 + count] == [width, *(gradient.width for gradient in gradients)], "gradient"
        )
        _check_sources(values, {"argument": [width, width, *widths[1 + count :]]})
        return Rule(gradients)


def _attributes(op: str, width: int, args: list[Value], given: Json) -> tuple[object, ...]:
    widths = [arg.width for arg in args]
    if op == "number":
        _require(not args and len(given) == 1 and isinstance(given[0], str), op)
        with parsing(ValueError):
            return (float(given[0]),)
    if op == "product":
        return _blocks(width, args, given)
    numbers = tuple(_whole(item, 0, _LARGEST_WEIGHT) for item in given)
    match op, numbers:
        case "weight" | "input" | "state" | "argument", [_]:
            valid = not args
        case "slice", [start]:
            valid = len(args) == 1 and start + width <= widths[0] and args[0].op != "slice"
        case "join", []:
            valid = sum(widths) == width
        case "repeat", [outer, _, inner]:
            valid = width == math.prod(numbers) and widths == [outer * inner]
        case "sum" | "max", [outer, _, inner]:
            valid = width == outer * inner and widths == [math.prod(numbers)]
        case "gather", _:
            valid = len(args) == 1 and len(numbers) == width and max(numbers) < widths[0]
        case "contract", [groups, m, k, n, 0 | 1, 0 | 1]:
            valid = width == groups * m * n and widths == [groups * m * k, groups * k * n]
        case "detach", []:
            valid = widths == [width]
        case _, [] if op in POINTWISE:
            valid = widths == [width] * POINTWISE[op]
        case _:
            raise FormatError(f"its program has an unknown operation, {op!r:.40}")
    _require(valid, op)
    return numbers


def _of_model(op: str, width: int, args: list[Value], given: Json) -> tuple[object, ...]:
    if op == "lookup":
        _require(len(args) == 2, op)
        token, table = args
        _require(token is source("input", 0, 1) and table.op == "weight", op)
        _require(table.width % width == 0 and not given, op)
        return ()
    _require(fits(given, list[str]), op)
    step = BuiltIn.of(args, given)
    _require(all(weight.op == "weight" for weight in step.weights.values()), op)
    _require(width == sum(state.width for state in step.state) and not step.x.shared, op)
    _require(all(state.op == "state" for state in step.state), op)
    return tuple(given)


def _blocks(width: int, args: list[Value], given: Json) -> tuple[Block, ...]:
    """They stand side by side, and each lies inside its weight."""
    _require(len(args) >= 2 and fits(given, list[list[int]]), "product")
    _require(all(len(fields) == len(Block._fields) for fields in given), "matrix")
    x, addend, *weights = args
    blocks = tuple(Block(*(_whole(n, 0, _LARGEST_WEIGHT) for n in fields)) for fields in given)
    _require(len(blocks) == len(weights) and x.depends > Depends.WEIGHT, "product")
    column = 0
    for block, weight in zip(blocks, weights, strict=True):
        _require(
            block[:3] == (0, column, x.width) and block.columns > 0 and block.is_plain(), "matrix"
        )
        last = (block.rows - 1) * block.row_stride + (block.columns - 1) * block.column_stride
        _require(weight.op == "weight" and block.offset + last < weight.width, "matrix")
        column += block.columns
    _require(column == width == addend.width, "product")
    _require(x.width * width <= _LARGEST_WEIGHT, "product")
    return blocks
