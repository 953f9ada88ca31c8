"""A cell's program over time as ONNX's Scan, for which torch's exporter leaves a placeholder."""

import json
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from rondel.nn.own_cells.cell_arguments import CellCall
from rondel.nn.own_cells.program_cell import ProgramCell, as_program, own_cells, storable_copy
from rondel.nn.own_cells.recurrent import Recurrent
from rondel.program.stored import StoredCell
from rondel.program.values import Block, Depends, Value, forward_only, order
from rondel.tracing.structure import LEAF, StepResult

_DOMAIN = "rondel"
_RENAMED = {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual"}


class _Placeholder(Recurrent):
    cell: ProgramCell

    def _run(self, call: CellCall) -> StepResult:
        (x,), live = call.inputs, call.timing.live(call.inputs[0])
        live = torch.ones_like(x[..., 0], dtype=torch.bool) if live is None else live
        y, *final = torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::Scan",
            [x, live[..., None], *call.state, *self.cell.weights],
            {"cell": json.dumps(self.cell.stored.to_json()), "reverse": int(self.reverse)},
            dtypes=[x.dtype] * (1 + len(call.state)),
            shapes=[(*x.shape[:2], self.cell.output_size), *(part.shape for part in call.state)],
            version=1,
        )
        return StepResult([y], final, LEAF, call.structure.children[1])


def put_placeholders(network: nn.Module) -> None:
    for _, layer, width, _ in own_cells(network):
        layer.cell, layer.__class__ = as_program(storable_copy(layer.cell), width), _Placeholder


def fill_placeholders(model: onnx.ModelProto) -> None:
    nodes = [
        written
        for k, node in enumerate(model.graph.node)
        for written in (_Writer(node, f"scan{k}_").nodes() if node.domain == _DOMAIN else [node])
    ]
    imports = [opset for opset in model.opset_import if opset.domain != _DOMAIN]
    del model.graph.node[:], model.opset_import[:]
    model.graph.node.extend(nodes)
    model.opset_import.extend(imports)


