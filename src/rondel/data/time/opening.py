"""Opening hours: the minutes of a week, from Monday 00:00, at which a series has rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from rondel.arrays import Flags, Integers
from rondel.data.time.parse import Stamps, sorted_unique

MINUTE = 60 * 10**6  # in microseconds
DAY_MINUTES, WEEK_MINUTES = 1440, 7 * 1440
MONDAY, ONE_DAY = np.datetime64("1970-01-05"), np.timedelta64(1, "D")

_SATURDAY = 5
_SHORTEST_BREAK = 15  # minutes; less is a row that is missing
_MOST_OPEN = 0.9  # of the week
_LEAST_FILLED = 0.75  # of the open times
_MOST_ODD = 0.02  # of the rows: those at hours that are hardly ever open
DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def opening_hours(times: Stamps) -> tuple[int, list[int]] | None:
    """Returns the minutes between rows, and the open minutes; None unless it closes again and
    again."""
    elapsed = (times - MONDAY).astype("timedelta64[us]").astype(np.int64)
    minutes = sorted_unique((elapsed + MINUTE // 2) // MINUTE)
    days, gaps = minutes // DAY_MINUTES, np.diff(minutes)
    within = gaps[np.diff(days) == 0]
    if np.count_nonzero(np.diff(days)) < 2 or not len(within):
        return None
    size = int(np.bincount(within).argmax())
    if (gaps > size).sum() < 2:
        return None
    usual = _without_odd(minutes)
    slots = _bridged(np.flatnonzero(_open_by_weekday(usual)), size)
    weeks, rest = np.divmod(usual, WEEK_MINUTES)
    steps = weeks * len(slots) + np.searchsorted(slots, rest)
    closings = (np.diff(usual) > size) & (np.diff(steps) == 1)
    if (
        len(slots) * size > _MOST_OPEN * WEEK_MINUTES
        or len(steps) < _LEAST_FILLED * (steps[-1] - steps[0] + 1)
        or closings.sum() < 2
    ):
        return None
    return size, slots.tolist()


def _without_odd(minutes: Integers) -> Integers:
    """Drops the rarest minutes. One late evening does not make that hour an open one."""
    counts = np.bincount(minutes % WEEK_MINUTES)[minutes % WEEK_MINUTES]
    odd = counts <= np.median(counts) / 4
    return minutes[~odd] if odd.mean() <= _MOST_ODD else minutes


def _open_by_weekday(minutes: Integers) -> Flags:
    """Returns whether each [weekday, minute] is open. A weekday that is seen too seldom to differ
    is open as most days are."""
    days, clock = np.divmod(minutes, DAY_MINUTES)
    seen = np.zeros((7, DAY_MINUTES), bool)
    seen[days % 7, clock] = True
    usual = 2 * seen.sum(0) > seen.any(1).sum()
    first, last = int(days[0]), int(days[-1])
    # The first day and the last may be cut short, and then say nothing of their weekday.
    ends = [day for day in (first, last) if (days == day).sum() == seen[day % 7].sum()]
    witnesses = np.bincount(np.array([*range(first + 1, last), *ends]) % 7, minlength=7)
    weekend = np.arange(7) >= _SATURDAY
    seen[witnesses < np.where(weekend, 1, 2)] |= usual
    return seen


def _bridged(slots: Integers, size: int) -> Integers:
    gaps = np.diff(slots)
    short = np.flatnonzero((size < gaps) & (gaps < _SHORTEST_BREAK) & (gaps % size == 0))
    bridges = [np.arange(slots[i], slots[i + 1], size) for i in short]
    return np.unique(np.concatenate([slots, *bridges]))


def spelt_hours(slots: Sequence[int], size: int) -> str:
    """Returns a text such as "Mon–Fri 09:00–12:00 and 14:00–17:00; Sat 09:00–12:00"."""

    def hours(weekday: int) -> str:
        minutes = np.array([slot % DAY_MINUTES for slot in slots if slot // DAY_MINUTES == weekday])
        runs = (
            np.split(minutes, np.flatnonzero(np.diff(minutes) > size) + 1) if len(minutes) else []
        )
        spans = [_span([f"{m // 60:02}:{m % 60:02}" for m in run]) for run in runs]
        return " and ".join(spans[:3]) + " and more" * (len(spans) > 3)

    alike = itertools.groupby(range(7), hours)
    return "; ".join(
        f"{_span([DAY_NAMES[d] for d in days])} {text}" for text, days in alike if text
    )


def _span(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]}–{names[-1]}"
