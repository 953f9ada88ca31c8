"""A text for an image, from the features of a frozen encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rondel.arrays import Floats32
from rondel.data.readers.captions import Picture
from rondel.data.readers.images import read_features
from rondel.data.readers.pairs import Pairs
from rondel.errors import RondelError
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.store.paths import existing
from rondel.store.scaling import moments
from rondel.store.schema import Size
from rondel.store.vocabulary import Vocabulary
from rondel.tasks.seq2seq import vision
from rondel.tasks.seq2seq.base import DEFAULTS, OutputMetadata, Seq2Seq, fit_side, output_metadata
from rondel.tasks.seq2seq.decoder import Context, Decoder, WritingOptions
from rondel.tasks.shared.batches import Ragged, floats
from rondel.tasks.shared.defaults import with_defaults


@dataclass
class CaptionMetadata(OutputMetadata):
    features: Size  # of an image


class CaptionNetwork(Decoder):
    mean: Tensor
    scale: Tensor

    def __init__(self, options: WritingOptions, vocabulary: Vocabulary, width: int) -> None:
        super().__init__(options, vocabulary)
        self.image = nn.Linear(width, options.embedding)
        self.gist = nn.Linear(width, options.embedding) if options.feedback else None
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def begin(self, *inputs: Tensor) -> tuple[Context, None]:
        """The image is the first step's input. With feedback it also joins every output."""
        x = (inputs[0][0] - self.mean) / self.scale
        x = F.dropout(x, min(1.5 * self.dropout, 0.6), self.training)
        return Context(self.image(x), self.gist(x) / 2 if self.gist else None), None


class Caption(Seq2Seq[Picture, CaptionMetadata]):
    metadata_type = CaptionMetadata
    network: CaptionNetwork

    def __init__(self, config: ModelConfig[CaptionMetadata]) -> None:
        super().__init__(config)
        self.network = CaptionNetwork(
            self.options, config.vocabularies["target"], self.metadata.features
        )
        self._encoder = vision.Encoder(config.encoder) if config.encoder else None
        self._feature_files: dict[str, dict[str, Floats32]] = {}  # those that were read, by path

    @classmethod
    def design(cls, data: Pairs[Picture], options: Options) -> ModelConfig[CaptionMetadata]:
        encoder, first = None, data.inputs[0]
        if isinstance(first, Path):
            options = options.otherwise(encoder=vision.DEFAULT)
            encoder = vision.fetch(str(options.encoder))
            first = vision.Encoder(encoder)([first], torch.device("cpu"))[0]
        elif options.encoder:
            raise RondelError("--encoder makes features from --images; --features needs none")
        vocabulary = fit_side(data.references, 6)
        metadata = CaptionMetadata(**vars(output_metadata(data, vocabulary)), features=len(first))
        size = 192 if len(data.texts) < 20_000 else 384
        defaults = {"hidden": size, "embedding": size, "feedback": True, "dropout": 0.35}
        defaults |= {"lr": 0.003, "batch_size": min(max(len(data.texts) // 100, 8), 64)}
        options = with_defaults(options, **DEFAULTS | defaults)
        return ModelConfig("caption", options, metadata, {"target": vocabulary}, encoder)

    def initialise(self, train: Pairs[Picture], valid: Pairs[Picture]) -> None:
        mean, scale = moments(self._vectors(train.inputs))
        self.network.mean.copy_(torch.from_numpy(mean))
        self.network.scale.copy_(torch.from_numpy(scale + 0.5 * scale.mean()))

    def inputs(self, images: Sequence[object]) -> Ragged:
        return Ragged(self._vectors(images), [1] * len(images))

    def _vectors(self, images: Sequence[object]) -> Floats32:
        """A str is an image's name among the features, or else its file."""
        width = self.metadata.features
        if not any(isinstance(item, str | Path) for item in images):
            vectors = [floats(item).astype(np.float32).ravel() for item in images]
        elif self.options.features and isinstance(images[0], str):
            vectors = self._named(self.options.features[0], list(map(str, images)))
        elif self._encoder:
            paths = [existing(str(item)) for item in images]
            vectors = self._encoder(paths, self.network.mean.device)
        else:
            raise RondelError("this model reads features, not images; give --features")
        if wrong := [len(vector) for vector in vectors if len(vector) != width]:
            raise RondelError(f"this model reads {width} features an image, got {wrong[0]}")
        return np.array(vectors, np.float32).reshape(-1, width)

    def _named(self, path: str, names: list[str]) -> list[Floats32]:
        if path not in self._feature_files:
            self._feature_files[path] = read_features(path, None)
        stored = self._feature_files[path]
        if unknown := [name for name in names if name not in stored]:
            raise RondelError(f"{path} has no image {unknown[0]!r}")
        return [stored[name] for name in names]
