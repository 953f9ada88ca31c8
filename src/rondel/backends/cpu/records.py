"""What forward keeps for backward, and what backward computes again instead."""

from collections.abc import Sequence

from rondel.backends.cpu.code import padded
from rondel.ir.values import (
    COMPARISONS,
    Depends,
    Program,
    Value,
    forward_only,
    order,
    rewrite,
    source,
    with_args,
)

_MOVES = {"slice", "join", "repeat"}
_CHEAP = {"add", "sub", "mul", "where", "relu", "abs", "maximum", "minimum", *COMPARISONS}
_LONGEST_CHAIN = 2  # of cheap operations that are worth doing again to keep one value less


def settle(program: Program, backward: Sequence[Value]) -> tuple[list[Value], dict[Value, int]]:
    """The backward values with what they recall spelt out, and each kept value's offset."""
    recalls = [value for value in order(backward) if value.op == "recalled"]
    plain = dict(zip(recalls, forward_only([recall.attrs[0] for recall in recalls]), strict=True))
    forward, needed, kept = order(plain.values()), set(plain.values()), set()
    for value in reversed(forward):
        if value not in needed or _is_given(value):
            continue
        lacking = _lacking(value, needed, _LONGEST_CHAIN)
        if sum(part.width for part in lacking) < value.width:
            needed |= lacking
        else:
            kept.add(value)

    offsets: dict[Value, int] = {}
    again: dict[Value, Value] = {}
    size = 0
    for value in forward:
        if value in kept:
            offsets[value], size = size, size + padded(value.width)
            again[value] = source("record", offsets[value], value.width)
        elif value.op == "input":
            again[value] = source("input", len(program.outputs) + value.attrs[0], value.width)
        else:
            again[value] = with_args(value, [again[arg] for arg in value.args])

    def spell_out(value: Value, args: Sequence[Value]) -> Value:
        return again[plain[value]] if value.op == "recalled" else with_args(value, args)

    return rewrite(backward, spell_out), offsets


def _is_given(value: Value) -> bool:
    return value.op == "input" or value.depends < Depends.INPUT


def _lacking(value: Value, needed: set[Value], chain: int) -> set[Value]:
    """What else would have to be kept to compute the value again; at worst, itself."""
    chain -= value.op not in _MOVES
    if chain < 0 or value.op not in _MOVES | _CHEAP:
        return {value}
    absent = (arg for arg in value.args if arg not in needed and not _is_given(arg))
    lacking = {missing for arg in absent for missing in _lacking(arg, needed, chain)}
    return lacking if sum(missing.width for missing in lacking) < value.width else {value}
