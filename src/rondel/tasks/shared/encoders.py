"""Encodes texts, words and numeric frames as the vectors that a recurrent stack reads."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from rondel.arrays import Floats
from rondel.data.readers.examples import Record, texts_of
from rondel.data.tables.numbers import to_numbers
from rondel.data.text.pieces import encode_pieces
from rondel.data.text.subwords import SPACE, Subwords, fit_subwords
from rondel.data.text.token_features import (
    FEATURES_OF,
    Tokens,
    encode_token_features,
    fit_token_features,
    locate,
    split_text,
)
from rondel.data.text.vectors import read_vectors, vector_size
from rondel.errors import FormatError, RondelError
from rondel.options import Options, ResolvedOptions
from rondel.store.scaling import Scaling, listed
from rondel.store.token_table import TokenTable, learnt, table_in
from rondel.store.vocabulary import UNKNOWN, Vocabulary
from rondel.tasks.shared.batches import Ragged, floats
from rondel.tasks.shared.inheriting import Growing

_SUBWORDS = 8000
_DAMPED_GAIN, _HALF_DAMPED = 0.3, 100  # a feature that occurs so often has half of that gain
_CHARACTERS_A_TOKEN = 40  # at most; the rest of a text is cut off before it is split


class TextOptions(ResolvedOptions):
    tokens: Literal["char", "word", "subword"]
    max_length: int
    embedding: int


class FeatureEmbedding(Growing):
    """The sum of a vector for each feature of a token: [..., features] to [..., size].

    In training a feature is sometimes hidden, a rare one more often, which teaches the network to
    read tokens that it has never seen. Beside pretrained vectors, which say more of a rare token
    than a few examples can, the vectors are `damped`: the rarer, the shorter.
    """

    def __init__(
        self, vocabularies: Mapping[str, Vocabulary], size: int, hiding: float, damped: bool = False
    ) -> None:
        super().__init__()
        if not (sizes := [len(vocabulary) for vocabulary in vocabularies.values()]):
            raise FormatError("it reads texts, and has no vocabulary")
        self.table = nn.Embedding(sum(sizes), size)
        nn.init.normal_(self.table.weight, std=0.1)
        counts = np.concatenate([vocabulary.counts for vocabulary in vocabularies.values()])
        # Not buffers: they follow from the vocabularies, and so are not stored.
        self._starts = torch.from_numpy(np.cumsum([0, *sizes[:-1]]))
        self._hiding = torch.from_numpy(hiding + (1 - hiding) / (1.0 + counts)).float()
        gains = _DAMPED_GAIN * counts / (counts + _HALF_DAMPED)
        self._gains = torch.from_numpy(gains).float() if damped else None

    def forward(self, numbers: Tensor) -> Tensor:
        starts = self._starts.to(numbers.device)
        if self.training:
            chances = self._hiding.to(numbers.device)[numbers + starts]
            numbers = numbers.masked_fill(torch.rand_like(chances) < chances, UNKNOWN)
        vectors = self.table(numbers + starts)
        if self._gains is not None:
            vectors = vectors * self._gains.to(numbers.device)[numbers + starts].unsqueeze(-1)
        return vectors.sum(-2)

    def take_over(self, old: Self) -> None:
        """A new value of a feature starts as the unknown one, which it was to the base model."""
        before = old.table.weight * (1 if old._gains is None else old._gains[:, None])
        features = zip(
            self.table.weight.tensor_split(self._starts[1:]),
            before.tensor_split(old._starts[1:]),
            strict=True,
        )
        for rows, theirs in features:
            rows[:] = theirs[UNKNOWN]
            rows[: len(theirs)] = theirs
        if self._gains is not None:
            self.table.weight.div_(self._gains.clamp(min=1e-12)[:, None])

    def take_vectors(self, path: str, words: Vocabulary) -> None:
        """Starts the words, which are the first feature, from a file."""
        by_word = read_vectors(path, words.numbers)
        vectors = torch.from_numpy(np.stack(list(by_word.values()))).nan_to_num(0, 0, 0)
        self.table.weight.data[words.encode(by_word)] = (
            0.5 * vectors / vectors.square().mean().sqrt().clamp(min=1e-12)
        )


class FrozenEmbedding(nn.Module):
    """A token's pretrained pieces as one vector: [..., PIECES] to [..., size]."""

    rows: Tensor
    scales: Tensor

    def __init__(self, table: TokenTable, length: float) -> None:
        """`length` is that of a typical vector."""
        super().__init__()
        self.size = table.rows.shape[1]
        scales = table.scales * np.float32(length / self.size**0.5)
        # Outside the state_dict, as the folder holds the table once, in a file of its own.
        self.register_buffer("rows", torch.from_numpy(table.rows), persistent=False)
        self.register_buffer("scales", torch.from_numpy(scales), persistent=False)

    def forward(self, pieces: Tensor) -> Tensor:
        """Returns their sum over the root of their number, which is about as long as one of
        them."""
        counts = (pieces > 0).sum(-1, keepdim=True).clamp(min=1)
        weights = self.scales[pieces] * counts.float().rsqrt()
        return (weights.unsqueeze(-2) @ F.embedding(pieces, self.rows).float()).squeeze(-2)


