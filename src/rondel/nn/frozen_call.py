"""A call of a frozen layer where torch records gradients or compiles."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from rondel.backends.packed import PackedWeights
from rondel.errors import RondelError
from rondel.torch_private import exporting, only_vmapped, transformed
from rondel.tracing.structure import Tree, flatten

with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def under_torch_compile() -> bool:
    return torch.compiler.is_dynamo_compiling() and not exporting()


def is_guarded(packs: PackedWeights) -> bool:
    """Returns whether the call has to go through `frozen_call`. An export takes the plain
    weights."""
    if not packs.frozen or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return packs.frozen and under_torch_compile()
    if transformed():
        return not only_vmapped()
    return torch.is_grad_enabled()


def frozen_call(forward: Callable[..., Tree], *arguments: object, **options: object) -> Tree:
    """Returns the results of `forward`, whose backward raises and says why. It runs between
    compiled graphs."""
    if under_torch_compile():
        return torch.compiler.disable(forward)(*arguments, **options)
    if transformed():
        raise _refusal()
    with torch.no_grad():
        results, structure = flatten(forward(*arguments, **options))
    places = [k for k, y in enumerate(results) if isinstance(y, Tensor) and y.is_floating_point()]
    # Not results with nothing behind them, so that a stream of calls builds no chain.
    asking = [
        x
        for x in flatten(arguments)[0]
        if isinstance(x, Tensor) and x.requires_grad and not getattr(x.grad_fn, "is_bare", False)
    ]
    refusing = _Frozen.apply([results[k] for k in places], _ANCHOR, *asking)
    for k, y in zip(places, refusing, strict=True):
        results[k] = y
    return structure.build(results)


class _Context(FunctionCtx):
    is_bare: bool


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, results: Sequence[Tensor], *asking: Tensor) -> tuple[Tensor, ...]:
        ctx.is_bare = len(asking) == 1
        return tuple(y.detach() for y in results)

    @staticmethod
    def backward(ctx: _Context, *d_results: Tensor) -> None:
        raise _refusal()


def _refusal() -> RondelError:
    return RondelError(
        "a frozen model has no gradients, as rondel.freeze packs its weights for inference alone; "
        "differentiate the original, or call the copy under torch.no_grad()"
    )
