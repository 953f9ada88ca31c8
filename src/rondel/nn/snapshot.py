"""A plain copy of what a layer computes now, for saving, exporting and inspecting it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rondel.nn.layers import GRU, LSTM, RNN
from rondel.nn.stack import Stack

_FORWARDS = [vars(kind)["forward"] for kind in (Stack, nn.RNN, nn.LSTM, nn.GRU)]
_SETTINGS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")


def snapshot(layer: object, dtype: torch.dtype) -> Stack:
    """Of a rondel or torch.nn layer: on the CPU, in eval mode, with no hooks and no gradients."""
    if not isinstance(layer, nn.RNNBase):
        raise TypeError(f"layer: expected an RNN, LSTM or GRU, got {type(layer).__name__}")
    if type(layer).forward not in _FORWARDS:
        raise TypeError(f"layer: {type(layer).__name__} has its own forward, which would be lost")
    training = layer.training
    try:
        with torch.no_grad():
            layer.eval()
            if layer._forward_pre_hooks:  # in which pruning and the like compute the weights
                layer(next(layer.parameters()).new_zeros(1, 1, layer.input_size))
            names = layer._flat_weights_names
            weights = {name: getattr(layer, name).to("cpu", dtype, copy=True) for name in names}
    finally:
        layer.train(training)
    optional = ("proj_size", "skip", "merge", "layer_norm")
    settings = {name: getattr(layer, name) for name in _SETTINGS}
    settings |= {name: value for name in optional if (value := getattr(layer, name, None))}
    return assemble(getattr(layer, "cell", layer.mode.lower()), weights, **settings)


def assemble(cell: str, weights: Mapping[str, Tensor], **settings: Any) -> Stack:
    """The frozen layer that has these weights. `cell` is the engine's name for it."""
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "rnn_tanh": (RNN, {}),
        "rnn_relu": (RNN, {"nonlinearity": "relu"}),
        "lstm": (LSTM, {}),
        "gru": (GRU, {}),
        "gru_cho": (GRU, {"reset_after": False}),
    }
    kind, variant = kinds[cell]
    layer = kind(**settings, **variant, device="meta")
    layer.load_state_dict(weights, assign=True)
    return layer.requires_grad_(False).eval()
