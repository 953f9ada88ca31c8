"""What is known of each loop in the source, from its earlier runs."""

import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rondel.loops.capture.step import Step
from rondel.tracing.refusal import Unfusable

Made = TypeVar("Made")
_MOST_SITES = 1024
_MOST_SIGNATURES = 64  # of one loop; further shapes run in Python, and compile nothing
_FIRST_REST = 2000  # steps, against which recording a few costs little


class Start(NamedTuple):
    """How a loop came to its first settled step."""

    steps: int
    changing: Sequence[int]  # the variables with numbers that change
    wiring: object


class Site:
    def __init__(self, code: types.CodeType, line: int) -> None:
        self.code, self.file, self.line = code, code.co_filename, line  # the code's id stays taken
        self.has_warned = False
        self.starts: dict[object, Start] = {}
        self._compiled: dict[object, Any] = {}
        self._rests: dict[object, tuple[int, int]] = {}  # the steps left, and in all
        self._too_short: dict[object, int] = {}

    def __str__(self) -> str:
        return f"{Path(self.file).name}, line {self.line}"

    def compiled(self, step: Step, make: Callable[[Step], Made]) -> Made:
        """Raises again what `make` raised for such a step."""
        if (cached := self._compiled.get(step.signature)) is None:
            if len(self._compiled) >= _MOST_SIGNATURES:
                raise Unfusable(f"it has had over {_MOST_SIGNATURES} shapes", "pad to a few sizes")
            try:
                cached = make(step)
            except Unfusable as refusal:
                cached = refusal.at("")  # without the traceback, which holds tensors
            cached = self._compiled.setdefault(step.signature, cached)
        if isinstance(cached, Unfusable):
            raise cached.at("")
        return cached

    def rest(self, key: object, steps: int, until_longer: bool) -> None:
        """After a refusal, the loop is left alone for twice as long as after the one before."""
        if until_longer:
            self._too_short[key] = steps
        else:
            length = 2 * self._rests.get(key, (0, _FIRST_REST // 2))[1]
            self._rests[key] = length, length

    def pause(self, key: object) -> None:
        """A rest that does not grow, as a model may be moved to the CPU at any time."""
        self._rests[key] = _FIRST_REST, _FIRST_REST // 2

    def rests(self, key: object, steps: int) -> bool:
        if len(self._rests) + len(self._too_short) + len(self.starts) >= _MOST_SITES:
            self._rests, self._too_short, self.starts = {}, {}, {}
        left, length = self._rests.get(key, (0, 0))
        if left > 0:
            self._rests[key] = left - steps, length
        return left > 0 or steps <= self._too_short.get(key, 0)


_sites: dict[tuple[int, int], Site] = {}


def site_at(code: types.CodeType, place: int, line: Callable[[], int]) -> Site:
    if (site := _sites.get((id(code), place))) is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        site = _sites.setdefault((id(code), place), Site(code, line()))
    return site


def site_of(frame: types.FrameType) -> Site:
    return site_at(frame.f_code, frame.f_lasti, lambda: frame.f_lineno)
