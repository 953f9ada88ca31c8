"""Progress through a long load, on stderr. A short one shows nothing."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rondel.terminal import printable, say

Item = TypeVar("Item")

_PATIENCE = 5  # seconds of silence


def watched(items: Iterable[Item], what: str, share: Callable[[Item], float]) -> Iterator[Item]:
    """A terminal gets one line that changes, and anything else a line now and then."""
    terminal, due, shown = sys.stderr.isatty(), time.monotonic() + _PATIENCE, False
    for item in items:
        if time.monotonic() > due:
            line = f"{what}: {min(share(item), 1):.0%}"
            if terminal:
                print(printable(line), end="\r", file=sys.stderr, flush=True)
            else:
                say(line)
            due, shown = time.monotonic() + (0.2 if terminal else 2 * _PATIENCE), True
        yield item
    if shown and terminal:
        print("\x1b[K", end="", file=sys.stderr, flush=True)