class _Writer:
    """Every value is [rows, width], or [1, width] if the rows share it. Those are computed once."""

    def __init__(self, placeholder: onnx.NodeProto, prefix: str) -> None:
        self._placeholder, self._prefix = placeholder, prefix
        self._settings = {
            attribute.name: helper.get_attribute_value(attribute)
            for attribute in placeholder.attribute
        }
        self._program = StoredCell.from_json(json.loads(self._settings["cell"])).program
        self._outside: list[onnx.NodeProto] = []
        self._body: list[onnx.NodeProto] = []
        self._nodes, self._names = self._outside, dict[Value, str]()

    def nodes(self) -> list[onnx.NodeProto]:
        program, given = self._program, self._placeholder.input
        count, results = len(program.states), forward_only(program.results)
        states = [f"{self._prefix}state{k}" for k in range(count)]
        frame, live = f"{self._prefix}frame", f"{self._prefix}live"
        for value in order(results):
            self._nodes = self._body if value.depends > Depends.WEIGHT else self._outside
            if value.op == "weight":
                self._names[value] = self._reshape(given[2 + count + value.attrs[0]], 1, -1)
            elif value.op in ("input", "state"):
                self._names[value] = frame if value.op == "input" else states[value.attrs[0]]
            else:
                self._names[value] = self._compute(value, [self._names[arg] for arg in value.args])
        self._nodes = self._body
        # A row past its end keeps its state, and shows zeros.
        olds = [self._constant(0.0), *states]
        y, *new = (
            self._add("Where", live, self._names[v], old)
            for v, old in zip(results, olds, strict=True)
        )

        def declared(
            names: Sequence[str], kind: int = TensorProto.FLOAT
        ) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(name, kind, [None, None]) for name in names]

        inputs = declared([*states, frame]) + declared([live], TensorProto.BOOL)
        reverse, (output, *final) = self._settings["reverse"], self._placeholder.output
        scan = helper.make_node(
            "Scan",
            [*given[2 : 2 + count], *given[:2]],
            [*(name or f"{self._prefix}final{k}" for k, name in enumerate(final)), output],
            body=helper.make_graph(self._body, f"{self._prefix}step", inputs, declared([*new, y])),
            num_scan_inputs=2,
            scan_input_directions=[reverse] * 2,
            scan_output_directions=[reverse],
        )
        return [*self._outside, scan]

    def _add(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"{self._prefix}{len(self._outside) + len(self._body)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def _constant(self, numbers: ArrayLike, dtype: type = np.float32) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(numbers, dtype)))

    def _integers(self, *numbers: int) -> str:
        return self._constant(numbers, np.int64)

    def _reshape(self, x: str, *shape: int) -> str:
        return self._add("Reshape", x, self._integers(*shape))

    def _slice(self, x: str, start: int, end: int) -> str:
        return self._add("Slice", x, *map(self._integers, (start, end, 1)))

    def _compute(self, value: Value, args: list[str]) -> str:
        add, attrs = self._add, value.attrs
        match value.op:
            case "number":
                return add("Expand", self._constant(attrs[0]), self._integers(1, value.width))
            case "slice":
                return self._slice(args[0], attrs[0], attrs[0] + value.width)
            case "join":
                widest = args[max(range(len(args)), key=lambda k: value.args[k].depends)]
                rows = add("Concat", add("Shape", widest, end=1), self._integers(1), axis=0)
                return add("Concat", *(add("Expand", arg, rows) for arg in args), axis=1)
            case "gather":
                return add("Gather", args[0], self._integers(*attrs), axis=1)
            case "repeat":
                split = self._reshape(args[0], 0, attrs[0], 1, attrs[2])
                return self._reshape(add("Expand", split, self._integers(1, *attrs)), 0, -1)
            case "sum" | "max":
                split = self._reshape(args[0], 0, *attrs)
                return self._reshape(
                    add(f"Reduce{value.op.title()}", split, self._integers(2)), 0, -1
                )
            case "contract":
                groups, m, k, n, *flips = attrs
                pair = zip(args, [(m, k), (k, n)], flips, strict=True)
                a, b = (
                    self._matrices(operand, groups, shape, flip) for operand, shape, flip in pair
                )
                return self._reshape(add("MatMul", a, b), 0, -1)
            case "product":
                self._nodes, inside = self._outside, self._nodes
                matrix = add("Concat", *map(self._block, args[2:], attrs), axis=1)
                self._nodes = inside
                return add("Add", add("MatMul", args[0], matrix), args[1])
        return self._pointwise(value.op, args)

    def _matrices(self, x: str, groups: int, shape: tuple[int, int], transposed: bool) -> str:
        if not transposed:
            return self._reshape(x, 0, groups, *shape)
        return self._add("Transpose", self._reshape(x, 0, groups, *shape[::-1]), perm=[0, 1, 3, 2])

    def _block(self, weight: str, block: Block) -> str:
        """Its lines are padded to whole ones, cut out, and turned if they are its columns."""
        turned = not block.runs_across()
        oriented = block.transposed() if turned else block
        stride = max(oriented.row_stride, oriented.columns)
        padded = self._add("Pad", weight, self._integers(0, 0, 0, stride))
        lines = self._reshape(
            self._slice(padded, oriented.offset, oriented.offset + oriented.rows * stride),
            -1,
            stride,
        )
        matrix = self._slice(lines, 0, oriented.columns)
        return self._add("Transpose", matrix) if turned else matrix

    def _pointwise(self, op: str, args: list[str]) -> str:
        add = self._add
        match op:
            case "where":
                return add("Where", add("Cast", args[0], to=TensorProto.BOOL), *args[1:])
            case "fmod":
                return add("Mod", *args, fmod=1)
            case "expm1":
                return add("Sub", add("Exp", *args), self._constant(1.0))
            case "log1p":
                return add("Log", add("Add", *args, self._constant(1.0)))
        result = add(_RENAMED.get(op) or op.title(), *args)
        return (
            add("Cast", result, to=TensorProto.FLOAT)
            if op in ("less", "less_equal", "equal")
            else result
        )
