"""A text for a text: a translation, or a reply."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.data.readers.pairs import Pairs
from rondel.data.text.subwords import Subwords
from rondel.errors import RondelError, RondelWarning
from rondel.nn import Stacked
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.store.schema import Count
from rondel.store.vocabulary import UNKNOWN, Vocabulary
from rondel.tasks.seq2seq.base import (
    DEFAULTS,
    OutputMetadata,
    Seq2Seq,
    fit_side,
    longest_in_tokens,
    output_metadata,
)
from rondel.tasks.seq2seq.decoder import STOP, Context, Decoder, WritingOptions, token_embedding
from rondel.tasks.shared.batches import Ragged, live_steps
from rondel.tasks.shared.defaults import with_defaults, work_budget
from rondel.tasks.shared.layers import last_state, recurrent, run_layer
from rondel.tracing.structure import Tree, flatten


@dataclass
class TranslateMetadata(OutputMetadata):
    longest_input: Count


class TranslateNetwork(Decoder):
    def __init__(self, options: WritingOptions, vocabularies: Mapping[str, Vocabulary]) -> None:
        super().__init__(options, vocabularies["target"])
        size, directions = options.embedding, 1 + bool(options.bidirectional)
        self.source = token_embedding(vocabularies["source"], size)
        hidden = math.ceil(options.hidden / directions)
        self.encoder = recurrent(options.but(hidden=hidden), size)
        width, self.parts = self.encoder.output_size, 1 + (options.cell == "lstm")
        self.bridge = nn.Linear(width, self.parts * options.layers * options.hidden)
        self.memory = nn.Linear(width, 2 * size) if options.attention else None

    def begin(self, *inputs: Tensor) -> tuple[Context, Tree]:
        """Without attention, the encoder's final state is all that the decoder gets."""
        tokens, lengths = inputs
        x = self.gain * self.source(tokens)
        y, _ = run_layer(self.encoder, self.drop(x), lengths=lengths, bptt=self.bptt)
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
    """Only the first part of a custom cell's state takes the summary: the others may have to stay
    in a range of their own."""
    (first, *others), structure = flatten(default)
    fitted = F.pad(summary, (0, first[0, 0].numel() - summary.shape[-1]))
    return structure.build([first + fitted.reshape(first.shape), *others])


class Translate(Seq2Seq[str, TranslateMetadata]):
    metadata_type = TranslateMetadata
    rowwise = True

    def __init__(self, config: ModelConfig[TranslateMetadata]) -> None:
        super().__init__(config)
        self.source = Subwords(config.vocabularies["source"])
        self.network = TranslateNetwork(self.options, config.vocabularies)

    @classmethod
    def design(cls, data: Pairs[str], options: Options) -> ModelConfig[TranslateMetadata]:
        sources = [[text] for text in data.inputs]
        known = {"source": fit_side(sources, 10), "target": fit_side(data.references, 6)}
        tokens = sum(known["target"].counts)
        metadata = TranslateMetadata(
            **vars(output_metadata(data, known["target"])),
            longest_input=longest_in_tokens(data.inputs, known["source"]),
        )

        def work(size: int) -> int:
            """Counts the multiply-adds for one token, forward and backward."""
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
        return ModelConfig(
            "translate", with_defaults(options, **DEFAULTS | defaults), metadata, known
        )

    def inputs(self, inputs: Sequence[object]) -> Ragged:
        texts = [text for text in inputs if isinstance(text, str)]
        if len(texts) < len(inputs):
            raise RondelError("this model reads texts, not numbers")
        most, seen = self.options.max_length, self.metadata.longest_input
        rows = self.source.encode(texts)
        counts = {
            f"sources read only up to {most:,} tokens (--max-length)": sum(
                len(row) > most for row in rows
            ),
            f"sources over twice as long as any in training ({seen:,} tokens), which are better "
            "split into sentences": sum(len(row) > 2 * seen for row in rows),
            "sources mostly of characters that training never saw": sum(
                2 * row.count(UNKNOWN) > len(row) for row in rows
            ),
        }
        for note, count in counts.items():
            if count:
                warnings.warn(f"{note}: {count:,}", RondelWarning, stacklevel=2)
        return Ragged.of([row[:most] for row in rows])
