"""Each task's network as an ONNX graph: its inputs, outputs and what its users must know."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rondel.data.scaling import LIMIT, Scaling
from rondel.errors import RondelError
from rondel.export.onnx_file import ROWS, STEPS, Graph, stepwise
from rondel.nn import Stacked
from rondel.tasks import Task
from rondel.tasks.classify import ManyToOne
from rondel.tasks.forecast import Forecast
from rondel.tasks.lm import LanguageModel
from rondel.tasks.tag_frames import TagFrames
from rondel.tasks.tag_words import TagWords
from rondel.tracing.structure import flatten

_WORDS = {
    "traits": "words _",
    "letters": "letters words _",
    "letter_counts": "words",
    "words": "time batch",
    "lengths": "batch",
}


def task_graph(task: Task) -> Graph:
    match task:
        case LanguageModel():
            tokens = torch.zeros(STEPS, ROWS, dtype=torch.int64), "time batch"
            return stepwise(task.network.rnn, _next_token, {"tokens": tokens}, "probabilities")
        case ManyToOne():
            return _one_answer(task)
        case TagWords():
            given = text_inputs(task, ["a b c d abcdefgh", "e f", "g"])
            inputs = {name: (torch.from_numpy(given[name]), _WORDS[name]) for name in _WORDS}
            return Graph(lambda own, *x: [own.outputs(*x).softmax(-1)], inputs, ["probabilities"])
        case TagFrames():
            return _frame_tags(task)
        case Forecast():
            return _forecast(task)
    raise RondelError(f"a {task.card.task} model cannot be exported: its search is no ONNX graph")


def about_task(task: Task) -> dict[str, Any]:
    """The file's metadata."""
    card = task.card
    about = {
        "task": card.task,
        "labels": card.facts.get("classes"),
        "features": card.facts.get("scaling", {}).get("features", card.options.features),
        "targets": card.options.target,
        "vocabularies": {name: own.tokens for name, own in card.vocabularies.items()},
    }
    if isinstance(layer := task.network.rnn, Stacked):
        about["initial_state"] = [
            part[:, 0].tolist() for part in flatten(layer.initial_state(1))[0]
        ]
    return {name: value for name, value in about.items() if value}


def text_inputs(task: Task, texts: list[Any]) -> dict[str, NDArray[Any]]:
    rows = np.arange(len(texts))
    if isinstance(task, TagWords):
        found = task.examples(texts, [], None).batch(rows)._asdict()
    elif isinstance(task, ManyToOne) and task.card.vocabularies:
        found = dict(zip(["input", "lengths"], task.inputs(texts).pad(rows), strict=True))
    else:
        raise RondelError("only models that classify, score or tag texts need their inputs made")
    return {name: value.contiguous().numpy() for name, value in found.items()}


def _next_token(network: Any, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
    y, state = network.read(tokens, state)
    return network.head(y).softmax(-1), state


def _scaled(x: Tensor, scaling: Scaling) -> Tensor:
    """`Scaling.apply`, in operators that ONNX has."""
    present = x.isfinite()
    scaled = (x - torch.tensor(scaling.means)) / torch.tensor(scaling.scales)
    marks = [(~present[..., i : i + 1]).float() for i in scaling.gappy]
    return torch.cat([scaled.where(present, 0).clamp(-LIMIT, LIMIT), *marks], -1)


def _one_answer(task: ManyToOne) -> Graph:
    facts, classes = task.card.facts, task.name == "classify"
    scaling = Scaling(**facts["scaling"]) if "scaling" in facts else None
    x = torch.zeros(STEPS, ROWS, len(scaling.features if scaling else task.card.vocabularies))

    def compute(network: Any, x: Tensor, lengths: Tensor) -> list[Tensor]:
        y = network.outputs(_scaled(x, scaling) if scaling else x, lengths)
        return [y.softmax(-1) if classes else y[:, 0] * facts["scale"] + facts["mean"]]

    inputs = {"input": (x if scaling else x.long(), "time batch _")}
    inputs["lengths"] = torch.full([ROWS], STEPS), "batch"
    return Graph(compute, inputs, ["probabilities" if classes else "prediction"])


def _frame_tags(task: TagFrames) -> Graph:
    scaling = Scaling(**task.card.facts["scaling"])

    def compute(network: Any, x: Tensor, state: Any, **options: Tensor) -> tuple[Tensor, Any]:
        logits, state = network.outputs(_scaled(x, scaling), state, **options)
        return logits.softmax(-1), state

    x = torch.zeros(STEPS, ROWS, len(scaling.features)), "time batch _"
    return stepwise(task.network.rnn, compute, {"input": x}, "probabilities")


def _forecast(task: Forecast) -> Graph:
    lookback, width = task.options.lookback, 1 + len(task.options.features or [])
    floors, scales = task.floors.tolist(), task.card.facts["scales"]

    def compute(network: Any, past: Tensor, target: Tensor) -> list[Tensor]:
        past = F.pad(past, (0, 0, lookback, 0), value=torch.nan)[:, -lookback:]
        middle, scale = network.outputs(past, target)
        constant = scale <= 1e-6 * middle[:, :1].abs()
        half = network.widths[target] * scale.where(
            ~constant, 0.1 * torch.tensor(scales)[target, None]
        )
        floor = torch.tensor(floors)[target, None]
        middle = middle.maximum(floor)
        return [middle, (middle - half).maximum(floor), middle + half]

    inputs = {"past": (torch.zeros(ROWS, STEPS, width), "batch time _")}
    inputs["target"] = torch.zeros(ROWS, dtype=torch.int64), "batch"
    return Graph(compute, inputs, ["prediction", "lower", "upper"])
