"""Each task's network as a graph for ONNX, and the inputs that stand for texts in it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.errors import RondelError
from rondel.tasks.base import AnyTask
from rondel.tasks.classify.base import Label, ManyToOne, Metadata
from rondel.tasks.classify.classes import Classify, ClassifyMetadata
from rondel.tasks.classify.label_sets import ClassifySets, SetMetadata
from rondel.tasks.classify.linear_path import TextNgrams
from rondel.tasks.classify.numbers import Regress
from rondel.tasks.classify.texts import ReadingTexts, TextMetadata, blended
from rondel.tasks.forecast.graph import forecast_graph
from rondel.tasks.forecast.task import Forecast
from rondel.tasks.lm.task import LanguageModel
from rondel.tasks.shared.graph import (
    ROWS,
    STEPS,
    Graph,
    example_frames,
    full_lengths,
    in_units,
    scaled,
)
from rondel.tasks.signals.task import RegressFrames
from rondel.tasks.tag.frames import TagFrames
from rondel.tasks.tag.words import Batch, TagWords

_WORD_AXES = {
    "traits": "words _",
    "letters": "letters words _",
    "letter_counts": "words",
    "words": "time batch",
    "lengths": "batch",
}


def is_stepwise(task: AnyTask) -> bool:
    """Tells whether a task is exported as its stream's step, and not by `graph_of`."""
    of_frames = isinstance(task, TagFrames | RegressFrames)
    return isinstance(task, LanguageModel) or (of_frames and not task.options.bidirectional)


@functools.singledispatch
def graph_of(task: AnyTask) -> Graph:
    """Returns the network as `to_onnx` writes it."""
    reason = ": its search is no ONNX graph" if task.config.task in ("translate", "caption") else ""
    raise RondelError(f"a {task.config.task} model cannot be exported{reason}")


@graph_of.register(Classify)
@graph_of.register(TagFrames)
def _classes(task: Classify[ClassifyMetadata] | TagFrames) -> Graph:
    graph = _bare_outputs(task) if isinstance(task, Classify) else _of_recordings(task)
    return _followed_by(graph, lambda y: y.softmax(-1), "probabilities", labels=task.classes.names)


@graph_of.register(ClassifySets)
def _label_sets(task: ClassifySets[SetMetadata]) -> Graph:
    return _followed_by(
        _bare_outputs(task),
        task.decision.probabilities,
        "probabilities",
        labels=task.classes.names,
        thresholds=task.decision.thresholds.tolist(),
        at_least_one=task.metadata.at_least_one,
    )


@graph_of.register(Regress)
@graph_of.register(RegressFrames)
def _numbers(task: Regress | RegressFrames) -> Graph:
    """Returns the graph, which has no axis for the labels if an example has only one."""
    labels = task.quantities

    def last(y: Tensor) -> Tensor:
        values = in_units(y, labels.means, labels.scales)
        return values[:, 0] if isinstance(task, Regress) and len(labels) == 1 else values

    graph = _bare_outputs(task) if isinstance(task, Regress) else _of_recordings(task)
    return _followed_by(graph, last, "prediction", labels=len(labels) > 1 and labels.names)


def _followed_by(
    graph: Graph, last: Callable[[Tensor], Tensor], output: str, **about: object
) -> Graph:
    """Returns the graph with `last` applied to its one output, and with more metadata."""

    def compute(*inputs: Tensor) -> list[Tensor]:
        return [last(graph.compute(*inputs)[0])]

    return Graph(compute, graph.inputs, [output], {**about, **graph.about})


def _bare_outputs(task: ManyToOne[Label, Metadata]) -> Graph:
    """Returns the graph of the network's bare outputs."""
    scaling = task.metadata.scaling
    if scaling:
        x = example_frames(scaling)
    else:
        x = torch.zeros(STEPS, ROWS, task.inputs(["a"]).values.shape[1], dtype=torch.int64)

    def compute(x: Tensor, lengths: Tensor) -> list[Tensor]:
        return [task.network.outputs(scaled(x, scaling) if scaling else x, lengths)]

    inputs = {"input": (x, "time batch _"), "lengths": full_lengths()}
    graph = Graph(compute, inputs, ["outputs"], {"features": scaling and scaling.features})
    return _with_linear_path(task, graph) if isinstance(task, ReadingTexts) else graph


def _with_linear_path(task: ReadingTexts[Label, TextMetadata], bare: Graph) -> Graph:
    """Blends the linear path in. A text's n-grams fill more columns of `input`, step by step."""
    if not (linear := task.linear):
        return bare
    tokens = bare.inputs["input"][0]
    width = tokens.shape[2]

    def compute(x: Tensor, lengths: Tensor) -> list[Tensor]:
        ngrams = x[..., width:].transpose(0, 1).flatten(1)
        paths = [bare.compute(x[..., :width], lengths)[0], task.widened(linear(ngrams))]
        return [blended(linear.shares, torch.stack(paths))]

    inputs = bare.inputs | {"input": (F.pad(tokens, (0, 7)), "time batch columns")}
    return bare._replace(compute=compute, inputs=inputs)


@graph_of.register(TagWords)
def _words(task: TagWords) -> Graph:
    example = text_inputs(task, ["a b c d abcdefgh", "e f", "g"])
    return Graph(
        lambda *inputs: [task.network.outputs(Batch(*inputs)).softmax(-1)],
        {name: (example[name].contiguous(), axes) for name, axes in _WORD_AXES.items()},
        ["probabilities"],
        {"labels": task.classes.names},
    )


def _of_recordings(task: TagFrames | RegressFrames) -> Graph:
    """Returns the graph of the network's bare outputs for each frame of whole recordings."""
    scaling = task.metadata.scaling

    def compute(x: Tensor, lengths: Tensor) -> list[Tensor]:
        return [task.network.outputs(scaled(x, scaling), lengths=lengths)[0]]

    inputs = {"input": (example_frames(scaling), "time batch _"), "lengths": full_lengths()}
    return Graph(compute, inputs, ["outputs"], {"features": scaling.features})


@graph_of.register(Forecast)
def _forecast(task: Forecast) -> Graph:
    return forecast_graph(task.network, task.options, task.metadata)


def text_inputs(task: AnyTask, texts: Sequence[object]) -> dict[str, Tensor]:
    """Returns what stands for these texts in the task's graph."""
    rows = np.arange(len(texts))
    if isinstance(task, TagWords):
        return task.examples(texts, [], None).batch(rows)._asdict()
    if not isinstance(task, ManyToOne) or task.metadata.scaling:
        raise RondelError("only models that classify, score or tag texts need their inputs made")
    x, lengths = task.inputs(texts).pad(rows)
    if isinstance(task, ReadingTexts) and task.linear:
        ngrams, _ = task.linear.numbers(TextNgrams(task.read_by_path(texts))).pad(rows)
        ngrams = F.pad(ngrams.T, (0, -len(ngrams) % len(x))).unflatten(1, (len(x), -1))
        x = torch.cat([x, ngrams.transpose(0, 1)], 2)
    return {"input": x, "lengths": lengths}
