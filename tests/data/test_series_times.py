"""Calendars beyond a row every so often, and dates in numbers."""

import msgspec
import numpy as np
import pandas as pd
import pytest
from data.series_files import INPUTS, following, for_model, future, notes, series, values

from rondel import RondelError
from rondel.data.time.calendar import Calendar


def table(times, name="time"):
    return pd.DataFrame({name: times, "y": np.arange(len(times)) + 0.5})


def unbroken(data):
    return values(data).tolist() == (np.arange(len(data)) + 0.5).tolist()


@pytest.mark.parametrize(
    ("name", "then"),
    [
        ("serial_dates.csv", ["2024-01-31", "2024-02-01"]),
        ("year_week.csv", ["202201", "202202"]),
        ("twice_a_month.csv", ["2023-01-01", "2023-01-15"]),
        ("opening_hours.csv", ["2023-01-16 09:00:00", "2023-01-16 10:00:00"]),
        ("six_hourly_dst.csv", ["2023-10-31 06:00:00+01:00", "2023-10-31 12:00:00+01:00"]),
        ("blank_future.csv", ["2023-03-03", "2023-03-04"]),
    ],
)
def test_what_follows(file, name, then):
    data = series(INPUTS / name)
    assert following(data) == then and len(values(data)) == len(data)
    assert msgspec.json.decode(msgspec.json.encode(data.calendar), type=Calendar) == data.calendar
    top, *_, last = (INPUTS / name).read_text().splitlines()
    assert future(file(top, last), data).series[""].end == data.series[""].end
    np.testing.assert_equal(values(for_model(INPUTS / name, data)), values(data))


@pytest.mark.parametrize("digits", [3, 5, 10])
@pytest.mark.parametrize("step", [60, 15])
def test_serials_with_fractions(digits, step):
    data = series(table((45292 + np.arange(96) * step / 1440).round(digits), "Date"))
    assert unbroken(data) and "serial dates" in notes(data)
    assert pd.Timestamp(following(data)[0]) == pd.Timestamp("2024") + pd.Timedelta(
        minutes=96 * step
    )


def test_serial_months_and_numbers_that_are_no_serials():
    months = (pd.date_range("2024", periods=14, freq="MS") - pd.Timestamp("1899-12-30")).days
    assert following(series(table(months, "month")), 1) == ["2025-03-01"]
    assert following(series(table(range(45292, 45299), "step")), 1) == ["45299"]
    assert "sales" in series(table(range(45292, 45299), "sales")).targets


@pytest.mark.parametrize("spelling", ["{}{:02}", "{}-{:02}", "{}_{}"])
def test_a_year_of_53_weeks(spelling):
    weeks = [(2020, week) for week in range(40, 53)]
    data = series(table([spelling.format(*own) for own in weeks]), time="time")
    assert following(data) == ["202053", "202101"]
    weeks += [(2020, 53), (2021, 1)]
    assert unbroken(series(table([spelling.format(*own) for own in weeks], "yearweek")))


def test_weeks_from_sunday_and_weeks_that_no_year_has():
    assert unbroken(series(table([*range(201440, 201454), 201501])))
    with pytest.raises(RondelError, match="line 14: 2022 has no week 53"):
        series(table([*range(202240, 202254), 202301]))


def test_early_weeks_are_told_from_months():
    assert series(table(range(202101, 202111), "week")).calendar.name == "week"
    assert series(table(range(202101, 202111))).calendar.name == "month"


@pytest.mark.parametrize(
    ("name", "parts", "then"),
    [
        ("week", range(1, 53), "202301"),
        ("quarter", ["Q1", "Q2", "Q3", "Q4"], "2023-01-01"),
        ("month", pd.date_range("2020", periods=12, freq="MS").month_name(), "2023-01-01"),
    ],
)
def test_a_year_and_its_part_in_two_columns(name, parts, then):
    frame = table([*parts, *parts], name).assign(year=np.repeat([2021, 2022], len(parts)))
    data = series(frame)
    assert unbroken(data) and following(data, 1) == [then]


@pytest.mark.parametrize("days", [(1, 16), (15, 31), (15, 30), (5, 20), (1, 11, 21), (10, 20, 31)])
def test_days_of_each_month(days):
    months = pd.date_range("2023-01", periods=14, freq="MS")
    times = [m.replace(day=min(day, m.days_in_month)) for m in months for day in days]
    data = series(table(times[:-2]))
    assert unbroken(data) and following(data) == [str(time.date()) for time in times[-2:]]
    assert data.calendar.seasons[0] == 12 * len(days)


def test_a_fortnight_is_no_half_month():
    assert (
        series(table(pd.date_range("2023-02-01", periods=9, freq="14D"))).calendar.name == "2 weeks"
    )


