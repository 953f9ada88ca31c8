"""The type that labels had in Python, in which they come back. Inside, classes are texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rondel.errors import FormatError

Kind = Literal["text", "integer", "number", "boolean"]


@dataclass
class LabelType:
    kind: Kind
    categories: list[str] | None = None  # of a pandas column that had them
    ordered: bool = False

    def covering(self, classes: Sequence[str]) -> "LabelType | None":
        """Returns the type for a model with these classes, unless one of them cannot have this
        type."""
        if self.kind == "boolean" and not {c.casefold() for c in classes} <= {"true", "false"}:
            return None
        try:
            self.restored(list(classes))
        except FormatError:
            return None
        categories = self.categories and list(dict.fromkeys([*self.categories, *classes]))
        return replace(self, categories=categories)

    def restored(self, answer: object) -> object:
        """Returns the typed value of a class's name, or of lists of names."""
        if isinstance(answer, list):
            return list(map(self.restored, answer))
        if not isinstance(answer, str) or self.kind == "text":
            return answer
        if self.kind == "boolean":
            return answer.casefold() == "true"
        try:
            return int(answer) if self.kind == "integer" else float(answer)
        except ValueError:
            raise FormatError(f"its class {answer!r:.40} is no {self.kind}") from None
