"""A program over time on the kernels, as a differentiable torch function."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from rondel import _core
from rondel.backends.cpu import native
from rondel.backends.cpu.compiler import compile_program
from rondel.backends.cpu.isa import current_isa
from rondel.backends.dispatch import needs_reference
from rondel.backends.packed import PackedWeights
from rondel.backends.reference.evaluate import evaluate, named
from rondel.backends.reference.loop import Timing, run_loop
from rondel.backends.triton.launch import LaunchConfig, Operands, run_pass
from rondel.backends.triton.passes import cuts, for_inference, passes_of, with_resets
from rondel.backends.triton.tiling import tilings
from rondel.ir.ops import Op
from rondel.ir.values import Program, Value, order, source

Item = TypeVar("Item")


class Kernel:
    """A program, and its code for each set of gradients that has been asked for."""

    def __init__(self, program: Program) -> None:
        self.program, self.sources = program, _sources(program)
        self._codes: dict[tuple[tuple[bool, ...] | None, bool], _core.Code] = {}

    def __call__(
        self,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        constants: Sequence[Tensor],
        restart: Sequence[Tensor],
        weights: Sequence[Tensor],
        timing: Timing,
        packs: PackedWeights | None,
    ) -> Sequence[Tensor]:
        """Returns [*outputs, *final state]. All is float32; sequences are [T, N, width] or
        packed, and the state and the constants [N, width].
        A reset restores `restart`, or else zeros."""
        tensors = [*inputs, *state, *constants, *restart, *weights]
        run = _Run(self, timing, bool(restart), torch.get_num_threads())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _Loop.apply(run, *tensors)
        code = self.code(None, run.restarts)
        return run.forward(code, tensors, None, packs.get(0, code, "", weights) if packs else None)

    def code(self, wanted: tuple[bool, ...] | None, restarts: bool) -> _core.Code:
        """Compiles once. `wanted` has a flag for each input, constant and weight; None is for
        inference."""
        if (wanted, restarts) not in self._codes:
            program, sources = self.program, self.sources
            asked = (
                {leaf for leaf, want in zip(sources, wanted, strict=True) if want}
                if wanted
                else None
            )
            self._codes[wanted, restarts] = _core.Code(compile_program(program, asked, restarts))
        return self._codes[wanted, restarts]


class GpuKernel(Kernel):
    """The same call on Triton kernels, whose matmuls round their operands to `precision`."""

    def __init__(self, program: Program, precision: torch.dtype) -> None:
        super().__init__(program)
        self.precision = precision

    def __call__(
        self,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        constants: Sequence[Tensor],
        restart: Sequence[Tensor],
        weights: Sequence[Tensor],
        timing: Timing,
        packs: PackedWeights | None,
    ) -> Sequence[Tensor]:
        tensors = [*inputs, *state, *constants, *restart, *weights]
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise RuntimeError(f"expected one device, got {' and '.join(sorted(devices))}")
        run = _Run(self, timing, bool(restart), 1)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _GpuLoop.apply(run, self.precision, *tensors)
        program, operands, config = _for_gpu(run, tensors, self.precision)
        return _one_direction(*run_pass(for_inference(program), operands, config))


def _sources(program: Program) -> list[Value]:
    kinds = {Op.INPUT: program.inputs, Op.CONSTANT: program.constants, Op.WEIGHT: program.weights}
    return [source(kind, k, n) for kind in kinds for k, n in enumerate(kinds[kind])]


class _Run(NamedTuple):
    kernel: Kernel
    timing: Timing
    restarts: bool
    threads: int  # backward must divide the rows as forward did, to find its records

    def split(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        """Splits them into the inputs, the state, the constants, the restart and the weights."""
        program, groups = self.kernel.program, []
        states = len(program.states)
        for count in (len(program.inputs), states, len(program.constants), states * self.restarts):
            groups.append(items[:count])
            items = items[count:]
        return [*groups, items]

    def forward(
        self,
        code: _core.Code,
        tensors: Sequence[Tensor],
        saved: Tensor | None,
        packed: _core.Packed | None = None,
    ) -> list[Tensor]:
        inputs, state, constants, restart, weights = self.split(tensors)
        frames = inputs[0].shape[:-1]
        ys = [inputs[0].new_empty(*frames, y.width) for y in self.kernel.program.outputs]
        final = [part.new_empty(part.shape) for part in state]
        self._pass(code, inputs, () if packed else weights, saved, packed).forward(
            native.dense([*state, *constants, *restart]),
            native.dense(ys),
            native.dense([*final, *[None] * (len(constants) + len(restart))]),
        )
        return ys + final

    def backward(
        self,
        code: _core.Code,
        tensors: Sequence[Tensor],
        saved: Tensor,
        d_results: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        inputs, _, constants, restart, weights = self.split(tensors)
        grads = [
            x.new_empty(x.shape) if want else None for x, want in zip(tensors, wanted, strict=True)
        ]
        d_inputs, d_state, d_constants, d_restart, d_weights = self.split(grads)
        outputs, frames = self.kernel.program.outputs, inputs[0].shape[:-1]
        dys = [
            saved.new_zeros(y.width).expand(*frames, -1) if dy is None else dy.resolve_neg()
            for y, dy in zip(outputs, d_results, strict=False)
        ]
        zeros = [None] * (len(constants) + len(restart))
        self._pass(code, inputs, weights, saved).backward(
            list(map(to_dlpack, dys)),
            native.dense([*d_results[len(outputs) :], *zeros, *constants]),
            native.dense([*d_state, *d_constants, *d_restart, *[None] * len(constants)]),
            native.dense(d_inputs),
            native.dense(d_weights),
        )
        return grads

    def reached(self, d_results: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[bool]:
        """A weight that only unused outputs read gets None, as in the loop: an optimiser would
        decay it for zeros."""
        program = self.kernel.program
        used = [y for y, dy in zip(program.outputs, d_results, strict=False) if dy is not None]
        if len(used) == len(program.outputs):
            return wanted
        read = {
            value.position for value in order([*used, *program.states]) if value.op is Op.WEIGHT
        }
        first = len(wanted) - len(program.weights)
        return [want and (k < first or k - first in read) for k, want in enumerate(wanted)]

    def backward_in_torch(
        self, tensors: Sequence[Tensor], d_results: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Runs the steps again under autograd, so that the gradients have gradients."""
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, as one tensor may be given twice, or be computed from another.
            views = [x.view_as(x) for x in tensors]
            results = self._loop(views)
        pairs = [
            (y, dy)
            for y, dy in zip(results, d_results, strict=True)
            if dy is not None and y.requires_grad
        ]
        leaves = [x for x, want in zip(views, wanted, strict=True) if want]
        ys, dys = [y for y, _ in pairs], [dy for _, dy in pairs]
        grads = iter(
            torch.autograd.grad(ys, leaves, dys, create_graph=again, materialize_grads=True)
        )
        return [next(grads) if want else None for want in wanted]

    def _loop(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        program = self.kernel.program
        inputs, state, constants, restart, weights = self.split(tensors)
        if packing := self.timing.packing:
            inputs = list(map(packing.pad, inputs))
        fixed = named(Op.CONSTANT, constants, program.constants)
        fixed |= named(Op.WEIGHT, weights, program.weights)
        rows, count = inputs[0].shape[1], len(program.outputs)

        def step(
            t: int, frame: Sequence[Tensor], state: Sequence[Tensor]
        ) -> tuple[list[Tensor], list[Tensor]]:
            sources = fixed | named(Op.INPUT, frame, program.inputs)
            sources |= named(Op.STATE, state, [part.width for part in program.states])
            computed = zip(
                evaluate(program.results, sources, frame[0]), program.results, strict=True
            )
            results = [x.reshape(-1, value.width).expand(rows, -1) for x, value in computed]
            return results[:count], results[count:]

        ys, final = run_loop(step, inputs, state, restart, self.timing.padded())
        return [*(map(packing.pack, ys) if packing else ys), *final]

    def _pass(
        self,
        code: _core.Code,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        saved: Tensor | None,
        packed: _core.Packed | None = None,
    ) -> _core.Pass:
        lengths, resets, _, packing = self.timing
        lengths_array, batch_sizes, resets_array, saved_array, *parameters = native.dense(
            [lengths, packing.batch_sizes if packing else None, resets, saved, *weights]
        )
        return _core.Pass(
            code,
            "",
            parameters,
            [to_dlpack(x.resolve_neg()) for x in inputs],
            packing.batch if packing else inputs[0].shape[1],
            lengths_array,
            batch_sizes,
            resets_array,
            None,
            saved_array,
            False,
            self.timing.reverse,
            current_isa(),
            self.threads,
            native.parallel_for(),
            packed,
            False,
        )


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, _, constants, _, weights = run.split(ctx.needs_input_grad[1:])
        ctx.run, ctx.code = run, run.kernel.code((*inputs, *constants, *weights), run.restarts)
        saved = native.room(tensors[0], 1, tensors[0].shape[:-1].numel() * ctx.code.record)
        # The lengths and the resets too, so that torch notices if they change before backward.
        ctx.save_for_backward(saved, run.timing.lengths, run.timing.resets, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(run.forward(ctx.code, tensors, saved))

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, _, _, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        wanted = ctx.run.reached(d_results, wanted)
        if needs_reference([d for d in d_results if d is not None]):
            return None, *ctx.run.backward_in_torch(tensors, d_results, wanted)
        return None, *ctx.run.backward(ctx.code, tensors, saved, d_results, wanted)


def _for_gpu(
    run: _Run, tensors: Sequence[Tensor], precision: torch.dtype
) -> tuple[Program, Operands, LaunchConfig]:
    inputs, state, constants, restart, weights = run.split(tensors)
    (lengths, resets, reverse, _), program = run.timing, run.kernel.program
    (steps, rows, _), device = inputs[0].shape, inputs[0].device
    lengths = torch.full([rows], steps, device=device) if lengths is None else lengths
    lengths = lengths.to(device, torch.int64).clamp(0, steps).contiguous()
    sequences = [x[:, :, None] for x in inputs]
    if resets is not None:
        program = with_resets(program, run.restarts)
        sequences.append(cuts(resets, lengths, [reverse]))
    fixed = [x[None] for x in (*constants, *restart)]
    operands = Operands(
        sequences, [x[None] for x in state], fixed, [x.reshape(1, -1) for x in weights]
    )
    backends: Any = torch.backends
    tf32 = backends.cuda.matmul.fp32_precision == "tf32"
    return program, operands, LaunchConfig(lengths, reverse, precision, tf32)


def _one_direction(ys: Sequence[Tensor], final: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Drops the axis of directions. The results are detached, as autograd lets nobody write into
    views that a function returns."""
    return *(y[:, :, 0].detach() for y in ys), *(part[0].detach() for part in final)


class _GpuLoop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: _Run, precision: torch.dtype, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        program, operands, config = _for_gpu(run, tensors, precision)
        # The source that each tensor is. The state has none, and the cuts have no tensor.
        sources, count = _sources(program), len(run.kernel.program.inputs)
        ctx.leaves = [
            *sources[:count],
            *[None] * len(operands.state),
            *sources[len(operands.inputs) :],
        ]
        asked = zip(ctx.leaves, ctx.needs_input_grad[2:], strict=True)
        ctx.passes = passes_of(program, frozenset(leaf for leaf, want in asked if leaf and want))
        tilings(ctx.passes.back, tensors[0], precision, 1)  # which refuses before any work is done
        ys, final, record = ctx.passes.forward(operands, config)
        ctx.run, ctx.precision = run, precision
        ctx.save_for_backward(record, run.timing.lengths, run.timing.resets, *tensors)
        ctx.set_materialize_grads(False)
        return _one_direction(ys, final)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        (record, _, _, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        program, operands, config = _for_gpu(ctx.run, tensors, ctx.precision)
        used = (y for y, dy in zip(program.outputs, d_results, strict=False) if dy is not None)
        reached = {None, *order([*used, *program.states])}  # as in `_Run.reached`
        wanted = [want and leaf in reached for want, leaf in zip(wanted, ctx.leaves, strict=True)]
        if needs_reference([d for d in d_results if d is not None]):
            return None, None, *ctx.run.backward_in_torch(tensors, d_results, wanted)
        dys = [
            record.new_zeros(*record.shape[:3], y.width) if dy is None else dy[:, :, None]
            for y, dy in zip(program.outputs, d_results, strict=False)
        ]
        d_final = [
            torch.zeros_like(part) if d is None else d[None]
            for part, d in zip(operands.state, d_results[len(dys) :], strict=True)
        ]
        d_state, grads = ctx.passes.backward(operands, config, record, dys, d_final)
        flat = [grads.get(leaf) if leaf else d_state.pop(0) for leaf in ctx.leaves]
        shaped = [
            grad.reshape(x.shape) if want and grad is not None else None
            for grad, x, want in zip(flat, tensors, wanted, strict=True)
        ]
        return None, None, *shaped
