"""What the calendar says of each step: its hour, weekday and day of the year, and its holidays."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from rondel.arrays import Floats, Floats32, Integers
from rondel.data.readers.series import SeriesSet
from rondel.data.time.opening import ONE_DAY
from rondel.data.time.parse import Stamps
from rondel.errors import RondelError, RondelWarning

if TYPE_CHECKING:
    from holidays import HolidayBase

Cycle = Literal["hour", "weekday", "year"]

_WAVES = {"hour": 4, "year": 2}  # each has a sine and a cosine
_HOLIDAY_CHANNELS = 3  # holidays in the step, and in the days before and after it


def learnable_cycles(data: SeriesSet) -> list[Cycle]:
    """Returns the cycles that are longer than a step, and that the data goes through often
    enough."""
    if data.calendar.unit in ("number", "month", "fiscal"):  # whose season is the year already
        return []
    first = min(series.start for series in data.series.values())
    times = data.local_times([first, first + 1, max(s.end for s in data.series.values())])
    span = (times[2] - times[0]) / ONE_DAY
    step = span / (max(s.end for s in data.series.values()) - first)
    days: dict[Cycle, tuple[float, float]] = {  # the longest step, and the shortest span
        "hour": (0.9, 4),
        "weekday": (2, 28),
        "year": (20, 730),
    }
    return [cycle for cycle, (most, least) in days.items() if step <= most and span >= least]


def channels(cycles: Sequence[Cycle], country: str | None) -> int:
    sizes = (7 if cycle == "weekday" else 2 * _WAVES[cycle] for cycle in cycles)
    return sum(sizes) + days_off(cycles, country)


def days_off(cycles: Sequence[Cycle], country: str | None) -> int:
    """Returns how many channels, the last ones, tell of weekends and holidays."""
    return ("weekday" in cycles) + _HOLIDAY_CHANNELS * bool(country)


def described(
    data: SeriesSet, steps: Integers, cycles: Sequence[Cycle], country: str | None
) -> Floats32:
    """Returns [steps, channels]."""
    if not cycles and not country:
        return np.zeros((len(steps), 0), np.float32)
    times = data.local_times(steps)
    days = times.astype("datetime64[D]")
    weekday = (days.astype(np.int64) + 3) % 7  # from Monday
    parts: list[Floats] = []
    if "hour" in cycles:
        parts += _waves((times - days) / ONE_DAY, _WAVES["hour"])
    if "year" in cycles:
        parts += _waves((times - times.astype("datetime64[Y]")) / ONE_DAY / 365.25, _WAVES["year"])
    if "weekday" in cycles:
        parts += [*np.eye(7)[:, weekday], (weekday > 4).astype(float)]
    if country:
        following = data.local_times(steps + 1).astype("datetime64[D]")
        whole_days = data.calendar.unit != "workday" and np.median((following - days) / ONE_DAY) > 3
        parts += _holidays(country, days, following if whole_days else days + ONE_DAY)
    return np.stack(parts, 1, dtype=np.float32)


def check_country(code: str, data: SeriesSet) -> None:
    known = _holidays_of(code, range(0))
    if data.calendar.unit == "number":
        raise RondelError(f"--holidays needs dates, and {data.reading.name} has numbered steps")
    ends = [step for series in data.series.values() for step in (series.start, series.end - 1)]
    years = data.local_times(ends).astype("datetime64[Y]").astype(int) + 1970
    if years.min() < known.start_year or years.max() > known.end_year:
        message = (
            f"--holidays: {code} has holidays only from {known.start_year} to {known.end_year}"
        )
        warnings.warn(message, RondelWarning, stacklevel=2)


def _waves(share: Floats, count: int) -> list[Floats]:
    return [wave(2 * np.pi * k * share) for k in range(1, count + 1) for wave in (np.sin, np.cos)]


def _holidays(country: str, starts: Stamps, ends: Stamps) -> list[Floats]:
    """Counted from each start up to its end, and on the day before and the day after."""
    first, last = (
        day.astype("datetime64[Y]").astype(int) + 1970 for day in (starts.min(), ends.max())
    )
    years = range(max(first - 1, 1), min(last + 1, 9998) + 1)
    dates = np.array(sorted(_holidays_of(country, years)), "datetime64[D]")
    spans = (starts, ends), (starts - ONE_DAY, starts), (ends, ends + ONE_DAY)
    return [np.sqrt(dates.searchsorted(end) - dates.searchsorted(start)) for start, end in spans]


def _holidays_of(code: str, years: range) -> "HolidayBase":
    import holidays

    country, _, region = code.partition("-")
    try:
        with warnings.catch_warnings(action="ignore"):  # of years that it knows only in part
            whole = holidays.country_holidays(country.upper())
            names = {
                name.upper(): name for name in (*whole.subdivisions_aliases, *whole.subdivisions)
            }
            region = names.get(region.upper(), region.upper())
            return holidays.country_holidays(country.upper(), region or None, years)
    except (NotImplementedError, AttributeError, TypeError):
        raise RondelError(
            f"--holidays: {code!r:.40} is no known country or region; give a code of ISO 3166, "
            "such as KR, US or DE-BY"
        ) from None
