"""All that describes a model, apart from its weights."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from rondel.options import Options
from rondel.store.bloom import BloomFilter
from rondel.store.label_type import LabelType
from rondel.store.vocabulary import Vocabulary

Facts = TypeVar("Facts", covariant=True)
Other = TypeVar("Other")


@dataclass(frozen=True)
class Origin:
    """The base model that another was fine-tuned from."""

    checksum: int  # of its weights
    learnt: BloomFilter = field(default_factory=BloomFilter)  # of its examples, for resuming


@dataclass(frozen=True)
class ModelConfig(Generic[Facts]):
    task: str
    options: Options
    facts: Facts  # a task's dataclass of what it learnt from the data, such as classes and scales
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)
    encoder: Path | None = None  # the folder of a frozen image encoder, which is copied in
    asked: Mapping[str, object] = field(default_factory=dict)  # the options that were given
    label_type: LabelType | None = None
    parent: Origin | None = None
    learnt: BloomFilter | None = None  # of its examples and its base's; formats 1 and 2 have none

    def with_facts(self, facts: Other) -> "ModelConfig[Other]":
        return cast("ModelConfig[Other]", dataclasses.replace(self, facts=cast(Facts, facts)))

    def stored(self) -> "StoredConfig":
        """With the facts as JSON has them. Those that are None are left out."""
        assert dataclasses.is_dataclass(self.facts) and not isinstance(self.facts, type)
        facts = dataclasses.asdict(self.facts)
        present = {name: value for name, value in facts.items() if value is not None}
        return self.with_facts(present)


StoredConfig = ModelConfig[dict[str, Any]]
