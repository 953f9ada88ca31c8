"""A user's module as a network, checked against the module on an example."""

import functools
import inspect
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from rondel.errors import FormatError, RondelError
from rondel.nn.freezing import plain_copy
from rondel.nn.own_cells.cell_arguments import CellCall
from rondel.nn.own_cells.recurrent import Recurrent
from rondel.program.network import Axes, Network
from rondel.runtime import Stream
from rondel.runtime.files import put_together, taken_apart
from rondel.runtime.shared import Shared
from rondel.tracing.example import RowSpec
from rondel.tracing.refusal import Unfusable, current_line
from rondel.tracing.structure import StepResult, flatten, with_leaves
from rondel.tracing.whole.lowering import trace
from rondel.tracing.whole.temporal import WrongAxis, takes_lengths

_TOLERANCE = 1e-3  # of the largest output


def traced_network(module: nn.Module, example: Tensor) -> Network:
    example = _checked(example)
    _check_callable(module)
    expected = _output(module, example)  # first, as an error of the module's own is the one to show
    refusals = []
    for axes in _ways_to_read(example):
        try:
            network = _traced(module, example, axes)
            _compare(network, example, expected)
            return network
        except Unfusable as refusal:
            refusals.append(refusal)
    telling = [refusal for refusal in refusals if not isinstance(refusal, WrongAxis)]
    causes = telling[0] if telling else _no_axis_serves(refusals, example)
    raise RondelError(f"{module._get_name()} cannot run a step at a time: {causes}")


def _no_axis_serves(refusals: list[Unfusable], example: Tensor) -> str:
    """Which axis was meant as time cannot be told, so each one's cause is given."""
    times = (axes.index("time") for axes in _ways_to_read(example))
    causes = dict(reversed(list(zip(times, map(str, refusals), strict=True))))
    if len(set(causes.values())) == 1:
        return str(refusals[0])
    return "".join(f"\n  with time on axis {k}, {causes[k]}" for k in sorted(causes))


def _check_callable(module: nn.Module) -> None:
    name = module._get_name()
    if isinstance(module, torch.jit.ScriptModule):
        raise RondelError(f"{name} is TorchScript; give the module that it was made from")
    try:
        inspect.signature(module.forward).bind(None)
    except TypeError:
        raise TypeError(
            f"{name} must take one tensor; give its other arguments defaults, such as state=None"
        ) from None
    for path, part in module.named_modules():
        for attribute, value in vars(part).items():
            held = flatten(value)[0] if isinstance(value, tuple) else [value]
            computed = any(isinstance(x, Tensor) and x.grad_fn is not None for x in held)
            if computed and not part._forward_pre_hooks and not attribute.startswith("_"):
                raise RondelError(
                    f"{name} holds the state of an earlier call, and a stream starts afresh; "
                    f"first set {'.'.join(filter(None, [path, attribute]))} to None"
                )


def _checked(example: object) -> Tensor:
    if not isinstance(example, Tensor | np.ndarray):
        raise TypeError(f"example: expected one tensor, got {type(example).__name__}")
    x = torch.as_tensor(example).detach().cpu()
    if not x.dim() or not x.numel():
        raise ValueError(f"example: expected a sequence, got shape {list(x.shape)}")
    return x.float() if x.is_floating_point() else x.long()


def _output(module: nn.Module, x: Tensor) -> Tensor:
    """Of a fresh copy, as a module may keep its state from call to call."""
    with torch.no_grad():
        y = next(iter(flatten(plain_copy(module)(x.clone()))[0]), None)
    if not isinstance(y, Tensor):
        raise TypeError(f"expected the module to give a tensor first, got {type(y).__name__}")
    return y


def _ways_to_read(example: Tensor) -> Iterator[Axes]:
    """Time is the axis along which the module's layers run, which only trying shows."""
    places: list[tuple[int, int | None]] = [(0, 1), (1, 0), (2, 0)]
    places = [(0, None), *places, (1, None)] if example.dim() < 3 else places
    for time, batch in places:
        if max(time, batch or 0) < example.dim():
            sizes = enumerate(example.shape)
            axes: Axes = tuple(
                "time" if k == time else "batch" if k == batch else n for k, n in sizes
            )
            if example.is_floating_point() or set(axes) <= {"time", "batch", 1}:
                yield axes
    if not example.is_floating_point() and example.shape[2:].numel() > 1:
        raise ValueError("example: expected floats, or one token's number for each step")