def word_file(options: Options) -> str | None:
    """Returns --vectors, if it names a file of word vectors and not a model."""
    name = options.vectors
    return name if name and Path(name).expanduser().is_file() else None


def vector_options(options: Options, words: bool) -> dict[str, int]:
    """Returns the default that a file of word vectors implies."""
    if not (path := word_file(options)):
        return {}
    if not words:
        raise RondelError("--vectors holds words, so it needs texts read with --tokens word")
    size = vector_size(path)
    if options.embedding not in (None, size):
        raise RondelError(
            f"--embedding is {options.embedding}, but --vectors has {size} numbers a word"
        )
    return {"embedding": size}


def add_vector_words(options: Options, vocabularies: dict[str, Vocabulary]) -> None:
    """Words that training lacks still mean something if the file has them: its commonest join."""
    if path := word_file(options):
        words = vocabularies["word"]
        extra = [word for word in read_vectors(path, None) if word not in words.numbers]
        vocabularies["word"] = Vocabulary(
            "word", words.tokens + extra, words.counts + [0] * len(extra)
        )


def _split(texts: Sequence[str], options: TextOptions) -> list[Tokens]:
    most = options.max_length
    return [
        split_text(text[: _CHARACTERS_A_TOKEN * most], options.tokens)[: most + 1] for text in texts
    ]


def _for_subwords(example: object) -> list[str]:
    return [text[:100_000].lower() for text in texts_of(example)]


def fit_texts(examples: Sequence[object], options: TextOptions) -> dict[str, Vocabulary]:
    """Fits the vocabularies to texts or to records, whose texts share them."""
    if options.tokens == "subword":
        return {"subword": fit_subwords(list(map(_for_subwords, examples)), _SUBWORDS)}
    parts = (_split(texts_of(example), options) for example in examples)
    tokens = [list(itertools.chain(*texts)) if texts[1:] else texts[0] for texts in parts]
    keys = [str(example.values.tolist()) for example in examples if isinstance(example, Record)]
    vocabularies = fit_token_features(tokens, FEATURES_OF[options.tokens], least=2, keys=keys)
    add_vector_words(options, vocabularies)
    return vocabularies


def further_texts(
    examples: Sequence[object], options: TextOptions, known: Mapping[str, Vocabulary]
) -> dict[str, Vocabulary]:
    """Returns the vocabularies to join to a base model's vocabularies."""
    fitted = fit_texts(examples, options.but(vectors=None))
    if options.tokens != "subword":
        return fitted
    texts = [text for example in examples for text in _for_subwords(example)]
    return {"subword": further_subwords(known["subword"], fitted["subword"], texts)}


