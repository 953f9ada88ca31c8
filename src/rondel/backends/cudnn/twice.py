"""Second derivatives for an operator that has only first ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Again = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def twice_differentiable(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], again: Again
) -> Sequence[Tensor]:
    """`again` computes the outputs anew, when their backward is itself to be differentiated."""
    if not any(output.requires_grad for output in outputs):
        return outputs
    return _Detour.apply(again, len(outputs), *outputs, *inputs)


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Again, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.again, ctx.inputs = again, len(tensors) - count
        ctx.save_for_backward(*tensors[count:])
        return tuple(output.detach() for output in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, *d_outputs, *[None] * ctx.inputs
        # Views, at which the gradient stops even if one input was made from another.
        inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        computed = iter(
            torch.autograd.grad(
                ctx.again(inputs), wanted, d_outputs, create_graph=True, allow_unused=True
            )
        )
        grads = [next(computed) if tensor.requires_grad else None for tensor in inputs]
        return None, None, *[None] * len(d_outputs), *grads
