"""Tagging numeric frames: a label for each row of a recording."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rondel.data.examples import Examples
from rondel.data.folder import Card
from rondel.data.scaling import Scaling
from rondel.errors import RondelError
from rondel.options import Options, flag
from rondel.tasks.batches import Ragged, buckets, random_split
from rondel.tasks.classes import IGNORED, ClassHead, count_classes
from rondel.tasks.inputs import encode_frames, jitter
from rondel.tasks.parts import locked_dropout, recurrent
from rondel.tasks.tag import Tag, Tags, for_training
from rondel.tasks.task import with_defaults
from rondel.training.job import Epoch, Loss

_MANY = 10  # recordings, from which on whole ones are held out
_DRIFT = 0.3  # standard deviations


class Network(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        options: Any = card.options
        self.dropout = options.dropout
        self.rnn = recurrent(options, Scaling(**card.facts["scaling"]).width)
        self.head = ClassHead(self.rnn.output_size, card)

    def outputs(self, x: Tensor, state: Any = None, **options: Tensor) -> tuple[Tensor, Any]:
        y, state = self.rnn(x, state, **options)
        return self.head(locked_dropout(y, self.dropout, self.training)), state

    def forward(self, batch: tuple[Tensor, Tensor, Tensor], state: Any) -> Loss:
        """Sensors drift, so each window is shifted a little. A reverse direction has no past."""
        x, resets, targets = batch
        x = jitter(x, 0, _DRIFT) if self.training else x
        logits, state = self.outputs(x, state, resets=resets)
        terms = int((targets != IGNORED).sum())
        return Loss(
            self.head.loss(logits, targets),
            terms,
            targets.numel(),
            None if self.rnn.bidirectional else state,
        )


class Recordings(NamedTuple):
    labels: Tags
    frames: Ragged
    targets: Ragged


class TagFrames(Tag):
    network: Network

    @classmethod
    def split(cls, data: Examples, options: Options) -> tuple[Examples, Examples]:
        """In time order: the last recordings, or of a few the last fifth of each."""
        if len(data) >= _MANY:
            kept = len(random_split(len(data), 0)[0])
            return data.take(range(kept)), data.take(range(kept, len(data)))
        if data.size < 2 * len(data):
            raise RondelError(
                f"{data.reading.name} is too short: training needs two frames in each recording"
            )
        cuts = [len(own) - math.ceil(len(own) / 5) for own in data.inputs]

        def part(slices: list[slice]) -> Examples:
            frames, labels = (
                [own[s] for own, s in zip(whole, slices, strict=True)]
                for whole in (data.inputs, data.labels)
            )
            return dataclasses.replace(data, inputs=frames, labels=labels)

        return part([slice(cut) for cut in cuts]), part([slice(cut, None) for cut in cuts])

    @classmethod
    def design(cls, data: Examples, options: Options) -> Card:
        for name in ("embedding", "vectors"):
            if getattr(options, name):
                raise RondelError(
                    f"{flag(name)} is for words, and the inputs here are numbers; see --text"
                )
        scaling = Scaling.fit(np.concatenate(data.inputs), data.features, options.categorical or [])
        facts = count_classes(for_training(data)) | {
            "kind": data.kind,
            "scaling": dataclasses.asdict(scaling),
        }
        large = data.size * scaling.width > 500_000
        defaults = {
            "hidden": 128 if large else 32,
            "bptt": 64,
            "batch_size": 32 if large else 16,
            "dropout": 0.1,
            "weight_decay": 0.1 if large else 1.0,  # a short recording is soon learnt by heart
        }
        defaults["class_weights"] = max(facts["counts"]) > 10 * min(facts["counts"])
        options = with_defaults(options, **defaults, lr=0.005)
        rows = max(1, min(options.batch_size or 1, data.size // (options.bptt or 1)))
        return Card("tag", options.but(batch_size=rows), facts)

    def build(self) -> Network:
        self._scaling = Scaling(**self.card.facts["scaling"])
        return Network(self.card)

    def examples(self, inputs: list[Any], labels: Tags, features: list[str] | None) -> Recordings:
        if any(isinstance(own, str) for own in inputs):
            raise RondelError("this model tags frames of numbers, not texts")
        return Recordings(
            labels, encode_frames(self._scaling, inputs, features), self.targets(labels)
        )

    def epoch(self, examples: Recordings, random: np.random.Generator) -> Epoch:
        """All recordings in a ring, with a reset between each two, cut at a random place."""
        frames, rows, length = examples.frames, self.options.batch_size, self.options.bptt
        order = random.permutation(len(frames))
        ring = np.concatenate([frames.starts[i] + np.arange(frames.lengths[i]) for i in order])
        firsts = np.zeros(len(frames.values), bool)
        firsts[frames.starts] = True
        parts = [torch.from_numpy(own) for own in (frames.values, firsts, examples.targets.values)]
        ring = np.roll(ring, random.integers(len(ring)))
        return Epoch.along(lambda own: tuple(part[own] for part in parts), [ring], rows, length)

    def default_epochs(self, examples: Recordings) -> float:
        steps = len(examples.frames.values) / (self.options.batch_size * self.options.bptt)
        return max(20, min(300, 2000 // max(steps, 1)))

    def log_probabilities(self, examples: Recordings) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        batches = buckets(examples.frames.lengths, 64)
        for rows, (x, lengths) in zip(
            batches, self.placed(map(examples.frames.pad, batches)), strict=True
        ):
            logs = self.network.outputs(x, lengths=lengths)[0].log_softmax(-1).cpu()
            found |= {row: logs[: lengths[i], i] for i, row in enumerate(rows.tolist())}
        return [found[row] for row in range(len(found))]

    def usual_tags(self, examples: Recordings) -> list[int]:
        return [self.classes.names.index(self.classes.commonest)] * int(
            examples.frames.lengths.sum()
        )

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        """A line is the recording's next frame."""
        if self.options.bidirectional:
            raise RondelError("a bidirectional tagger needs the whole recording; give it a file")
        state = None
        for line in lines:
            (x,) = self.placed([torch.from_numpy(self._scaling.apply(self._scaling.parse(line)))])
            logits, state = self.network.outputs(x[None], state)
            yield self.classes.names[int(logits.argmax())]
