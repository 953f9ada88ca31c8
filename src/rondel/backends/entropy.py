"""The cross-entropy of a wide output layer, without ever holding all its logits.

Each chunk of rows gets its gradients at once, while its logits are in the cache.
"""

from typing import Any

import torch
from torch import Tensor

from rondel.backends.cpu import native
from rondel.backends.selection import choose

_LOGITS_AT_ONCE = 1 << 25


def cross_entropy(
    y: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float
) -> Tensor:
    """Returns the loss, summed over the rows of y [M, D], for the logits y Wᵀ + b."""
    return _CrossEntropy.apply(
        y.to(weight.dtype), weight, bias, targets, smoothing, torch.is_grad_enabled()
    )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        smoothing: float,
        wanted: bool,
    ) -> Tensor:
        grads = [tensor.new_empty(tensor.shape) for tensor in (y, weight, bias) if wanted]
        ctx.save_for_backward(*grads)
        run = (
            native.cross_entropy if y.dtype == torch.float32 and choose(y) is native else _in_torch
        )
        return run(y, weight, bias, targets, smoothing, grads)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # In place, so a second backward raises torch's error and never gives a wrong result.
        return *(grad.mul_(d_total) for grad in ctx.saved_tensors), None, None, None


def _in_torch(
    y: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float, grads: list[Tensor]
) -> Tensor:
    total, rows = y.new_zeros(()), max(_LOGITS_AT_ONCE // len(bias), 64)
    for grad in grads:
        grad.zero_()
    for start in range(0, len(y), rows):
        chunk, wanted = y[start : start + rows], targets[start : start + rows, None]
        logs = torch.addmm(bias, chunk, weight.T).log_softmax(-1, dtype=y.dtype)
        total -= (1 - smoothing) * logs.gather(1, wanted).sum() + smoothing * logs.mean(1).sum()
        if grads:
            d = logs.exp_().sub_(smoothing / len(bias))
            d.scatter_add_(1, wanted, d.new_full(wanted.shape, smoothing - 1))
            grads[0][start : start + rows] = d @ weight
            grads[1].add_(d.T @ chunk)
            grads[2].add_(d.sum(0))
    return total
