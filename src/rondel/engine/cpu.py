"""The CPU backend: one call into the SIMD kernels for a whole sequence, in float32."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from rondel import _core
from rondel.engine.call import Call
from rondel.isa import current_isa

_layout = functools.cache(_core.Layout)


@functools.cache
def _parallel_for() -> int:
    """The address of the function that runs tasks on torch's own threads."""
    folder = Path(torch.__file__).parent / "lib"
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        if (folder / name).exists():
            function = ctypes.CDLL(str(folder / name)).torch_parallel_for
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def threads() -> int:
    return torch.get_num_threads() if _parallel_for() else 1


def layout(call: Call) -> _core.Layout:
    projection = int(call.state[0].shape[-1]) if "weight_hr" in call.names else 0
    width, hidden = int(call.x.shape[-1]), int(call.state[-1].shape[-1])
    return _layout(call.cell, width, hidden, projection, "norm_ih" in call.names)


def saved_shape(call: Call) -> tuple[int, int]:
    """Of what forward keeps for backward. It follows from shapes alone, symbolic ones too."""
    directions, rows, _ = call.state[0].shape
    if call.recompute:
        steps = (call.x if call.batch_sizes is None else call.batch_sizes).shape[0]
        checkpoints = (steps + _core.CHECKPOINT_STEPS - 1) // _core.CHECKPOINT_STEPS
        return directions, checkpoints * rows * layout(call).state
    frames = call.x.shape[0] * (rows if call.batch_sizes is None else 1)
    return directions, frames * layout(call).record


def forward(call: Call, save: bool) -> tuple[list[Tensor], Tensor | None]:
    """Returns [y, *final state], and what backward needs if `save`."""
    x, state = call.x, call.state
    directions, _, width = state[0].shape
    y = x.new_empty((*x.shape[:-1], directions * width))
    final = [x.new_empty(part.shape) for part in state]
    saved = x.new_empty(saved_shape(call)) if save else None
    _pass(call, saved).forward(_all_dense(state), to_dlpack(y), _all_dense(final))
    return [y, *final], saved


def backward(
    call: Call, saved: Tensor | None, d_outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of `call.inputs`, from those of [y, *final state]."""
    x = call.x
    grads = [
        x.new_empty(tensor.shape) if want or 0 < i <= len(call.state) else None
        for i, (tensor, want) in enumerate(zip(call.inputs, wanted, strict=True))
    ]
    dx, d_initial, d_parameters = call.split(grads)
    dxs = [] if dx is None else [dx, *(torch.empty_like(dx) for _ in d_parameters[1:])]
    _pass(call, saved).backward(
        to_dlpack(d_outputs[0].resolve_neg()),
        _all_dense(d_outputs[1:]),
        _all_dense(d_initial),
        _all_dense(dxs),
        [{name: _dense(d) for name, d in own.items() if d is not None} for own in d_parameters],
    )
    if len(dxs) == 2:
        dxs[0].add_(dxs[1])
    return [grad if want else None for grad, want in zip(grads, wanted, strict=True)]


def cross_entropy(
    y: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float, grads: list[Tensor]
) -> Tensor:
    """Returns the summed loss, and fills `grads` if there are any."""
    arrays = _dense(y), _dense(weight), _dense(bias), _dense(targets)
    machine = current_isa(), torch.get_num_threads(), _parallel_for()
    return y.new_tensor(_core.cross_entropy(*arrays, smoothing, _all_dense(grads), *machine))


def _pass(call: Call, saved: Tensor | None) -> _core.Pass:
    x, state, parameters = call.split(call.inputs)
    return _core.Pass(
        layout(call),
        [{name: _dense(value) for name, value in own.items()} for own in parameters],
        to_dlpack(x.resolve_neg()),
        state[0].shape[1],
        None if call.lengths is None else _dense(call.lengths.cpu()),
        _dense(call.batch_sizes),
        _dense(call.resets),
        _dense(call.masks),
        _dense(saved),
        call.recompute,
        current_isa(),
        torch.get_num_threads(),
        _parallel_for(),
    )


def _dense(tensor: Tensor | None) -> Any:
    # Not through NumPy: a storage that NumPy has seen can never be resized again.
    return None if tensor is None else to_dlpack(tensor.contiguous())


def _all_dense(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [_dense(tensor) for tensor in tensors]
