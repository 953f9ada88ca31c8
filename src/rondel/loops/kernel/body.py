"""The calls between one state and the next as a cell, and that cell on the kernels."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rondel.backends.reference.loop import Timing
from rondel.ir.ops import Bmm, Op
from rondel.ir.values import order
from rondel.loops.capture.calls import CPU, run
from rondel.loops.capture.step import Signature
from rondel.loops.kernel.batch import Layout
from rondel.loops.kernel.dataflow import cpu_copy
from rondel.tracing.example import Example, TensorSpec
from rondel.tracing.explanation import explanation
from rondel.tracing.fused import can_generate
from rondel.tracing.lowering.step import real_type
from rondel.tracing.plan import Plan
from rondel.tracing.purity.natives import not_watched
from rondel.tracing.refusal import Unfusable
from rondel.tracing.structure import flatten
from rondel.tracing.tracer import Match, Tracer, check_state_types

_TIMING = Timing(None, None, False, None)
_MULTIPLICATIONS_PER_CALL = 50_000  # which take a kernel as long as a call takes torch


class _Shared:
    """What all steps and sequences share. It is one constant to the tracer."""

    def __init__(self, tensors: dict[int, Tensor], floats: Sequence[float]) -> None:
        self.tensors, self.floats = tensors, floats


class _Traced(NamedTuple):
    """A trace that holds for as long as the floats and the leaves' strides are these."""

    key: object
    match: Match  # without its tensors
    leaves: list[int]


