"""A traced step, cut for a GPU. There torch's large operators are quickest, so the kernel gets only
what lies between a state and the next one."""

from collections.abc import Sequence

from rondel.ir.ops import Op
from rondel.ir.passes import optimise
from rondel.ir.values import (
    Depends,
    Program,
    Value,
    order,
    product,
    rewrite,
    source,
    substitute,
    with_args,
)
from rondel.tracing.cut import Cut

_READ_IN_PLACE = (Op.NUMBER, Op.SLICE, Op.REPEAT)


def hoist(step: Program) -> Cut:
    """Of a step that `cut` has accepted."""
    step = step.with_results(rewrite(optimise(step.results), _free_product))
    feeding, late = set(order(step.states)), dict[Value, None]()
    for value in order(step.outputs):
        whole = value.args[0] if value.op is Op.SLICE else value
        if _recurs(whole) and whole not in feeding and whole.op is not Op.STATE:
            late[value] = None
    read = (arg for value in late for arg in value.args if _recurs(arg))
    shown = [value for value in dict.fromkeys([*step.outputs, *read]) if value not in late]
    named = {y: source(Op.INPUT, len(step.inputs) + k, y.width) for k, y in enumerate(shown)}

    given: dict[Op, dict[Value, Value]] = {Op.WEIGHT: {}, Op.CONSTANT: {}, Op.INPUT: {}}

    def hosted(value: Value) -> Value:
        kind = Op.INPUT if value.depends >= Depends.INPUT else Op.CONSTANT
        own = given[kind := Op.WEIGHT if value.shared else kind]
        return own.setdefault(value, source(kind, len(own), value.width))

    results = [*shown, *step.states]
    needed, new = set(results), dict[Value, Value]()
    for value in reversed(order(results)):
        if value in needed and _is_native(value):
            needed.update(_operands(value))
    for value in filter(needed.__contains__, order(results)):
        if _is_native(value):
            operands = [new[arg] for arg in _operands(value)]
            new[value] = with_args(value, [*operands, *map(hosted, value.args[len(operands) :])])
        else:
            new[value] = hosted(value)
    if not given[Op.INPUT]:  # the kernel counts steps by one
        hosted(source(Op.INPUT, 0, step.inputs[0]))
    weights, constants, inputs = map(list, given.values())
    widths = (tuple(value.width for value in kind) for kind in (inputs, constants, weights))
    kernel = Program(next(widths), next(widths), next(widths), tuple(shown), ())
    kernel = kernel.with_results([new[value] for value in results])
    return Cut(kernel, weights, constants, inputs, substitute(step.outputs, named))


def _recurs(value: Value) -> bool:
    return bool(value.depends & Depends.STATE)


def _is_native(value: Value) -> bool:
    return _recurs(value) or value.op in _READ_IN_PLACE


def _operands(value: Value) -> Sequence[Value]:
    """A product's matrices always come from torch."""
    return value.args[:2] if value.op is Op.MATMUL else value.args


def _free_product(value: Value, args: Sequence[Value]) -> Value:
    """Only its addend would keep it in the loop."""
    if value.op is Op.MATMUL and _recurs(args[1]) and not _recurs(args[0]):
        return product(args[0], args[2:], value.blocks) + args[1]
    return with_args(value, args)
