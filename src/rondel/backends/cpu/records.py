"""What forward keeps for backward, and what backward computes again instead."""

from collections.abc import Sequence

from rondel.backends.cpu.code import padded
from rondel.ir.ops import COMPARISONS, Op, Recalled
from rondel.ir.values import (
    Depends,
    Program,
    Value,
    forward_only,
    order,
    rewrite,
    source,
    with_args,
)

_MOVES = {Op.SLICE, Op.JOIN, Op.REPEAT}
_CHEAP = {Op.ADD, Op.SUB, Op.MUL, Op.WHERE, Op.RELU, Op.ABS, Op.MAXIMUM, Op.MINIMUM, *COMPARISONS}
_LONGEST_CHAIN = 2  # of cheap operations that are worth doing again to keep one value less


def settle(program: Program, backward: Sequence[Value]) -> tuple[list[Value], dict[Value, int]]:
    """Returns the backward values with what they recall spelt out, and each kept value's offset."""
    recalls = [value for value in order(backward) if value.op is Op.RECALLED]
    originals = [recall.attributes(Recalled).forward for recall in recalls]
    plain = dict(zip(recalls, forward_only(originals), strict=True))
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
            again[value] = source(Op.RECORD, offsets[value], value.width)
        elif value.op is Op.INPUT:
            again[value] = source(Op.INPUT, len(program.outputs) + value.position, value.width)
        else:
            again[value] = with_args(value, [again[arg] for arg in value.args])

    def spell_out(value: Value, args: Sequence[Value]) -> Value:
        return again[plain[value]] if value.op is Op.RECALLED else with_args(value, args)

    return rewrite(backward, spell_out), offsets


def _is_given(value: Value) -> bool:
    return value.op is Op.INPUT or value.depends < Depends.INPUT


def _lacking(value: Value, needed: set[Value], chain: int) -> set[Value]:
    """Returns what else would have to be kept to compute the value again; at worst, itself."""
    chain -= value.op not in _MOVES
    if chain < 0 or value.op not in _MOVES | _CHEAP:
        return {value}
    absent = (arg for arg in value.args if arg not in needed and not _is_given(arg))
    lacking = {missing for arg in absent for missing in _lacking(arg, needed, chain)}
    return lacking if sum(missing.width for missing in lacking) < value.width else {value}
