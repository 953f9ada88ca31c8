"""The built-in cells in a program: each is one value, which ONNX has an operator for, and which
everything else reads spelt out. backends/reference/cells.py has the same equations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel.errors import FormatError
from rondel.ir.ops import Block, Cell, Op
from rondel.ir.values import (
    Value,
    join,
    make,
    matmul,
    part,
    pointwise,
    reduce,
    repeat,
    rewrite,
    with_args,
)

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "lstm": 4, "gru": 3, "gru_cho": 3}
NAMES = (
    *("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
    *("norm_ih", "norm_hh", "norm_c", "norm_c_bias"),
)


class BuiltIn(NamedTuple):
    """One step. Its value is the new state: h, and after it an LSTM's c."""

    cell: str
    x: Value
    state: Sequence[Value]
    weights: Mapping[str, Value]

    @classmethod
    def of(cls, args: Sequence[Value], attributes: Cell) -> "BuiltIn":
        """Raises a FormatError unless all fits."""
        cell, names = attributes
        first = 3 if cell == "lstm" else 2
        if cell not in GATES or len(args) != first + len(names) or not {*names} <= {*NAMES}:
            raise FormatError(f"it has an unknown kind of cell, {cell!r:.40}")
        step = cls(cell, args[0], args[1:first], dict(zip(names, args[first:], strict=True)))
        shapes = step.shapes()
        sizes = {name: rows * columns for name, (rows, columns) in shapes.items()}
        if (
            len(step.weights) != len(names)
            or not {"weight_ih", "weight_hh"} <= step.weights.keys()
            or any(weight.width != sizes[name] for name, weight in step.weights.items())
            or ("weight_hr" not in names and step.state[0].width != step.state[-1].width)
            or (cell != "lstm" and "weight_hr" in names)
            or (cell == "gru_cho" and "norm_hh" in names)
        ):
            raise FormatError(
                f"its weights are not those of a cell of {step.state[-1].width} units"
            )
        return step

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Returns the shapes of all weights that it may have. A vector is one row."""
        shown, hidden = self.state[0].width, self.state[-1].width
        gates = GATES[self.cell] * hidden
        matrices = {"weight_ih": (gates, self.x.width), "weight_hh": (gates, shown)}
        vectors = {name: (1, hidden if name.startswith("norm_c") else gates) for name in NAMES}
        return vectors | matrices | {"weight_hr": (shown, hidden)}

    def new_state(self) -> list[Value]:
        args = [self.x, *self.state, *self.weights.values()]
        attributes = Cell(self.cell, tuple(self.weights))
        whole = make(Op.CELL, sum(old.width for old in self.state), args, attributes)
        BuiltIn.of(args, attributes)
        shown = self.state[0].width
        return [part(whole, k * shown, old.width) for k, old in enumerate(self.state)]

    def spelt_out(self) -> Value:
        h, hidden = self.state[0], self.state[-1].width
        if self.cell == "lstm":
            i, f, g, o = _chunks(self._affine("ih", self.x) + self._affine("hh", h), hidden)
            c = _sigmoid(f) * self.state[1] + _sigmoid(i) * _tanh(g)
            h = _sigmoid(o) * _tanh(self._normed(c, "norm_c", "norm_c_bias"))
            return join([self._affine("hr", h) if "weight_hr" in self.weights else h, c])
        if self.cell.startswith("rnn"):
            total = self._affine("ih", self.x) + self._affine("hh", h)
            return pointwise(Op.RELU if self.cell == "rnn_relu" else Op.TANH, total)
        a = _chunks(self._affine("ih", self.x), hidden)
        b = _chunks(self._affine("hh", h, 0, (3 if self.cell == "gru" else 2) * hidden), hidden)
        r, z = _sigmoid(a[0] + b[0]), _sigmoid(a[1] + b[1])
        recurrent = (
            r * b[2] if self.cell == "gru" else self._affine("hh", r * h, 2 * hidden, hidden)
        )
        return z * h + (1.0 - z) * _tanh(a[2] + recurrent)

    def _affine(self, name: str, x: Value, first: int = 0, units: int = 0) -> Value:
        """Returns `units` of the results from `first` on, or all."""
        weight = self.weights[f"weight_{name}"]
        y = times_matrix(x, weight, first, units or weight.width // x.width)
        return self._normed(y, f"norm_{name}", f"bias_{name}", first)

    def _normed(self, x: Value, gain: str, bias: str, first: int = 0) -> Value:
        if gain in self.weights:
            centred = x - repeat(reduce(Op.SUM, x, x.width) / x.width, x.width)
            variance = reduce(Op.SUM, centred * centred, x.width) / x.width
            scale = 1.0 / pointwise(Op.SQRT, variance + 1e-5)
            x = centred * repeat(scale, x.width) * self.weights[gain]
        return x + part(self.weights[bias], first, x.width) if bias in self.weights else x


def times_matrix(x: Value, weight: Value, first: int, units: int) -> Value:
    """Returns x Wᵀ for these rows of W, as torch stores it."""
    return matmul(x, [weight], [Block(0, 0, x.width, units, first * x.width, 1, x.width)])


def spell_out(results: Sequence[Value]) -> list[Value]:
    def change(value: Value, args: Sequence[Value]) -> Value:
        if value.op is Op.CELL:
            return BuiltIn.of(args, value.attributes(Cell)).spelt_out()
        return with_args(value, args)

    return rewrite(results, change)


def _chunks(x: Value, width: int) -> list[Value]:
    return [part(x, start, width) for start in range(0, x.width, width)]


def _sigmoid(x: Value) -> Value:
    return pointwise(Op.SIGMOID, x)


def _tanh(x: Value) -> Value:
    return pointwise(Op.TANH, x)
