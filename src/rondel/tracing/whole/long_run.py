"""Whether a model treats a long sequence as it does a short one.

A trace has two or three steps, which `x[-100:]`, `x.split(32)` and `if len(x) > 30` leave alone.
"""

import math
from collections.abc import Iterator

from rondel.tracing.entries import Entry, Window
from rondel.tracing.refusal import Unfusable
from rondel.tracing.tape import Tape

_FEWEST_STEPS, _MOST_STEPS = 1_001, 200_003
_MOST_ELEMENTS, _MOST_PRODUCTS = 5 * 10**7, 5 * 10**9


def affordable_steps(two: Tape) -> int:
    results = (w for entry in _entries(two) for w in entry.results if w)
    elements = sum(math.prod(window.shape) for window in results) // 2
    weights = sum(leaf.numel() for leaf in two.leaves)
    steps = min(_MOST_ELEMENTS // (elements + 1), _MOST_PRODUCTS // (weights + 1), _MOST_STEPS)
    return max(steps, _FEWEST_STEPS)


def check_alike(two: Tape, three: Tape, long: Tape) -> None:
    """The operators must be the same, and each size must grow evenly with the steps."""

    def grown(short: list[object], longer: list[object]) -> list[object]:
        return [
            a + (b - a) * (long.rows - 2) if isinstance(a, int) and isinstance(b, int) else a
            for a, b in zip(short, longer, strict=False)
        ]

    for short, longer, found, entry in zip(
        *map(_outline, (two, three, long)), [*_entries(long), None], strict=False
    ):
        if grown(short, longer) != found:
            raise Unfusable(
                f"it treats {long.rows:,} steps otherwise than a few",
                "a stream has no length, so do not cut, split or branch by the number of steps",
                long.lines.get(id(entry or _entries(long)[-1]), ""),
            )


def _entries(tape: Tape) -> list[Entry]:
    return [entry for entry in tape.entries if isinstance(entry, Entry)]


def _outline(tape: Tape) -> Iterator[list[object]]:
    """Each operator with its sizes and numbers, and then the size of the output."""
    for entry in _entries(tape):
        yield [entry.name, *_numbers([*entry.args, *entry.kwargs.values()])]
    yield list(_numbers(tape.results[0]))


def _numbers(argument: object) -> Iterator[int | float]:
    if isinstance(argument, Window):
        yield from argument.shape
    elif isinstance(argument, list):
        for item in argument:
            yield from _numbers(item)
    elif isinstance(argument, int | float) and not math.isnan(argument):
        yield argument
