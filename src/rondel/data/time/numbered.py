"""Dates that are written as numbers: a spreadsheet's serial days, and a year with its week."""

import numpy as np

from rondel.arrays import Floats, Integers
from rondel.data.time.opening import MONDAY, ONE_DAY
from rondel.data.time.parse import Stamps

_SERIAL_ZERO = np.datetime64("1899-12-30", "us")
SERIALS = (25_569, 54_789)  # 1970 and 2050: other numbers are more often counts


def from_serials(days: Floats) -> Stamps:
    """Converts serial days to times. A fraction is cut off after some digits, so it is taken for
    the roundest time it can be."""
    known = days[~np.isnan(days)]
    digits = next((n for n in range(2, 9) if (known.round(n) == known).all()), 9)
    slack = 86_400 * 10.0**-digits
    units = (3600, 900, 300, 60, 1)  # in seconds
    unit = next((u for u in units if (abs((known * 86_400 + u / 2) % u - u / 2) <= slack).all()), 1)
    seconds = (days * 86_400 / unit).round() * unit
    return _SERIAL_ZERO + seconds.astype("timedelta64[s]")


def from_year_weeks(numbers: Integers, sundays: bool) -> Stamps:
    """Returns the first day of weeks such as 202401, or NaT if the year has no such week. Week 1
    holds January 4: in ISO's weeks from Monday, and in the epidemiologists' from Sunday."""
    years, weeks = np.divmod(numbers, 100)
    fourth = (years - 1970).astype("datetime64[Y]").astype("datetime64[D]") + 3 * ONE_DAY
    weekday = ((fourth - MONDAY) // ONE_DAY + sundays) % 7
    starts = (fourth + (7 * (weeks - 1) - weekday) * ONE_DAY).astype("datetime64[us]")
    return np.where(to_year_weeks(starts) == numbers, starts, np.datetime64("NaT", "us"))


def to_year_weeks(starts: Stamps) -> Integers:
    """Returns numbers such as 202401. A week belongs to the year of its middle day."""
    middle = starts.astype("datetime64[D]") + 3 * ONE_DAY
    year = middle.astype("datetime64[Y]")
    return (year.astype(np.int64) + 1970) * 100 + (middle - year).astype(np.int64) // 7 + 1
