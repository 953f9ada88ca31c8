"""From a program to the code of its two passes.

Forward carries [state, constants, the state that a reset restores] through time, and backward
[their three gradients, constants].
"""

import itertools
from collections.abc import Sequence, Set

from rondel.backends.cpu.code import Code, Place, Routine, Space, WeightGradient, padded
from rondel.backends.cpu.records import settle
from rondel.backends.cpu.routine import Assembly, native_block
from rondel.backends.cpu.schedule import accumulate, keep, needed_after, write
from rondel.ir.autodiff import differentiate
from rondel.ir.ops import Op
from rondel.ir.passes import regroup_sums
from rondel.ir.values import Program, Value, forward_only, number, source


def compile_program(program: Program, wanted: Set[Value] | None, restarts: bool = False) -> Code:
    """Compiles both passes. `wanted` holds the sources whose gradients are asked for, besides the
    state's; None leaves backward out. Without `restarts`, a reset gives zeros."""
    states = [state.width for state in program.states]
    widths = [*states, *program.constants, *(states if restarts else [])]
    forward_rows = _Rows(widths, len(states))
    backward_rows = _Rows([*widths, *program.constants], len(widths))
    restart = forward_rows.at(len(states) + len(program.constants)) if restarts else 0

    back = _Backward(program, wanted, backward_rows) if wanted is not None else None
    records = back.records if back else {}
    record = sum(padded(value.width) for value in records)
    sinks = [keep(value, Place(Space.RECORD, at)) for value, at in records.items()]
    sinks += [write(value, k) for k, value in enumerate(program.outputs)]
    sinks += [keep(value, forward_rows.place(k)) for k, value in enumerate(program.states)]
    forward = Assembly(forward_only(sinks), forward_rows.homes(), forward_rows.size, record)
    backward = back.assemble(record) if back else Assembly([], {}, backward_rows.size, record)

    def routine(assembly: Assembly, rows: _Rows) -> Routine:
        return assembly.routine(rows.parts, restart)

    return Code(
        program.inputs,
        tuple(output.width for output in program.outputs),
        program.weights,
        forward_rows.at(len(states)),
        routine(forward, forward_rows),
        routine(backward, backward_rows),
        back.weight_gradients(backward) if back else [],
        back.vector_gradients if back else [],
    )


class _Rows:
    """The parts that a pass carries. Its constants are those from `first_constant` on."""

    def __init__(self, widths: Sequence[int], first_constant: int) -> None:
        self._offsets = [0, *itertools.accumulate(map(padded, widths))]
        self._first_constant = first_constant
        self.parts = list(zip(self._offsets, widths, strict=False))
        self.size = self._offsets[-1]

    def at(self, k: int) -> int:
        return self._offsets[k]

    def place(self, k: int) -> Place:
        return Place(Space.ROW, self._offsets[k])

    def homes(self) -> dict[Value, Place]:
        places = {}
        for k, (_, width) in enumerate(self.parts):
            constant = k - self._first_constant
            value = (
                source(Op.STATE, k, width) if constant < 0 else source(Op.CONSTANT, constant, width)
            )
            places[value] = self.place(k)
        return places


class _Backward:
    def __init__(self, program: Program, wanted: Set[Value], rows: _Rows) -> None:
        derivative = differentiate(program, wanted)
        self._matrices, self._rows = derivative.matrices, rows
        self._sums_size = 0
        sinks = [needed_after(value) for m in self._matrices for value in (m.operand, m.d_result)]

        sums: dict[Value, int] = {}
        self.vector_gradients = []
        for weight, offset, g in derivative.vectors:
            if g not in sums:
                sums[g] = at = self._sums_size
                self._sums_size += padded(g.width)
                sinks.append(accumulate(g, Place(Space.SHARED, at)))
            self.vector_gradients.append((sums[g], g.width, weight, offset))

        for k, width in enumerate(program.inputs):
            if (frame := source(Op.INPUT, k, width)) in wanted:
                sinks.append(write(derivative.sources.get(frame) or number(0, width), k))
        for k, width in enumerate(program.constants):
            if d_constant := derivative.sources.get(source(Op.CONSTANT, k, width)):
                slot = len(program.states) + k
                sinks.append(keep(d_constant + source(Op.STATE, slot, width), rows.place(slot)))
        sinks += [keep(g, rows.place(k)) for k, g in enumerate(derivative.states)]
        sinks, self.records = settle(program, sinks)
        self._sinks = regroup_sums(forward_only(sinks))

    def assemble(self, record: int) -> Assembly:
        return Assembly(self._sinks, self._rows.homes(), self._rows.size, record, self._sums_size)

    def weight_gradients(self, assembly: Assembly) -> list[WeightGradient]:
        places = assembly.needed_after()
        return [
            WeightGradient(
                native_block(matrix.block, matrix.weight), places[2 * i], places[2 * i + 1]
            )
            for i, matrix in enumerate(self._matrices)
        ]
