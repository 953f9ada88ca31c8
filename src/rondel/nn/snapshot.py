"""A plain copy of what a layer computes now, for saving, exporting and inspecting it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from rondel.nn.layers import GRU, LSTM, RNN
from rondel.nn.stack import Stack
from rondel.nn.steps import WEIGHTS, GRUCell, LSTMCell, RNNCell
from rondel.nn.swap import Bridge
from rondel.parsing import parsing
from rondel.torch_private import forward_pre_hooks, weight_names

_KINDS = (Stack, Bridge, nn.RNN, nn.LSTM, nn.GRU, RNNCell, LSTMCell, GRUCell)
_FORWARDS = [vars(kind)["forward"] for kind in (*_KINDS, nn.RNNCell, nn.LSTMCell, nn.GRUCell)]
_SETTINGS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")


def is_plain_layer(module: nn.Module) -> bool:
    """Returns whether it is one of the layers or cells, with no forward of its own."""
    return type(module).forward in _FORWARDS and "forward" not in vars(module)


def snapshot(layer: object, dtype: torch.dtype) -> Stack:
    """Copies a layer or a cell to the CPU, in eval mode, with no hooks and no gradients."""
    if not isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        raise TypeError(
            f"layer: expected an RNN, LSTM or GRU, or its cell, got {type(layer).__name__}"
        )
    if not is_plain_layer(layer):
        raise TypeError(f"layer: {type(layer).__name__} has its own forward, which would be lost")
    training = layer.training
    try:
        with torch.no_grad():
            layer.eval()
            if forward_pre_hooks(layer):  # in which pruning and the like compute the weights
                layer(next(layer.parameters()).new_zeros(1, layer.input_size))
            names = _names(layer)
            weights = {
                name: getattr(layer, names[name]).to("cpu", dtype, copy=True) for name in names
            }
    finally:
        layer.train(training)
    if isinstance(layer, nn.RNNCellBase):
        cell = "lstm" if isinstance(layer, nn.LSTMCell) else "gru"
        cell = f"rnn_{layer.nonlinearity}" if isinstance(layer, nn.RNNCell) else cell
        sizes = {"input_size": layer.input_size, "hidden_size": layer.hidden_size}
        return assemble(cell, weights, **sizes, bias=layer.bias)
    ours = isinstance(layer, Stack)
    optional = ("proj_size", "skip", "merge", "layer_norm") if ours else ("proj_size",)
    settings = {name: getattr(layer, name) for name in _SETTINGS}
    settings |= {name: value for name in optional if (value := getattr(layer, name))}
    cell = layer.cell if isinstance(layer, Stack) else layer.mode.lower()
    return assemble(cell, weights, **settings)


def _names(layer: nn.RNNBase | nn.RNNCellBase) -> dict[str, str]:
    """Maps the name of each weight in a layer to its name in this layer or cell."""
    if isinstance(layer, nn.RNNBase):
        return {name: name for names in weight_names(layer) for name in names}
    names = WEIGHTS[: 4 if layer.bias else 2]
    return {f"{name}_l0": name for name in names}


def assemble(cell: str, weights: Mapping[str, Tensor], **settings: object) -> Stack:
    """Returns the layer, without gradients, that has these weights. `cell` is as `Stack.cell`."""
    kinds: dict[str, tuple[Callable[..., Stack], dict[str, object]]] = {
        "rnn_tanh": (RNN, {}),
        "rnn_relu": (RNN, {"nonlinearity": "relu"}),
        "lstm": (LSTM, {}),
        "gru": (GRU, {}),
        "gru_cho": (GRU, {"reset_after": False}),
    }
    kind, variant = kinds[cell]
    layer = kind(**settings, **variant, device="meta")
    with parsing(RuntimeError):
        layer.load_state_dict(weights, assign=True)
    return layer.requires_grad_(False).eval()
