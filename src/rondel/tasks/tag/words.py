"""Tagging words: each is read as a whole and letter by letter, and then in its sentence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rondel.arrays import Hashes, Integers
from rondel.data.readers.examples import Tagged
from rondel.data.text.pieces import PIECES, Located, encode_pieces
from rondel.data.text.spans import Tags, detect
from rondel.data.text.splitting import RARE_WORDS, are_characters, fit_rare_words
from rondel.data.text.token_features import FEATURES_OF, encode_token_features, fit_token_features
from rondel.errors import RondelError
from rondel.options import Options, ResolvedOptions
from rondel.store.config import ModelConfig
from rondel.store.token_table import table_in
from rondel.store.vocabulary import Vocabulary, normal
from rondel.tasks.shared.batches import Ragged, buckets, integers, live_steps
from rondel.tasks.shared.defaults import with_defaults
from rondel.tasks.shared.encoders import (
    FeatureEmbedding,
    FrozenEmbedding,
    add_vector_words,
    vector_options,
    word_file,
)
from rondel.tasks.shared.labels import IGNORED, ClassHead, count_classes
from rondel.tasks.shared.layers import TaskNetwork, last_state, locked_dropout, recurrent, run_layer
from rondel.tasks.splitting.holdout import Holdout, SplitRule, hashes_of, text_bytes
from rondel.tasks.tag.base import Tag, TagMetadata
from rondel.tasks.tag.crf import Crf
from rondel.tasks.tag.design import has_crf, word_defaults
from rondel.tasks.tag.neighbours import encode_neighbours, fit_neighbours, neighbour_features
from rondel.tasks.tag.variation import Variation
from rondel.training.job import Epoch, Job, Loss

_WORD, _LETTER = FEATURES_OF["word"], ("char", "coda")
_LETTERS = 24  # of a longer word, the two ends are read

Words = list[str]


class WordOptions(ResolvedOptions):
    embedding: int


class Batch(NamedTuple):
    """Some sentences. Each distinct word of the batch is encoded once. Other neighbours make it
    another."""

    traits: Tensor  # as the graph names it: [distinct, features], then any pretrained pieces
    letters: Tensor  # [longest, distinct, features]
    letter_counts: Tensor
    words: Tensor  # [T, N], among the distinct ones
    lengths: Tensor


class WordNetwork(TaskNetwork):
    usual: Tensor

    def __init__(
        self, options: WordOptions, metadata: TagMetadata, known: Mapping[str, Vocabulary]
    ) -> None:
        super().__init__()
        self.dropout, self.bptt = options.dropout, options.bptt
        features = _only(known, [*_WORD, *neighbour_features(known)])
        table = table_in(known)
        damped = bool(table) and not are_characters(known["word"])
        self.embedding = FeatureEmbedding(features, options.embedding, options.dropout / 3, damped)
        self.pretrained = FrozenEmbedding(table, length=8) if table else None
        width, units = min(options.embedding, 48), min(options.hidden, 64)
        self.letters = FeatureEmbedding(_only(known, _LETTER), width, 0.02)
        plain = ResolvedOptions(
            cell=options.cell,
            cell_class=options.cell_class,
            hidden=units,
            layers=1,
            bidirectional=True,
        )
        self.speller = recurrent(plain, width)
        pretrained_size = self.pretrained.size if self.pretrained else 0
        self.rnn = recurrent(
            options, options.embedding + pretrained_size + self.speller.output_size
        )
        self.head = ClassHead(self.rnn.output_size, metadata.counts, options.class_weights)
        self.crf = (
            Crf(metadata, metadata.scheme, bool(options.class_weights)) if metadata.crf else None
        )
        # The baseline: each word's most frequent tag.
        self.register_buffer("usual", torch.zeros(len(known["word"]), dtype=torch.int64))

    def outputs(self, batch: Batch) -> Tensor:
        """Returns the logits of each word's tag, for a graph."""
        scores = self.scores(batch)
        return self.crf.logits(scores, batch.lengths) if self.crf else scores

    def scores(self, batch: Batch) -> Tensor:
        letters = locked_dropout(3 * self.letters(batch.letters), self.dropout / 2, self.training)
        y, _ = run_layer(self.speller, letters, lengths=batch.letter_counts)
        spelt = last_state(self.speller, y, batch.letter_counts)
        features = batch.traits
        if self.pretrained:
            spelt = torch.cat([spelt, self.pretrained(features[:, -PIECES:])], -1)
            features = features[:, :-PIECES]
        x = torch.cat([self.embedding(features[batch.words]), F.embedding(batch.words, spelt)], -1)
        x = locked_dropout(x, self.dropout, self.training)
        y, _ = run_layer(self.rnn, x, lengths=batch.lengths, bptt=self.bptt)
        return self.head(locked_dropout(y, self.dropout, self.training))

    def forward(self, batch: tuple[Batch, Tensor], state: None) -> Loss:
        sentences, targets = batch
        words = int(sentences.lengths.sum())
        scores = self.scores(sentences)
        if self.crf:
            total = self.crf.loss(self.head.adjusted(scores), targets, sentences.lengths)
            return Loss(total + self.head.forgetting_loss(scores, targets), words, words)
        return Loss(self.head.loss(scores, targets), words, words)


