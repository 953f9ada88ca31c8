"""The statements of C for a network's step.

Pointwise operations of one width share a loop. Every other value gets an array on the stack, but
for a slice, which is a place in another's.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rondel.backends.c.constants import Constants, literal
from rondel.backends.c.ops import ARRAY_FUNCTIONS, CODE_FOR_OP, expression
from rondel.ir.network import Network
from rondel.ir.ops import Op
from rondel.ir.values import Value, is_number, make, number, order, placed, rewrite, with_args

LEAST_NORMAL = float(np.finfo(np.float32).tiny)
_SLOW, _WIDE = (Op.SIGMOID, Op.TANH, Op.EXP), 32
_FEWEST_COLUMNS = 4  # of a matrix; fewer are taken as dot products
_CACHED_BYTES = 24_000  # of a matrix that stays in the nearest cache


class Step:
    """Its `lines` read `state` and `x` or `token`, and write `state` and `y`. Inputs and states
    under `silence` count as 0; a raw frame, whose units may be tiny, only if it is denormal.

    Attributes:
        stack_bytes: Of its arrays.
        turns: Whether it needs `state->turn`.
    """

    def __init__(
        self, network: Network, constants: Constants, state_names: list[str], silence: float
    ) -> None:
        self.lines: list[str] = []
        self.stack_bytes, self.turns = 0, False
        self._network, self._constants, self._state_names = network, constants, state_names
        self._places: dict[Value, str] = {}
        self._waiting: dict[int, list[Value]] = defaultdict(list)  # by width, for their loop
        self._arrays = 0

        output, *states = self._with_flushes(network, silence)
        self._readers: dict[Value, list[Value | None]] = defaultdict(list)
        for value in order([output, *states]):
            for arg in value.args:
                self._readers[arg].append(value)
        for result in (output, *states):
            self._readers[result].append(None)
        for value in order([output, *states]):
            self._compute(value)
        # Only now, as all may read the old state, and y may be x.
        targets = ["y", *(f"state->{name}" for name in state_names)]
        sources = [self._place(result) for result in (output, *states)]
        for target, place, result in zip(targets, sources, (output, *states), strict=True):
            self.lines.append(f"memcpy({target}, {place}, {result.width} * sizeof(float));")
        if self.turns:
            self.lines.append("state->turn = !state->turn;")

    def _with_flushes(self, network: Network, silence: float) -> list[Value]:
        def flushed(value: Value, least: float = silence) -> Value:
            return make(Op.FLUSH, value.width, [value, number(least, value.width)])

        def change(value: Value, args: Sequence[Value]) -> Value:
            is_frame = value.op is Op.INPUT and not network.interface.tokens
            least = LEAST_NORMAL if network.interface.features else silence
            return flushed(value, least) if is_frame else with_args(value, args)

        output, *states = rewrite(network.program.results, change)
        return [output, *map(flushed, states)]

    def _compute(self, value: Value) -> None:
        if value.op in CODE_FOR_OP:
            if value.op in _SLOW and value.width >= _WIDE:
                self._end_loop_before(value)
            for arg in value.args:
                if arg not in self._waiting[value.width] and not _is_one_number(arg):
                    self._place(arg)
                elif arg.op is Op.REPEAT:
                    self._place(arg.args[0])
            self._waiting[value.width].append(value)
        elif value.op in (Op.MATMUL, Op.LOOKUP, Op.JOIN, Op.SUM, Op.MAX, Op.GATHER, Op.BMM):
            self._place(value)

    def _end_loop_before(self, value: Value) -> None:
        """A processor overlaps the rounds of a short loop, and not those of a long one."""
        if any(earlier.op in _SLOW for earlier in self._waiting[value.width]):
            self._loop(self._waiting.pop(value.width))

    def _place(self, value: Value) -> str:
        """Returns where its floats are, which are computed now if they have not been."""
        if value in self._waiting[value.width]:
            self._loop(self._waiting.pop(value.width))
        if value not in self._places:
            self._places[value] = self._new_place(value)
        return self._places[value]

    def _new_place(self, value: Value) -> str:
        match value.op:
            case Op.INPUT:
                return "(&token_number)" if self._network.interface.tokens else "x"
            case Op.STATE:
                return f"state->{self._state_names[value.position]}"
            case Op.WEIGHT:
                return self._constants.vector(self._network.weights[value.position])
            case Op.NUMBER:
                return self._constants.vector(np.full(value.width, value.number, np.float32))
            case Op.SLICE:
                return _plus(self._place(value.args[0]), value.start)
            case Op.MATMUL:
                return self._matmul(value)
            case Op.LOOKUP:
                return self._lookup(value)
        args = list(map(self._place, value.args))
        name = self._array(value.width)
        if value.op is Op.JOIN:
            for (offset, piece), place in zip(placed(value.args), args, strict=True):
                self.lines.append(
                    f"memcpy({_plus(name, offset)}, {place}, {piece.width} * sizeof(float));"
                )
        elif value.op is Op.GATHER:
            indices = self._constants.indices(value.indices)
            picked = _item(args[0], f"{indices}[i]")
            self.lines.append(f"for (int i = 0; i < {value.width}; ++i) {name}[i] = {picked};")
        else:
            arguments = ", ".join([name, *args, *map(str, value.attrs)])
            self.lines.append(f"{ARRAY_FUNCTIONS[value.op]}({arguments});")
        return name

    def _array(self, width: int) -> str:
        self._arrays += 1
        self.stack_bytes += 4 * width
        self.lines.append(f"float a{self._arrays}[{width}] NET_ALIGNED;")
        return f"a{self._arrays}"

    def _lookup(self, value: Value) -> str:
        array = self._network.weights[value.args[1].position]
        (table, scales), width = self._constants.table(array), self._constants.padded(value.width)
        name, scale = self._array(width), "1" if scales == "NULL" else f"{scales}[token]"
        self.lines.append(f"net_row({name}, {table} + token * {width}, {scale}, {width});")
        return name

    def _matmul(self, value: Value) -> str:
        (x, addend, weight), constants = value.args, self._constants
        array, width = self._network.weights[weight.position], constants.padded(value.width)
        operand = self._place(x)
        added = "NULL" if is_number(addend, 0) else self._place(addend)
        if value.width < _FEWEST_COLUMNS:
            name, rows = self._array(value.width), constants.vector(array)
            for j in range(value.width):
                more = "" if added == "NULL" else f" + {_item(added, str(j))}"
                dot = f"net_dot({operand}, {_plus(rows, j * x.width)}, {x.width})"
                self.lines.append(f"{name}[{j}] = {dot}{more};")
            return name
        is_padded = addend.op in (Op.WEIGHT, Op.NUMBER, Op.MATMUL, Op.LOOKUP)
        if width != value.width and not is_padded:
            copy = self._array(width)
            self.lines.append(f"memset({copy}, 0, sizeof {copy});")
            self.lines.append(f"memcpy({copy}, {added}, {value.width} * sizeof(float));")
            added = copy
        before = constants.bytes
        (matrix, scales), name = constants.matrix(array), self._array(width)
        turn = "state->turn" if constants.bytes - before > _CACHED_BYTES else "0"
        self.turns |= turn != "0"
        arguments = name, added, operand, matrix, scales, x.width, width, turn
        self.lines.append(f"net_product({', '.join(map(str, arguments))});")
        return name

    def _loop(self, values: list[Value]) -> None:
        width = values[0].width
        whole = width >= self._constants.padded(1)
        suffix, left = ("", "") if whole else ("_some", f", {width} - i")
        names: dict[Value, str] = {}

        def operand(arg: Value) -> str:
            if arg in names:
                return names[arg]
            if _is_one_number(arg):
                one = (
                    literal(arg.number)
                    if arg.op is Op.NUMBER
                    else _item(self._places[arg.args[0]], "0")
                )
                return f"net_all({one})"
            return f"net_get{suffix}({self._places[arg]} + i{left})"

        body = []
        for value in values:
            args = list(map(operand, value.args))
            names[value] = name = f"v{len(names)}"
            body.append(f"  const net_v {name} = {expression(value.op, args)};")
        inside = set(values)
        for value in values:
            if not inside.issuperset(self._readers[value]):
                self._places[value] = self._array(width)
                body.append(f"  net_put{suffix}({self._places[value]} + i, {names[value]}{left});")
        head = f"NET_EACH(i, {width})" if whole else f"for (int i = 0; i < {width}; i += NET_LANES)"
        self.lines += [f"{head} {{", *body, "}"]


def _is_one_number(value: Value) -> bool:
    return value.op is Op.NUMBER or (value.op is Op.REPEAT and value.args[0].width == 1)


def _plus(place: str, offset: int) -> str:
    return f"{place} + {offset}" if offset else place


def _item(place: str, index: str) -> str:
    return f"({place})[{index}]" if " " in place else f"{place}[{index}]"
