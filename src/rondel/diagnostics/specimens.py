"""A sample of a task's data: one batch for its network, and each row as a reader sees it."""

import codecs
import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rondel.data.reading import counted
from rondel.data.subwords import SPACE
from rondel.data.vocabulary import END
from rondel.diagnostics.activity import Array
from rondel.diagnostics.probe import Probe
from rondel.diagnostics.units import text_masks
from rondel.errors import RondelError
from rondel.tasks import Task
from rondel.tasks.batches import live_steps
from rondel.tasks.classes import IGNORED
from rondel.tasks.task import integers

_CELLS = 6_000_000  # steps times units, of which states and gates are kept
_MOST_TOKENS = 6_000_000  # of a corpus, from which rows are drawn
_LONGEST = 512


class Row(NamedTuple):
    title: str
    tokens: list[str] | None = None  # one a step
    series: Array | None = None  # [points, channels]


@dataclass
class Specimen:
    batch: Any
    rows: list[Row]
    source: str  # what the rows are, and of what
    masks: dict[str, Array] = field(default_factory=dict)  # [T, N]
    lengths: Tensor | None = None  # where the network passes none to its layer
    step: str = "step"


def specimen(task: Task, data: Any, wide: bool, pattern: str | None = None) -> Specimen:
    """A `wide` one has as many steps as states can be kept for; gradients take a quarter."""
    options = task.options
    units = options.hidden * options.layers * (1 + bool(options.bidirectional))
    steps = min(_CELLS // units, 24_000) // (1 if wide else 4)
    if task.card.task == "lm":
        return _corpus(task, data, steps, pattern)
    make = {"forecast": _windows, "translate": _outputs, "caption": _outputs}.get(task.card.task)
    by_kind = {"words": _sentences, "frames": _recordings}.get(task.card.facts.get("kind", ""))
    found = (make or by_kind or _examples)(task, data, steps)
    texts = [row.tokens for row in found.rows if row.tokens is not None]
    if pattern is not None and not texts:
        raise RondelError("--pattern is for texts, and this model reads numbers")
    each = [text_masks(tokens, pattern) for tokens in texts]
    longest = max(map(len, texts), default=0)
    for name in each[0] if longest else ():
        padded = [np.pad(own[name], (0, longest - len(own[name]))) for own in each]
        found.masks[name] = np.stack(padded, 1)
    return found


def probe_of(task: Task, found: Specimen) -> Probe:
    """The rest of the network is the loss: it is run with the probe's output as the layer's."""
    network: Any = task.network
    (batch,) = task.placed([found.batch])
    calls = []
    with network.rnn.register_forward_pre_hook(
        lambda _, *call: calls.append(call), with_kwargs=True
    ):
        network(batch, None)
    (x, *hx), named = calls[0]

    def loss(*results: Any) -> Tensor:
        with network.rnn.register_forward_hook(lambda *_: results):
            own = network(batch, None)
        return own.total / max(own.terms, 1)

    lengths = named.get("lengths", found.lengths)
    return Probe(network.rnn, x, loss, hx=hx[0] if hx else None, lengths=lengths)


def _chosen(lengths: Array, steps: int) -> Array:
    """Random rows, as many as fit `steps` when padded to the longest of them."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
    if not len(order):
        raise RondelError("the data has only empty examples, so there is nothing to inspect")
    sizes = np.maximum.accumulate(lengths[order].clip(max=_LONGEST)) * np.arange(1, len(order) + 1)
    return order[: max(np.searchsorted(sizes, steps, "right"), 2)]


def _share(count: int, total: int, noun: str) -> str:
    return (
        f"a sample of {count:,} of {counted(total, noun)}"
        if count < total
        else f"all {counted(total, noun)}"
    )


def _window(task: Task, rows: int) -> int:
    """Long enough to show what the training window cuts off."""
    return min(max(min(rows, _LONGEST), 4 * (task.options.bptt or 0)), 2048)


def _corpus(task: Any, data: Any, steps: int, pattern: str | None) -> Specimen:
    if len(data) < 4:
        raise RondelError(f"{data.reading.name} is too short to inspect")
    numbers = np.array(data.numbers[:_MOST_TOKENS], np.int64)
    length = min(_window(task, steps // 16), len(numbers) - 1)
    count = max(min(steps // length, (len(numbers) - 1) // length), 1)
    starts = np.linspace(0, len(numbers) - 1 - length, count).astype(int)
    if END in data.tokens and count * length < len(numbers) // 2:  # from the start of a line
        lines = np.append(0, np.flatnonzero(numbers == data.tokens.index(END)) + 1)
        before = lines[lines.searchsorted(starts, "right") - 1]
        starts = np.where(starts - before < length, before, starts)
    places = starts + np.arange(length + 1)[:, None]
    spaced = [" " + own if data.kind == "word" and own != END else own for own in data.tokens]
    tokens = np.array(spaced, object)[numbers]
    masks = text_masks(tokens.tolist() if data.kind == "word" else "".join(tokens), pattern)
    known = integers(task.vocabulary.encode(data.tokens))[numbers[places]]
    rows = [Row(f"from token {own[0]:,}", tokens[own].tolist()) for own in places[:-1].T]
    if data.kind == "byte":
        rows = [row._replace(tokens=_from_bytes(row.tokens or [])) for row in rows]
    source = _share(count * length + 1, len(data), "token")
    source += f", drawn from the first {_MOST_TOKENS:,}" * (len(data) > _MOST_TOKENS)
    found = {name: mask[places[:-1]] for name, mask in masks.items()}
    return Specimen((known[:-1], known[1:]), rows, source, found)


def _from_bytes(tokens: list[str]) -> list[str]:
    """A character stands at its last byte."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return [decode(token.encode("latin-1")) for token in tokens]


def _examples(task: Any, data: Any, steps: int) -> Specimen:
    part = data.take(np.random.default_rng(0).permutation(len(data))[:2000].tolist())
    encoded = task.encode(part)
    chosen = _chosen(encoded.inputs.lengths, steps)
    x, lengths = encoded.inputs.pad(chosen)
    x, lengths = x[:_LONGEST], lengths.clamp(max=_LONGEST)
    rows = [
        Row(f"label {part.labels[row]}", task.texts.tokens(part.inputs[row])[:length])
        if task.texts
        else Row(f"label {part.labels[row]}", series=x[:length, i].numpy())
        for i, (row, length) in enumerate(zip(chosen, lengths.tolist(), strict=True))
    ]
    batch = x, lengths, encoded.targets[chosen]
    return Specimen(batch, rows, _share(len(rows), len(data), "example"))


def _sentences(task: Any, data: Any, steps: int) -> Specimen:
    part = data.take(_chosen(np.array(list(map(len, data.inputs))), steps).tolist())
    cut = {name: [own[:_LONGEST] for own in getattr(part, name)] for name in ("inputs", "labels")}
    part = dataclasses.replace(part, **cut)
    rows = [Row("", [" " + word for word in own]) for own in part.inputs]
    batch = task.encode(part).labelled(np.arange(len(rows)))
    return Specimen(batch, rows, _share(len(rows), len(data), "sentence"))


def _recordings(task: Any, data: Any, steps: int) -> Specimen:
    _, frames, targets = task.encode(data)
    length = min(_window(task, 256), frames.lengths.max())
    spans = zip(frames.starts.tolist(), frames.lengths.tolist(), strict=True)
    pieces = np.array([(s + t, min(length, n - t)) for s, n in spans for t in range(0, n, length)])
    starts, sizes = pieces[_chosen(pieces[:, 1], steps)].T
    lengths, places = integers(sizes), np.arange(sizes.max())[:, None] + starts
    live = live_steps(lengths, len(places))
    x, labels = (
        torch.from_numpy(own.values.take(places, 0, mode="clip")) for own in (frames, targets)
    )
    rows = [Row(f"from frame {s:,}", series=x[: sizes[i], i].numpy()) for i, s in enumerate(starts)]
    batch = x, torch.zeros_like(live), labels.where(live, IGNORED)
    return Specimen(batch, rows, _share(int(sizes.sum()), data.size, "frame"), lengths=lengths)


def _windows(task: Any, data: Any, steps: int) -> Specimen:
    windows, segment = task.scored(data, task.tails(), full=False), task.network.segment
    length = -(-task.options.lookback // segment)
    batch = windows.cut(_chosen(np.full(len(windows), length), steps)).batch()
    rows = [
        Row(task.options.target[c], series=own.numpy()) for own, c in zip(*batch[:2], strict=True)
    ]
    step = f"{segment}-row segment" if segment > 1 else "step"
    return Specimen(batch, rows, _share(len(rows), len(windows), "window"), step=step)


def _outputs(task: Any, data: Any, steps: int) -> Specimen:
    part = data.take(np.random.default_rng(0).permutation(len(data))[:400].tolist())
    encoded = task.encode(part)
    chosen = _chosen(encoded.targets.lengths * (encoded.inputs.lengths[encoded.owners] > 0), steps)
    _, targets, lengths = batch = encoded.batch(chosen)
    known = [token.replace(SPACE, " ") or "�" for token in task.card.vocabularies["target"].tokens]
    given = [part.inputs[owner] for owner in encoded.owners[chosen]]
    rows = [
        Row(
            own if isinstance(own, str) else getattr(own, "name", ""),
            ["▸", *(known[number] for number in targets[: lengths[i] - 1, i])],
        )
        for i, own in enumerate(given)
    ]
    return Specimen(batch, rows, _share(len(rows), len(data.texts), "output"))
