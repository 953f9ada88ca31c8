"""A stack of layers as the native stream runs it."""

from typing import Any, NamedTuple

import numpy as np

from rondel import _core
from rondel.data.folder import Arrays
from rondel.isa import current_isa

_NAMES = (
    *("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
    *("norm_ih", "norm_hh", "norm_c", "norm_c_bias"),
)


class Design(NamedTuple):
    """What the weights' shapes do not say. A layer file stores it beside them."""

    cell: str  # rnn_tanh, rnn_relu, lstm, gru or gru_cho
    layers: int
    skip: str | None
    bidirectional: bool

    @classmethod
    def of_model(cls, options: Any) -> "Design":
        cell = "rnn_tanh" if options.cell == "rnn" else options.cell
        return cls(cell, options.layers, options.skip, bool(options.bidirectional))


class NativeStack:
    def __init__(self, design: Design, weights: Arrays, rows: int) -> None:
        """`weights` have the names of a layer's state_dict."""
        if not 1 <= design.layers <= len(weights):
            raise ValueError(f"{design.layers} layers cannot have {len(weights)} tensors")
        layers = [
            {
                n: np.array(weights[f"{n}_l{k}"], np.float32, order="C")
                for n in _NAMES
                if f"{n}_l{k}" in weights
            }
            for k in range(design.layers)
        ]
        first = layers[0]
        if any(own.keys() != first.keys() for own in layers) or len(first) * len(layers) != len(
            weights
        ):
            raise ValueError(f"its tensors are not those of {design.layers} layers")
        self.input_size, width = first["weight_ih"].shape[1], first["weight_hh"].shape[1]
        projection, hidden = first["weight_hr"].shape if "weight_hr" in first else (0, width)
        self.output_size = width * (design.layers if design.skip == "concat" else 1)
        widths = [width, hidden] if design.cell == "lstm" else [width]
        self.state_shapes = [(design.layers, rows, units) for units in widths]
        sizes = (self.input_size, hidden, projection, "norm_ih" in first)
        self.core = _core.Stream(
            design.cell, *sizes, design.skip or "", layers, rows, current_isa()
        )
