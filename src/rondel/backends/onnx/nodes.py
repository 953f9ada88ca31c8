"""A program's values as ONNX's operators."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from rondel.backends.onnx.functions import SPELT_OUT
from rondel.ir.values import Block, Value, order, source

_RENAMED = {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual"}


def declared(names: Sequence[str], kind: int = TensorProto.FLOAT) -> list[onnx.ValueInfoProto]:
    """As the inputs or outputs of a Scan's body."""
    return [helper.make_tensor_value_info(name, kind, [None, None]) for name in names]


class Nodes:
    """Every value is [rows, width], or [1, width] if the rows share it.

    Attributes:
        outer: The graph's own nodes.
        nodes: Where new ones go: there, or into the body of a Scan.
    """

    def __init__(self, prefix: str) -> None:
        self.outer: list[onnx.NodeProto] = []
        self.nodes = self.outer
        self._names = (f"{prefix}{k}" for k in itertools.count())

    def new_name(self) -> str:
        return next(self._names)

    @contextlib.contextmanager
    def inside(self, nodes: list[onnx.NodeProto]) -> Iterator[None]:
        before, self.nodes = self.nodes, nodes
        yield
        self.nodes = before

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        name = self.new_name()
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def constant(self, numbers: ArrayLike, dtype: type = np.float32) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(numbers, dtype)))

    def integers(self, *numbers: int) -> str:
        return self.constant(numbers, np.int64)

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, self.integers(*shape))

    def slice(self, x: str, start: int, end: int) -> str:
        return self.add("Slice", x, *map(self.integers, (start, end, 1)))

    def compute(self, value: Value, args: list[str]) -> str:
        add, attrs = self.add, value.attrs
        match value.op:
            case "number":
                return add("Expand", self.constant(attrs[0]), self.integers(1, value.width))
            case "slice":
                return self.slice(args[0], attrs[0], attrs[0] + value.width)
            case "join":
                widest = args[max(range(len(args)), key=lambda k: value.args[k].depends)]
                rows = add("Concat", add("Shape", widest, end=1), self.integers(1), axis=0)
                return add("Concat", *(add("Expand", arg, rows) for arg in args), axis=1)
            case "lookup":
                tokens = add("Cast", self.reshape(args[0], -1), to=TensorProto.INT64)
                return add("Gather", self.reshape(args[1], -1, value.width), tokens)
            case "gather":
                return add("Gather", args[0], self.integers(*attrs), axis=1)
            case "repeat":
                split = self.reshape(args[0], 0, attrs[0], 1, attrs[2])
                return self.reshape(add("Expand", split, self.integers(1, *attrs)), 0, -1)
            case "sum" | "max":
                split, axis = self.reshape(args[0], 0, *attrs), self.integers(2)
                found = add(f"Reduce{value.op.title()}", split, axis)
                if value.op == "max":  # ONNX Runtime's passes over a NaN
                    nans = add("Where", add("IsNaN", split), split, self.constant(0.0))
                    found = add("Add", found, add("ReduceSum", nans, axis))
                return self.reshape(found, 0, -1)
            case "contract":
                groups, m, k, n, *flips = attrs
                pair = zip(args, [(m, k), (k, n)], flips, strict=True)
                a, b = (
                    self._matrices(operand, groups, shape, flip) for operand, shape, flip in pair
                )
                return self.reshape(add("MatMul", a, b), 0, -1)
            case "product":
                with self.inside(self.outer):
                    matrix = add("Concat", *map(self._block, args[2:], attrs), axis=1)
                return add("Add", add("MatMul", args[0], matrix), args[1])
        if value.op in SPELT_OUT:
            return self._spelt_out(value.op, args)
        return self._pointwise(value.op, args)

    def _spelt_out(self, op: str, args: list[str]) -> str:
        names = {source("argument", k, 1): name for k, name in enumerate(args)}
        result = SPELT_OUT[op](*names)
        for value in order([result]):
            if value.op == "number":
                names[value] = self.constant(value.attrs[0])
            elif value not in names:
                names[value] = self._pointwise(value.op, [names[arg] for arg in value.args])
        return names[result]

    def _matrices(self, x: str, groups: int, shape: tuple[int, int], transposed: bool) -> str:
        if not transposed:
            return self.reshape(x, 0, groups, *shape)
        return self.add("Transpose", self.reshape(x, 0, groups, *shape[::-1]), perm=[0, 1, 3, 2])

    def _block(self, weight: str, block: Block) -> str:
        """Its lines are padded to whole ones, cut out, and turned if they are its columns."""
        turned = not block.runs_across()
        oriented = block.transposed() if turned else block
        stride = max(oriented.row_stride, oriented.columns)
        padded = self.add("Pad", weight, self.integers(0, 0, 0, stride))
        lines = self.reshape(
            self.slice(padded, oriented.offset, oriented.offset + oriented.rows * stride),
            -1,
            stride,
        )
        matrix = self.slice(lines, 0, oriented.columns)
        return self.add("Transpose", matrix) if turned else matrix

    def _pointwise(self, op: str, args: list[str]) -> str:
        add = self.add
        match op:
            case "where":
                return add("Where", add("Cast", args[0], to=TensorProto.BOOL), *args[1:])
            case "fmod":
                return add("Mod", *args, fmod=1)
        result = add(_RENAMED.get(op) or op.title(), *args)
        return (
            add("Cast", result, to=TensorProto.FLOAT)
            if op in ("less", "less_equal", "equal")
            else result
        )
