"""Rearranging a step's matmuls and sums, so that less is left for the time loop."""

import functools
import itertools
from collections.abc import Sequence

from rondel.ir.ops import Op
from rondel.ir.values import (
    Depends,
    Value,
    is_number,
    join,
    matmul,
    order,
    part,
    placed,
    rewrite,
    uses,
    with_args,
)


def optimise(results: Sequence[Value]) -> list[Value]:
    return join_matmuls(regroup_sums(rewrite(results, _split_operand)))


def stage(value: Value) -> int:
    """Ranks values by the last thing that they wait for."""
    return max(value.depends, Depends.WEIGHT).bit_length()


def _split_operand(value: Value, args: Sequence[Value]) -> Value:
    """cat([x, h]) W becomes x W₁ + h W₂, of which the first can leave the loop."""
    if value.op is not Op.MATMUL or args[0].op is not Op.JOIN or len(value.blocks) > 1:
        return with_args(value, args)
    (block,), total, start = value.blocks, args[1], 0
    for _, pieces in itertools.groupby(args[0].args, stage):
        operand = join(pieces)
        rows = block._replace(rows=operand.width, offset=block.offset + start * block.row_stride)
        total, start = total + matmul(operand, args[2:], [rows]), start + operand.width
    return total


def regroup_sums(results: Sequence[Value]) -> list[Value]:
    """Adds a sum's terms in the order in which they become known, and lets each matmul add what
    came before it. So biases are summed once, and cost nothing in the loop."""
    count = uses(results)
    terms: dict[Value, list[tuple[Value, bool]]] = {}  # and whether only this sum needs the term

    def regroup(value: Value, args: Sequence[Value]) -> Value:
        if value.op is not Op.ADD:
            return with_args(value, args)
        terms[value] = []
        for old, new in zip(value.args, args, strict=True):
            alone = count[old] == 1
            free = alone and new.op is Op.MATMUL and is_number(new.args[1], 0)
            terms[value] += terms[old] if alone and old in terms else [(new, free)]
        ordered = sorted(terms[value], key=lambda term: (stage(term[0]), not term[1]))
        return functools.reduce(_add_term, ordered[1:], ordered[0][0])

    return rewrite(results, regroup)


def _add_term(total: Value, term: tuple[Value, bool]) -> Value:
    value, free = term
    # The kernels hold constants only inside the loop, where that would pull the matmul.
    if free and (value.depends >= Depends.STATE or not total.depends & Depends.CONSTANT):
        return matmul(value.args[0], value.args[2:], value.blocks, total)
    return total + value


def join_matmuls(results: Sequence[Value]) -> list[Value]:
    """Matmuls of one vector become one matmul, unless one of them waits for another."""
    depth: dict[Value, int] = {}  # the matmuls of its own stage that a value waits for
    groups: dict[tuple[Value, int, int], list[Value]] = {}
    for value in order(results):
        depths = (depth[arg] for arg in value.args if stage(arg) == stage(value))
        depth[value] = max(depths, default=0) + (value.op is Op.MATMUL)
        if value.op is Op.MATMUL:
            groups.setdefault((value.args[0], depth[value], stage(value)), []).append(value)
    group_of = {member: group for group in groups.values() for member in group}

    new: dict[Value, Value] = {}
    for value in sorted(
        depth, key=lambda placed: (stage(placed), depth[placed], placed.op is not Op.MATMUL)
    ):
        group = group_of.get(value, [value])
        if len(group) == 1:
            new[value] = with_args(value, [new[arg] for arg in value.args])
        elif value not in new:
            blocks = [
                block._replace(column=block.column + start)
                for start, member in placed(group)
                for block in member.blocks
            ]
            weights = [new[weight] for member in group for weight in member.args[2:]]
            addend = join(new[member.args[1]] for member in group)
            whole = matmul(new[value.args[0]], weights, blocks, addend)
            new |= {member: part(whole, start, member.width) for start, member in placed(group)}
    return [new[value] for value in results]
