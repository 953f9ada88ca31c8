"""Writing a layer or a model's network as an ONNX file."""

import contextlib
import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rondel.data.folder import write_whole
from rondel.engine.onnx import check
from rondel.errors import RondelError
from rondel.nn.snapshot import snapshot
from rondel.nn.stack import Stack
from rondel.nn.stacked import Stacked
from rondel.tracing.structure import flatten

Inputs = dict[str, tuple[Tensor, str]]  # an example of each, and its axes: a name, or _ if fixed
STEPS, ROWS = 5, 3  # of the examples


class Graph(NamedTuple):
    compute: Callable[..., Sequence[Tensor]]  # from the network and the inputs
    inputs: Inputs
    outputs: list[str]


def to_onnx(source: Any, path: str | Path) -> None:
    """Writes a rondel or torch.nn layer, or a trained `Model`, with dynamic batch and time."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise RondelError('ONNX export needs an extra: pip install "rondel[onnx]"')
    from rondel.export.onnx_scan import fill_placeholders, put_placeholders

    network: nn.Module
    if hasattr(source, "_task"):
        from rondel.export.graphs import about_task, task_graph

        task = copy.copy(source._task)
        task.network = network = copy.deepcopy(source.network).cpu()
        put_placeholders(network)
        graph, about = task_graph(task), about_task(task)
    else:
        network = layer = snapshot(source, torch.float32)
        graph, about = _layer_graph(layer), {}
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
    program.model.metadata_props.update({name: json.dumps(own) for name, own in about.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    fill_placeholders(model := program.model_proto)
    write_whole(Path(path).expanduser(), model.SerializeToString())


def stepwise(
    layer: Stack | Stacked, compute: Callable[..., tuple[Tensor, Any]], inputs: Inputs, output: str
) -> Graph:
    """`compute(network, x, state, lengths=)` with the state in and out; or, as a reverse direction
    can carry no state, with the rows' lengths."""
    if layer.bidirectional:
        inputs = inputs | {"lengths": (torch.full([ROWS], STEPS), "batch")}
        return Graph(lambda own, x, n: compute(own, x, None, lengths=n)[:1], inputs, [output])
    if isinstance(layer, Stacked):
        parts = flatten(layer.initial_state(ROWS))[0]
        states = {f"state{k}": part.contiguous() for k, part in enumerate(parts)}
    else:
        shape = layer.num_layers, ROWS, layer.hidden_size
        states = {name: torch.zeros(shape) for name in ("hc" if layer.mode == "LSTM" else "h")}

    def carrying(network: nn.Module, x: Tensor, *state: Tensor) -> list[Tensor]:
        y, final = compute(network, x, state if len(state) > 1 else state[0])
        return [y, *flatten(final)[0]]

    inputs = inputs | {name: (example, "_ batch _") for name, example in states.items()}
    return Graph(carrying, inputs, [output, *(f"{name}_n" for name in states)])


def _layer_graph(layer: Stack) -> Graph:
    x, axes = torch.zeros(STEPS, ROWS, layer.input_size), "time batch _"
    if layer.batch_first:
        x, axes = x.transpose(0, 1).contiguous(), "batch time _"
    return stepwise(layer, Stack.forward, {"input": (x, axes)}, "output")


class _Whole(nn.Module):
    def __init__(self, network: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.network, self._compute = network, graph.compute

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._compute(self.network, *inputs)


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
