"""The defaults and vocabularies that follow from the inputs."""

from typing import cast

import numpy as np

from rondel.arrays import Floats
from rondel.data.readers.examples import Examples, Input, Label, Record
from rondel.data.text.token_features import default_tokens
from rondel.options import Options, ResolvedOptions
from rondel.store.scaling import Scaling
from rondel.store.vocabulary import Vocabulary
from rondel.tasks.classify.network import InputMetadata
from rondel.tasks.classify.records import Fields
from rondel.tasks.shared import encoders
from rondel.tasks.shared.defaults import refuse_for_numbers, with_defaults
from rondel.tasks.shared.encoders import TextOptions

MAX_LENGTH = 1000  # tokens of a text, by default


def design_inputs(
    data: Examples[Input, Label], options: Options, **defaults: object
) -> tuple[ResolvedOptions, InputMetadata, dict[str, Vocabulary]]:
    rows = int(np.clip(2 ** round(np.log2(len(data)) / 2 - 1.5), 8, 128))
    defaults |= {
        "bidirectional": data.kind != "rows",
        "batch_size": rows,
        "pooling": "both",
        "lr": 0.005,
    }
    if data.kind == "text":
        texts = list(map(str, data.inputs))
        tokens = options.tokens or (
            "word" if encoders.word_file(options) else default_tokens(texts)
        )
        defaults |= {"tokens": tokens, "max_length": MAX_LENGTH, "embedding": 64, "hidden": 96}
        defaults |= {"dropout": 0.45, "weight_decay": 0.1}
        defaults |= encoders.vector_options(options, tokens == "word")
        resolved = TextOptions.of(with_defaults(options, **defaults))
        metadata = InputMetadata(kind="text", fields=_fields(data, options))
        return resolved, metadata, encoders.fit_texts(data.inputs, resolved)
    refuse_for_numbers(options, "texts", "tokens", "embedding", "max_length", "vectors")
    scaling = Scaling.fit(
        np.concatenate(cast(list[Floats], data.inputs)), data.features, options.categorical or []
    )
    defaults |= {"hidden": 64, "dropout": 0.2, "weight_decay": 0.05}
    if data.kind == "rows":
        defaults |= {"hidden": 128, "layers": 2, "pooling": "last", "dropout": 0.1}
    metadata = InputMetadata(kind="rows" if data.kind == "rows" else "sequences", scaling=scaling)
    return with_defaults(options, **defaults), metadata, {}


def _fields(data: Examples[Input, Label], options: Options) -> Fields | None:
    if not data.features:
        return Fields(data.text_columns) if data.text_columns else None
    values = np.stack([record.values for record in data.inputs if isinstance(record, Record)])
    return Fields(data.text_columns, Scaling.fit(values, data.features, options.categorical or []))
