"""What `Recurrent.explain` says of a fused step."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rondel.program.code import Phase
from rondel.program.compiler import compile_program
from rondel.program.values import SOURCES, Value, order
from rondel.tracing.fused import Fused

_UNNAMED = {*SOURCES, "number", "slice", "join", "repeat", "detach"}


def explanation(fused: Fused) -> Iterator[str]:
    """A line for each part that has work to do."""
    parts, routine = fused.parts, compile_program(fused.parts.kernel, None).forward
    once = order([*parts.weights, *parts.constants])

    def native(phase: Phase) -> str:
        computed = [
            each for each in routine.phases[phase] if each.op not in ("read", "write", "copy")
        ]
        matrices = [routine.matrices[each.numbers[0]] for each in computed if each.op == "product"]
        products = [f"product {matrix.rows}×{matrix.columns}" for matrix in matrices]
        others = len(computed) - len(products)
        return ", ".join(
            [*products, *[f"{others} other operation{'s' * (others > 1)}"] * bool(others)]
        )

    lines = {
        "once a call, in torch": _names(once),
        "drawn for each step, in torch": ", ".join(
            noise.method.strip("_") for noise in fused.step.noises
        ),
        "before the loop, in torch": _names(
            value for value in order(parts.inputs) if value not in once
        ),
        "hoisted before the loop": native(Phase.BEFORE),
        "in the loop": native(Phase.LOOP),
        "hoisted after the loop": native(Phase.AFTER),
        "after the loop, in torch": _names(
            value for value in order(parts.outputs) if value not in once
        ),
    }
    return (f"{place}: {work}" for place, work in lines.items() if work)


def _names(values: Iterable[Value]) -> str:
    counts = Counter(name_of(value) for value in values if value.op not in _UNNAMED)
    return ", ".join(name + f" ×{count}" * (count > 1) for name, count in counts.items())


def name_of(value: Value) -> str:
    if value.op == "torch":
        return value.attrs[0].operator.overloadpacket.__name__.strip("_")
    return "an autograd.Function" if value.op == "custom" else value.op