class Sentences(NamedTuple):
    labels: Sequence[Tags]
    words: Ragged  # among the distinct ones
    features: Tensor
    letters: Ragged
    neighbours: Ragged  # further features, for each step
    targets: Ragged

    def batch(self, rows: Integers) -> Batch:
        words, lengths = self.words.pad(rows)
        steps = torch.cat([words[..., None], self.neighbours.pad(rows)[0]], -1).flatten(0, 1)
        distinct, places = np.unique(steps.numpy(), axis=0, return_inverse=True)
        features = torch.cat([self.features[distinct[:, 0]], integers(distinct[:, 1:])], 1)
        letters = self.letters.pad(distinct[:, 0])
        return Batch(features, *letters, integers(places).view_as(words), lengths)

    def labelled(self, rows: Integers) -> tuple[Batch, Tensor]:
        targets, lengths = self.targets.pad(rows)
        return self.batch(rows), targets.where(live_steps(lengths, len(targets)), IGNORED)

    def word_numbers(self) -> Integers:
        """Returns each step's number in the vocabulary of words."""
        return self.features[:, 0].numpy()[self.words.values[:-1].astype(np.int64)]


def _hashes(data: Tagged[Words]) -> Hashes:
    return hashes_of(text_bytes("".join(words)) for words in data.inputs)


def _split(
    data: Tagged[Words], options: Options, holdout: Holdout
) -> tuple[Tagged[Words], Tagged[Words]]:
    train, held = holdout.split(_hashes(data), data.reading)
    if not held:
        raise RondelError(
            f"{data.reading.name} has one sentence, and training needs two; part them with "
            "empty lines, or name their column with --group"
        )
    return data.take(train), data.take(held)


