"""Tagging words: each is read as a whole and letter by letter, and then in its sentence."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.data.examples import Examples
from rondel.data.folder import Card
from rondel.data.lexicon import TRAITS_OF, encode_traits, fit_traits
from rondel.data.vocabulary import normal
from rondel.errors import RondelError
from rondel.options import Options
from rondel.tasks import inputs
from rondel.tasks.batches import Ragged, Rows, buckets, live_steps, random_split
from rondel.tasks.classes import IGNORED, ClassHead, count_classes
from rondel.tasks.parts import last_state, locked_dropout, recurrent
from rondel.tasks.scores import marks_spans
from rondel.tasks.tag import Tag, Tags, for_training
from rondel.tasks.task import integers, with_defaults
from rondel.training.job import Epoch, Loss

_WORD, _LETTER = TRAITS_OF["word"], ("char", "coda")
_LETTERS = 24  # of a longer word, the two ends are read


class Batch(NamedTuple):
    """Each distinct word of the batch is encoded once."""

    traits: Tensor  # [distinct, traits]
    letters: Tensor  # [longest, distinct, traits]
    letter_counts: Tensor
    words: Tensor  # [T, N], among the distinct ones
    lengths: Tensor


class Network(nn.Module):
    usual: Tensor

    def __init__(self, card: Card) -> None:
        super().__init__()
        options: Any = card.options
        known, self.dropout = card.vocabularies, options.dropout
        self.embedding = inputs.TraitEmbedding(
            {t: known[t] for t in _WORD}, options.embedding, options.dropout / 3
        )
        width, units = min(options.embedding, 48), min(options.hidden, 64)
        self.letters = inputs.TraitEmbedding({t: known[t] for t in _LETTER}, width, 0.02)
        plain = Options(
            cell=options.cell,
            cell_class=options.cell_class,
            hidden=units,
            layers=1,
            bidirectional=True,
        )
        self.speller = recurrent(plain, width)
        self.rnn = recurrent(
            options, options.embedding + self.speller.output_size, cut=options.bptt
        )
        self.head = ClassHead(self.rnn.output_size, card)
        # The baseline: each word's most frequent tag.
        self.register_buffer("usual", torch.zeros(len(known["word"]), dtype=torch.int64))

    def outputs(self, *parts: Tensor) -> Tensor:
        b = Batch(*parts)
        letters = locked_dropout(3 * self.letters(b.letters), self.dropout / 2, self.training)
        spelt = last_state(
            self.speller, self.speller(letters, lengths=b.letter_counts)[0], b.letter_counts
        )
        x = torch.cat([self.embedding(b.traits[b.words]), F.embedding(b.words, spelt)], -1)
        y, _ = self.rnn(locked_dropout(x, self.dropout, self.training), lengths=b.lengths)
        return self.head(locked_dropout(y, self.dropout, self.training))

    def forward(self, batch: tuple[Batch, Tensor], state: None) -> Loss:
        words = int(batch[0].lengths.sum())
        return Loss(self.head.loss(self.outputs(*batch[0]), batch[1]), words, words)


class Sentences(NamedTuple):
    labels: Tags
    words: Ragged  # among the distinct ones
    traits: Tensor
    letters: Ragged
    targets: Ragged

    def batch(self, rows: Rows) -> Batch:
        words, lengths = self.words.pad(rows)
        distinct, words = words.unique(return_inverse=True)
        return Batch(self.traits[distinct], *self.letters.pad(distinct.numpy()), words, lengths)

    def labelled(self, rows: Rows) -> tuple[Batch, Tensor]:
        targets, lengths = self.targets.pad(rows)
        return self.batch(rows), targets.where(live_steps(lengths, len(targets)), IGNORED)


def _letters(word: str) -> str:
    return word if len(word) <= _LETTERS else word[: _LETTERS // 2] + word[-_LETTERS // 2 :]


class TagWords(Tag):
    network: Network

    @classmethod
    def split(cls, data: Examples, options: Options) -> tuple[Examples, Examples]:
        train, held = random_split(len(data), options.seed)
        if not held:
            raise RondelError(
                f"{data.reading.name} has one sentence, and training needs two; part them with "
                "empty lines, or name their column with --group"
            )
        return data.take(train), data.take(held)

    @classmethod
    def design(cls, data: Examples, options: Options) -> Card:
        facts = count_classes(for_training(data))
        facts["kind"] = data.kind
        sentences = [list(map(normal, own)) for own in data.inputs]
        vocabularies = fit_traits(sentences, _WORD, least=1)
        vocabularies |= fit_traits(
            [_letters(word) for own in sentences for word in own], _LETTER, least=2
        )
        inputs.add_vector_words(options, vocabularies)
        defaults = {
            "bidirectional": True,
            "hidden": 128,
            "embedding": 64,
            "dropout": 0.3,
            "lr": 0.005,
        }
        defaults |= {"batch_size": int(np.clip(len(data) // 100, 4, 48)), "weight_decay": 0.05}
        defaults["class_weights"] = marks_spans(facts["classes"]) and max(
            facts["counts"]
        ) > 0.9 * sum(facts["counts"])
        options = with_defaults(options, **defaults | inputs.vector_options(options, True))
        return Card("tag", options, facts, vocabularies)

    def build(self) -> Network:
        return Network(self.card)

    def initialise(self, data: Examples) -> None:
        words = self.card.vocabularies["word"]
        if self.options.vectors:
            self.network.embedding.take_vectors(self.options.vectors, words)
        examples = self.encode(data)
        known = examples.targets.values[:-1] != IGNORED
        pairs = np.stack([self._word_numbers(examples), examples.targets.values[:-1]])[:, known]
        pairs, counts = np.unique(pairs, axis=1, return_counts=True)
        usual = dict(pairs.T[counts.argsort(kind="stable")].tolist())
        commonest = self.classes.names.index(self.classes.commonest)
        self.network.usual.copy_(
            integers([usual.get(n, commonest) if n else commonest for n in range(len(words))])
        )

    def examples(self, inputs: list[Any], labels: Tags, features: list[str] | None) -> Sentences:
        sentences = [own.split() if isinstance(own, str) else own for own in inputs]
        if not all(isinstance(word, str) for own in sentences for word in own):
            raise RondelError("this model tags words: expected texts, or lists of words")
        distinct = {"": 0}
        words = Ragged.of(
            [[distinct.setdefault(word, len(distinct)) for word in own] for own in sentences]
        )
        forms, known = list(map(normal, distinct)), self.card.vocabularies
        spelt = list(map(_letters, forms))
        letters = Ragged(
            encode_traits(spelt, {t: known[t] for t in _LETTER}), list(map(len, spelt))
        )
        traits = integers(encode_traits([forms], {t: known[t] for t in _WORD}))
        return Sentences(labels, words, traits, letters, self.targets(labels))

    def epoch(self, examples: Sentences, random: np.random.Generator) -> Epoch:
        found = buckets(examples.words.lengths, self.options.batch_size, random)
        return Epoch.of(examples.labelled, found)

    def default_epochs(self, examples: Sentences) -> float:
        return 30

    def log_probabilities(self, examples: Sentences) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        batches = buckets(examples.words.lengths, 256)
        for rows, batch in zip(batches, self.placed(map(examples.batch, batches)), strict=True):
            logs = self.network.outputs(*batch).log_softmax(-1).cpu()
            found |= {
                row: logs[: examples.words.lengths[row], i] for i, row in enumerate(rows.tolist())
            }
        return [found[row] for row in range(len(found))]

    def usual_tags(self, examples: Sentences) -> list[int]:
        return self.network.usual.cpu()[self._word_numbers(examples)].tolist()

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        return (" ".join(self.answer([line])[0]) for line in lines)

    @staticmethod
    def _word_numbers(examples: Sentences) -> Rows:
        return examples.traits[:, 0].numpy()[examples.words.values[:-1]]
