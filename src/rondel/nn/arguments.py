"""Checks a layer's call, and brings its many forms into one: time first, batched."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rondel.torch_private import any_autocast_enabled
from rondel.tracing.structure import Tree

Lengths = Tensor | Sequence[int] | int

# The checks of shapes here need not be part of a trace. torch silences its own in the same way.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=__name__)


class Arguments(NamedTuple):
    x: Tensor  # [T, N, D], or packed [frames, D]
    state: list[Tensor]  # h and maybe c: [layers * directions, N, ...], in x's order of sequences
    lengths: Tensor | None
    batch_sizes: Tensor | None
    resets: Tensor | None  # [T, N]


def read_arguments(
    layer: nn.RNNBase,
    weight: Tensor,
    input: Tensor | PackedSequence,
    hx: Tree,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> Arguments:
    """Raises the kinds of error that torch's layers raise for the same mistakes."""
    packed = input if isinstance(input, PackedSequence) else None
    x = input if packed is None else packed.data
    if not isinstance(x, Tensor):
        raise TypeError(f"input: expected a tensor or a PackedSequence, got {type(x).__name__}")
    if packed:
        check_packed_call(lengths, resets)
    shape = x.shape
    batched = len(shape) == 3
    if len(shape) != 2 and (packed or not batched):
        expected = "2 dimensions" if packed else "2 or 3 dimensions"
        raise ValueError(f"input: expected {expected}, got shape {list(shape)}")
    if shape[-1] != layer.input_size:
        raise RuntimeError(
            f"input: expected input_size {layer.input_size} on the last axis, got {shape[-1]}"
        )
    _check_kind("input", x, weight, ValueError)

    if packed:
        return _read_packed(layer, weight, packed, hx)

    if resets is not None:
        resets = _time_first(layer, read_resets(resets, shape[:-1], x.device), batched)
    x = _time_first(layer, x, batched)
    batch = shape[0 if layer.batch_first else 1] if batched else 1
    state = _read_state(layer, weight, x, hx, [batch] if batched else [])
    if not batched:
        state = [part.unsqueeze(1) for part in state]
    if lengths is not None:
        lengths = read_lengths(lengths, batch, batched)
    return Arguments(x, state, lengths, None, resets)


def _read_packed(layer: nn.RNNBase, weight: Tensor, packed: PackedSequence, hx: Tree) -> Arguments:
    state = _read_state(layer, weight, packed.data, hx, [int(packed.batch_sizes[0])])
    if hx is not None and packed.sorted_indices is not None:
        state = [part.index_select(1, packed.sorted_indices) for part in state]
    return Arguments(packed.data, state, None, packed.batch_sizes, None)


def write_results(
    layer: nn.RNNBase, input: Tensor | PackedSequence, y: Tensor, state: Sequence[Tensor]
) -> tuple[Tree, Tree]:
    """Gives the output and the final state the form that `input` had."""
    output: Tensor | PackedSequence = y
    if isinstance(input, PackedSequence):
        output = PackedSequence(y, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
        if input.unsorted_indices is not None:
            state = [part.index_select(1, input.unsorted_indices) for part in state]
    elif input.dim() == 2:
        output, state = y.squeeze(1), [part.squeeze(1) for part in state]
    elif layer.batch_first:
        output = y.transpose(0, 1)
    return output, (tuple(state) if layer.mode == "LSTM" else state[0])


def _time_first(layer: nn.RNNBase, tensor: Tensor, batched: bool) -> Tensor:
    if not batched:
        return tensor.unsqueeze(1)
    return tensor.transpose(0, 1) if layer.batch_first else tensor


def _check_kind(name: str, tensor: Tensor, weight: Tensor, error: type[Exception]) -> None:
    if not (tensor.is_cpu and weight.is_cpu) and tensor.device != weight.device:
        raise RuntimeError(f"{name}: expected device {weight.device}, got {tensor.device}")
    if tensor.dtype != weight.dtype and not (tensor.is_floating_point() and any_autocast_enabled()):
        raise error(f"{name}: expected the layer's dtype {weight.dtype}, got {tensor.dtype}")


def _read_state(
    layer: nn.RNNBase, weight: Tensor, x: Tensor, hx: Tree, batch_shape: list[int]
) -> list[Tensor]:
    count = layer.num_layers * (2 if layer.bidirectional else 1)
    shapes = [[count, *batch_shape, layer.proj_size or layer.hidden_size]]
    if layer.mode == "LSTM":
        shapes.append([count, *batch_shape, layer.hidden_size])
    if hx is None:
        return [x.new_zeros(*shape, dtype=weight.dtype) for shape in shapes]
    pair = layer.mode == "LSTM"
    # torch's LSTM also takes h and c stacked in one tensor.
    listed = isinstance(hx, tuple | list) or (isinstance(hx, Tensor) and hx.dim() == 4)
    parts = list(hx) if pair and listed else [hx]
    if len(parts) != len(shapes) or not all(isinstance(part, Tensor) for part in parts):
        expected = "a pair of tensors (h, c)" if pair else "a tensor"
        raise RuntimeError(f"hx: expected {expected}, got {type(hx).__name__}")
    for name, part, shape in zip(
        ("hx[0]", "hx[1]") if pair else ("hx",), parts, shapes, strict=True
    ):
        if list(part.shape) != shape:
            raise RuntimeError(f"{name}: expected shape {shape}, got {list(part.shape)}")
        _check_kind(name, part, weight, RuntimeError)
    return parts


def check_packed_call(lengths: Lengths | None, resets: Tensor | None) -> None:
    if lengths is not None or resets is not None:
        raise ValueError("a PackedSequence takes no lengths or resets; pass a padded tensor")


def read_lengths(lengths: Lengths, batch: int, batched: bool) -> Tensor:
    """Checks shape and dtype. Backends check the values, which here would split a graph."""
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    if not batched and lengths.dim() == 0:
        lengths = lengths.unsqueeze(0)
    if lengths.dim() != 1 or lengths.shape[0] != batch:
        raise ValueError(f"lengths: expected shape [{batch}], got {list(lengths.shape)}")
    if (lengths.is_floating_point() or lengths.dtype == torch.bool) and batch > 0:
        raise ValueError(f"lengths: expected integers, got {lengths.dtype}")
    return lengths.long()


def read_resets(resets: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    resets = torch.as_tensor(resets, device=device)
    if resets.dtype != torch.bool:
        raise ValueError(f"resets: expected torch.bool, got {resets.dtype}")
    if resets.shape != shape:
        raise ValueError(f"resets: expected shape {list(shape)}, got {list(resets.shape)}")
    return resets
