"""When each value of a pass is computed: in which phase, and between which products.

A pass is given as its sinks: the values that `write`, `keep`, `accumulate` and `needed_after` make.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rondel.backends.cpu.code import Phase, Place, Space
from rondel.ir.values import Depends, Value, make, order, rewrite, uses, with_args

# f(g(a, b), c) in one instruction: for each f the g that it takes.
_FUSED = {
    "add": ("mul", "add"),
    "mul": ("sub", "add", "mul"),
    "sub": ("mul",),
    "accumulate": ("mul",),
    "sigmoid": ("add",),
    "tanh": ("add",),
    "sigmoid_back": ("mul",),
    "tanh_back": ("mul",),
}
_IN_ROWS = Depends.STATE | Depends.CONSTANT


def write(value: Value, sequence: int) -> Value:
    return make("write", value.width, [value], (sequence,))


def keep(value: Value, place: Place) -> Value:
    """A place in the rows gets the value only when the step is done with the old one."""
    return make("keep", value.width, [value], (place,))


def accumulate(value: Value, place: Place) -> Value:
    """Adds the value of every frame to a place that all rows share."""
    return make("accumulate", value.width, [value], (place,))


def needed_after(value: Value) -> Value:
    """All frames of a chunk must hold the value when its phases have run."""
    return make("needed_after", value.width, [value])


def is_update(value: Value) -> bool:
    return value.op == "keep" and value.attrs[0].space == Space.ROW


def whole(value: Value) -> Value:
    """The value whose memory it shares, if it is a slice. A weight's slices are read alone."""
    return value.args[0] if value.op == "slice" and value.args[0].op != "weight" else value


def operands(value: Value) -> Sequence[Value]:
    """The arguments that its instruction reads from a space."""
    if value.op == "product":
        no_addend = value.args[1].op == "number" and value.args[1].attrs[0] == 0
        return value.args[: 1 if no_addend else 2]
    if value.op == "lookup":
        return value.args[:1]
    return () if value.op == "slice" and whole(value) is value else value.args


class Moment(NamedTuple):
    phase: Phase
    round: int  # even for a run of pointwise instructions, and odd for products


class Schedule:
    """`moments` has the values that the sinks need, in the order in which they are computed."""

    def __init__(self, sinks: Sequence[Value]) -> None:
        sinks = _fuse(sinks)
        self.sinks = _copy_out_of_rows(sinks, _phases(sinks))
        phases = _phases(self.sinks)
        rounds = _rounds(phases)
        moments = {value: Moment(phases[value], rounds[value]) for value in phases}
        ordered = sorted(moments, key=lambda value: (moments[value], is_update(value)))
        self.moments = {value: moments[value] for value in ordered}


def _fuse(sinks: Sequence[Value]) -> list[Value]:
    count = uses(sinks)

    def fuse(value: Value, args: Sequence[Value]) -> Value:
        for inner in _FUSED.get(value.op, ()):
            for i in (0, 1) if value.op in ("add", "mul") else (0,):
                if args[i].op == inner and count[value.args[i]] == 1 and not args[i].shared:
                    flattened = [*args[i].args, *args[:i], *args[i + 1 :]]
                    return make(f"{value.op}_of_{inner}", value.width, flattened, value.attrs)
        return with_args(value, args)

    return rewrite(sinks, fuse)


def _phases(sinks: Sequence[Value]) -> dict[Value, Phase]:
    """Only products leave the loop, with what they need or feed. The rest is quickest there, where
    its operands are in the nearest cache."""
    read = set(sinks)
    for value in reversed(order(sinks)):
        read.update(operands(value) if value in read else ())
    needed = [value for value in order(sinks) if value in read]
    before = set(order(v for v in needed if v.op == "product" and not v.depends & _IN_ROWS))
    feeding = set(order(filter(is_update, sinks)))

    phases: dict[Value, Phase] = {}
    for value in needed:
        late = any(phases[arg] == Phase.AFTER for arg in operands(value))
        if value.shared and value not in sinks and value.op not in ("product", "copy"):
            once = all(phases[arg] == Phase.ONCE for arg in operands(value))
            phases[value] = Phase.ONCE if once else Phase.BEFORE
        elif value in before:
            phases[value] = Phase.BEFORE
        elif late or (value.op == "product" and value not in feeding):
            phases[value] = Phase.AFTER
        else:
            phases[value] = Phase.LOOP
    return phases


def _copy_out_of_rows(sinks: Sequence[Value], phases: dict[Value, Phase]) -> list[Value]:
    """The rows hold one step's state, so what reads it later than that step needs a copy."""

    def copy(value: Value, args: Sequence[Value]) -> Value:
        if not args or value.op == "slice":
            return with_args(value, args)
        later = phases.get(value) == Phase.AFTER or value.op == "needed_after" or is_update(value)
        listed = [
            make("copy", arg.width, [arg])
            if (later and whole(arg).op in ("state", "constant"))
            or (value.op == "needed_after" and arg.shared)
            else arg
            for arg in args
        ]
        return with_args(value, listed)

    return rewrite(sinks, copy)


def _rounds(phases: dict[Value, Phase]) -> dict[Value, int]:
    """Products and sinks come as early as they can, and the rest as late, so that few values have
    to outlast a product."""
    rounds: dict[Value, int] = {}
    readers: dict[Value, list[Value]] = defaultdict(list)
    for value, phase in phases.items():
        earlier = [arg for arg in operands(value) if phases[arg] == phase]
        ready = max((rounds[arg] + rounds[arg] % 2 for arg in earlier), default=0)
        rounds[value] = ready + (value.op == "product")
        for arg in earlier:
            readers[arg].append(value)
    last = max((rounds[value] for value in phases if phases[value] == Phase.LOOP), default=0)
    for value in reversed(phases):
        if is_update(value):
            rounds[value] = last + last % 2
        elif value.op != "product" and readers[value]:
            rounds[value] = min(rounds[reader] // 2 * 2 for reader in readers[value])
    return rounds
