"""A network as a graph to export: its inputs, its outputs and what its users must know."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rondel.nn import Stacked
from rondel.store.scaling import LIMIT, Scaling
from rondel.tasks.shared.layers import Layer
from rondel.tracing.structure import Tree, flatten

Inputs = dict[str, tuple[Tensor, str]]  # an example of each, and its axes: a name, or _ if fixed
STEPS, ROWS = 5, 3  # of the examples


class Graph(NamedTuple):
    compute: Callable[..., Sequence[Tensor]]  # from the inputs
    inputs: Inputs
    outputs: list[str]
    about: Mapping[str, object] = {}  # the file's metadata


def full_lengths() -> tuple[Tensor, str]:
    return torch.full([ROWS], STEPS), "batch"


def stepwise(
    layer: Layer, compute: Callable[..., tuple[Tensor, Tree]], inputs: Inputs, output: str
) -> Graph:
    """`compute(x, state, lengths=)` with the state in and out; or, as a reverse direction can carry
    no state, with the rows' lengths."""
    if layer.bidirectional:
        inputs = inputs | {"lengths": full_lengths()}
        return Graph(lambda x, lengths: compute(x, None, lengths=lengths)[:1], inputs, [output])
    if isinstance(layer, Stacked):
        parts = flatten(layer.initial_state(ROWS))[0]
        states = {f"state{k}": part.contiguous() for k, part in enumerate(parts)}
    else:
        shape = layer.num_layers, ROWS, layer.hidden_size
        states = {name: torch.zeros(shape) for name in ("hc" if layer.mode == "LSTM" else "h")}

    def carrying(x: Tensor, *state: Tensor) -> list[Tensor]:
        y, final = compute(x, state if len(state) > 1 else state[0])
        return [y, *flatten(final)[0]]

    inputs = inputs | {name: (example, "_ batch _") for name, example in states.items()}
    return Graph(carrying, inputs, [output, *(f"{name}_n" for name in states)])


def scaled(x: Tensor, scaling: Scaling) -> Tensor:
    """`Scaling.apply`, in operators that ONNX has."""
    present = x.isfinite()
    standard = (x - torch.tensor(scaling.means)) / torch.tensor(scaling.scales)
    marks = [(~present[..., i : i + 1]).float() for i in scaling.gappy]
    return torch.cat([standard.where(present, 0).clamp(-LIMIT, LIMIT), *marks], -1)
