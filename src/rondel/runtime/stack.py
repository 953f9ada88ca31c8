"""A stack of layers, as a layer file stores it and the native stream runs it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rondel import _core
from rondel.arrays import Floats32
from rondel.errors import RondelError
from rondel.isa import current_isa
from rondel.options import Settled
from rondel.program.compiler import compile_program
from rondel.program.narrow import Precision, narrowed, widened
from rondel.program.stored import StoredCell
from rondel.store.files import (
    FORMAT_VERSION,
    Arrays,
    check_finite,
    check_version,
    read_arrays,
    reporting_damage,
    write_arrays,
)
from rondel.store.folder import Weights

_NAMES = (
    *("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
    *("norm_ih", "norm_hh", "norm_c", "norm_c_bias"),
)
_SCALES = ".scales"  # after the name of a narrow matrix


class Design(NamedTuple):
    """What the weights' shapes do not say. A layer file stores it beside them."""

    cell: str  # rnn_tanh, rnn_relu, lstm, gru or gru_cho
    layers: int
    skip: str | None
    bidirectional: bool
    merge: str = "concat"

    @classmethod
    def of_model(cls, options: Settled) -> "Design":
        cell = "rnn_tanh" if options.cell == "rnn" else options.cell
        return cls(cell, options.layers, options.skip, bool(options.bidirectional))


def write_layer(path: Path, design: Design, weights: Arrays, precision: Precision) -> None:
    stored = dict(weights)
    for name, array in weights.items():
        if precision != "float32" and array.ndim == 2 and np.isfinite(array).all():
            stored[name], stored[name + _SCALES] = narrowed(array, precision)
    write_arrays(path, stored, {"format_version": FORMAT_VERSION, "layer": design._asdict()})


def read_layer(path: Path) -> tuple[Design, Arrays, Precision]:
    """The weights come in float32, beside the type that the file holds them in."""
    weights, about = read_arrays(path)
    if "layer" not in about:
        raise RondelError(f"{path} is not a layer file; write one with rondel.save")
    with reporting_damage(path):
        check_version(path, about["format_version"])
        design = Design(**about["layer"])
        if not 1 <= design.layers <= len(weights):
            raise ValueError(f"{design.layers} layers cannot have {len(weights)} tensors")
        check_finite(weights)
        precision: Precision = "float32"
        for name in [name for name in weights if name + _SCALES in weights]:
            precision = "int8" if weights[name].dtype == np.int8 else "float16"
            weights[name] = widened(weights[name], weights.pop(name + _SCALES))
        check_floats(weights)
        return design, weights, precision


def check_floats(weights: Arrays) -> None:
    if wrong := [name for name, array in weights.items() if array.dtype != np.float32]:
        raise ValueError(f"{wrong[0]} does not hold float32 numbers")


def layer_sizes(weights: Arrays) -> tuple[int, int, int, bool]:
    """The input, hidden and projected widths, and whether there are layer norms."""
    projection, hidden = weights.get("weight_hr_l0", weights["weight_hh_l0"]).shape
    projected = "weight_hr_l0" in weights
    return weights["weight_ih_l0"].shape[1], hidden, projection * projected, "norm_ih_l0" in weights


class NativeStack(NamedTuple):
    core: _core.Stack
    input_size: int
    initial: list[Floats32]  # each part of the first state, as [layers, 1, width]


def _packed(
    layout: _core.Layout, names: str, arrays: list[Floats32], precision: Precision
) -> _core.Packed:
    dense = [np.array(array, order="C") for array in arrays]
    return _core.Packed(layout, names, dense, precision, current_isa())


def _zeros(core: _core.Stack, layers: int) -> list[Floats32]:
    return [np.zeros((layers, 1, width), np.float32) for width in core.state_widths]


def built_in_stack(design: Design, weights: Arrays, rows: int, precision: Precision) -> NativeStack:
    """`weights` have the names of a layer's state_dict."""
    names = [name for name in _NAMES if f"{name}_l0" in weights]
    if {f"{name}_l{k}" for k in range(design.layers) for name in names} != weights.keys():
        raise ValueError(f"its tensors are not those of {design.layers} layers")
    input_size, hidden, projection, normed = layer_sizes(weights)
    width, growing = projection or hidden, design.skip == "concat"
    inputs = [input_size, *(width * (k if growing else 1) for k in range(1, design.layers))]
    layers = []
    for k, n in enumerate(inputs):
        layout = _core.CellLayout(design.cell, n, hidden, projection, normed)
        arrays = [weights[f"{name}_l{k}"] for name in names]
        layers.append(_packed(layout, " ".join(names), arrays, precision))
    core = _core.Stack(layers, design.skip or "", rows)
    return NativeStack(core, input_size, _zeros(core, design.layers))


def program_stack(design: Design, weights: Weights, rows: int, precision: Precision) -> NativeStack:
    """The same for own cells."""
    names = [f"layers.{k}.cell" for k in range(design.layers)]
    programs = {name: StoredCell.from_json(weights.programs[name]).program for name in names}
    layers = []
    for name, program in programs.items():
        arrays = [weights.arrays[f"{name}.weights.{k}"] for k in range(len(program.weights))]
        layers.append(_packed(_core.Code(compile_program(program, None)), "", arrays, precision))
    core = _core.Stack(layers, design.skip or "", rows)
    initial = _zeros(core, design.layers)
    for layer, name in enumerate(names):
        for k, state in enumerate(programs[name].states):
            initial[k][layer, 0, : state.width] = weights.arrays[f"{name}.initial.{k}"].reshape(
                state.width
            )
    return NativeStack(core, programs[names[0]].inputs[0], initial)
