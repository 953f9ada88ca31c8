"""A layer as the file that `rondel.runtime.Stream` opens, and back."""

from pathlib import Path

import torch
from torch import nn

from rondel.nn.accelerated import Accelerated
from rondel.nn.snapshot import assemble, snapshot
from rondel.nn.stack import Stack
from rondel.runtime.stack import Design, layer_sizes, read_layer, write_layer
from rondel.store.files import reporting_damage


def save(layer: nn.Module, path: str | Path) -> None:
    """Writes a rondel or torch.nn layer or cell, as it computes in eval mode.

    The weights are written in float32, or in the type that `freeze` gave them.
    """
    plain = snapshot(layer, torch.float32)
    design = Design(
        plain.cell, plain.num_layers, plain.skip, bool(plain.bidirectional), plain.merge
    )
    weights = {name: value.contiguous().numpy() for name, value in plain.state_dict().items()}
    packs = layer._packed if isinstance(layer, Accelerated) else None
    write_layer(Path(path).expanduser(), design, weights, packs.precision if packs else "float32")


def load_layer(path: Path) -> Stack:
    design, weights, _ = read_layer(path)
    with reporting_damage(path):
        width, hidden, projection, normed = layer_sizes(weights)
        return assemble(
            design.cell,
            {name: torch.tensor(value) for name, value in weights.items()},
            input_size=width,
            hidden_size=hidden,
            num_layers=design.layers,
            bias="bias_ih_l0" in weights,
            bidirectional=design.bidirectional,
            skip=design.skip,
            merge=design.merge,
            layer_norm=normed,
            **{"proj_size": projection} if projection else {},
        )
