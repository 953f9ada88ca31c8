"""The backend of torch's own operator: cuDNN's on a GPU, and the one for float64 on a CPU.

`run` leaves differentiation to autograd. `forward` and `backward` keep nothing between them, and
serve `recompute` and compiled graphs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.backends import reference
from rondel.backends.call import Call
from rondel.backends.cudnn.operator import MOST_STEPS, Layers, run_layers
from rondel.backends.cudnn.twice import twice_differentiable
from rondel.torch_private import is_view, with_autograd

__all__ = [
    "MOST_STEPS",
    "Layers",
    "backward",
    "forward",
    "run",
    "run_layers",
    "takes",
    "twice_differentiable",
]


def takes(call: Call) -> bool:
    lacking = call.cell == "gru_cho" or call.masks is not None or "norm_hh" in call.names
    return call.x.numel() > 0 and not lacking


def run(call: Call) -> Sequence[Tensor]:
    def again(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return reference.forward(call._replace(inputs=inputs))[0]

    return twice_differentiable(forward(call, False)[0], call.inputs, again)


def forward(call: Call, save: bool) -> tuple[list[Tensor], None]:
    dtype = torch.float16 if call.precision == torch.float16 else call.x.dtype
    x, state, parameters = call.split([tensor.to(dtype) for tensor in call.inputs])
    weights = [list(direction.values()) for direction in parameters]
    layers = Layers(call.cell, weights, "bias_ih" in call.names, len(weights) == 2)
    results = run_layers(layers, x, state, call.lengths, call.batch_sizes, call.resets)
    # No views, which could not be changed in place later.
    return [result.to(call.x.dtype, copy=is_view(result)).contiguous() for result in results], None


def backward(
    call: Call, saved: Tensor | None, d_outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    with with_autograd(), torch.enable_grad(), torch.autocast(call.x.device.type, enabled=False):
        inputs = [tensor.detach().requires_grad_() for tensor in call.inputs]
        outputs = forward(call._replace(inputs=inputs), False)[0]
        grads = torch.autograd.grad(outputs, inputs, d_outputs, materialize_grads=True)
    return [grad if want else None for grad, want in zip(grads, wanted, strict=True)]