WEEK = pd.date_range("2023-01-02", "2023-01-31", freq="min")
CLOCK, WORKDAY = WEEK.hour + WEEK.minute / 60, WEEK.day_of_week < 5
HOURS = {
    "lunch": WORKDAY & np.isin(CLOCK, [9, 10, 11, 14, 15, 16]),
    "half past": WORKDAY & np.isin(CLOCK, [9.5, 10.5, 11.5, 13, 14]),
    "short Saturday": np.isin(CLOCK, range(9, 18))
    & (WORKDAY | (WEEK.day_of_week == 5) & (CLOCK < 13)),
    "minutes": WORKDAY & (CLOCK >= 9.5) & (CLOCK < 16),
    "every day": (WEEK.minute % 30 == 0) & (CLOCK >= 8) & (CLOCK <= 20),
    "past midnight": np.isin(CLOCK, [22, 23, 0, 1]),
    "whole weekdays": WORKDAY & (WEEK.minute == 0),
}


@pytest.mark.parametrize("kind", HOURS)
@pytest.mark.parametrize("share", [0.55, 0.7])
def test_opening_hours(kind, share):
    times = WEEK[HOURS[kind]][2:]
    seen = int(share * len(times))
    data = series(table(times[:seen]))
    assert unbroken(data) and data.calendar.week_steps == HOURS[kind][: 7 * 1440].sum()
    ahead = data.series[""].end + np.arange(len(times) - seen)
    assert list(data.dated(ahead)) == list(times[seen:])


def test_the_seasons_and_the_note_of_opening_hours():
    data = series(INPUTS / "opening_hours.csv")
    assert data.calendar.seasons == [4, 20] and "Mon–Fri 09:00–12:00" in notes(data)


def test_a_holiday_is_missing_and_one_late_evening_is_skipped():
    hours = pd.date_range("2023-01-02", "2023-02-25", freq="h")
    times = hours[
        (hours.day_of_week < 5) & np.isin(hours.hour, range(9, 13)) & (hours.day_of_year != 16)
    ]
    data = series(table(times.insert(len(times), pd.Timestamp("2023-02-03 19:00"))))
    assert np.isnan(values(data)).sum() == 4 and data.calendar.week_steps == 20
    assert "outside the usual hours skipped: 1" in notes(data)
    with pytest.raises(RondelError, match="outside the model's hours"):
        for_model(table(hours), data)


def test_outages_are_no_opening_hours():
    hours = pd.date_range("2023-01-02", periods=500, freq="h")
    kept = np.random.default_rng(0).random(500) > 0.2
    kept[120:168] = False
    assert series(table(hours[kept])).calendar.name == "hour"


@pytest.mark.parametrize("start", ["2023-03-18", "2023-10-21"])
@pytest.mark.parametrize("seen", [20, 50])
@pytest.mark.parametrize("step", ["wall", "6h", "h", "D"])
def test_a_dataframe_keeps_its_zone(start, seen, step):
    zone = "Europe/Berlin"
    if step == "wall":
        times = pd.date_range(start, periods=300, freq="6h").tz_localize(zone)
    else:
        times = pd.date_range(
            f"{start} 01:00" if step == "6h" else start, periods=300, freq=step, tz=zone
        )
    data = series(table(times[:seen]).set_index("time"))
    ahead = data.series[""].start + np.arange(300)
    assert unbroken(data) and list(map(str, data.dated(ahead))) == list(map(str, times))
    assert (data.local_times(ahead) == times.tz_localize(None)).all()
    assert for_model(table(times[297:]), data).series[""].start == ahead[297]


def test_local_times_before_a_change_of_the_clocks():
    times = pd.date_range("2023-10-28", periods=60, freq="h", tz="Europe/Berlin")
    data = series(table(list(map(str, times))))
    steps = data.series[""].start + np.arange(60)
    assert (data.local_times(steps) == times.tz_localize(None)).all()
    assert list(map(str, data.dated(steps))) == list(map(str, times))
    for later in (times[-1:].tz_localize(None), [f"{times[-1].tz_convert(None)}Z"]):
        assert future(table(later), data).series[""].start == steps[-1]


def test_a_stray_date():
    with pytest.raises(RondelError, match="line 92: 2025-03-31 lies 366 steps after"):
        series(INPUTS / "stray_date.csv")


@pytest.mark.parametrize("stray", ["1970-01-01", "2023-02-10", "2042-02-10"])
def test_a_stray_date_anywhere(stray):
    days = pd.date_range("2024", periods=90).astype(str).tolist()
    with pytest.raises(RondelError, match=f"line 41: {stray}"):
        series(table([*days[:40], stray, *days[41:]]))


def test_a_lone_row_that_may_be_right_is_named():
    days = pd.date_range("2024", periods=200)
    assert "far from the rest of their series: 1 (line 186)" in notes(
        series(table(days.delete(range(185, 199))))
    )
    both = pd.concat([table(days).assign(s="a"), table(days.delete(range(30, 199))).assign(s="b")])
    assert "(line 231)" in notes(series(both, group="s"))


@pytest.mark.parametrize(
    "stored",
    ['"open"', '"days"', '"open","open":[5,5]', '"days","days":[0]', '"time","offset":1e30'],
)
def test_a_damaged_calendar_is_refused(stored):
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(f'{{"unit":{stored}}}', type=Calendar)


@pytest.mark.parametrize(
    ("step", "count"), [("h", 168), ("D", 7), ("B", 5), ("W", None), ("MS", None), ("5h", None)]
)
def test_the_steps_in_a_week(step, count):
    assert series(table(pd.date_range("2023", periods=90, freq=step))).calendar.week_steps == count
