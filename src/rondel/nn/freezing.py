"""Models whose recurrent layers hold packed weights."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rondel.engine.packed import PackedWeights
from rondel.nn.accelerated import Accelerated
from rondel.nn.own_cells.recurrent import Recurrent
from rondel.nn.swap import Model, swap
from rondel.program.narrow import Precision, check_precision


def freeze(model: Model, weights: Precision = "float32") -> Model:
    """A copy for inference, in eval mode, whose recurrent layers pack their weights only once.

    The layers may be torch's, rondel's or a `Recurrent`. They hold their matrices as `weights`:
    "float32", "float16" or "int8". States and sums stay in float32. The copy has no gradients.
    """
    check_precision(weights)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    with torch.inference_mode(False):
        frozen = swap(copy.deepcopy(model, _computed(model)), "freeze")
    for module in _layers(frozen):
        module._packed = PackedWeights(weights, frozen=True)
    for parameter in frozen.parameters():
        parameter.grad = None
    return frozen.requires_grad_(False).eval()


@contextlib.contextmanager
def packed_once(model: nn.Module) -> Iterator[None]:
    """For a stretch of inference, in which nothing changes the weights."""
    layers = [layer for layer in _layers(model) if layer._packed is None]
    for layer in layers:
        layer._packed = PackedWeights()
    try:
        yield
    finally:
        for layer in layers:
            del layer._packed


def _layers(model: nn.Module) -> list[Accelerated | Recurrent]:
    return [module for module in model.modules() if isinstance(module, Accelerated | Recurrent)]


def _computed(model: nn.Module) -> dict[int, Tensor]:
    """Copies of the tensors that deepcopy refuses, such as a pruned weight."""
    held = (value for module in model.modules() for value in vars(module).values())
    return {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
