"""Why a cell cannot be fused, and where in its source."""

import sys
from pathlib import Path
from types import FrameType

import torch

_RONDEL = Path(__file__).parent.parent
_LIBRARIES = (str(Path(torch.__file__).parent), *(str(_RONDEL / n) for n in ("tracing", "nn")))


class Unfusable(BaseException):
    """No Exception, so that a cell's own `except` cannot swallow it."""

    def __init__(self, problem: str, remedy: str, line: str = "") -> None:
        super().__init__(f"{problem}{f' ({line})' if line else ''}; {remedy}")
        self.problem, self.remedy, self.line = problem, remedy, line

    def at(self, line: str) -> "Unfusable":
        return Unfusable(self.problem, self.remedy, self.line or line)


class CellFailed(Unfusable):
    """The cell raised an error when it was traced. It may do so in the loop too."""


def mixes_rows(what: str) -> Unfusable:
    return Unfusable(f"{what} mixes rows", "work on each row alone, or do it outside the cell")


def current_line() -> str:
    """Of the innermost caller that is the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}" if frame else ""
