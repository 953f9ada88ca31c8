"""Texts that a spreadsheet would run when it opens a CSV or TSV file."""

import re
import warnings

from rondel.data.tables.numbers import is_number
from rondel.errors import RondelWarning

_REFERENCE = r"(?:[\w.']+!)?\$?[A-Za-z]{1,3}\$?\d+"
_OPERAND = rf'(?:[\d.,]+%?|{_REFERENCE}|"[^"]*")'
_ARITHMETIC = re.compile(rf"[-+@(\s]+{_OPERAND}(?:[-+*/^&:=<>()\s]+{_OPERAND})*[)\s]*")
_CALL = re.compile(r"[^\W\d]\(|[A-Za-z]\d{1,2}\(|^[-+@\s]+\w+\||\|.*!", re.DOTALL)  # or DDE


def is_formula(text: str) -> bool:
    """`=1+1`, `+SUM(A1)` and `@cmd|…` are formulas; `-5`, `-_-` and `@name hello` are not."""
    text = text.lstrip()
    if not text.startswith(("=", "+", "-", "@")) or len(text) == 1 or is_number(text):
        return False
    return text[0] == "=" or bool(_CALL.search(text[:8192]) or _ARITHMETIC.fullmatch(text[:8192]))


class Guard:
    """Gives each formula a leading apostrophe, unless the output is to be `verbatim`."""

    def __init__(self, verbatim: bool) -> None:
        self._verbatim, self._count, self._first = verbatim, 0, ""

    def __call__(self, cell: object) -> object:
        if self._verbatim or not isinstance(cell, str) or not is_formula(cell):
            return cell
        self._count, self._first = self._count + 1, self._first or cell
        return "'" + cell

    def report(self) -> None:
        if self._count:
            warnings.warn(
                f"texts that a spreadsheet would run, such as {self._first[:30]!r}, got a leading "
                f"apostrophe: {self._count:,}; --verbatim leaves them as they are",
                RondelWarning,
                stacklevel=2,
            )