class TagWords(Tag[Words, Sentences, TagMetadata]):
    metadata_type, options_type = TagMetadata, WordOptions
    splitting = SplitRule(_split, _hashes)
    options: WordOptions
    network: WordNetwork

    def __init__(self, config: ModelConfig[TagMetadata]) -> None:
        super().__init__(config)
        self.network = WordNetwork(self.options, self.metadata, config.vocabularies)

    @classmethod
    def design(cls, data: Tagged[Words], options: Options) -> ModelConfig[TagMetadata]:
        counted, scheme = count_classes(data), detect(data.labels, bare_types=True)
        sentences = [list(map(normal, words)) for words in data.inputs]
        vocabularies = fit_words(sentences)
        vocabularies |= fit_neighbours(sentences, vocabularies["word"], scheme)
        add_vector_words(options, vocabularies)
        defaults = word_defaults(data, counted, scheme)
        resolved = with_defaults(options, **defaults | vector_options(options, True))
        metadata = TagMetadata(
            counted.classes,
            counted.counts,
            "words",
            scheme=scheme,
            tag_field=data.tag_field,
            crf=has_crf(counted, scheme),
        )
        return ModelConfig("tag", resolved, metadata, vocabularies)

    def initialise(self, train: Tagged[Words], valid: Tagged[Words]) -> None:
        if path := word_file(self.options):
            self.network.embedding.take_vectors(path, self.config.vocabularies["word"])
        self.count_usual_tags(train)

    def count_usual_tags(self, data: Tagged[Words]) -> None:
        words = self.config.vocabularies["word"]
        examples = self.encode(data)
        tags = examples.targets.values[:-1]
        pairs = np.stack([examples.word_numbers(), tags])[:, tags != IGNORED]
        pairs, counts = np.unique(pairs, axis=1, return_counts=True)
        usual = dict(pairs.T[counts.argsort(kind="stable")].tolist())  # the last of a word wins
        # A word of --vectors with no count must not show that one example had it.
        usual = {word: tag for word, tag in usual.items() if word and words.counts[word]}
        commonest = self.classes.names.index(self.classes.commonest)
        self.network.usual.copy_(integers([usual.get(n, commonest) for n in range(len(words))]))

    def examples(
        self, inputs: Sequence[object], labels: Sequence[Tags], features: list[str] | None
    ) -> Sentences:
        distinct = {"": 0}
        sentences = list(map(_words, inputs))
        numbers = [[distinct.setdefault(word, len(distinct)) for word in row] for row in sentences]
        words = Ragged.of(numbers)
        forms, known = list(map(normal, distinct)), self.config.vocabularies
        spelt = list(map(_letters, forms))
        letters = Ragged(encode_token_features(spelt, _only(known, _LETTER)), list(map(len, spelt)))
        word_features = integers(encode_token_features([forms], _only(known, _WORD)))
        around = encode_neighbours(sentences, known)
        if table := table_in(known):
            between = "" if are_characters(known["word"]) else " "
            texts = [
                Located.joining([normal(t) or " " for t in sentence], between)
                for sentence in sentences
            ]
            around = np.hstack([around, encode_pieces(table, texts)])
        neighbours = Ragged(around, words.lengths)
        return Sentences(labels, words, word_features, letters, neighbours, self.targets(labels))

    def job(self, train: Tagged[Words], valid: Tagged[Words]) -> Job:
        held_out, encoded = self.encode(valid), self.encode(train)
        counts, variation = self.metadata.counts, None
        # Where spans cover the text, as in chunking, other ones would leave no sentence whole.
        sparse = self.classes.commonest == self.scheme.outside and max(counts) > sum(counts) / 2
        if self.metadata.crf and sparse:
            # Pretrained vectors know something of a name, and nothing that helps of a random word.
            renames = not self.options.vectors
            variation = Variation(train.inputs, encoded.labels, self.scheme, renames)

        def epoch(random: np.random.Generator) -> Epoch:
            examples = self.examples(*variation.drawn(random), None) if variation else encoded
            batches = buckets(examples.words.lengths, self.options.batch_size, random)
            return Epoch.of(examples.labelled, batches)

        return Job(self.network, epoch, lambda: self.validate(held_out), epochs=30)

    def log_probabilities(self, examples: Sentences) -> Iterator[tuple[int, Tensor]]:
        lengths = examples.words.lengths
        for rows in buckets(lengths, 256):
            batch = self.network.placed(examples.batch(rows))
            logs = self.network.scores(batch).log_softmax(-1).cpu()
            yield from ((row, logs[: lengths[row], i]) for i, row in enumerate(rows.tolist()))

    def usual_tags(self, examples: Sentences) -> Iterator[str]:
        numbers = self.network.usual.cpu()[examples.word_numbers()].tolist()
        return (self.classes.names[number] for number in numbers)

    def reply(self, lines: Iterable[str]) -> Iterator[str]:
        return (" ".join(self.answer([line])[0]) for line in lines)


def fit_words(sentences: list[Words]) -> dict[str, Vocabulary]:
    spelt = [_letters(word) for words in sentences for word in words]
    known = fit_token_features(sentences, _WORD, least=1) | fit_token_features(
        spelt, _LETTER, least=2
    )
    return known | {RARE_WORDS: fit_rare_words(sentences, known["word"])}


def _only(known: Mapping[str, Vocabulary], features: Sequence[str]) -> dict[str, Vocabulary]:
    return {feature: known[feature] for feature in features}


def _words(sentence: object) -> Words:
    words = sentence.split() if isinstance(sentence, str) else sentence
    if not isinstance(words, Iterable) or not all(isinstance(word, str) for word in words):
        raise RondelError("this model tags words: expected texts, or lists of words")
    return list(words)


def _letters(word: str) -> str:
    return word if len(word) <= _LETTERS else word[: _LETTERS // 2] + word[-_LETTERS // 2 :]
