"""The regular grid on which a series' times lie: from times to step numbers, and back."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rondel.arrays import Floats, Integers
from rondel.store.schema import Step

Moments = NDArray[np.datetime64 | np.int64]  # times, or the plain numbers of steps

_SECOND, _DAY = 10**6, 86_400 * 10**6
_UNITS = {"week": 7 * _DAY, "day": _DAY, "hour": 3600 * _SECOND, "minute": 60 * _SECOND}
_UNITS |= {"second": _SECOND, "millisecond": 1000, "microsecond": 1}
_MONDAY = np.datetime64("1970-01-05")


def _commonest(values: Integers) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


@dataclass
class Calendar:
    """Step n lies at origin + n · size, in the unit: microseconds, working days, months, or the
    plain numbers of a time column that holds no dates."""

    unit: Literal["time", "workday", "month", "number"]
    size: Annotated[int, msgspec.Meta(ge=1, le=2**62)] = 1
    origin: Step = 0
    day: Annotated[int, msgspec.Meta(ge=1, le=31)] = 1  # of the month; 31 stands for its last
    # The working days, from Monday on.
    week: Annotated[str, msgspec.Meta(pattern="^(?=.*1)[01]{7}$")] = "1111100"

    @classmethod
    def infer(cls, series: list[Moments]) -> "Calendar":
        """From each series' sorted, distinct times."""
        every = np.concatenate(series)
        if every.dtype.kind != "M":
            return cls("number")._fitted(series)
        gaps = np.concatenate([np.diff(times).astype(np.int64) for times in series])
        typical, days = np.median(gaps) if len(gaps) else _DAY, every.astype("datetime64[D]")
        months = [np.diff(times.astype("datetime64[M]")).astype(int) for times in series]
        if typical >= 28 * _DAY and np.concatenate(months).all() and (gaps != 28 * _DAY).any():
            ends = ((days + 4).astype("datetime64[M]") != days.astype("datetime64[M]")).mean() > 0.9
            day = _commonest((days - days.astype("datetime64[M]")).astype(int) + 1)
            fixed = ((days - days.astype("datetime64[M]")).astype(int) + 1 == day).all()
            return cls("month", day=31 if ends and not (fixed and day < 30) else day)._fitted(
                series
            )
        if len(gaps) and gaps.min() + 3600 * _SECOND >= _DAY and gaps.min() < 2 * _DAY:
            seen = np.isin(range(7), (days - _MONDAY).astype(int) % 7)
            span = int((days.max() - days.min()).astype(int))
            if 4 <= seen.sum() < 7 and span >= 21:
                return cls("workday", week="".join(map(str, seen.astype(int))))
            if span >= 7 and not seen[5:].any():
                return cls("workday")
        # A logger's clock wobbles, so its gaps are rounded to the largest unit that fits them.
        size = _commonest(gaps) if len(gaps) else _DAY
        size = size if (gaps == size).mean() > 0.3 else int(typical)
        unit = next(
            unit
            for unit in _UNITS.values()
            if abs(size - round(size / unit) * unit) <= 0.03 * min(size, unit) and size > unit / 2
        )
        size = round(size / unit) * unit
        phases = every.astype(np.int64) % size
        return cls("time", size, _commonest(phases))

    def _fitted(self, series: list[Moments]) -> "Calendar":
        counts = [self.numbers(times) for times in series]
        gaps = np.concatenate([np.diff(numbers) for numbers in counts])
        self.size = _commonest(gaps) if len(gaps) else 1
        self.origin = _commonest(np.concatenate(counts) % self.size)
        return self

    def positions(self, times: Moments) -> Floats:
        """Step numbers, with a fraction for a time that lies off the grid."""
        if self.unit == "workday":
            days = times.astype("datetime64[D]")
            return np.busday_count(_MONDAY, days, self.week) - 0.5 * ~np.is_busday(days, self.week)
        counts = (times.astype("datetime64[M]") if self.unit == "month" else times).astype(np.int64)
        whole, rest = np.divmod(counts - self.origin, self.size)
        return whole + rest / self.size

    def numbers(self, times: Moments) -> Integers:
        return self.positions(times).round().astype(np.int64)

    def times(self, numbers: Integers) -> Moments:
        counts = self.origin + numbers * self.size
        if self.unit == "number":
            return counts
        if self.unit == "workday":
            return np.busday_offset(_MONDAY, numbers, "forward", self.week).astype("datetime64[us]")
        if self.unit == "month":
            first, following = (
                m.astype("datetime64[M]").astype("datetime64[D]") for m in (counts, counts + 1)
            )
            return np.minimum(first + self.day - 1, following - 1).astype("datetime64[us]")
        return counts.astype("datetime64[us]")

    @property
    def name(self) -> str:
        """Such as "hour" or "15 minutes"."""
        units = {"year": 12, "quarter": 3, "month": 1} if self.unit == "month" else _UNITS
        if self.unit in ("number", "workday"):
            units = {"step" if self.unit == "number" else "business day": 1}
        name, unit = next(item for item in units.items() if self.size % item[1] == 0)
        return name if self.size == unit else f"{self.size // unit} {name}s"

    @property
    def within_days(self) -> bool:
        """Whether a day has several steps."""
        return self.unit == "time" and self.size < _DAY

    @property
    def week_steps(self) -> int | None:
        """The steps in a week, if that is a whole number above 1."""
        whole = self.unit == "time" and 7 * _DAY % self.size == 0
        steps = self.week.count("1") if self.unit == "workday" else whole * 7 * _DAY // self.size
        return steps if steps > 1 else None

    @property
    def seasons(self) -> list[int]:
        """The steps after which the calendar repeats, the likeliest first."""
        if self.unit == "number":
            return []
        if self.unit != "time":
            return [self.week.count("1") if self.unit == "workday" else max(12 // self.size, 1)]
        if self.size >= _DAY:
            return [7, 365] if self.size == _DAY else [max(round(365 * _DAY / self.size), 1)]
        return [
            n
            for cycle in (_DAY, 3600 * _SECOND, 60 * _SECOND)
            if 1 < (n := round(cycle / self.size)) <= 1440
        ][:1]


def iso(time: np.datetime64 | np.int64) -> str | int:
    if not isinstance(time, np.datetime64):
        return int(time)
    return str(time.astype("datetime64[us]")).removesuffix(".000000").removesuffix("T00:00:00")
