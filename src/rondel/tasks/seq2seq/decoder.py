"""The decoder that translate and caption share.

Attention comes after a recurrence over the whole output and feeds a second one, so in training
both time loops stay inside the fused kernels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.options import ResolvedOptions
from rondel.store.vocabulary import Vocabulary
from rondel.tasks.shared.batches import live_steps
from rondel.tasks.shared.layers import TaskNetwork, TokenHead, locked_dropout, recurrent, run_layer
from rondel.tracing.structure import Tree
from rondel.training.job import Loss

STOP = 1  # the number of the token that ends an output


class WritingOptions(ResolvedOptions):
    embedding: int
    max_length: int
    label_smoothing: float
    beam: int
    length_penalty: float


class Context(NamedTuple):
    """What the decoder is told of its input. Rows lie along the first axis."""

    first: Tensor  # [N, E]: the first step's input
    gist: Tensor | None = None  # [N, E]: added to every step's output
    keys: Tensor | None = None  # [N, S, E]
    values: Tensor | None = None  # [N, S, E]
    padding: Tensor | None = None  # [N, 1, S]

    def take(self, rows: Tensor) -> "Context":
        return Context(*(part if part is None else part[rows] for part in self))  # type: ignore[arg-type]


class Decoded(NamedTuple):
    y: Tensor  # [T, N, E]
    state: list[Tree]  # of the two recurrences
    attention: Tensor | None  # [N, T, S]


def token_embedding(vocabulary: Vocabulary, size: int) -> nn.Embedding:
    embedding = nn.Embedding(len(vocabulary), size)
    nn.init.normal_(embedding.weight, std=0.5 * size**-0.5)
    return embedding


class Decoder(TaskNetwork):
    """A task's network adds `begin`, which reads the input."""

    def __init__(self, options: WritingOptions, vocabulary: Vocabulary) -> None:
        super().__init__()
        size, one_way = options.embedding, options.but(bidirectional=False, merge=None)
        self.bptt = options.bptt
        self.dropout, self.smoothing = options.dropout, options.label_smoothing
        self.gain = size**0.5 * (options.feedback is not False)  # 0 feeds zeros back
        self.embedding = token_embedding(vocabulary, size)
        self.rnn = recurrent(one_way, size)
        self.narrow = nn.Linear(self.rnn.output_size, size)
        self.blend = None
        if options.attention:
            self.blend = recurrent(one_way.but(hidden=size, layers=1, skip=None), size)
        self.norm = nn.LayerNorm(size)
        self.head = TokenHead(size, self.embedding, True, vocabulary.counts)

    def begin(self, *inputs: Tensor) -> tuple[Context, Tree]:
        """Returns the context, and the first state of `rnn`."""
        raise NotImplementedError

    def drop(self, x: Tensor, share: float = 1) -> Tensor:
        return locked_dropout(x, self.dropout * share, self.training)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.drop(self.gain * self.embedding(tokens))

    def decode(
        self, x: Tensor, context: Context, state: list[Tree], lengths: Tensor | None = None
    ) -> Decoded:
        """Runs the decoder. x is [T, N, E]. Its rows may be several for each row of the context,
        side by side."""
        y, first = run_layer(self.rnn, x, state[0], lengths, self.bptt)
        y, second, attention = self.narrow(y), None, None
        steps, rows = len(y), len(context.first)
        if self.blend:
            assert context.keys is not None and context.padding is not None
            queries = y.transpose(0, 1).reshape(rows, -1, y.shape[-1])
            scores = (queries @ context.keys.mT).masked_fill(context.padding, -torch.inf)
            attention = scores.softmax(-1)
            y = y + (attention @ context.values).view(-1, steps, y.shape[-1]).transpose(0, 1)
            blended, second = run_layer(self.blend, self.drop(y, 0.5), state[1], lengths, self.bptt)
            y = y + 2 * blended
        if context.gist is not None:
            y = y + context.gist.repeat_interleave(y.shape[1] // rows, 0)
        return Decoded(self.drop(self.norm(y)), [first, second], attention)

    def teach(self, inputs: tuple[Tensor, ...], targets: Tensor, lengths: Tensor) -> Decoded:
        """Runs teacher forcing: each step is fed the true token before it."""
        context, state = self.begin(*inputs)
        x = torch.cat([context.first[None], self.embed(targets[:-1])])
        return self.decode(x, context, [state, None], lengths)

    def forward(self, batch: tuple[tuple[Tensor, ...], Tensor, Tensor], state: None) -> Loss:
        _, targets, lengths = batch
        real = live_steps(lengths, len(targets)).flatten().nonzero()[:, 0]
        y = F.embedding(real, self.teach(*batch).y.flatten(0, 1))
        total = self.head.loss(y, targets.flatten()[real], self.smoothing * self.training)
        return Loss(total, len(real), len(real))
