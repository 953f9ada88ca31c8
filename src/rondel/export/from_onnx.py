"""An ONNX file as a network, checked against ONNX Runtime where that is installed."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rondel.errors import RondelWarning
from rondel.export.request import Request
from rondel.export.trials import (
    STEPS,
    Array,
    CannotStream,
    as_stored,
    first_difference,
    frames_like,
    jittered,
    streamed,
)
from rondel.ir.network import Network, Port
from rondel.store.files import reporting_damage
from rondel.store.writing import check_output
from rondel.tracing.frames.memory import check_size
from rondel.tracing.onnx.file import read_onnx
from rondel.tracing.onnx.network import Graph, check_names, frame_network
from rondel.tracing.onnx.sequence import AS_A_FRAME, NoTime, Reading, sequence_network, time_axes
from rondel.tracing.refusal import Unfusable

Feeds = Mapping[str, Array]
Run = Callable[[Sequence[Array]], list[Array]]  # from [steps, ...] for each input to each output
_MOST_TRIED = 1 << 22  # numbers in all frames of a trial


class _CannotRun(Exception):
    """ONNX Runtime lacks something that the graph has."""


def of_onnx(path: Path, request: Request, target: Path) -> tuple[Network, list[Array]]:
    """Returns the network, and the frames on which it was checked."""
    if not isinstance(request.state, Mapping | None):
        raise TypeError("state: expected a dict from each state's input name to its output name")
    try:
        with reporting_damage(path):
            check_output(target, (file := read_onnx(path)).external)
            examples = _by_name(request, Graph(file, request.fixed, {}, sized=False))
            graph = Graph(file, request.fixed, {name: x.shape for name, x in examples.items()})
            return (_of_frames if request.step else _of_a_sequence)(graph, request, examples)
    except Unfusable as refusal:
        raise CannotStream.of(path, refusal) from None


def _by_name(request: Request, graph: Graph) -> dict[str, Array]:
    by_name = request.example
    if not isinstance(by_name, Mapping):
        names = [name for name in graph.inputs if name not in (request.state or ())]
        if len(request.examples) > len(names):
            raise Unfusable(
                f"it has {len(names)} inputs, and the example more", "leave out its state"
            )
        by_name = dict(zip(names, request.examples, strict=False))
    check_names(by_name, graph.inputs, "input", "--shape")
    return {
        name: np.asarray(x.detach() if hasattr(x, "detach") else x) for name, x in by_name.items()
    }


def _drawn(graph: Graph, ports: Sequence[Port], examples: Feeds) -> list[Array]:
    """Returns [steps, *shape] for each input. An example of several steps gives its range."""
    steps, frames = max(min(STEPS, _MOST_TRIED // sum(port.size for port in ports)), 2), []
    for seed, port in enumerate(ports):
        example = examples.get(port.name, np.zeros(1))
        check_size(example.shape)
        one = np.resize(example, port.shape).astype(graph.inputs[port.name].dtype)
        frames.append(frames_like(one, steps, seed))
    return frames


def _of_frames(graph: Graph, request: Request, examples: Feeds) -> tuple[Network, list[Array]]:
    state = request.state or {}
    network = as_stored(frame_network(graph, state, request.outputs))
    interface = network.interface
    frames = _drawn(graph, interface.inputs, examples)

    def in_a_row(inputs: Sequence[Array]) -> list[Array]:
        feeds = {name: np.zeros(graph.shapes[name], graph.inputs[name].dtype) for name in state}
        steps = []
        for frame in zip(*inputs, strict=True):
            results = session(
                feeds | {port.name: x for port, x in zip(interface.inputs, frame, strict=True)}
            )
            feeds = {name: results[follower] for name, follower in state.items()}
            steps.append([results[port.name] for port in interface.outputs])
        return list(map(np.stack, zip(*steps, strict=True)))

    session = _session(graph)
    _compare_with_runtime(network, frames, in_a_row)
    return network, frames


def _of_a_sequence(graph: Graph, request: Request, examples: Feeds) -> tuple[Network, list[Array]]:
    """Takes the first axis as time for which the stream gives what the whole graph does."""
    refusals: list[Unfusable] = []
    for axis in time_axes(graph):
        if (
            axis is None
            and any(not isinstance(each, NoTime) for each in refusals)
            and graph.has_open_axes
        ):
            break
        try:
            return _checked(graph, sequence_network(graph, axis, request.outputs), examples)
        except Unfusable as refusal:
            refusals.append(refusal)
    last = next((refusal for refusal in refusals if not isinstance(refusal, NoTime)), refusals[-1])
    if last.__cause__ and len(graph.inputs) > 1 and len(graph.outputs) > 1:  # its sizes do not fit
        remedy = f"if it takes a frame a call, name its state with --state; else {last.remedy}"
        raise Unfusable(last.problem, remedy, last.line)
    raise last


def _checked(graph: Graph, reading: Reading, examples: Feeds) -> tuple[Network, list[Array]]:
    network = as_stored(reading.stream)
    interface = network.interface
    frames = _drawn(graph, interface.inputs, examples)
    ports = (reading.whole or network).interface
    steps = ports.inputs[0].size // interface.inputs[0].size
    frames = [np.resize(x, (steps, *x.shape[1:])) if len(x) < steps else x for x in frames]

    def by_steps(run: Callable[[list[Array]], Sequence[Array]]) -> Run:
        """Where only the last step's answer is given, it stands for that of each step."""

        def answers(inputs: Sequence[Array]) -> list[Array]:
            each = zip(inputs, interface.inputs, ports.inputs, strict=True)
            laid_out = [
                np.moveaxis(x, 0, port.axes.index("time")).reshape(whole.shape)
                for x, port, whole in each
            ]
            return [
                _time_first(y, port, steps)
                for y, port in zip(run(laid_out), interface.outputs, strict=True)
            ]

        return answers

    def in_runtime(inputs: list[Array]) -> list[Array]:
        feeds = {port.name: x for port, x in zip(interface.inputs, inputs, strict=True)}
        results = session({**reading.zeros, **feeds})
        return [results[port.name] for port in interface.outputs]

    tried = [x[:steps] for x in frames]
    session = _session(graph)
    if reading.whole:
        try:
            whole = as_stored(reading.whole)
        except Unfusable as refusal:
            raise Unfusable(refusal.problem, "export it with an open number of steps") from None
        unrolled = by_steps(lambda inputs: streamed(whole, [x[None] for x in inputs]))
        if _difference(network, tried, unrolled):
            raise Unfusable("its answers look ahead, or depend on the number of steps", AS_A_FRAME)
    _compare_with_runtime(network, tried, by_steps(in_runtime))
    return network, frames


