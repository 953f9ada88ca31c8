"""Language models: predict the next character, byte or word."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rondel.data.corpus import NOUNS, Corpus
from rondel.data.folder import Card
from rondel.data.vocabulary import END, UNKNOWN, Vocabulary
from rondel.errors import RondelError
from rondel.options import Options
from rondel.tasks.parts import TokenHead, locked_dropout, recurrent
from rondel.tasks.task import Task, integers, with_defaults, work_budget
from rondel.training.job import Epoch, Loss

_LEAST_TOKENS = 20
_MOST_WORDS = 30_000
_SCORING_WINDOW = 128


class Network(nn.Module):
    def __init__(self, options: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        tied = vocabulary.kind == "word"
        self.dropout = options.dropout
        self.input_dropout = options.dropout if tied else 0.0
        self.embedding = nn.Embedding(len(vocabulary), options.embedding)
        if tied:
            nn.init.normal_(self.embedding.weight, std=0.1)
        self.rnn = recurrent(options, options.embedding)
        self.head = TokenHead(self.rnn.output_size, self.embedding, tied, vocabulary.counts)

    def read(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        x = locked_dropout(self.embedding(tokens), self.input_dropout, self.training)
        y, state = self.rnn(x, state)
        return locked_dropout(y, self.dropout, self.training), state

    def forward(self, batch: tuple[Tensor, Tensor], state: Any) -> Loss:
        """Tokens and their successors, both [T, N]. A successor of -1 is padding."""
        y, state = self.read(batch[0], state)
        y, targets = y.flatten(0, 1), batch[1].flatten()
        if not self.training:
            y, targets = y[targets >= 0], targets[targets >= 0]
        return Loss(self.head.loss(y, targets), len(targets), len(targets), state)


class Text(NamedTuple):
    numbers: Tensor  # the corpus's own, memory-mapped
    table: Tensor  # from those to the vocabulary's


class LanguageModel(Task):
    average = False
    network: Network

    @classmethod
    def split(cls, data: Corpus, options: Options) -> tuple[Corpus, Corpus]:
        _check_size(data, _LEAST_TOKENS)
        held = min(len(data) // 10, int(25 * math.sqrt(len(data))), 200_000)
        return data.hold_out(held, pieces=min(max(held // 1000, 1), 16))

    @classmethod
    def design(cls, data: Corpus, options: Options) -> Card:
        _check_size(data, _LEAST_TOKENS - _LEAST_TOKENS // 10)
        counts = data.counts()
        if data.kind == "byte":
            counts = dict.fromkeys(map(chr, range(256)), 0) | counts
        size = _MOST_WORDS if data.kind == "word" else len(counts)
        vocabulary = Vocabulary.fit(data.kind, counts, size, least=0)
        options = with_defaults(options, **_defaults(data, len(vocabulary), options))
        rows = max(1, min(options.batch_size or 1, (len(data) - 1) // (options.bptt or 1)))
        if rows != options.batch_size:
            data.reading.notes.append(
                f"the text fills only {rows} of a batch's {options.batch_size} rows"
            )
        return Card("lm", options.but(batch_size=rows), {}, {"tokens": vocabulary})

    @property
    def vocabulary(self) -> Vocabulary:
        return self.card.vocabularies["tokens"]

    def build(self) -> Network:
        return Network(self.options, self.vocabulary)

    def encode(self, data: Corpus) -> Text:
        return Text(torch.from_numpy(data.numbers), integers(self.vocabulary.encode(data.tokens)))

    def epoch(self, examples: Text, random: np.random.Generator) -> Epoch:
        rows, length = self.options.batch_size, self.options.bptt
        # Another start moves the cuts between windows, and the items that rows leave over.
        start = random.integers(min(length, len(examples.numbers) // (4 * rows) + 1))
        numbers, table = examples.numbers[start:], examples.table
        # Tokens seen once stand in for unseen ones now and then, which teaches their probability.
        once = (integers(self.vocabulary.counts) == 1)[table]
        table = table.masked_fill(
            once & torch.from_numpy(random.random(len(table)) < 0.25), UNKNOWN
        )
        return Epoch.along(
            lambda x, y: (table[x.long()], table[y.long()]),
            [numbers[:-1], numbers[1:]],
            rows,
            length,
        )

    def default_epochs(self, examples: Text) -> float:
        return 30

    def validate(self, examples: Text) -> dict[str, float]:
        """Scores every token, the first as if after a line end. Long texts run as several rows."""
        size = len(examples.numbers)
        rows = min(max(size // 2048, 1), 32)
        steps = math.ceil(size / rows)
        starts, first = torch.arange(rows) * steps, self.vocabulary.numbers.get(END, UNKNOWN)

        def window(offset: int) -> tuple[Tensor, Tensor]:
            places = (
                starts + torch.arange(offset - 1, min(offset + _SCORING_WINDOW, steps))[:, None]
            )
            tokens = examples.table[examples.numbers[places.clamp(0, size - 1)].long()]
            tokens[places < 0] = first
            return tokens[:-1], tokens[1:].masked_fill(places[1:] >= size, -1)

        total, state = 0.0, None
        for batch in self.placed(map(window, range(0, steps, _SCORING_WINDOW))):
            loss = self.network(batch, state)
            total, state = total + loss.total.item(), loss.state
        return {"loss": total / size}

    def evaluate(self, data: Corpus) -> dict[str, Any]:
        counts = data.counts()
        numbers, times = np.array(self.vocabulary.encode(counts)), np.array(list(counts.values()))
        seen = np.array(self.vocabulary.counts) + 1.0
        unigram = -float(np.log(seen / seen.sum())[numbers] @ times) / len(data)
        return _figures(self.validate(self.encode(data))["loss"]) | {
            "examples": len(data),
            "unknown": int(times[numbers == UNKNOWN].sum()),
            "baseline": {"method": "unigram", **_figures(unigram)},
        }


def _figures(loss: float) -> dict[str, Any]:
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def _check_size(data: Corpus, least: int) -> None:
    if len(data) < least:
        raise RondelError(
            f"{data.reading.name} is too short: training needs at least {_LEAST_TOKENS} "
            f"{NOUNS[data.kind]}s, and it has {len(data)}"
        )


def _defaults(data: Corpus, tokens: int, options: Options) -> dict[str, Any]:
    """The largest layer that the text can fill and that the budget can train, and more dropout
    the more often the budget will pass over the text."""
    words = data.kind == "word"

    def work(size: int) -> int:
        """For one token, forward and backward."""
        return 3 * (
            6 * size**2 + tokens * size // 2 if words else 4 * size * (size + 64) + tokens * size
        )

    hidden = 32
    for size in (64, 96, 128, 192, 256, 384, 512, 768, 1024):
        needed = (60 if words else 100) * size**2  # tokens to learn from
        if 2 * size**2 <= len(data) and work(size) * needed <= work_budget(options):
            hidden = size
    hidden = options.hidden or hidden
    passes = options.epochs or work_budget(options) / work(hidden) / len(data)
    return {
        "hidden": hidden,
        "embedding": max(hidden // 2, 32) if words else 64,
        "batch_size": 24,
        "bptt": 35 if words else 64,
        "dropout": round(min(max(0.1 * math.log2(passes / (1.3 if words else 4)), 0), 0.4), 2),
        "lr": round(0.008 * min(256 / hidden, 1) ** 0.5 * (0.7 if words else 1), 4),
        "weight_decay": 0.1,
    }
