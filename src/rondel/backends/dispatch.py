"""The backends as differentiable torch functions.

Eager calls go through an `autograd.Function`, which costs least. Whatever traces a model
(torch.compile, torch.export, fake and meta tensors) sees the operators `rondel::forward` and
`rondel::backward` instead; they choose the backend and read `lengths` only when they run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.backends import cudnn, reference
from rondel.backends.call import Call, check_lengths
from rondel.backends.cpu import native
from rondel.backends.onnx.layer import export_layer
from rondel.backends.selection import BACKENDS, Backend, backend_of, kernels_take
from rondel.torch_private import (
    count_dispatch_modes,
    exporting,
    function_mode_enabled,
    function_modes,
    is_batched_gradient,
    transformed,
)

_ORDINARY = {Tensor, torch.nn.Parameter}


def run(call: Call) -> Sequence[Tensor]:
    """Runs one layer, and returns [y, *final state]."""
    # A single step shows its operators to a loop that is being recorded.
    if transformed() or _is_recorded_step(call):
        if call.lengths is not None and not torch.compiler.is_compiling():
            check_lengths(torch.func.debug_unwrap(call.lengths), call.x.shape[0])
        return reference.forward(call)[0]
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.inputs)
    if traced(call.inputs):
        if torch.onnx.is_in_onnx_export():
            return export_layer(call)
        # An exported program mostly infers; if it is trained, its backward runs forward again.
        return torch.ops.rondel.forward(*call, save and not exporting())[2:]
    if not save:
        return _forward(backend_of(call), call, False)[0]
    if call.recompute or backend_of(call) is not cudnn:
        return _Layer.apply(call, *call.inputs)
    with torch.autocast(call.x.device.type, enabled=False):
        return cudnn.run(call)


def _is_recorded_step(call: Call) -> bool:
    # The compiler of torch 2.10 cannot trace the second question.
    if torch.compiler.is_dynamo_compiling() or not function_mode_enabled():
        return False
    is_one = (
        call.x.dim() == 3 and call.lengths is None and not traced(call.inputs) and len(call.x) == 1
    )
    return is_one and bool(function_modes())


def traced(inputs: Sequence[Tensor]) -> bool:
    """Returns whether something records the operators that run on these tensors."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or count_dispatch_modes() > 0
        or inputs[0].is_meta
        or not _ORDINARY.issuperset(map(type, inputs))
    )


def _forward(backend: Backend, call: Call, save: bool) -> tuple[list[Tensor], Tensor | None]:
    check_lengths(call.lengths, call.x.shape[0])
    if backend is native:
        return backend.forward(call, save)
    with torch.autocast(call.x.device.type, enabled=False):
        return backend.forward(call, save)


def needs_reference(d_outputs: Sequence[Tensor]) -> bool:
    """Returns whether backward is itself differentiated or vectorised, which the kernels cannot
    be."""
    return torch.is_grad_enabled() or transformed() or any(map(is_batched_gradient, d_outputs))


def _keep(ctx: Any, call: Call, *kept: Tensor | None) -> None:
    ctx.save_for_backward(
        call.lengths, call.batch_sizes, call.resets, call.masks, *kept, *call.inputs
    )
    ctx.options, ctx.kept = (call.cell, call.names, call.recompute, call.precision), len(kept)


def _recall(ctx: Any) -> tuple[Call, Sequence[Any]]:
    lengths, batch_sizes, resets, masks, *rest = ctx.saved_tensors
    kept, inputs = rest[: ctx.kept], rest[ctx.kept :]
    return Call(inputs, lengths, batch_sizes, resets, masks, *ctx.options), kept


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.backend = backend_of(call)
        outputs, saved = _forward(ctx.backend, call, True)
        _keep(ctx, call, saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        call, (saved,) = _recall(ctx)
        backend = reference if needs_reference(d_outputs) else ctx.backend
        return None, *backend.backward(call, saved, d_outputs, ctx.needs_input_grad[1:])


_CALL = (
    "Tensor[] inputs, Tensor? lengths, Tensor? batch_sizes, Tensor? resets, Tensor? masks, "
    "str cell, str names, bool recompute, ScalarType precision"
)
# Returns [the backend's number, what it saved, y, *final state].
torch.library.define("rondel::forward", f"({_CALL}, bool save) -> Tensor[]")
# Returns the wanted gradients only.
torch.library.define(
    "rondel::backward",
    f"({_CALL}, Tensor backend, Tensor saved, Tensor[] d_outputs, bool[] wanted) -> Tensor[]",
)


def _room_to_save(call: Call, save: bool) -> Tensor:
    return call.x.new_empty(native.saved_shape(call) if save and kernels_take(call.x) else 0)


@torch.library.impl("rondel::forward", "default")
def _forward_operator(*arguments: Any) -> list[Tensor]:
    call, save = Call(*arguments[:-1]), arguments[-1]
    backend = backend_of(call)
    if save and backend is native:  # all of an operator's results must follow from its arguments
        check_lengths(call.lengths, call.x.shape[0])
        outputs, saved = native.forward(call, save, zeroed=True)
    else:
        outputs, saved = _forward(backend, call, False)
    if saved is None:
        saved = _room_to_save(call, save).zero_()
    number = torch.tensor(BACKENDS.index(backend), dtype=torch.float32, device="cpu")
    return [number, saved, *outputs]


@torch.library.register_fake("rondel::forward")
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    call, save = Call(*arguments[:-1]), arguments[-1]
    directions, _, width = call.state[0].shape
    return [
        torch.empty((), dtype=torch.float32, device="cpu"),
        _room_to_save(call, save),
        call.x.new_empty((*call.x.shape[:-1], directions * width)),
        *(part.new_empty(part.shape) for part in call.state),
    ]


@torch.library.impl("rondel::backward", "default")
def _backward_operator(*arguments: Any) -> list[Tensor]:
    call, (number, saved, d_outputs, wanted) = Call(*arguments[:-4]), arguments[-4:]
    backend = BACKENDS[int(number)]
    if saved.dim() == 1 and backend not in (reference, cudnn):
        saved = backend.forward(call, True)[1]
    grads = backend.backward(call, saved, d_outputs, wanted)
    return [grad.contiguous() for grad in grads if grad is not None]


@torch.library.register_fake("rondel::backward")
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    inputs, wanted = arguments[0], arguments[-1]
    return [t.new_empty(t.shape) for t, want in zip(inputs, wanted, strict=True) if want]


def _operator_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _keep(ctx, Call(*inputs[:-1]), *output[:2])
    ctx.mark_non_differentiable(*output[:2])
    ctx.set_materialize_grads(False)
    ctx.shapes = [tensor.shape for tensor in output[2:]]


def _operator_gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    call, (number, saved) = _recall(ctx)
    wanted = list(ctx.needs_input_grad[0])
    d_outputs = [
        call.x.new_zeros(shape) if grad is None else grad
        for grad, shape in zip(grads[2:], ctx.shapes, strict=True)
    ]
    if needs_reference(d_outputs):
        result = reference.backward(call, None, d_outputs, wanted)
    else:
        computed = iter(torch.ops.rondel.backward(*call, number, saved, d_outputs, wanted))
        result = [next(computed) if want else None for want in wanted]
    return result, *[None] * len(Call._fields)


torch.library.register_autograd(
    "rondel::forward", _operator_gradients, setup_context=_operator_context
)
