"""A network that reads whole sequences, as a graph to export: its inputs, outputs and metadata."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rondel.store.scaling import LIMIT, Scaling

Inputs = dict[str, tuple[Tensor, str]]  # an example of each, and its axes: a name, or _ if fixed
STEPS, ROWS = 5, 3  # of the examples


class Graph(NamedTuple):
    compute: Callable[..., Sequence[Tensor]]  # from the inputs
    inputs: Inputs
    outputs: list[str]
    about: Mapping[str, object] = {}  # the file's metadata
    defaults: Mapping[str, Tensor] = {}  # of the inputs that may be left out


def full_lengths() -> tuple[Tensor, str]:
    return torch.full([ROWS], STEPS), "batch"


def scaled(x: Tensor, scaling: Scaling) -> Tensor:
    """`Scaling.apply`, in operators that ONNX has."""
    present = x.isfinite()
    standard = (x - torch.tensor(scaling.means)) / torch.tensor(scaling.scales)
    marks = [(~present[..., i : i + 1]).float() for i in scaling.gappy]
    return torch.cat([standard.where(present, 0).clamp(-LIMIT, LIMIT), *marks], -1)
