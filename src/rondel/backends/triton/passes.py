"""A program's two passes on the kernels. Resets are part of the step, so its derivative has them.

Backward's kernel writes each frame's share of a gradient. Summing those over the frames, and the
matmuls that give a matrix its gradient, are left to torch.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.backends.cpu.records import settle
from rondel.backends.triton.launch import LaunchConfig, Operands, run_pass, window
from rondel.backends.triton.pieces import piece
from rondel.ir.autodiff import differentiate
from rondel.ir.ops import Op
from rondel.ir.values import (
    Program,
    Value,
    forward_only,
    join,
    part,
    placed,
    repeat,
    source,
    substitute,
    where,
)


@functools.lru_cache(256)
def with_resets(program: Program, restarts: bool) -> Program:
    """Adds resets to a step. Its last input is from `cuts`. With `restarts`, its last constants are
    what a reset restores, and else that is zeros."""
    cut, widths = source(Op.INPUT, len(program.inputs), 1), [x.width for x in program.states]
    changes = {}
    for k, width in enumerate(widths):
        state = source(Op.STATE, k, width)
        fresh = source(Op.CONSTANT, len(program.constants) + k, width) if restarts else 0.0
        changes[state] = where(repeat(cut, width), fresh, state)
    return program.with_results(substitute(program.results, changes))._replace(
        inputs=(*program.inputs, 1), constants=(*program.constants, *widths * restarts)
    )


def cuts(resets: Tensor, lengths: Tensor, reverse: Sequence[bool]) -> Tensor:
    """Returns [T, N, directions, 1]: 1 where a step starts afresh."""
    ahead = resets & (torch.arange(len(resets), device=resets.device)[:, None] < lengths)
    # A reset at t cuts between t - 1 and t, which in reverse is before t - 1.
    back = torch.cat([ahead[1:], torch.zeros_like(ahead[:1])])
    return torch.stack([back if each else ahead for each in reverse], 2)[..., None].float()


@functools.lru_cache(256)
def for_inference(program: Program) -> Program:
    return program.with_results(forward_only(program.results))


def mixed(x: Tensor, precision: torch.dtype) -> torch.autocast:
    """Returns the autocast for torch's own matmuls."""
    lower = precision != torch.float32
    return torch.autocast(x.device.type, precision if lower else None, enabled=lower)


class Passes:
    """`wanted` holds the inputs, constants and weights whose gradients are asked for.

    Attributes:
        ahead: The program with one more output, its record, unless backward recalls nothing.
        back: Its state is the gradient of the state. Its inputs are the gradients of the outputs,
            the inputs, and the record.
    """

    def __init__(self, program: Program, wanted: frozenset[Value]) -> None:
        self._derivative = derivative = differentiate(program, wanted)
        shares = [
            *derivative.sources.values(),
            *(g for _, _, g in derivative.vectors),
            *(
                value
                for matrix in derivative.matrices
                for value in (matrix.operand, matrix.d_result)
            ),
        ]
        settled, offsets = settle(program, [*derivative.states, *shares])
        self._width = sum(value.width for value in offsets)
        inputs = (*(y.width for y in program.outputs), *program.inputs, self._width)
        self._record = source(Op.INPUT, len(inputs) - 1, self._width)
        recalled = {
            source(Op.RECORD, offsets[value], value.width): part(self._record, at, value.width)
            for at, value in placed(offsets)
        }
        settled = forward_only(substitute(settled, recalled))
        states, count = tuple(settled[: len(derivative.states)]), len(derivative.states)
        self._shares = {
            share: piece(value, 0, value.width)
            for share, value in zip(shares, settled[count:], strict=True)
        }
        written = dict.fromkeys(each.value for each in self._shares.values())
        written.pop(self._record, None)
        self.back = Program(inputs, program.constants, program.weights, tuple(written), states)
        plain = for_inference(program)
        self.ahead = plain._replace(outputs=(*plain.outputs, join(offsets))) if offsets else plain

    def forward(
        self, operands: Operands, config: LaunchConfig
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Returns the outputs, the final state and the record."""
        ys, final = run_pass(self.ahead, operands, config)
        record = ys.pop() if self._width else final[0].new_empty(*operands.inputs[0].shape[:3], 0)
        return ys, final, record

    def backward(
        self,
        operands: Operands,
        config: LaunchConfig,
        record: Tensor,
        dys: Sequence[Tensor],
        d_final: Sequence[Tensor],
    ) -> tuple[list[Tensor], dict[Value, Tensor]]:
        """Returns the gradient of the state, and that of each wanted source that has one."""
        backward_operands = operands._replace(
            inputs=[*dys, *operands.inputs, record], state=d_final
        )
        outputs, d_state = run_pass(
            self.back, backward_operands, config._replace(reverse=not config.reverse)
        )
        written = dict(zip(self.back.outputs, outputs, strict=True)) | {self._record: record}

        def frames(share: Value) -> Tensor:
            value, start, width = self._shares[share]
            return written[value].narrow(3, start, width)

        derivative = self._derivative
        grads = {
            leaf: frames(g) if leaf.op is Op.INPUT else frames(g).sum(0).transpose(0, 1)
            for leaf, g in derivative.sources.items()
        }

        def d_weight(k: int) -> Tensor:
            if (leaf := source(Op.WEIGHT, k, self.back.weights[k])) not in grads:
                grads[leaf] = record.new_zeros(operands.weights[k].shape)
            return grads[leaf]

        for k, offset, g in derivative.vectors:
            d_weight(k).narrow(1, offset, g.width).add_(frames(g).sum((0, 1)))
        for k, block, operand, d_result in derivative.matrices:
            x, d = (frames(value).flatten(0, 1).transpose(0, 1) for value in (operand, d_result))
            with mixed(x, config.precision):
                window(d_weight(k), block).add_(x.mT @ d)
        return d_state, grads


passes_of = functools.lru_cache(256)(Passes)
