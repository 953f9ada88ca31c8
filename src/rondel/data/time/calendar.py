"""The regular grid on which a series' times lie: from times to step numbers, and back."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rondel.arrays import Flags, Floats, Integers
from rondel.data.time.opening import (
    DAY_MINUTES,
    DAY_NAMES,
    MINUTE,
    MONDAY,
    ONE_DAY,
    WEEK_MINUTES,
    opening_hours,
)
from rondel.errors import FormatError
from rondel.store.schema import Step

Moments = NDArray[np.datetime64 | np.int64]  # times, or the plain numbers of steps

_SECOND, _DAY = 10**6, 86_400 * 10**6
_UNITS = {"week": 7 * _DAY, "day": _DAY, "hour": 3600 * _SECOND, "minute": 60 * _SECOND}
_UNITS |= {"second": _SECOND, "millisecond": 1000, "microsecond": 1}

_Day = Annotated[int, msgspec.Meta(ge=1, le=31)]  # of the month; 31 stands for its last
_Date = Annotated[int, msgspec.Meta(ge=-(10**6), le=10**6)]
_Minute = Annotated[int, msgspec.Meta(ge=0, lt=WEEK_MINUTES)]


def _commonest(values: Integers) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _step_size(gaps: Integers, typical: float) -> int:
    """Returns the usual gap. A logger's clock wobbles, so its gaps are rounded to the largest unit
    that fits them."""
    size = _commonest(gaps) if len(gaps) else _DAY
    size = size if (gaps == size).sum() > 0.3 * len(gaps) else int(typical)
    if (gaps % size > 0).sum() > 0.1 * len(gaps) and gaps.min() == _DAY and not (gaps % _DAY).any():
        return _DAY  # with many absent
    unit = next(
        unit
        for unit in _UNITS.values()
        if abs(size - round(size / unit) * unit) <= 0.03 * min(size, unit) and size > unit / 2
    )
    return round(size / unit) * unit


def _in_months(months: Integers, days: Integers | int) -> Moments:
    first, following = (
        month.astype("datetime64[M]").astype("datetime64[D]") for month in (months, months + 1)
    )
    return np.minimum(first + (days - 1) * ONE_DAY, following - ONE_DAY).astype("datetime64[us]")


@dataclass
class Calendar:
    """Step n lies at origin + n · size, in the unit: microseconds, working days, months, or the
    plain numbers of a time column that holds no dates. Three units have uneven steps instead: the
    `days` of each month, the `open` minutes of each week, and fiscal periods of whole `weeks`."""

    unit: Literal["time", "workday", "month", "number", "days", "open", "fiscal"]
    size: Annotated[int, msgspec.Meta(ge=1, le=2**62)] = 1
    origin: Step = 0
    day: _Day = 1
    # The working days, from Monday on.
    week: Annotated[str, msgspec.Meta(pattern="^(?=.*1)[01]{7}$")] = "1111100"
    days: tuple[_Day, ...] = ()
    open: tuple[_Minute, ...] = ()  # from Monday 00:00 on; `size` is the usual time between them
    # If the data names its zone, its times are counted in UTC, and the last was `offset` seconds
    # ahead. Where steps keep to the `wall` clock, they are local times less that one offset.
    offset: Annotated[int, msgspec.Meta(ge=-(10**6), le=10**6)] | None = None
    wall: bool = False
    # Fiscal periods, from step `origin` on, as days since 1970. Before and after those, step n is
    # followed by weeks[n % len(weeks)].
    dates: tuple[_Date, ...] = ()
    weeks: tuple[Annotated[int, msgspec.Meta(ge=1, le=53)], ...] = ()

    def __post_init__(self) -> None:
        if (self.unit == "fiscal") != bool(self.dates and self.weeks) or not all(
            np.diff(self.dates) > 0
        ):
            raise FormatError("its calendar's periods are out of order")
        for unit, places in (("days", self.days), ("open", self.open)):
            if (self.unit == unit) != bool(places) or list(places) != sorted(set(places)):
                raise FormatError("its calendar's days or hours are out of order")

    @classmethod
    def infer(cls, series: list[Moments]) -> "Calendar":
        """Infers the calendar from each series' sorted, distinct times."""
        every = np.concatenate(series)
        if every.dtype.kind != "M":
            return cls("number")._fitted(series)
        gaps = np.concatenate([np.diff(times).astype(np.int64) for times in series])
        typical, days = np.median(gaps) if len(gaps) else _DAY, every.astype("datetime64[D]")
        if typical >= 28 * _DAY and (fiscal := cls._of_weeks(np.unique(days))):
            return fiscal
        if typical >= 28 * _DAY and (monthly := cls._of_months(series, days, gaps)):
            return monthly
        if 8 * _DAY < typical < 20 * _DAY and np.ptp(gaps) and (uneven := cls._of_days(days)):
            return uneven
        if MINUTE <= typical < _DAY and (hours := opening_hours(every.astype("datetime64[us]"))):
            return cls("open", hours[0] * MINUTE, open=tuple(hours[1]))
        daily = len(gaps) and _DAY - 3600 * _SECOND <= gaps.min() < 2 * _DAY
        if daily and (workdays := cls._of_workdays(days)):
            return workdays
        if _DAY <= typical < 7 * _DAY and (weekdays := cls._of_few_weekdays(np.unique(days))):
            return weekdays
        size = _step_size(gaps, float(typical))
        phases = every.astype(np.int64) % size
        return cls("time", size, _commonest(phases))

    @classmethod
    def finest(cls, times: Moments) -> "Calendar":
        """Returns the even steps on which all these sorted, distinct times lie."""
        days = times.astype("datetime64[D]")
        gaps = np.diff(times).astype(np.int64)
        if times.dtype.kind != "M":
            return cls("number")
        if (
            len(gaps)
            and gaps.min() >= 28 * _DAY
            and (monthly := cls._of_months([times], days, gaps))
        ):
            return monthly
        size = int(np.gcd.reduce(gaps)) if len(gaps) else _DAY
        return cls("time", size, int(times[0].astype(np.int64) % size))

    @classmethod
    def _of_weeks(cls, days: Moments) -> "Calendar | None":
        """Returns fiscal periods, such as of 4, 4 and 5 weeks, of which a few have a 53rd added."""
        weeks, rest = np.divmod(np.diff(days).astype(np.int64), 7)
        if len(weeks) < 6 or rest.any() or not np.ptp(weeks):
            return None
        for count in (1, 3):
            usual = [_commonest(weeks[k::count]) for k in range(count)]
            extra = weeks - np.resize(usual, len(weeks))
            fits = 52 % sum(usual) == 0 and min(usual) >= 4 and np.isin(extra, [0, 1]).all()
            if fits and extra.sum() <= 1 + weeks.sum() // 260:
                return cls("fiscal", dates=tuple(days.astype(int).tolist()), weeks=tuple(usual))
        return None

    def through(self, times: Moments) -> "Calendar":
        """Returns these fiscal periods, as later times show them, which may have a 53rd week."""
        shown = dict(enumerate(self.dates, self.origin))
        if (abs((positions := self.positions(times)) - positions.round()) < 0.3).all():
            days = times.astype("datetime64[D]").astype(int).tolist()
            shown |= zip(self.numbers(times).tolist(), days, strict=True)
        steps = np.arange(min(shown), max(shown) + 1)
        usual = self.times(steps).astype("datetime64[D]").astype(int).tolist()
        dates = tuple(shown.get(*pair) for pair in zip(steps.tolist(), usual, strict=True))
        return dataclasses.replace(self, origin=min(shown), dates=dates)

    @classmethod
    def _of_few_weekdays(cls, days: NDArray[np.datetime64]) -> "Calendar | None":
        """Returns a calendar of two or three days a week, if most of those have a row."""
        seen = np.bincount((days - MONDAY).astype(int) % 7, minlength=7) > 0
        calendar = cls("workday", week="".join(map(str, seen.astype(int))))
        steps = np.ptp(calendar.numbers(days)) + 1
        is_regular = 2 <= seen.sum() <= 3 and len(days) >= max(4 * seen.sum(), 0.75 * steps)
        return calendar if is_regular else None

    @classmethod
    def _of_months(cls, series: list[Moments], days: Moments, gaps: Integers) -> "Calendar | None":
        """Returns a calendar of months, unless a month has two times or steps are four weeks."""
        apart = all(np.diff(times.astype("datetime64[M]")).astype(int).all() for times in series)
        if not apart or (gaps == 28 * _DAY).all():
            return None
        months = days.astype("datetime64[M]")
        at_ends = (np.add(days, 4 * ONE_DAY).astype("datetime64[M]") != months).mean() > 0.9
        days_of_month = (days - months).astype(np.int64) + 1
        day = _commonest(days_of_month)
        fixed = day < 30 and (days_of_month == day).all()
        return cls("month", day=31 if at_ends and not fixed else day)._fitted(series)

    @classmethod
    def _of_workdays(cls, days: NDArray[np.datetime64]) -> "Calendar | None":
        """Returns a calendar of working days, if some weekdays never occur."""
        seen = np.bincount((days - MONDAY).astype(int) % 7, minlength=7) > 0
        span = int((days.max() - days.min()).astype(int))
        if 4 <= seen.sum() < 7 and span >= 21:
            return cls("workday", week="".join(map(str, seen.astype(int))))
        return cls("workday") if span >= 7 and not seen[5:].any() else None

    @classmethod
    def _of_days(cls, dates: Moments) -> "Calendar | None":
        """Returns a calendar of days such as the 1st and the 16th, or the 10th, the 20th and the
        last."""
        dates = np.unique(dates).astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        days = (dates - months).astype(np.int64) + 1
        ends = np.add(dates, ONE_DAY).astype("datetime64[M]") != months
        for spelt in (np.where(ends, 31, days), days):
            counts = np.bincount(spelt)
            usual = np.flatnonzero(counts >= max(counts.max() / 2, 2))
            if len(usual) in (2, 3):
                calendar = cls("days", days=tuple(usual.tolist()))
                if (calendar.positions(dates) % 1 == 0).mean() > 0.9:
                    return calendar
        return None

    def _fitted(self, series: list[Moments]) -> "Calendar":
        counts = [self.numbers(times) for times in series]
        gaps = np.concatenate([np.diff(numbers) for numbers in counts])
        self.size = _commonest(gaps) if len(gaps) else 1
        self.origin = _commonest(np.concatenate(counts) % self.size)
        return self

    def positions(self, times: Moments) -> Floats:
        """Returns step numbers, with a fraction for a time that lies off the grid."""
        if self.unit == "workday":
            days = times.astype("datetime64[D]")
            return np.busday_count(MONDAY, days, self.week) - 0.5 * ~np.is_busday(days, self.week)
        if self.unit == "fiscal":
            days = times.astype("datetime64[D]").astype(np.int64)
            margin = max(self.dates[0] - days.min(), days.max() - self.dates[-1], 0) // 7 + 1
            steps = self.origin + np.arange(-margin, len(self.dates) + margin)
            return np.interp(days, self._fiscal_days(steps), steps)
        if self.unit in ("days", "open"):
            numbers, away = self._nearest(times)
            return np.clip(away, -0.49, 0.49) + numbers
        counts = (times.astype("datetime64[M]") if self.unit == "month" else times).astype(np.int64)
        whole, rest = np.divmod(counts - self.origin, self.size)
        return whole + rest / self.size

    def _nearest(self, times: Moments) -> tuple[Integers, Floats]:
        """Returns the nearest of uneven steps, and the distance from it in usual steps."""
        if self.unit == "days":
            times, usual = times.astype("datetime64[D]"), 30 * _DAY / len(self.days)
            months = times.astype("datetime64[M]")
            cycles, places = months.astype(np.int64), self.days
            within = (times - months).astype(np.int64) + 1
        else:
            minutes = (times.astype("datetime64[m]") - MONDAY).astype(np.int64)
            (cycles, within), places, usual = np.divmod(minutes, WEEK_MINUTES), self.open, self.size
        after = cycles * len(places) + np.searchsorted(places, within)
        stamps = times.astype("datetime64[us]").astype(np.int64)
        early, late = (stamps - self.times(n).astype(np.int64) for n in (after, after - 1))
        back = abs(late) < abs(early)
        return after - back, np.where(back, late, early) / usual

    def _fiscal_days(self, numbers: Integers) -> Integers:
        def weeks_to(steps: Integers) -> Integers:
            cycles, place = np.divmod(steps, len(self.weeks))
            return cycles * sum(self.weeks) + np.cumsum([0, *self.weeks])[place]

        nearest = numbers.clip(self.origin, self.origin + len(self.dates) - 1)
        return np.array(self.dates)[nearest - self.origin] + 7 * (
            weeks_to(numbers) - weeks_to(nearest)
        )

    def closed(self, times: Moments) -> Flags:
        """Returns which of these lie outside the opening hours."""
        return abs(self._nearest(times)[1]) > 0.5

    def numbers(self, times: Moments) -> Integers:
        return self.positions(times).round().astype(np.int64)

    def times(self, numbers: Integers) -> Moments:
        counts = self.origin + numbers * self.size
        if self.unit == "number":
            return counts
        if self.unit == "workday":
            return np.busday_offset(MONDAY, numbers, "forward", self.week).astype("datetime64[us]")
        if self.unit == "fiscal":
            return (self._fiscal_days(numbers) * _DAY).astype("datetime64[us]")
        if self.unit == "month":
            return _in_months(counts, self.day)
        if self.unit == "days":
            months, place = np.divmod(numbers, len(self.days))
            return _in_months(months, np.array(self.days)[place])
        if self.unit == "open":
            weeks, place = np.divmod(numbers, len(self.open))
            minutes = weeks * WEEK_MINUTES + np.array(self.open)[place]
            return MONDAY + (minutes * MINUTE).astype("timedelta64[us]")
        return counts.astype("datetime64[us]")

    @property
    def name(self) -> str:
        """Returns a name such as "hour" or "15 minutes"."""
        if self.unit == "fiscal":
            return f"fiscal period of {'-'.join(map(str, sorted(self.weeks)))} weeks"
        if self.unit == "workday" and self.week.count("1") < 4:
            return " and ".join(itertools.compress(DAY_NAMES, map(int, self.week)))
        if self.unit == "days":
            return "half month" if len(self.days) == 2 else "third of a month"
        units = {"year": 12, "quarter": 3, "month": 1} if self.unit == "month" else _UNITS
        if self.unit in ("number", "workday"):
            units = {"step" if self.unit == "number" else "business day": 1}
        name, unit = next(item for item in units.items() if self.size % item[1] == 0)
        name = name if self.size == unit else f"{self.size // unit} {name}s"
        return name + " while open" * (self.unit == "open")

    @property
    def within_days(self) -> bool:
        """Returns whether a day has several steps."""
        return self.unit == "open" or (self.unit == "time" and self.size < _DAY)

    @property
    def week_steps(self) -> int | None:
        """Returns the steps in a week, if that is a whole number above 1."""
        steps = self.week.count("1") if self.unit == "workday" else len(self.open)
        if self.unit == "time" and 7 * _DAY % self.size == 0:
            steps = 7 * _DAY // self.size
        return steps if steps > 1 else None

    @property
    def seasons(self) -> list[int]:
        """Returns the steps after which the calendar repeats, the likeliest first."""
        if self.unit == "number":
            return []
        if self.unit == "fiscal":
            return [52 * len(self.weeks) // sum(self.weeks)]
        if self.unit == "days":
            return [12 * len(self.days), len(self.days)]
        if self.unit == "open":
            daily = np.unique(np.array(self.open) // DAY_MINUTES, return_counts=True)[1]
            day, week = _commonest(daily), len(self.open)
            return [day, week] if (daily == day).all() else [week, day]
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