def _time_first(y: Array, port: Port, steps: int) -> Array:
    if "time" not in port.axes:
        return y.reshape(1, -1)
    return np.moveaxis(
        y.reshape([steps if isinstance(n, str) else n for n in port.axes]),
        port.axes.index("time"),
        0,
    )


def _difference(network: Network, frames: Sequence[Array], run: Run) -> tuple[int, int] | None:
    expected, shaken = run(frames), run(list(map(jittered, frames)))
    ours = [
        y[-len(theirs) :] for y, theirs in zip(streamed(network, frames), expected, strict=True)
    ]
    return first_difference(ours, expected, shaken)


def _compare_with_runtime(network: Network, frames: Sequence[Array], run: Run) -> None:
    if not importlib.util.find_spec("onnxruntime"):
        return
    try:
        difference = _difference(network, frames, run)
    except _CannotRun as error:
        warnings.warn(
            f"the export is not checked, as ONNX Runtime cannot run the file: {error!s:.200}",
            RondelWarning,
            stacklevel=2,
        )
        return
    if difference:
        name = network.interface.outputs[difference[0]].name
        raise Unfusable(
            f"at step {difference[1] + 1}, its output {name!r} differs from ONNX Runtime's",
            "give an example with real values",
        )


def _session(graph: Graph) -> Callable[[Feeds], dict[str, Array]]:
    """Returns a function that runs the graph in ONNX Runtime, whose session starts at the first
    call."""

    @functools.cache
    def started() -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        content = graph.file.model.SerializeToString()
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(feeds: Feeds) -> dict[str, Array]:
        try:
            inputs = {name: np.array(x) for name, x in {**graph.fixed, **feeds}.items()}
            return dict(zip(graph.outputs, started().run(graph.outputs, inputs), strict=True))
        except Exception as error:  # its errors have no class in common
            raise _CannotRun(str(error)) from error

    return run
