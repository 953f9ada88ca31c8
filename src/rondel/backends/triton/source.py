"""A program over time as the source of a persistent Triton kernel. Backward is a program too.

A block keeps the weights of its units on chip, and takes ROWS rows through all their steps. The
grid is (blocks that share the rows, batch tiles, directions). Sequences lie as [T, N, directions,
width], states and constants as [directions, N, width], and weights as [directions, size].

A program may come from a stranger. The text is made of this file's own strings, and of whole
numbers that `pieces` has checked; a float is written as its bits.
"""

import functools
import itertools
from collections.abc import Sequence

import torch

from rondel.backends.triton.ops import CODE_FOR_OP
from rondel.backends.triton.pieces import IN_MEMORY, Piece, Schedule, in_memory, piece
from rondel.ir.ops import Axis, Bmm, Op
from rondel.ir.values import Value, source

ROWS = 16  # of a batch tile: the fewest that a tensor core multiplies
WARPS = 8  # of a block, unless the step is tiny

_TIME_LOOP = """\
def through_time({arguments}, lengths, scratch, counters, rows, first, reverse, MATH: tl.constexpr):
    tile, direction = (first + tl.program_id(1)).to(tl.int64), tl.program_id(2).to(tl.int64)
    unit = tl.program_id(0) * {units} + tl.arange(0, {units})[None, :]
    row = tile * {rows} + tl.arange(0, {rows})[:, None]
    real, slot = row < rows, direction * rows + row
    team = direction * tl.cdiv(rows, {rows}) + tile
    zeros = tl.zeros([{rows}, {units}], tl.float32)
    length = tl.load(lengths + row, real, other=0)
    {before}
    steps = tl.max(length)
    done = steps * 0
    while done < steps:
        t = tl.where(direction == reverse, done, steps - 1 - done)
        live, frame = t < length, (t * rows + row) * tl.num_programs(2) + direction
        # The halves of the scratch buffer alternate, as a block may be a step ahead of another.
        line = scratch + ((2 * team + done % 2) * {rows} + row % {rows}) * {scratch}
        {step}
        done += 1
    {after}
"""
_ROW_OF = {Op.INPUT: "frame", Op.CONSTANT: "slot", Op.WEIGHT: "(direction + 0 * row)"}


def padded(width: int) -> int:
    """Rounds a width up to what a block of Triton may have, and a matmul takes."""
    return max(1 << (width - 1).bit_length(), 16)


