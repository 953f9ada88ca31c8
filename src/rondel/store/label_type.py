"""The type that labels had in Python, in which they come back. Inside, classes are texts."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class LabelType:
    kind: Literal["text", "integer", "number", "boolean"]
    categories: list[str] | None = None  # of a pandas column that had them
    ordered: bool = False

    def restored(self, answer: object) -> object:
        """Of a class's name, or of lists of names."""
        if isinstance(answer, list):
            return list(map(self.restored, answer))
        if not isinstance(answer, str) or self.kind == "text":
            return answer
        if self.kind == "boolean":
            return answer.casefold() == "true"
        return int(answer) if self.kind == "integer" else float(answer)
