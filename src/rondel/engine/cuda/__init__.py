"""The CUDA backend: the time loop in persistent Triton kernels, and all else as large products.

Forward keeps only the state before each step. Backward's kernel gives the gradient of the state
after each step. With both known, steps are independent, and `cells` differentiates many at once.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.engine import reference
from rondel.engine.call import Call
from rondel.engine.cells import CELLS, Named, affine
from rondel.engine.cuda.launch import launch

_GATES_AT_ONCE = 1 << 26  # values, in the products outside the time loop


def forward(call: Call, save: bool) -> tuple[list[Tensor], Tensor | None]:
    """Returns [y, *final state], and the state before each step if backward is to have it."""
    x, lengths = _frames(call)
    return _forward(call, _input_products(call, x), lengths, save and not call.recompute)


def backward(
    call: Call, saved: Tensor | None, d_outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of `call.inputs`, from those of [y, *final state]."""
    x, lengths = _frames(call)
    products = _input_products(call, x)
    before = _forward(call, products, lengths, True)[1] if saved is None else saved
    assert before is not None
    dy = reference.padded(call, d_outputs[0]).contiguous()
    d_state, d_after = torch.cat(list(d_outputs[1:]), -1), torch.zeros_like(before)
    launch(call, products, lengths, d_state, dy, before, d_after)
    del products  # as large as all gates, which the spans below avoid holding

    widths, dx = [part.shape[-1] for part in call.state], torch.zeros_like(x)
    d_parameters: list[Tensor] = []
    for direction, p in enumerate(call.split(call.inputs)[2]):
        total = {name: torch.zeros_like(value) for name, value in p.items()}
        for steps in _spans(x, len(p["weight_ih"])):
            state, d = (tensor[steps, :, direction].flatten(0, 1) for tensor in (before, d_after))
            mask = 1 if call.masks is None else call.masks[direction].repeat(len(x[steps]), 1)
            grads: Named = {}
            with _mixed(call):
                step = CELLS[call.cell](p, x[steps].flatten(0, 1), state.split(widths, -1), mask)
                dx[steps] += step.back(d.split(widths, -1), grads)[0].view_as(dx[steps])
            total = {name: total[name] + grads[name] for name in total}
        d_parameters += total.values()
    found = [reference.like_input(call, dx), *d_state.split(widths, -1), *d_parameters]
    return [grad if want else None for grad, want in zip(found, wanted, strict=True)]


def _forward(
    call: Call, products: Tensor, lengths: Tensor, save: bool
) -> tuple[list[Tensor], Tensor | None]:
    state, frames = torch.cat(list(call.state), -1), products.shape[:2]
    widths = [part.shape[-1] for part in call.state]
    y = call.x.new_zeros(*frames, len(state) * widths[0])
    before = call.x.new_zeros(*frames, len(state), sum(widths)) if save else None
    launch(call, products, lengths, state, y, before, None)
    final = [part.clone(memory_format=torch.contiguous_format) for part in state.split(widths, -1)]
    return [reference.like_input(call, y), *final], before


def _frames(call: Call) -> tuple[Tensor, Tensor]:
    """The input as [T, N, D] with zeros for padding, and the lengths."""
    live = reference.live_steps(call)
    return reference.padded(call, call.x).where(live, 0).contiguous(), live.sum(0)[:, 0]


def _input_products(call: Call, x: Tensor) -> Tensor:
    """[T, N, directions, gates × H], with their biases and norms."""
    parameters = call.split(call.inputs)[2]
    gates = len(parameters[0]["weight_ih"])
    with _mixed(call):
        if "norm_ih" not in call.names:
            weight = torch.cat([p["weight_ih"] for p in parameters])
            bias = (
                torch.cat([p["bias_ih"] for p in parameters]) if "bias_ih" in call.names else None
            )
            return F.linear(x, weight, bias).unflatten(-1, (len(parameters), gates))
        return torch.stack([affine(p, "ih", x)[0] for p in parameters], 2)


def _mixed(call: Call) -> torch.autocast:
    lower = call.precision != torch.float32
    return torch.autocast(call.x.device.type, call.precision if lower else None, enabled=lower)


def _spans(x: Tensor, gates: int) -> Iterator[slice]:
    steps = max(_GATES_AT_ONCE // max(x.shape[1] * gates, 1), 1)
    return (slice(start, start + steps) for start in range(0, len(x), steps))
