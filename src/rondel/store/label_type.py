"""The type that labels had in Python, in which they come back. Inside, classes are texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

Kind = Literal["text", "integer", "number", "boolean"]


@dataclass
class LabelType:
    kind: Kind
    categories: list[str] | None = None  # of a pandas column that had them
    ordered: bool = False

    def __post_init__(self) -> None:
        names = [] if self.categories is None else self.categories
        texts = isinstance(names, list) and all(isinstance(name, str) for name in names)
        if self.kind not in get_args(Kind) or not texts or not isinstance(self.ordered, bool):
            raise ValueError("its label_type is none that rondel knows")

    def covering(self, classes: Sequence[str]) -> "LabelType | None":
        """For a model with these classes, unless one of them cannot have this type."""
        if self.kind == "boolean" and not {c.casefold() for c in classes} <= {"true", "false"}:
            return None
        try:
            self.restored(list(classes))
        except ValueError:
            return None
        categories = self.categories and list(dict.fromkeys([*self.categories, *classes]))
        return replace(self, categories=categories)

    def restored(self, answer: object) -> object:
        """Of a class's name, or of lists of names."""
        if isinstance(answer, list):
            return list(map(self.restored, answer))
        if not isinstance(answer, str) or self.kind == "text":
            return answer
        if self.kind == "boolean":
            return answer.casefold() == "true"
        return int(answer) if self.kind == "integer" else float(answer)
