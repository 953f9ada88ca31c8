"""One step of torch's cells on the CPU kernels, with as little Python around it as will do."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.dlpack import to_dlpack

from rondel import _core
from rondel.engine import cpu
from rondel.engine.autograd import needs_reference
from rondel.engine.packed import PackedWeights
from rondel.isa import current_isa

Given = Sequence[Tensor | None]  # x, h, c, weight_ih, weight_hh, bias_ih, bias_hh


class _Kernel(NamedTuple):
    cell: str
    core: _core.Step
    layout: _core.Layout
    hidden: int
    record: int


@functools.cache
def _kernel(cell: str, width: int, hidden: int, isa: str) -> _Kernel:
    layout = _core.CellLayout(cell, width, hidden, 0, False)
    core = _core.Step(layout, isa, cpu.parallel_for())
    return _Kernel(cell, core, layout, hidden, layout.record)


def run_step(
    cell: str, x: Tensor, hidden: int, given: Given, packs: PackedWeights | None
) -> tuple[Tensor, ...]:
    """Returns (h,) or (h, c). `given` starts with x; a state of None stands for zeros."""
    kernel = _kernel(cell, x.shape[1], hidden, current_isa())
    if torch.is_grad_enabled():
        return _Step.apply(kernel, *given)
    packed = None
    if packs:
        weights = [weight for weight in given[3:] if weight is not None]
        names = "weight_ih weight_hh" + " bias_ih bias_hh" * (len(weights) == 4)
        packed = packs.get(0, kernel.layout, names, weights)
    return _forward(kernel, x, given[:3] if packed else given, None, packed)


def _forward(
    kernel: _Kernel, x: Tensor, given: Given, saved: Tensor | None, packed: _core.Packed | None
) -> tuple[Tensor, ...]:
    h = x.new_empty(x.shape[0], kernel.hidden)
    c = torch.empty_like(h) if kernel.cell == "lstm" else None
    kernel.core.forward(
        cpu.dense(given),
        to_dlpack(h),
        None if c is None else to_dlpack(c),
        None if saved is None else to_dlpack(saved),
        torch.get_num_threads(),
        packed,
    )
    return (h,) if c is None else (h, c)


class _Context(FunctionCtx):
    kernel: _Kernel
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, kernel: _Kernel, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        saved = x.new_empty(x.shape[0] * kernel.record)
        ctx.kernel = kernel
        ctx.save_for_backward(saved, x, *rest)
        return _forward(kernel, x, (x, *rest), saved, None)

    @staticmethod
    def backward(ctx: _Context, *d_state: Tensor) -> tuple[Tensor | None, ...]:
        (saved, *given), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if needs_reference(d_state):
            return None, *_backward_in_torch(ctx.kernel, given, d_state, wanted)
        grads = [
            saved.new_empty(x.shape) if w else None for x, w in zip(given, wanted, strict=True)
        ]
        dh, dc = cpu.dense([*d_state, None][:2])
        ctx.kernel.core.backward(
            cpu.dense(given), to_dlpack(saved), dh, dc, cpu.dense(grads), torch.get_num_threads()
        )
        return None, *grads


def _backward_in_torch(
    kernel: _Kernel, given: Sequence[Tensor], d_state: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Takes the step again under autograd, so that the gradients have gradients."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, as one tensor may be given twice, or be computed from another.
        views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in given]
        x, h, c, *weights = views
        zeros = x.new_zeros(len(x), kernel.hidden)
        h, c = (zeros if part is None else part for part in (h, c))
        step = getattr(torch, f"{kernel.cell}_cell")
        results = step(x, (h, c) if kernel.cell == "lstm" else h, *weights)
    leaves = [view for view, want in zip(views, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(results, leaves, d_state, create_graph=again))
    return [next(found) if want else None for want in wanted]
