"""A built-in layer's step as a program, whose input is the layer's input matmul."""

import functools
from collections.abc import Sequence

from rondel.backends.call import Call
from rondel.ir.built_in import GATES, BuiltIn
from rondel.ir.ops import Op
from rondel.ir.values import Program, Value, part, rewrite, source, with_args


def looped_names(call: Call) -> list[str]:
    """Returns the names of the parameters that are the program's weights."""
    return [name for name in call.names.split() if not name.endswith("_ih")]


def layer_program(call: Call) -> Program:
    """Returns the layer's step. Its one constant is the mask of recurrent dropout, if there is
    one."""
    parameters = call.split(call.inputs)[2][0]
    sizes = tuple((name, parameters[name].numel()) for name in looped_names(call))
    widths = tuple(state.shape[-1] for state in call.state)
    return _program(call.cell, widths, sizes, call.masks is not None)


@functools.lru_cache(256)
def _program(
    cell: str, widths: tuple[int, ...], sizes: tuple[tuple[str, int], ...], masked: bool
) -> Program:
    gates = GATES[cell] * widths[-1]
    weights = {name: source(Op.WEIGHT, k, size) for k, (name, size) in enumerate(sizes)}
    state = [source(Op.STATE, k, width) for k, width in enumerate(widths)]
    x, stand_in = source(Op.INPUT, 0, 1), source(Op.WEIGHT, len(weights), gates)

    def change(value: Value, args: Sequence[Value]) -> Value:
        if value.op is Op.MATMUL and args[2] is stand_in:
            return source(Op.INPUT, 0, gates)
        if value.op is Op.MATMUL and args[2] is weights["weight_hh"] and masked:
            args = [args[0] * source(Op.CONSTANT, 0, widths[0]), *args[1:]]
        return with_args(value, args)

    (whole,) = rewrite(
        [BuiltIn(cell, x, state, weights | {"weight_ih": stand_in}).spelt_out()], change
    )
    new = tuple(part(whole, k * widths[0], width) for k, width in enumerate(widths))
    return Program((gates,), widths[:masked], tuple(size for _, size in sizes), new[:1], new)