class Source:
    """The kernel takes the inputs, states, constants, weights, outputs and final states, then the
    dense matrix of each of `matmuls`, each of `tables`, and what `_TIME_LOOP` names.

    Attributes:
        scratch: The floats that a row has on each half of the scratch buffer.
    """

    def __init__(self, schedule: Schedule, units: int, blocks: int) -> None:
        self._schedule, self._division, self._units = schedule, schedule.division, units
        self.matmuls: list[Value] = []
        self.tables: list[Value] = []
        self.scratch = 0
        self._before: list[str] = []
        self._step: list[str] = []
        self._after: list[str] = []
        self._variables: dict[str, str] = {}  # by the expression that each holds
        self._names: dict[Piece, str] = {}
        self._in_scratch: dict[Value, int] = {}

        program = self._division.program
        carried = [each for k in range(len(program.states)) for each in self._carry(k)]
        for k, (pieces, published) in enumerate(schedule.rounds):
            for each in pieces:
                self._names[each] = self._names.get(each) or self._compute(each)
            for value in published:
                self._in_scratch[value] = self.scratch
                self._store(value, f"line + {self.scratch}")
                self.scratch += value.width
            if published:
                arrivals = f"(done * {schedule.barriers} + {k + 1}) * {blocks}"
                barrier = f"grid_barrier(counters + team, {arrivals})"
                self._step.append(barrier if blocks > 1 else "tl.debug_barrier()")
        for k, value in enumerate(program.outputs):
            self._store(value, f"output{k} + frame * {value.width}")
        # All are computed before one is replaced, as a state may be another's successor.
        updates = [self._let(f"tl.where(live, {self._names[new]}, {old})") for old, new in carried]
        self._step += (f"{old} = {new}" for (old, _), new in zip(carried, updates, strict=True))
        self.text = self._assemble()

    def _assemble(self) -> str:
        program = self._division.program
        kinds: dict[str, Sequence[object]] = {
            "input": program.inputs,
            "state": program.states,
            "constant": program.constants,
            "weight": program.weights,
            "output": program.outputs,
            "final": program.states,
            "matrix": self.matmuls,
            "table": self.tables,
        }
        return _TIME_LOOP.format(
            arguments=", ".join(f"{kind}{k}" for kind in kinds for k in range(len(kinds[kind]))),
            units=self._units,
            rows=ROWS,
            scratch=self.scratch,
            before="\n    ".join(self._before),
            step="\n        ".join(self._step),
            after="\n    ".join(self._after),
        )

    def _let(self, expression: str, once: bool = False) -> str:
        """Returns a variable that holds it. `once` is for what no step changes."""
        if expression not in self._variables:
            name = self._variables[expression] = f"v{len(self._variables)}"
            (self._before if once else self._step).append(f"{name} = {expression}")
        return self._variables[expression]

    def _index(self, start: int, width: int) -> str:
        """Returns the index of each lane's unit in the value."""
        return self._let(f"unit{' * 0' * (width == 1)} + {start}", once=True)

    def _inside(self, width: int) -> str:
        """Returns the lanes that hold a unit."""
        return self._let(f"{self._index(0, width)} < {width}", once=True)

    def _carry(self, k: int) -> list[tuple[str, Piece]]:
        """Returns the variable of each piece of a state, and its successor."""
        new, carried = self._division.program.states[k], []
        for start, width in self._division.ranges(new):
            name, place = f"s{k}_{start}", f"slot * {new.width} + {self._index(start, width)}"
            self._before.append(f"{name} = read(state{k} + {place}, real & {self._inside(width)})")
            self._after.append(f"tl.store(final{k} + {place}, {name}, real & (unit < {width}))")
            self._names[Piece(source(Op.STATE, k, new.width), start, width)] = name
            carried.append((name, piece(new, start, width)))
        return carried

    def _store(self, value: Value, row: str) -> None:
        for start, each in self._division.pieces(value):
            mask = self._let(f"live & (unit < {each.width})")
            self._step.append(f"tl.store({row} + {start} + unit, {self._names[each]}, {mask})")

    def _address(self, value: Value) -> str:
        """Returns the address of its first unit, in each row."""
        if not in_memory(value):
            return self._let(f"line + {self._in_scratch[value]}")
        whole, start, _ = piece(value, 0, value.width)
        row = f"{whole.op}{whole.position} + {_ROW_OF[whole.op]} * {whole.width}"
        return self._let(f"{row} + {start}", once=whole.op is not Op.INPUT)

    def _compute(self, wanted: Piece) -> str:
        value, start, width = wanted
        operands = [self._names[each] for each in self._schedule.needs[wanted].pieces]
        if value.op in CODE_FOR_OP:
            return self._let(CODE_FOR_OP[value.op].format(*operands))
        if value.op is Op.NUMBER:
            bits = torch.tensor(value.number, dtype=torch.float64, device="cpu").float()
            whole = f"tl.full([1, 1], {bits.view(torch.int32).item()}, tl.int32)"
            return self._let(f"{whole}.to(tl.float32, bitcast=True)", once=True)
        if value.op is Op.MATMUL:
            return self._matmul(wanted, operands[0])
        if value.op is Op.REPEAT and operands:
            return operands[0]
        if value.op in (Op.SUM, Op.MAX) and value.width == 1:
            ranges = self._schedule.operand_ranges(value.args[0])
            parts = [self._row_part(value.op, value.args[0], *each) for each in ranges]
            combine = CODE_FOR_OP[Op.ADD if value.op is Op.SUM else Op.MAXIMUM].format
            return functools.reduce(lambda a, b: self._let(combine(a, b)), parts)
        index, inside = self._index(start, width), self._inside(width)
        if value.op in (*IN_MEMORY, Op.STATE, Op.JOIN):
            once = value.op in (Op.CONSTANT, Op.WEIGHT)
            mask = f"{'real' if once else 'live'} & {inside}"
            return self._let(f"read({self._address(value)} + {index}, {mask})", once)
        return self._let(self._rearranged(value, index, inside))

    def _rearranged(self, value: Value, index: str, inside: str) -> str:
        x, mask = self._address(value.args[0]), f"live & {inside}"
        if value.op in (Op.GATHER, Op.SCATTER):
            table, times = f"table{_place(self.tables, value)}", len(table_of(value))
            return f"sum_at({x}, {table} + {index}, live, {inside}, {times}, {value.width})"
        if value.op is Op.BMM:
            _, m, k, n, a_transposed, b_transposed = value.attributes(Bmm)
            (a_row, a_step), (b_step, b_column) = (
                (1, m) if a_transposed else (k, 1),
                (1, k) if b_transposed else (n, 1),
            )
            group, y = f"{index} // {m * n}", self._address(value.args[1])
            a = f"{x} + {group} * {m * k} + {index} // {n} % {m} * {a_row}"
            b = f"{y} + {group} * {k * n} + {index} % {n} * {b_column}"
            return f"bmm({a}, {b}, {mask}, {k}, {a_step}, {b_step})"
        _, times, inner = value.attributes(Axis)
        if value.op is Op.REPEAT:
            return f"read({x} + {index} // {times * inner} * {inner} + {index} % {inner}, {mask})"
        first = f"{x} + {index} // {inner} * {times * inner} + {index} % {inner}"
        along = "sum_along" if value.op is Op.SUM else "max_along"
        return f"{along}({first}, {mask}, {times}, {inner})"

    def _row_part(self, op: Op, value: Value, start: int, width: int) -> str:
        """Returns the SUM or the MAX of a range of its units."""
        if self._schedule.alone:
            x, inside = self._held(value, start, width), f"unit < {width}"
        else:
            lane = self._let(f"tl.arange(0, {padded(width)})[None, :]", once=True)
            inside = f"({lane} < {width})"
            x = f"read({self._address(value)} + {start} + {lane}, live & {inside})"
        function = "row_sum" if op is Op.SUM else "row_max"
        return self._let(f"{function}({x}, {inside})")

    def _held(self, value: Value, start: int, width: int) -> str:
        """Returns a piece as a whole block, with zeros in the lanes that hold no unit."""
        name = self._names[piece(value, start, width)]
        return self._let(f"tl.where(unit < {width}, {name}, zeros)")

    def _matmul(self, wanted: Piece, addend: str) -> str:
        """A block's few units would leave most warps idle, and the weights would overflow the
        registers of the others. So where blocks share the units, warps share the depth."""
        value, column, columns = wanted
        operand, matrix = value.args[0], f"matrix{_place(self.matmuls, value)}"
        lanes = depth(self._schedule, operand)
        if self._schedule.alone:
            down = self._let(f"tl.arange(0, {lanes})[:, None]", once=True)
        else:
            shares = min(lanes // 16, WARPS)
            first = f"tl.arange(0, {shares})[:, None, None] * {lanes // shares}"
            down = self._let(f"{first} + tl.arange(0, {lanes // shares})[None, :, None]", once=True)
            along = self._let(
                f"{first} + tl.arange(0, {lanes // shares})[None, None, :]", once=True
            )
        # The matrix is [directions, columns, rows], as tensor cores read it.
        place = f"(direction * {value.width} + {self._index(column, columns)}) * {operand.width}"
        total = "None"
        for start, width in self._schedule.operand_ranges(operand):
            if self._schedule.alone:
                x = self._held(operand, start, width)
            else:
                pointers = f"{self._address(operand)} + {start} + {along}"
                x = f"read({pointers}, live & ({along} < {width}))"
            mask = f"({down} < {width}) & {self._inside(columns)}"
            w = self._let(f"tl.load({matrix} + {place} + {start} + {down}, {mask}, other=0)", True)
            rounded = self._let(f"{x}.to({matrix}.dtype.element_ty)")
            total = self._let(f"tl.dot({rounded}, {w}, {total}, input_precision=MATH)")
        return self._let(f"{addend} + {total if self._schedule.alone else f'tl.sum({total}, 0)'}")


def depth(schedule: Schedule, operand: Value) -> int:
    """Returns the lanes that each range of a matmul's operand takes."""
    return padded(
        schedule.division.span if schedule.alone else min(schedule.division.span, operand.width)
    )


def _place(values: list[Value], value: Value) -> int:
    if value not in values:
        values.append(value)
    return values.index(value)


def table_of(value: Value) -> list[Sequence[int]]:
    """Returns a gather's or a scatter's table. Each column has the places that a unit sums, and
    then -1."""
    if value.op is Op.GATHER:
        return [value.indices]
    columns: list[list[int]] = [[] for _ in range(value.width)]
    for place, unit in enumerate(value.indices):
        columns[unit].append(place)
    return list(itertools.zip_longest(*columns, fillvalue=-1))