def further_subwords(known: Vocabulary, fitted: Vocabulary, texts: Sequence[str]) -> Vocabulary:
    """Returns the known ones, and those found that have a new character, with their counts in the
    texts. What the base model could read is split as it was."""
    letters = [token for token in fitted.numbers if len(token) == 1 and token not in known.numbers]
    tokens, merges = dict.fromkeys([*known.tokens, *letters]), list(known.merges)
    for left, right in fitted.merges:
        if left in tokens and right in tokens and not all(map(known.numbers.get, left + right)):
            tokens[left + right] = None
            merges.append([left, right])
    further = Vocabulary(known.kind, list(tokens), [0] * len(tokens), merges)
    for number in itertools.chain.from_iterable(Subwords(further).encode(texts)):
        further.counts[number] += 1
    return further


class TextEncoder:
    """A column for each learnt vocabulary; then, with a token table, `PIECES` columns for that."""

    def __init__(self, options: Options, vocabularies: Mapping[str, Vocabulary]) -> None:
        self._options, self._vocabularies = TextOptions.of(options), learnt(vocabularies)
        self._table = table_in(vocabularies)
        self._subwords = Subwords(vocabularies["subword"]) if options.tokens == "subword" else None

    def tokens(self, text: str) -> list[str]:
        """Returns what the network reads of a text, for display: each with the space before it."""
        if not self._subwords:
            space = " " if self._options.tokens == "word" else ""
            tokens = _split([text], self._options)[0][: self._options.max_length]
            return [space + token for token in tokens]
        known, numbers = self._vocabularies["subword"].tokens, self([text])[0].values[:-1, 0]
        return [known[number].replace(SPACE, " ") or "�" for number in numbers.tolist()]

    def __call__(self, texts: Sequence[str]) -> tuple[Ragged, int]:
        """Encodes the texts, and also returns how many texts were cut to --max-length."""
        most = self._options.max_length
        characters = _CHARACTERS_A_TOKEN * most
        if self._subwords:
            pieces = self._subwords.encode([text[:characters].lower() for text in texts])
            numbers = np.array([n for row in pieces for n in row[:most]], np.int32)[:, None]
            lengths = list(map(len, pieces))
        else:
            tokens = _split(texts, self._options)
            numbers = encode_token_features([row[:most] for row in tokens], self._vocabularies)
            lengths = list(map(len, tokens))
        if self._table:
            numbers = np.hstack([numbers, self._pieces(self._table, texts)])
        cut = sum(
            n > most or len(text) > characters for n, text in zip(lengths, texts, strict=True)
        )
        return Ragged(numbers, [min(length, most) for length in lengths]), cut

    def _pieces(self, table: TokenTable, texts: Sequence[str]) -> NDArray[np.int32]:
        most = self._options.max_length
        texts = [text[: _CHARACTERS_A_TOKEN * most] for text in texts]
        if self._subwords:
            spans = self._subwords.locate([text.lower() for text in texts])
        else:
            spans = [locate(text, self._options.tokens) for text in texts]
        return encode_pieces(table, [located.first(most) for located in spans])


def encode_frames(
    scaling: Scaling, inputs: Sequence[object], features: Sequence[str] | None
) -> Ragged:
    arrays = list(map(floats, inputs))
    # One axis is the steps of a single channel, or else the features of a single step.
    arrays = [
        a.reshape((-1, 1) if len(scaling.features) == 1 else (1, -1)) if a.ndim < 2 else a
        for a in arrays
    ]
    width = len(features or scaling.features)
    if wrong := next((a.shape for a in arrays if a.shape[1:] != (width,)), None):
        raise RondelError(f"expected frames of shape [T, {width}], got {list(wrong)}")
    values = np.concatenate([np.empty((0, width)), *arrays])
    return Ragged(scaling.apply(values, features), list(map(len, arrays)))


def parse_frame(scaling: Scaling, line: str) -> Floats:
    """Returns one frame, typed as numbers with commas or spaces between them."""
    values, strays = to_numbers(line.split(",") if "," in line else line.split(), "point")
    if strays or len(values) != len(scaling.features):
        raise RondelError(f"expected {listed(scaling.features)}, got {line[:60]!r}")
    return values


def jitter(x: Tensor, noise: float, drift: float) -> Tensor:
    """Returns scaled frames [T, N, D] as another sensor might have read them."""
    x = x + noise * torch.randn_like(x) if noise else x
    return x + drift * torch.randn_like(x[:1])
