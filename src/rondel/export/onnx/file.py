"""Writing a layer or a model as an ONNX file.

What takes a step at a time is written from its network. What needs the whole sequence, such as a
reverse direction, a text's pooling or a forecast, goes through torch's exporter.
"""

import contextlib
import copy
import importlib.util
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from rondel.errors import RondelError
from rondel.export.check import Run, module_layout, time_major
from rondel.export.sources import as_module, files_of, opened
from rondel.ir.network import Network
from rondel.nn.custom_cells.stacked import Stacked
from rondel.nn.stack import Stack
from rondel.runtime.describe import layer_network
from rondel.runtime.files import Layer
from rondel.runtime.shared import network_of
from rondel.store.files import reporting_damage
from rondel.store.folder import Folder
from rondel.store.writing import check_output, write_whole
from rondel.tasks import AnyTask, stored_task
from rondel.tasks.shared.graph import ROWS, STEPS, Graph, full_lengths

if TYPE_CHECKING:
    import onnx

    from rondel.export.sources import Source

Module = TypeVar("Module", bound=nn.Module)
Written = tuple["onnx.ModelProto", Mapping[str, object]]  # with its metadata


def to_onnx(source: "Source", path: str | Path, *, example: Tensor | None = None) -> None:
    """Writes an ONNX graph with dynamic batch and time.

    `source` is a layer, a whole model with an `example` of its input, a `Model`, or the path of a
    model folder or of a file that `save` wrote.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise RondelError('ONNX export needs an extra: pip install "rondel[onnx]"')
    from onnx import helper

    path = check_output(path, files_of(source))
    task = getattr(source, "_task", None)
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        task = stored_task(Folder(Path(source)))
    model, about = _of_task(source, task) if task else _of_layers(source, example, path)
    helper.set_model_props(
        model, {name: json.dumps(value) for name, value in about.items() if value}
    )
    write_whole(path, model.SerializeToString())


def _of_task(source: "Source", task: AnyTask) -> Written:
    from rondel.tasks.graphs import graph_of, is_stepwise

    tokens = {name: vocabulary.tokens for name, vocabulary in task.config.vocabularies.items()}
    about = {"task": task.config.task, "vocabularies": tokens}
    if is_stepwise(task):
        network = network_of(opened(source, None).content)
        words = network.interface.tokens
        output = "prediction" if network.interface.quantities else "probabilities"
        model, more = _of_network(network, "tokens" if words else "input", output)
        named = (
            {}
            if words
            else {"labels": network.interface.labels, "features": network.interface.features}
        )
        return model, about | named | dict(more)
    task = copy.copy(task)
    task.network = _with_placeholders(task.network)
    graph = graph_of(task)
    return _exported(task.network, graph), about | dict(graph.about)


def _of_layers(source: "Source", example: Tensor | None, path: Path) -> Written:
    if isinstance(source, Stacked) and source.bidirectional:
        return _of_both_directions(source, source.batch_first)
    runs = {"its ONNX graph": _in_onnx_runtime} if importlib.util.find_spec("onnxruntime") else {}
    content, batch_first = (
        opened(source, example, runs).content,
        getattr(source, "batch_first", False),
    )
    with reporting_damage(Path(source) if isinstance(source, str | os.PathLike) else path):
        if not isinstance(content, Layer):
            return _of_network(network_of(content), "input", "output")
        if content.design.bidirectional:
            return _of_both_directions(as_module(content), batch_first)
        return _of_network(layer_network(*content, batch_first), "input", "output")


def _of_network(network: Network, input: str, output: str) -> Written:
    from rondel.backends.onnx.network import network_model

    first = (
        [] if "h" in network.parts else [part.tolist() for part in network.first_state().values()]
    )
    return network_model(network, input, output), {"initial_state": first}


def _in_onnx_runtime(network: Network) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    graph = _of_network(network, "input", "output")[0].SerializeToString()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    axes, output_axes, tokens, *_ = network.interface

    def run(frames: Tensor) -> Tensor:
        first = network.first_state().items()
        inputs = {name: part[:, None].repeat(frames.shape[1], 1) for name, part in first}
        inputs["input"] = module_layout(frames if tokens else frames.float(), axes).numpy()
        return time_major(torch.from_numpy(session.run(["output"], inputs)[0]), output_axes)

    return run


def _of_both_directions(layers: Stack | Stacked, batch_first: bool) -> Written:
    """Exports bidirectional layers. A reverse direction can carry no state, so the graph takes the
    sequences' lengths instead."""
    layers = _with_placeholders(layers)
    layers.batch_first = batch_first
    x, axes = torch.zeros(STEPS, ROWS, layers.input_size), "time batch _"
    if batch_first:
        x, axes = x.transpose(0, 1).contiguous(), "batch time _"
    inputs = {"input": (x, axes), "lengths": full_lengths()}
    graph = Graph(lambda x, lengths: layers(x, lengths=lengths)[:1], inputs, ["output"])
    return _exported(layers, graph), {}


def _with_placeholders(network: Module) -> Module:
    from rondel.export.onnx.placeholders import put_placeholders

    copied = copy.deepcopy(network).cpu()
    put_placeholders(copied)
    return copied


def _exported(network: nn.Module, graph: Graph) -> "onnx.ModelProto":
    from rondel.export.onnx.placeholders import fill_placeholders

    axes = [
        {i: name for i, name in enumerate(names.split()) if name != "_"}
        for _, names in graph.inputs.values()
    ]
    with _quiet():
        program = torch.onnx.export(
            _Whole(network, graph).eval(),
            tuple(example for example, _ in graph.inputs.values()),
            input_names=list(graph.inputs),
            output_names=graph.outputs,
            dynamic_shapes=(tuple(axes),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    fill_placeholders(model := program.model_proto)
    return model


class _Whole(nn.Module):
    """A graph, with the network whose weights it reads."""

    def __init__(self, network: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.network, self._compute = network, graph.compute

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._compute(*inputs)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences torch's exporter, which warns of its own affairs, such as that torchvision is
    missing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