def _shape(axes: Axes, steps: int, rows: int) -> list[int]:
    return [steps if axis == "time" else rows if axis == "batch" else axis for axis in axes]


def _all_steps_at_once(layer: Recurrent, call: CellCall) -> StepResult:
    """Hands the cell the steps as rows, which is how the rest of the model is traced."""
    if call.timing.reverse:
        raise Unfusable("a layer in reverse looks ahead", "run it forwards", current_line())
    if call.timing.lengths is not None or call.timing.resets is not None or call.timing.packing:
        raise takes_lengths().at(current_line())
    steps, rows = call.inputs[0].shape[:2]
    if rows != 1:
        raise WrongAxis("a layer does not run along the input's time", "check batch_first")
    earlier = [torch.ops.rondel.earlier(first, call.inputs[0]) for first in call.state]
    constants = [
        x.expand(steps, *x.shape[1:]) if isinstance(x, Tensor) and x.shape[:1] == (1,) else x
        for x in call.constants
    ]
    frames = [x[:, 0] for x in call.inputs]
    result = layer._step(
        call, [*frames, *earlier], with_leaves(call.passed, iter(constants)), layer.cell
    )
    final = [torch.ops.rondel.carry(*pair)[-1:] for pair in zip(earlier, result.state, strict=True)]
    return result._replace(outputs=[y[:, None] for y in result.outputs], state=final)


def _traced(module: nn.Module, example: Tensor, axes: Axes) -> Network:
    def copy() -> nn.Module:
        twin = plain_copy(module)
        for layer in twin.modules():
            if isinstance(layer, Recurrent):
                vars(layer)["_run"] = functools.partial(_all_steps_at_once, layer)
        return twin

    others = _shape(tuple(axis for axis in axes if axis != "time"), 0, 1)
    try:
        network = trace(copy, RowSpec(tuple(others), example.dtype, axes.index("time")))
        output_axes = _output_axes(module, example, axes)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        problem = f"on {_shape(axes, 2, 1)}, a trial of two steps, it failed with {cause}"
        remedy = "it must take any number of steps and rows, with each Conv1d padded on the left"
        raise WrongAxis(problem, remedy) from error
    interface = network.interface._replace(input_axes=axes, output_axes=output_axes)
    try:  # so that nothing is written which would not be read
        stored = put_together(*taken_apart(network._replace(interface=interface)))
    except FormatError as error:
        raise Unfusable(str(error), "check the module's weights and sizes") from None
    assert isinstance(stored, Network)
    return stored


def _output_axes(module: nn.Module, example: Tensor, axes: Axes) -> Axes:
    """An axis that holds both steps and rows counts as two, in the input's order."""
    base, longer, wider = (
        _output(module, example.new_zeros(_shape(axes, *sizes))).shape
        for sizes in [(2, 2), (3, 2), (2, 3)]
    )
    found: list[Axes] = []
    for size, with_steps, with_rows in zip(base, longer, wider, strict=True):
        grows = {"time": with_steps != size, "batch": with_rows != size}
        named = tuple(axis for axis in axes if grows.get(str(axis)))
        rest = size // 2 ** len(named)
        found.append(named if named and rest == 1 else (*named, rest))
    return tuple(itertools.chain(*found))


def _compare(network: Network, example: Tensor, expected: Tensor) -> None:
    axes, output_axes, tokens, *_ = network.interface
    x = _steps_and_rows_first(example, axes)
    stream = Stream(Shared(network, x.shape[1], "float32"), x.shape[1])
    y = torch.from_numpy(stream.run((x[..., 0] if tokens else x).numpy()))
    theirs = expected.reshape(_shape(output_axes, *x.shape[:2])).float()
    theirs = _steps_and_rows_first(theirs, output_axes)
    ours, finite = y[-len(theirs) :], theirs[theirs.isfinite()]
    bound = _TOLERANCE * max(finite.abs().max().item() if len(finite) else 0, 1e-3)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, bound, True):
        raise Unfusable(
            "on the example, its program gives other results than it does",
            "it must treat each row alone, so check batch_first",
        )


def _steps_and_rows_first(x: Tensor, axes: Axes) -> Tensor:
    """As [T, N, width], where an axis that it lacks has the size 1."""
    names = list(axes)
    for name in ("batch", "time"):
        x = x.movedim(names.index(name), 0) if name in names else x[None]
        names = [name, *(axis for axis in names if axis != name)]
    return x.reshape(*x.shape[:2], -1)
