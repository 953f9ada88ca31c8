"""Whether the steps of times with offsets are even in UTC, or keep to the clock on the wall."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rondel.arrays import Integers
from rondel.data.time.calendar import Calendar
from rondel.data.time.parse import Stamps, sorted_unique

_HOUR, _DAY = 3600 * 10**6, 86_400 * 10**6


class Clock(NamedTuple):
    """Holds the fields of the same names in a `Calendar`."""

    offset: int | None = None
    wall: bool = False

    def times(self, local: Stamps, offsets: Integers) -> Stamps:
        """Returns the times as a calendar with this clock counts them."""
        return local - np.asarray(self.offset if self.wall else offsets).astype("timedelta64[s]")

    def on(self, calendar: Calendar) -> Calendar:
        return dataclasses.replace(calendar, offset=self.offset, wall=self.wall)


_LOCAL = Clock(0, True)


def choose_clock(local: Stamps, offsets: Integers, wanted: Calendar | None) -> Clock:
    """Returns the clock on which more of the times are on their steps."""
    utc = Clock(int(offsets[local.argmax()]))

    def fit(clock: Clock) -> float:
        times = sorted_unique(clock.times(local, offsets))
        return float(((wanted or Calendar.infer([times])).positions(times) % 1 == 0).mean())

    calendar = wanted or Calendar.infer([sorted_unique(local)])
    if calendar.unit != "time":
        return _LOCAL
    if wanted and wanted.wall:
        return max(Clock(wanted.offset or 0, True), utc, key=fit)
    if _HOUR % calendar.size == 0:
        return utc
    walls = [Clock(offset, True) for offset in dict.fromkeys(offsets[local.argsort()].tolist())]
    if wanted or len(walls) > 1:
        return max(utc, *walls, key=fit)
    # No change of the clocks shows it, but readings at 0, 6, 12 and 18 o'clock will stay there.
    return walls[0] if _DAY % calendar.size == 0 and calendar.origin == 0 else utc
