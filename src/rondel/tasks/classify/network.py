"""The network that reads a whole sequence, and gives one answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.data.text.pieces import PIECES
from rondel.options import Settled
from rondel.store.config import ModelConfig
from rondel.store.scaling import Scaling
from rondel.store.token_table import learnt, table_in
from rondel.tasks.shared import encoders
from rondel.tasks.shared.batches import live_steps
from rondel.tasks.shared.encoders import FrozenEmbedding, TextOptions, TraitEmbedding
from rondel.tasks.shared.layers import (
    Head,
    Layer,
    TaskNetwork,
    last_state,
    locked_dropout,
    recurrent,
    run_layer,
)
from rondel.training.job import Loss


class PoolingOptions(Settled):
    pooling: Literal["last", "mean", "max", "both"]


@dataclass(kw_only=True)
class InputFacts:
    kind: Literal["text", "sequences", "rows"]
    scaling: Scaling | None = None  # unless the inputs are texts


class WholeReader(TaskNetwork):
    def outputs(self, x: Tensor, lengths: Tensor) -> Tensor:
        """[N, outputs]: logits, or standardised numbers."""
        raise NotImplementedError


class Network(WholeReader):
    def __init__(
        self,
        config: ModelConfig[InputFacts],
        options: PoolingOptions,
        new_head: Callable[[int], Head],
    ) -> None:
        super().__init__()
        facts = config.facts
        self.dropout, self.pooling, self.bptt = options.dropout, options.pooling, options.bptt
        self.noise = 0.2 if facts.kind == "sequences" else 0.0
        self.embedding: TraitEmbedding | None = None
        self.pretrained: FrozenEmbedding | None = None
        if facts.scaling:
            width = facts.scaling.width
        else:
            width, table = TextOptions.of(options).embedding, table_in(config.vocabularies)
            traits, damped = learnt(config.vocabularies), bool(table) and options.tokens == "word"
            self.embedding = TraitEmbedding(traits, width, options.dropout / 2, damped)
            if table:
                self.pretrained = FrozenEmbedding(table, length=2)
                width += self.pretrained.size
        self.rnn = recurrent(options, width)
        self.head = new_head(pooled_width(self.rnn, self.pooling))

    def take_vectors(self, config: ModelConfig[InputFacts]) -> None:
        if self.embedding and (path := encoders.word_file(config.options)):
            self.embedding.take_vectors(path, config.vocabularies["word"])

    def outputs(self, x: Tensor, lengths: Tensor) -> Tensor:
        if self.embedding and self.pretrained:
            x = torch.cat([self.embedding(x[..., :-PIECES]), self.pretrained(x[..., -PIECES:])], -1)
            x = locked_dropout(x, self.dropout, self.training)
        elif self.embedding:
            x = locked_dropout(self.embedding(x), self.dropout, self.training)
        elif self.training and self.noise:
            x = encoders.jitter(x, self.noise, self.noise / 2)
        y, _ = run_layer(self.rnn, x, lengths=lengths, bptt=self.bptt)
        summary = pooled(self.rnn, y, lengths, self.pooling)
        return self.head(F.dropout(summary, self.dropout, self.training))

    def forward(self, batch: tuple[Tensor, Tensor, Tensor], state: None) -> Loss:
        x, lengths, targets = batch
        total = self.head.loss(self.outputs(x, lengths), targets)
        return Loss(total, len(targets), int(lengths.sum()))


def pooled_width(layer: Layer, pooling: str) -> int:
    return layer.output_size * (2 if pooling == "both" else 1)


def pooled(layer: Layer, y: Tensor, lengths: Tensor, pooling: str) -> Tensor:
    pools = [last_state(layer, y, lengths)] if pooling == "last" else []
    if pooling in ("mean", "both"):
        pools.append(y.sum(0) / lengths.clamp(min=1)[:, None])
    if pooling in ("max", "both"):
        padding = ~live_steps(lengths.clamp(min=1), y.shape[0])[..., None]
        pools.append(y.masked_fill(padding, -torch.inf).max(0).values)
    return torch.cat(pools, -1)
