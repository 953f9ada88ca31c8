"""The CUDA backend: the time loop in persistent Triton kernels, and all else as large matmuls.

The kernels are generated from a program. This file gives them the built-in layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.backends import reference
from rondel.backends.call import Call
from rondel.backends.reference.cells import Named, affine
from rondel.backends.triton.launch import LaunchConfig, Operands, run_pass
from rondel.backends.triton.layer import layer_program, looped_names
from rondel.backends.triton.passes import Passes, cuts, mixed, passes_of, with_resets
from rondel.backends.triton.tiling import tilings
from rondel.ir import values
from rondel.ir.ops import Op


def forward(call: Call, save: bool) -> tuple[list[Tensor], Tensor | None]:
    """Returns [y, *final state], and the record if backward is to have it."""
    for program in (_program(call), _passes(call).back) if save else (_program(call),):
        tilings(program, call.x, call.precision, len(call.state[0]))  # refuses before any work
    _, operands, config = _prepare(call)
    if save and not call.recompute:
        (y,), final, record = _passes(call).forward(operands, config)
    else:
        ((y,), final), record = run_pass(_program(call), operands, config), None
    return [reference.like_input(call, y.flatten(2)), *final], record


def backward(
    call: Call, saved: Tensor | None, d_outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Returns the gradients of `call.inputs`, from those of [y, *final state]."""
    (x, operands, config), passes = _prepare(call), _passes(call)
    record = passes.forward(operands, config)[2] if saved is None else saved
    dy = reference.padded(call, d_outputs[0]).unflatten(2, call.state[0].shape[::2])
    d_state, looped = passes.backward(operands, config, record, [dy], d_outputs[1:])
    d_projections = looped[values.source(Op.INPUT, 0, operands.inputs[0].shape[-1])].flatten(0, 1)
    del operands, record  # each as large as all gates

    dx, d_parameters = torch.zeros_like(x), list[Tensor]()
    for direction, p in enumerate(call.split(call.inputs)[2]):
        grads: Named = {
            name: looped[values.source(Op.WEIGHT, k, p[name].numel())][direction].view_as(p[name])
            for k, name in enumerate(looped_names(call))
        }
        with mixed(x, call.precision):
            dx += affine(p, "ih", x.flatten(0, 1))[1](d_projections[:, direction], grads).view_as(x)
        # Copies, as a view would keep the other direction's gradient alive.
        d_parameters += (grads[name].to(x.dtype, copy=True) for name in p)
    d_inputs = [reference.like_input(call, dx), *d_state, *d_parameters]
    return [grad if want else None for grad, want in zip(d_inputs, wanted, strict=True)]


def _program(call: Call) -> values.Program:
    program = layer_program(call)
    return program if call.resets is None else with_resets(program, False)


def _passes(call: Call) -> Passes:
    program = _program(call)
    weights = (values.source(Op.WEIGHT, k, size) for k, size in enumerate(program.weights))
    return passes_of(program, frozenset([values.source(Op.INPUT, 0, program.inputs[0]), *weights]))


def _prepare(call: Call) -> tuple[Tensor, Operands, LaunchConfig]:
    """Returns the input, as [T, N, D] with zeros for padding, and what a pass takes."""
    live, parameters = reference.live_steps(call), call.split(call.inputs)[2]
    x, lengths = reference.padded(call, call.x).where(live, 0).contiguous(), live.sum(0)[:, 0]
    inputs = [_input_projections(call, x)]
    if call.resets is not None:
        inputs.append(cuts(call.resets, lengths, (False, True)[: len(parameters)]))
    weights = [torch.stack([p[name] for p in parameters]).flatten(1) for name in looped_names(call)]
    operands = Operands(inputs, call.state, [] if call.masks is None else [call.masks], weights)
    backends: Any = torch.backends
    return (
        x,
        operands,
        LaunchConfig(lengths, False, call.precision, backends.cudnn.rnn.fp32_precision == "tf32"),
    )


def _input_projections(call: Call, x: Tensor) -> Tensor:
    """Returns [T, N, directions, gates × H], with their biases and norms."""
    parameters = call.split(call.inputs)[2]
    gates = len(parameters[0]["weight_ih"])
    with mixed(x, call.precision):
        if "norm_ih" not in call.names:
            weight = torch.cat([p["weight_ih"] for p in parameters])
            bias = (
                torch.cat([p["bias_ih"] for p in parameters]) if "bias_ih" in call.names else None
            )
            return F.linear(x, weight, bias).unflatten(-1, (len(parameters), gates))
        return torch.stack([affine(p, "ih", x)[0] for p in parameters], 2)
