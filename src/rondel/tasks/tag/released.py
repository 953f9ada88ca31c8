"""A stored word tagger without traits from neighbours, which must not get them on resuming."""

import dataclasses

from rondel.data.readers.examples import Tagged
from rondel.options import Options
from rondel.store.config import ModelConfig
from rondel.tasks.tag.base import TagFacts
from rondel.tasks.tag.neighbours import without_neighbours
from rondel.tasks.tag.words import TagWords, Words


class TagLoneWords(TagWords):
    @classmethod
    def design(cls, data: Tagged[Words], options: Options) -> ModelConfig[TagFacts]:
        config = super().design(data, options)
        return dataclasses.replace(config, vocabularies=without_neighbours(config.vocabularies))
