"""A text for an image, from the features of a frozen encoder."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from rondel.data.folder import Card
from rondel.data.images import read_features
from rondel.data.pairs import Pairs
from rondel.data.paths import existing
from rondel.data.scaling import moments
from rondel.errors import RondelError
from rondel.options import Options
from rondel.tasks import vision
from rondel.tasks.batches import Ragged
from rondel.tasks.decoder import Context, Decoder
from rondel.tasks.generate import DEFAULTS, Generate, fit_side, output_facts
from rondel.tasks.task import with_defaults


class Network(Decoder):
    mean: Tensor
    scale: Tensor

    def __init__(self, card: Card) -> None:
        options: Any = card.options
        super().__init__(options, card.vocabularies["target"])
        width = int(card.facts["features"])
        self.image = nn.Linear(width, options.embedding)
        self.gist = nn.Linear(width, options.embedding) if options.feedback else None
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def begin(self, *inputs: Tensor) -> tuple[Context, Any]:
        """The image is the first step's input. With feedback it also joins every output."""
        x = (inputs[0][0] - self.mean) / self.scale
        x = F.dropout(x, min(1.5 * self.dropout, 0.6), self.training)
        return Context(self.image(x), self.gist(x) / 2 if self.gist else None), None


class Caption(Generate):
    network: Network

    @classmethod
    def design(cls, data: Pairs, options: Options) -> Card:
        encoder = None
        if options.images:
            options = options.otherwise(encoder=vision.DEFAULT)
            encoder = vision.fetch(options.encoder or "")
        elif options.encoder:
            raise RondelError("--encoder makes features from --images; --features needs none")
        first = vision.Encoder(encoder)(data.inputs[:1]) if encoder else data.inputs
        vocabulary = fit_side(data.texts, 6)
        facts = output_facts(data, vocabulary) | {"features": len(first[0])}
        size = 192 if len(data.texts) < 20_000 else 384
        defaults = {"hidden": size, "embedding": size, "feedback": True, "dropout": 0.35}
        defaults |= {"lr": 0.003, "batch_size": min(max(len(data.texts) // 100, 8), 64)}
        options = with_defaults(options, **DEFAULTS | defaults)
        return Card("caption", options, facts, {"target": vocabulary}, encoder)

    def build(self) -> Network:
        return Network(self.card)

    def initialise(self, data: Pairs) -> None:
        mean, scale = moments(self._vectors(data.inputs))
        self.network.mean.copy_(torch.from_numpy(mean))
        self.network.scale.copy_(torch.from_numpy(scale + 0.5 * scale.mean()))

    def inputs(self, given: list[Any]) -> Ragged:
        return Ragged(self._vectors(given), [1] * len(given))

    @functools.cached_property
    def _encoder(self) -> vision.Encoder:
        if self.card.encoder is None:
            raise RondelError("this model reads features, not images; give --features")
        return vision.Encoder(self.card.encoder, self.network.mean.device)

    @functools.cached_property
    def _stored(self) -> dict[str, NDArray[np.float32]]:
        return read_features(self.options.features[0], None)

    def _vectors(self, given: list[Any]) -> NDArray[np.float32]:
        """A str is an image's name among the features, or else its file."""
        width = len(self.network.mean)
        if not any(isinstance(own, str | Path) for own in given):
            vectors = [np.asarray(own, np.float32).ravel() for own in given]
        elif self.options.features and isinstance(given[0], str):
            if unknown := [name for name in given if name not in self._stored]:
                raise RondelError(f"{self.options.features[0]} has no image {unknown[0]!r}")
            vectors = [self._stored[name] for name in given]
        else:
            vectors = self._encoder([existing(own) for own in given])
        if wrong := [len(own) for own in vectors if len(own) != width]:
            raise RondelError(f"this model reads {width} features an image, got {wrong[0]}")
        return np.array(vectors, np.float32).reshape(-1, width)
