"""A pretrained model's tokeniser, and a vector for each of its tokens in a byte a number."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rondel.arrays import Floats32
from rondel.errors import FormatError
from rondel.parsing import parsing
from rondel.store.files import check_finite, read_arrays, reporting_damage, write_arrays
from rondel.store.vocabulary import Vocabulary

PRETRAINED = "pretrained"  # its name among a model's vocabularies


class TokenTable(Vocabulary):
    """A token's number is the tokeniser's plus 1. Its vector is its row times its scale, and that
    of number 0, which stands for no token, is zero. So is that of a token that was added to the
    tokeniser and not to the table. A FormatError says what does not fit."""

    def __init__(self, definition: bytes, rows: NDArray[np.int8], scales: Floats32) -> None:
        from tokenizers import Tokenizer, models  # which the runtime does without

        if rows.dtype != np.int8 or scales.dtype != np.float32:
            raise FormatError("its table holds the wrong type of numbers")
        if rows.ndim != 2 or not rows.size or scales.shape != rows.shape[:1]:
            raise FormatError("its table has the wrong shape")
        check_finite({"its table": scales})
        self.definition, self.rows, self.scales = definition, rows, scales
        with parsing(ValueError):
            self.tokenizer = Tokenizer.from_buffer(definition)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        if isinstance(self.tokenizer.model, models.BPE):
            self.tokenizer.model.dropout = None
        learnt_numbers = self.tokenizer.get_vocab(with_added_tokens=False).values()
        if (count := max(learnt_numbers, default=0) + 1) >= len(rows):
            raise FormatError(
                f"its tokeniser has {count:,} tokens, and its table {len(rows) - 1:,}"
            )
        tokens = [""] * len(rows)
        for token, number in self.tokenizer.get_vocab().items():
            if number + 1 < len(rows):
                tokens[number + 1] = token
        super().__init__(PRETRAINED, tokens, [0] * len(rows))

    @classmethod
    def of(cls, definition: bytes, vectors: Floats32) -> "TokenTable":
        """Centres the vectors and gives their numbers a typical size of 1, in place. They keep
        their relative lengths, by which static models weigh their tokens."""
        check_finite({"its table": vectors})
        vectors -= vectors.mean(0, dtype=np.float64).astype(np.float32)
        typical = np.sqrt(np.einsum("ij,ij->i", vectors, vectors).mean() / vectors.shape[1])
        if not 0 < typical < np.inf:
            raise FormatError("its vectors are all alike, or out of range")
        scales = np.maximum(vectors.max(1), -vectors.min(1)).clip(1e-6 * typical) / 127
        vectors /= scales[:, None]
        rows = np.pad(np.rint(vectors, out=vectors).astype(np.int8), [(1, 0), (0, 0)])
        return cls(definition, rows, np.pad(scales / typical, (1, 0)).astype(np.float32))

    @classmethod
    def read(cls, path: Path, checksum: object) -> "TokenTable":
        arrays, _ = read_arrays(path)
        with reporting_damage(path):
            table = cls(arrays["tokenizer"].tobytes(), arrays["rows"], arrays["scales"])
            if table.checksum() != checksum:
                raise FormatError("it is not the table that the model was trained with")
        return table

    def write(self, path: Path) -> None:
        definition = np.frombuffer(self.definition, np.uint8)
        write_arrays(path, {"tokenizer": definition, "rows": self.rows, "scales": self.scales}, {})

    def checksum(self) -> int:
        return zlib.crc32(self.scales.data, zlib.crc32(self.rows.data, zlib.crc32(self.definition)))


def table_in(vocabularies: Mapping[str, Vocabulary]) -> TokenTable | None:
    table = vocabularies.get(PRETRAINED)
    return table if isinstance(table, TokenTable) else None


def learnt(vocabularies: Mapping[str, Vocabulary]) -> dict[str, Vocabulary]:
    """Returns the vocabularies that come from the training data."""
    return {
        name: vocabulary
        for name, vocabulary in vocabularies.items()
        if not isinstance(vocabulary, TokenTable)
    }
