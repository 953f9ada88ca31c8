"""A traced step, cut into what the kernels run and what torch runs before and after them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rondel.backends.reference.evaluate import Argument, TorchCall
from rondel.ir.ops import Op
from rondel.ir.passes import optimise
from rondel.ir.values import Depends, Program, Value, order, rewrite, source, with_args
from rondel.tracing.refusal import Unfusable

# On weights and constants, these cost the kernels less than a call of torch.
_KEPT_ON_WEIGHTS = (Op.NUMBER, Op.SLICE, Op.REPEAT, Op.ADD, Op.JOIN)
_KEPT_ON_CONSTANTS = (Op.SLICE, Op.REPEAT)


class Cut(NamedTuple):
    """`weights`, `constants` and `inputs` are the kernel's, as values of the whole step. So are
    `outputs`, but for them the kernel's outputs are further inputs, after the step's own."""

    kernel: Program
    weights: list[Value]
    constants: list[Value]
    inputs: list[Value]
    outputs: list[Value]


def cut(step: Program, origins: Mapping[Value, tuple[str, str]]) -> Cut:
    for value in order(step.states):
        if value.op is Op.TORCH and value.depends & Depends.STATE:
            name, line = origins[value]
            if kinds := {
                str(arg.dtype)
                for arg in value.attributes(TorchCall).args
                if isinstance(arg, Argument)
            } - {"torch.float32"}:
                name += f" on {' and '.join(sorted(kinds))}"
            raise Unfusable(
                f"the next state needs {name}, which the loop lacks",
                "apply it to the input or the output alone, or write it with other operations",
                line,
            )
    step = step.with_results(optimise(step.results))
    outputs, shown = _cut_after(step)
    given: dict[Op, dict[Value, Value]] = {Op.WEIGHT: {}, Op.CONSTANT: {}, Op.INPUT: {}}

    def hosted(kind: Op, value: Value) -> Value:
        return given[kind].setdefault(value, source(kind, len(given[kind]), value.width))

    results = [*shown, *step.states]
    native, new = _native_values(results), dict[Value, Value]()
    for value in order(results):
        if value not in native:
            continue
        if kind := _hosted_kind(value):
            new[value] = hosted(kind, value)
        else:
            matrices = (
                [hosted(Op.WEIGHT, arg) for arg in value.args[2:]] if value.op is Op.MATMUL else []
            )
            new[value] = with_args(value, [*(new[arg] for arg in _operands(value)), *matrices])
    if not given[Op.INPUT]:  # the kernel counts steps by one
        hosted(Op.INPUT, source(Op.INPUT, 0, step.inputs[0]))
    weights, constants, inputs = map(list, given.values())
    kernel = Program(
        inputs=tuple(value.width for value in inputs),
        constants=tuple(value.width for value in constants),
        weights=tuple(value.width for value in weights),
        outputs=tuple(new[value] for value in shown),
        states=tuple(new[value] for value in step.states),
    )
    return Cut(kernel, weights, constants, inputs, outputs)


def _cut_after(step: Program) -> tuple[list[Value], list[Value]]:
    """The outputs, and what the kernel must show for them."""
    late: set[Value] = set()
    for value in order(step.outputs):
        if value.depends & Depends.STATE and (
            value.op is Op.TORCH or not late.isdisjoint(value.args)
        ):
            late.add(value)
    read = [
        arg
        for value in order(step.outputs)
        if value in late
        for arg in value.args
        if arg.depends & Depends.STATE
    ]
    shown = [value for value in dict.fromkeys([*step.outputs, *read]) if value not in late]
    named = {
        value: source(Op.INPUT, len(step.inputs) + k, value.width) for k, value in enumerate(shown)
    }
    return rewrite(
        step.outputs, lambda value, args: named.get(value) or with_args(value, args)
    ), shown


def _operands(value: Value) -> Sequence[Value]:
    return value.args[:2] if value.op is Op.MATMUL else value.args


def _hosted_kind(value: Value) -> Op | None:
    """The kind of source as which the kernel gets the value from torch, if it does."""
    if value.shared:
        return None if value.op in _KEPT_ON_WEIGHTS else Op.WEIGHT
    if value.depends < Depends.INPUT:
        return None if value.op in _KEPT_ON_CONSTANTS else Op.CONSTANT
    return Op.INPUT if value.op in (Op.INPUT, Op.TORCH) else None


def _native_values(results: Sequence[Value]) -> set[Value]:
    native = set(results)
    for value in reversed(order(results)):
        if value in native and not _hosted_kind(value):
            native.update(_operands(value))
    return native
