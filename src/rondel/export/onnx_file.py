"""Writing a layer or a model's network as an ONNX file."""

import contextlib
import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rondel.engine.onnx import check
from rondel.errors import RondelError
from rondel.nn.own_cells.stacked import Stacked
from rondel.nn.snapshot import snapshot
from rondel.nn.stack import Stack
from rondel.store.writing import check_output, write_whole
from rondel.tasks import AnyTask
from rondel.tasks.shared.graph import ROWS, STEPS, Graph, stepwise
from rondel.tracing.structure import flatten

if TYPE_CHECKING:
    from rondel.api import Model


def to_onnx(source: "nn.Module | Model", path: str | Path) -> None:
    """Writes a rondel or torch.nn layer, or a trained `Model`, with dynamic batch and time."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise RondelError('ONNX export needs an extra: pip install "rondel[onnx]"')
    from rondel.export.onnx_scan import fill_placeholders, put_placeholders

    path = check_output(path, getattr(source, "_files", []))
    network: nn.Module
    if task := getattr(source, "_task", None):
        task = copy.copy(task)
        task.network = network = copy.deepcopy(task.network).cpu()
        put_placeholders(network)
        graph = _task_graph(task)
    else:
        network = layer = snapshot(source, torch.float32)
        graph = _layer_graph(layer)
    for module in network.modules():
        if isinstance(module, Stack):
            check(" ".join(module._flat_weights_names))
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
    program.model.metadata_props.update(
        {name: json.dumps(value) for name, value in graph.about.items()}
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    fill_placeholders(model := program.model_proto)
    write_whole(path, model.SerializeToString())


def _task_graph(task: AnyTask) -> Graph:
    """With the metadata that every task has."""
    graph, layer = task.graph(), task.network.rnn
    tokens = {name: vocabulary.tokens for name, vocabulary in task.config.vocabularies.items()}
    about = {"task": task.config.task, **graph.about, "vocabularies": tokens}
    if isinstance(layer, Stacked):
        about["initial_state"] = [
            part[:, 0].tolist() for part in flatten(layer.initial_state(1))[0]
        ]
    return graph._replace(about={name: value for name, value in about.items() if value})


def _layer_graph(layer: Stack) -> Graph:
    x, axes = torch.zeros(STEPS, ROWS, layer.input_size), "time batch _"
    if layer.batch_first:
        x, axes = x.transpose(0, 1).contiguous(), "batch time _"
    return stepwise(layer, layer.forward, {"input": (x, axes)}, "output")


class _Whole(nn.Module):
    """A graph, with the network whose weights it reads."""

    def __init__(self, network: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.network, self._compute = network, graph.compute

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._compute(*inputs)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch's exporter warns of its own affairs, such as that torchvision is missing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
