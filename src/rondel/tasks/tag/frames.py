"""Tagging numeric frames: a label for each row of a recording."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rondel.arrays import Floats
from rondel.data.readers.examples import Tagged
from rondel.data.reading import Known
from rondel.data.text.spans import Tags, detect
from rondel.errors import RondelError
from rondel.options import Options, Settled
from rondel.store.config import ModelConfig
from rondel.store.scaling import Scaling
from rondel.tasks.shared.batches import Ragged, buckets, integers, live_steps, random_split
from rondel.tasks.shared.defaults import refuse_for_numbers, with_defaults
from rondel.tasks.shared.encoders import encode_frames, jitter, parse_frame
from rondel.tasks.shared.graph import ROWS, STEPS, Graph, full_lengths, scaled
from rondel.tasks.shared.labels import IGNORED, ClassHead, count_classes
from rondel.tasks.shared.layers import TaskNetwork, locked_dropout, recurrent
from rondel.tasks.shared.specimen import Row, Specimen, row_length, rows_that_fit, share_of
from rondel.tasks.tag.base import Tag, TagFacts
from rondel.tracing.structure import Tree
from rondel.training.job import Epoch, Loss

_MANY = 10  # recordings, from which on whole ones are held out
_DRIFT = 0.3  # standard deviations


class FrameOptions(Settled):
    bptt: int


@dataclass
class FrameFacts(TagFacts):
    scaling: Scaling


class Network(TaskNetwork):
    def __init__(self, options: FrameOptions, facts: FrameFacts) -> None:
        super().__init__()
        self.dropout = options.dropout
        self.rnn = recurrent(options, facts.scaling.width)
        self.head = ClassHead(self.rnn.output_size, facts.counts, options.class_weights)

    def outputs(self, x: Tensor, state: Tree = None, **timing: Tensor) -> tuple[Tensor, Tree]:
        y, state = self.rnn(x, state, **timing)
        return self.head(locked_dropout(y, self.dropout, self.training)), state

    def forward(self, batch: tuple[Tensor, Tensor, Tensor], state: Tree) -> Loss:
        """Sensors drift, so each window is shifted a little. A reverse direction has no past."""
        x, resets, targets = batch
        x = jitter(x, 0, _DRIFT) if self.training else x
        logits, state = self.outputs(x, state, resets=resets)
        terms = int((targets != IGNORED).sum())
        carried = None if self.rnn.bidirectional else state
        return Loss(self.head.loss(logits, targets), terms, targets.numel(), carried)


class Recordings(NamedTuple):
    labels: Sequence[Tags]
    frames: Ragged
    targets: Ragged


class TagFrames(Tag[Floats, Recordings, FrameFacts]):
    facts_type, options_type = FrameFacts, FrameOptions
    options: FrameOptions
    network: Network

    def __init__(self, config: ModelConfig[FrameFacts]) -> None:
        super().__init__(config)
        self.network = Network(self.options, self.facts)
        self.stepwise = not self.options.bidirectional

    def known(self) -> Known:
        return super().known()._replace(features=self.facts.scaling.features)

    def check(self) -> None:
        self.facts.scaling.check()

    @classmethod
    def split(cls, data: Tagged[Floats], options: Options) -> tuple[Tagged[Floats], Tagged[Floats]]:
        """In time order: the last recordings, or of a few the last fifth of each."""
        if len(data) >= _MANY:
            kept = len(random_split(len(data), 0)[0])
            return data.take(range(kept)), data.take(range(kept, len(data)))
        if data.size < 2 * len(data):
            raise RondelError(
                f"{data.reading.name} is too short: training needs two frames in each recording"
            )
        cuts = [len(frames) - math.ceil(len(frames) / 5) for frames in data.inputs]

        def part(slices: list[slice]) -> Tagged[Floats]:
            inputs = [data.inputs[i][steps] for i, steps in enumerate(slices)]
            labels = [data.labels[i][steps] for i, steps in enumerate(slices)]
            return dataclasses.replace(data, inputs=inputs, labels=labels)

        return part([slice(cut) for cut in cuts]), part([slice(cut, None) for cut in cuts])

    @classmethod
    def design(cls, data: Tagged[Floats], options: Options) -> ModelConfig[FrameFacts]:
        refuse_for_numbers(options, "words", "embedding", "vectors")
        scaling = Scaling.fit(np.concatenate(data.inputs), data.features, options.categorical or [])
        counted = count_classes(data)
        large = data.size * scaling.width > 500_000
        defaults = {
            "hidden": 128 if large else 32,
            "bptt": 64,
            "batch_size": 32 if large else 16,
            "dropout": 0.1,
            "lr": 0.005,
            "weight_decay": 0.1 if large else 1.0,  # a short recording is soon learnt by heart
            "class_weights": counted.skewed,
        }
        settled = FrameOptions.of(with_defaults(options, **defaults))
        rows = max(1, min(settled.batch_size, data.size // settled.bptt))
        facts = FrameFacts(
            counted.classes,
            counted.counts,
            "frames",
            scaling,
            scheme=detect(data.labels, bare_types=False),
        )
        return ModelConfig("tag", settled.but(batch_size=rows), facts)

    def examples(
        self, inputs: Sequence[object], labels: Sequence[Tags], features: list[str] | None
    ) -> Recordings:
        if any(isinstance(given, str) for given in inputs):
            raise RondelError("this model tags frames of numbers, not texts")
        frames = encode_frames(self.facts.scaling, inputs, features)
        return Recordings(labels, frames, self.targets(labels))

    def epoch(self, examples: Recordings, random: np.random.Generator) -> Epoch:
        """All recordings in a ring, with a reset between each two, cut at a random place."""
        frames = examples.frames
        order = random.permutation(len(frames))
        ring = np.concatenate([frames.starts[i] + np.arange(frames.lengths[i]) for i in order])
        ring = np.roll(ring, random.integers(len(ring)))
        firsts = np.zeros(len(frames.values), bool)
        firsts[frames.starts] = True
        x, resets, targets = map(torch.from_numpy, (frames.values, firsts, examples.targets.values))

        def batch(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return x[places], resets[places], targets[places]

        return Epoch.along(batch, [ring], self.options.batch_size, self.options.bptt)

    def default_epochs(self, examples: Recordings) -> float:
        steps = len(examples.frames.values) / (self.options.batch_size * self.options.bptt)
        return max(20, min(300, 2000 // max(steps, 1)))

    def log_probabilities(self, examples: Recordings) -> Iterator[tuple[int, Tensor]]:
        for rows in buckets(examples.frames.lengths, 64):
            x, lengths = examples.frames.pad(rows)
            logs = self.network.outputs(self.placed(x), lengths=lengths)[0].log_softmax(-1).cpu()
            yield from ((row, logs[: lengths[i], i]) for i, row in enumerate(rows.tolist()))

    def usual_tags(self, examples: Recordings) -> list[int]:
        commonest = self.classes.names.index(self.classes.commonest)
        return [commonest] * int(examples.frames.lengths.sum())

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        """A line is the recording's next frame."""
        if self.options.bidirectional:
            raise RondelError("a bidirectional tagger needs the whole recording; give it a file")
        scaling, state = self.facts.scaling, None
        for line in lines:
            x = torch.from_numpy(scaling.apply(parse_frame(scaling, line)))
            logits, state = self.network.outputs(self.placed(x)[None], state)
            yield self.classes.names[int(logits.argmax())]

    def specimen(self, data: Tagged[Floats], steps: int) -> Specimen:
        _, frames, targets = self.encode(data)
        length = min(row_length(256, self.options.bptt), frames.lengths.max())
        spans = zip(frames.starts.tolist(), frames.lengths.tolist(), strict=True)
        pieces = np.array(
            [(s + t, min(length, n - t)) for s, n in spans for t in range(0, n, length)]
        )
        starts, sizes = pieces[rows_that_fit(pieces[:, 1], steps)].T
        places = np.arange(sizes.max())[:, None] + starts
        x = torch.from_numpy(frames.values.take(places, 0, mode="clip"))
        labels = torch.from_numpy(targets.values.take(places, 0, mode="clip"))
        lengths = integers(sizes)
        live = live_steps(lengths, len(places))
        batch = x, torch.zeros_like(live), labels.where(live, IGNORED)
        rows = [
            Row(f"from frame {s:,}", series=x[: sizes[i], i].numpy()) for i, s in enumerate(starts)
        ]
        return Specimen(
            batch, rows, share_of(int(sizes.sum()), data.size, "frame"), lengths=lengths
        )

    def graph(self) -> Graph:
        scaling = self.facts.scaling

        def compute(x: Tensor, lengths: Tensor) -> list[Tensor]:
            return [self.network.outputs(scaled(x, scaling), lengths=lengths)[0].softmax(-1)]

        x = torch.zeros(STEPS, ROWS, len(scaling.features)), "time batch _"
        about = {"labels": self.classes.names, "features": scaling.features}
        return Graph(compute, {"input": x, "lengths": full_lengths()}, ["probabilities"], about)
