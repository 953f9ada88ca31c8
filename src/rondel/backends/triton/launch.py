"""One pass of a program over time: from its tensors to a generated kernel and its arguments."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.backends.triton.source import ROWS, WARPS, Source, table_of
from rondel.backends.triton.tiling import Tiling, does_not_fit, tilings
from rondel.ir.ops import Block
from rondel.ir.values import Program, Value


class Operands(NamedTuple):
    """A program's tensors, or their gradients. All but the inputs are float32."""

    inputs: Sequence[Tensor]  # [T, N, directions, width]
    state: Sequence[Tensor]  # [directions, N, width]
    constants: Sequence[Tensor]  # the same
    weights: Sequence[Tensor]  # [directions, size]


class LaunchConfig(NamedTuple):
    """The settings of one launch."""

    lengths: Tensor  # [N], from 0 to T
    reverse: bool  # of the first direction; a second goes the other way
    precision: torch.dtype  # to which the operands of matmuls are rounded
    tf32: bool  # whether float32 may be rounded to that


def run_pass(
    program: Program, operands: Operands, config: LaunchConfig
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs, with zeros for padding, and the final state."""
    like, frames = operands.state[0], operands.inputs[0].shape[:3]
    plans = tilings(program, like, config.precision, len(like))
    outputs = [like.new_zeros(*frames, value.width) for value in program.outputs]
    final = [part.clone(memory_format=torch.contiguous_format) for part in operands.state]
    if not frames.numel():
        return outputs, final
    from triton.runtime.errors import OutOfResources  # `tilings` has found Triton

    operands = Operands(*([x.resolve_neg().contiguous() for x in kind] for kind in operands))
    for plan in plans:
        try:
            with torch.cuda.device_of(like):
                _launch(plan, operands, [*outputs, *final], config)
        except OutOfResources:  # known only once it is compiled, and raised before it runs
            continue
        return outputs, final
    raise does_not_fit(program)


def _launch(plan: Tiling, operands: Operands, results: list[Tensor], config: LaunchConfig) -> None:
    source, like = _source(plan.schedule, plan.units, plan.blocks), operands.state[0]
    directions, rows, _ = like.shape
    tiles = -(-rows // ROWS)
    arguments = [
        *(x for kind in operands for x in kind),
        *results,
        *(_matrix(matmul, operands.weights, config.precision) for matmul in source.matmuls),
        *(_table(value, like.device) for value in source.tables),
        config.lengths,
        like.new_empty(directions, tiles, 2, ROWS, source.scratch or 1),
        like.new_zeros(directions, tiles, dtype=torch.int64),
    ]
    for first in range(0, tiles, plan.tiles):
        kernel_of(source.text)[plan.blocks, min(plan.tiles, tiles - first), directions](
            *arguments,
            rows,
            first,
            int(config.reverse),
            MATH="tf32" if config.tf32 and config.precision == torch.float32 else "ieee",
            num_warps=WARPS if plan.units * plan.blocks > 32 else 4,
            num_stages=1,
            enable_fp_fusion=True,  # as Triton is about to change its default
            launch_cooperative_grid=plan.has_barrier,
        )


_source = functools.lru_cache(512)(Source)


@functools.lru_cache(512)
def kernel_of(text: str) -> Any:
    """Triton reads a function's source with `inspect`, which finds this one in `linecache`."""
    import triton

    from rondel.backends.triton import kernels

    name = f"<rondel kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = dict(vars(kernels))
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["through_time"], do_not_specialize=["rows", "first", "reverse"])


def window(weight: Tensor, block: Block) -> Tensor:
    """Returns [directions, rows, columns], in a contiguous weight."""
    strides = weight.shape[1], block.row_stride, block.column_stride
    return weight[:, block.offset :].as_strided((len(weight), block.rows, block.columns), strides)


def _matrix(matmul: Value, weights: Sequence[Tensor], precision: torch.dtype) -> Tensor:
    """Returns [directions, columns, rows]."""
    shape = len(weights[0]), matmul.width, matmul.args[0].width
    matrix = weights[0].new_empty(shape, dtype=precision)
    for weight, block in zip(matmul.args[2:], matmul.blocks, strict=True):
        place = matrix.mT.narrow(1, block.row, block.rows).narrow(2, block.column, block.columns)
        place.copy_(window(weights[weight.position], block))
    return matrix


@functools.lru_cache(512)
def _table(value: Value, device: torch.device) -> Tensor:
    return torch.tensor(table_of(value), dtype=torch.int32, device=device)