class Body(nn.Module):
    """Its first frame only shows the batch size."""

    def __init__(
        self,
        step: Signature,
        layout: Layout,
        states: Mapping[int, int],
        outputs: Sequence[int],
        tensors: Sequence[Tensor],
        gpu: torch.device | None,
    ) -> None:
        super().__init__()
        read = {k for call in layout.calls.values() for k in call.reads} | {*states.values()}
        self.layout, self.states, self.outputs, self.changed = layout, states, outputs, step.changed
        self.inputs = [k for k in step.inputs if k in read or k in outputs]
        self.constants = [k for k in step.leaves if k in read and k in layout.axes]
        self.shared = [k for k in step.leaves if k in read and k not in layout.axes]
        real = real_type(tensors[k].dtype for k in states)
        check_state_types([tensors[k].dtype for k in states])
        if real == torch.float64 and gpu:
            raise Unfusable("the kernels take no float64 on a GPU", "use float32")
        if real == torch.float64 and not can_generate():
            raise Unfusable("float64 needs generated code", "install llvmlite")
        inputs = TensorSpec((1,), real), *(self._spec(k, tensors[k]) for k in self.inputs)
        self._specs = inputs, tuple(self._spec(k, tensors[k]) for k in states)
        arguments = (*(tuple(map(id, each)) for each in self._specs), *self.constants, None)
        self._structure, self._clock = flatten(arguments)[1], real
        self._tracer, self._traced, self._gpu = Tracer(), list[_Traced](), gpu

    def _spec(self, k: int, x: Tensor) -> TensorSpec:
        if (axis := self.layout.axes.get(k)) is None:
            return TensorSpec(x.shape, x.dtype, None)
        return TensorSpec((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)

    @not_watched
    def forward(
        self, frames: Sequence[Tensor], state: Sequence[Tensor], *constants: Tensor | _Shared
    ) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        *batched, shared = constants
        assert isinstance(shared, _Shared)
        axes, batch, tensors = self.layout.axes, frames[0].shape[0], dict(shared.tensors)
        sources = [*self.inputs, *self.states, *self.constants]
        for k, x in zip(sources, [*frames[1:], *state, *batched], strict=True):
            assert isinstance(x, Tensor)
            x = x.movedim(0, axes[k]).contiguous() if axes.get(k) else x
            tensors[k] = x.clone() if k in self.changed else x
        run(self.layout.calls.values(), tensors, shared.floats, batch)

        def batch_first(k: int) -> Tensor:
            if k not in axes:
                return tensors[k].expand(batch, *tensors[k].shape)
            return tensors[k].unflatten(axes[k], (batch, -1)).movedim(axes[k], 0)

        news = zip(self.states.values(), self._specs[1], strict=True)
        new = tuple(batch_first(k).reshape(batch, *spec.shape) for k, spec in news)
        return list(map(batch_first, self.outputs)), new

    def _batch_first(self, k: int, x: Tensor, leading: int) -> Tensor:
        if (axis := self.layout.axes.get(k)) is not None:
            return x.movedim(leading + axis, leading) if axis else x
        return x.unsqueeze(leading).expand(
            *x.shape[:leading], self.layout.batch, *x.shape[leading:]
        )

    def find(
        self, tensors: Sequence[Tensor], floats: Sequence[float], has_functions: bool
    ) -> Match:
        """The backward of an autograd.Function may read other settings in each call."""
        shared = {k: tensors[k] for k in self.shared}
        key = repr(floats), [(x.stride(), x.is_leaf) for x in shared.values()]
        for traced in self._traced:
            if traced.key == key:
                return traced.match._replace(leaves=[shared[k] for k in traced.leaves])
        on_cpu = {
            k: cpu_copy(tensors[k]) if self._gpu else tensors[k]
            for k in (*self.constants, *self.shared)
        }
        constants = (
            *(self._batch_first(k, on_cpu[k], 0) for k in self.constants),
            _Shared({k: on_cpu[k] for k in shared}, floats),
        )
        example = Example(self, self._structure, *self._specs, constants, (), constants)
        match = self._tracer.find(
            example, self.layout.batch, tuple((k, 0) for k in range(len(self.constants)))
        )
        self._check_speed(match)
        numbers = {id(on_cpu[k]): k for k in shared}
        if (
            match.is_replayable
            and not has_functions
            and numbers.keys() >= set(map(id, match.leaves))
        ):
            self._traced[:] = [
                _Traced(key, match._replace(leaves=[]), [numbers[id(x)] for x in match.leaves])
            ]
        leaves = [shared[numbers[id(x)]] if id(x) in numbers else x for x in match.leaves]
        return match._replace(leaves=leaves)

    def _plan(self, match: Match, count: int) -> Plan:
        fused = match.fused
        return (
            fused.for_gpu(torch.float32) if self._gpu else fused.for_cpu(count, self.layout.batch)
        )

    def _check_speed(self, match: Match) -> None:
        if match.fused.loses_to_the_loop(self.layout.batch) or (
            not self.layout.axes
            and _multiplications(match.fused) > _MULTIPLICATIONS_PER_CALL * len(self.layout.calls)
        ):
            raise Unfusable(
                "torch is faster at its large matmuls", "keep sequences apart, in float32"
            )

    def run(
        self,
        match: Match,
        count: int,
        inputs: Mapping[int, Tensor],
        first: Mapping[int, Tensor],
        tensors: Sequence[Tensor],
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Returns each output for all steps, and the final state, with their axes as recorded."""
        batch = self.layout.batch
        clock = torch.zeros((), dtype=self._clock, device=self._gpu or CPU).expand(count, batch, 1)
        operands = [
            match.leaves,
            [clock, *(self._batch_first(k, inputs[k], 1) for k in self.inputs)],
            [self._batch_first(k, first[k], 0) for k in self.states],
            [self._batch_first(k, tensors[k], 0) for k in self.constants],
        ]
        if self._gpu:  # scalars and indices may lie on the CPU
            operands = [[x.to(self._gpu) for x in kind] for kind in operands]
        leaves, frames, state, constants = operands
        ys, final = self._plan(match, count)(leaves, frames, state, constants, [], _TIMING, None)

        def as_recorded(k: int, x: Tensor, leading: int) -> Tensor:
            if (axis := self.layout.axes.get(k)) is None:
                return x.squeeze(leading) if batch == 1 else x.select(leading, 0)
            x = x.movedim(leading, leading + axis) if axis else x
            return x.reshape(*x.shape[:leading], *tensors[k].shape)

        return (
            {k: as_recorded(k, y, 1) for k, y in zip(self.outputs, ys, strict=True)},
            {k: as_recorded(k, x, 0) for k, x in zip(self.states, final, strict=True)},
        )

    def explain(self, match: Match, count: int) -> str:
        state = torch.empty(self.layout.batch, 0, device=self._gpu or CPU)
        return explanation(self._plan(match, count), state)


@functools.lru_cache(16)
def _multiplications(fused: object) -> int:
    values = order(fused.step.program.results)  # type: ignore[attr-defined]
    return sum(x.width * x.attributes(Bmm).k for x in values if x.op is Op.BMM)
