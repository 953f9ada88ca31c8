"""A text for a text: a translation, or a reply."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.data.folder import Card
from rondel.data.pairs import Pairs
from rondel.data.subwords import Subwords
from rondel.data.vocabulary import UNKNOWN
from rondel.errors import RondelError, RondelWarning
from rondel.nn import Stacked
from rondel.options import Options
from rondel.tasks.batches import Ragged, live_steps
from rondel.tasks.decoder import STOP, Context, Decoder, token_embedding
from rondel.tasks.generate import DEFAULTS, Generate, fit_side, output_facts
from rondel.tasks.parts import last_state, recurrent
from rondel.tasks.task import with_defaults, work_budget
from rondel.tracing.structure import Tree, flatten


class Network(Decoder):
    def __init__(self, card: Card) -> None:
        options: Any = card.options
        super().__init__(options, card.vocabularies["target"])
        size, directions = options.embedding, 1 + bool(options.bidirectional)
        self.source = token_embedding(card.vocabularies["source"], size)
        hidden = math.ceil(options.hidden / directions)
        self.encoder = recurrent(options, size, cut=options.bptt, hidden_size=hidden)
        width, self.parts = self.encoder.output_size, 1 + (options.cell == "lstm")
        self.bridge = nn.Linear(width, self.parts * options.layers * options.hidden)
        self.memory = nn.Linear(width, 2 * size) if options.attention else None

    def begin(self, *inputs: Tensor) -> tuple[Context, Any]:
        """Without attention, the encoder's final state is all that the decoder gets."""
        tokens, lengths = inputs
        x = self.gain * self.source(tokens)
        y, _ = self.encoder(self.drop(x), lengths=lengths)
        state = self.bridge(last_state(self.encoder, y, lengths)).tanh()
        state = state.unflatten(1, (self.parts, self.rnn.num_layers, -1)).permute(1, 2, 0, 3)
        context = Context(self.embed(torch.full_like(tokens[:1], STOP))[0])
        if self.memory:
            # A token's own vector goes with its value: a short path from a word to its translation.
            keys, values = self.memory(self.drop(y, 0.5)).chunk(2, -1)
            context = context._replace(
                keys=(2 / self.gain * keys).transpose(0, 1),
                values=(values + self.drop(x)).transpose(0, 1),
                padding=~live_steps(lengths, len(tokens)).T[:, None],
            )
        if isinstance(self.rnn, Stacked):
            return context, _started_from(self.rnn.initial_state(len(lengths)), state[0])
        return context, tuple(state) if self.parts == 2 else state[0]


def _started_from(default: Tree, summary: Tensor) -> Tree:
    """Only the first part of an own cell's state takes the summary: the others may have to stay
    in a range of their own."""
    (first, *others), structure = flatten(default)
    fitted = F.pad(summary, (0, first[0, 0].numel() - summary.shape[-1]))
    return structure.build([first + fitted.reshape(first.shape), *others])


class Translate(Generate):
    rowwise = True

    @classmethod
    def design(cls, data: Pairs, options: Options) -> Card:
        known = {"source": fit_side(data.inputs, 10), "target": fit_side(data.texts, 6)}
        tokens = sum(known["target"].counts)
        facts = output_facts(data, known["target"])
        longest = Subwords(known["source"]).encode(sorted(data.inputs, key=len)[-100:])
        facts["longest_input"] = max(map(len, longest))

        def work(size: int) -> int:
            """For one token, forward and backward."""
            return 3 * size * (19 * size + len(known["target"]))

        # The largest network that the text can fill and that the budget can train.
        sizes = [s for s in (128, 192, 256, 384, 512) if s**2 <= 2 * tokens]
        size = max([96, *(s for s in sizes if 60 * s**2 * work(s) <= work_budget(options))])
        size = options.hidden or size
        passes = options.epochs or work_budget(options) / work(size) / tokens
        defaults = {
            "hidden": size,
            "embedding": size,
            "bidirectional": True,
            "attention": True,
            "batch_size": min(max(len(data) // 100, 8), 64),
            "dropout": round(min(max(0.1 * math.log2(passes / 2.5), 0), 0.3), 2),
            "lr": round(0.004 * min(192 / size, 1) ** 0.5, 4),
        }
        return Card("translate", with_defaults(options, **DEFAULTS | defaults), facts, known)

    def build(self) -> Network:
        self.source = Subwords(self.card.vocabularies["source"])
        return Network(self.card)

    def inputs(self, given: list[Any]) -> Ragged:
        if not all(isinstance(own, str) for own in given):
            raise RondelError("this model reads texts, not numbers")
        most, seen = self.options.max_length, int(self.card.facts["longest_input"])
        numbers = self.source.encode(given)
        notes = {
            f"sources read only up to {most:,} tokens (--max-length)": lambda own: len(own) > most,
            f"sources over twice as long as any in training ({seen:,} tokens), which are better "
            "split into sentences": lambda own: len(own) > 2 * seen,
            "sources mostly of characters that training never saw": (
                lambda own: 2 * own.count(UNKNOWN) > len(own)
            ),
        }
        for note, test in notes.items():
            if count := sum(map(test, numbers)):
                warnings.warn(f"{note}: {count:,}", RondelWarning, stacklevel=2)
        return Ragged.of([own[:most] for own in numbers])
