"""Series as people export them."""

import numpy as np
import pandas as pd
import pytest
from data.series_files import INPUTS, notes, series, values

from rondel import RondelError


@pytest.fixture
def written(tmp_path):
    def write(times, cells=None, **options):
        rows = zip(times, cells or range(len(times)), strict=True)
        (tmp_path / "s.csv").write_text("when,value\n" + "".join(f"{t},{v}\n" for t, v in rows))
        return series(tmp_path / "s.csv", **options)

    return write


@pytest.mark.parametrize(
    ("name", "flags", "start", "end", "first"),
    [
        ("weather_cp949.csv", "--target 기온(℃)", "2021-03-01", "2021-03-06", 4.5),
        ("prices_cp949.csv", "--target 종가", "", "", 5200),
        ("monthly_month_first.csv", "", "2020-01-01", "2021-03-01", 310),
        ("index_newest_first.csv", "--target 지수", "2022-05-02", "2022-05-06", 1210.6),
        ("plant_semicolon.csv", "--target Menge", "-01-12T", "-01-13T", 1200.5),
        ("rates_utf16.txt", "", "", "", 0.8841),
    ],
)
def test_awkward_files(cli, name, flags, start, end, first):
    found = cli(f"preview forecast --json {flags}", INPUTS / name).json()
    assert start in found["start"] and end in found["end"] and found["first"] == [first]


def test_an_empty_cell_and_an_absent_day_are_missing():
    data = series(INPUTS / "weather_cp949.csv", target="기온(℃)")
    assert len(values(data)) == 6 and np.isnan(values(data)).sum() == 2
    assert "absent" in notes(data) and "missing" in notes(data)


def test_a_footer_is_no_row_and_a_stray_value_is_named():
    data = series(INPUTS / "sales_footer.csv")
    lines = (INPUTS / "sales_footer.csv").read_text().splitlines()
    line = next(i for i, own in enumerate(lines, 1) if "~395" in own)
    assert "~395" in notes(data) and f"line {line}" in notes(data)
    assert np.isnan(values(data)).sum() == 2 and np.isfinite(values(data)[-1])


def test_percent_signs_are_numbers():
    assert "등락" in series(INPUTS / "index_newest_first.csv").targets


def test_many_series_in_a_long_table():
    data = series(INPUTS / "stores_long.csv", group="store")
    assert [len(own.values) for own in data.series.values()] == [3, 3]
    with pytest.raises(RondelError, match=r"repeated time.*--group"):
        series(INPUTS / "stores_long.csv")


@pytest.mark.parametrize("frequency", ["15min", "h", "D", "B", "W", "MS", "ME", "QS", "YS"])
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%Y년 %m월 %d일 %H:%M"])
def test_regular_times_leave_no_gap(written, frequency, form):
    times = pd.date_range("2001-01-15", periods=40, freq=frequency)
    data = written([own.strftime(form) for own in times])
    assert values(data).tolist() == list(range(40))
    assert pd.Timestamp(data.preview()["end"]) == times[-1]


def test_day_or_month_first(written):
    days = [f"0{day}/03/2020" for day in range(1, 9)] + [f"{day}/03/2020" for day in range(10, 15)]
    assert written(days).preview()["start"].startswith("2020-03-01")
    uneven = ["01/02/2020", "02/01/2020", "03/05/2020", "05/03/2020"]
    with pytest.raises(RondelError, match="--date-order"):
        written(uneven)


@pytest.mark.parametrize("start", ["2023-03-25", "2023-10-28"])
def test_a_change_of_daylight_saving_time(written, start):
    times = pd.date_range(start, periods=60, freq="h", tz="Europe/Berlin")
    assert values(written([own.isoformat() for own in times])).tolist() == list(range(60))


def test_marks_for_missing(written):
    cells = [1, "inf", -200, "broken", 0, *range(25)]
    data = written(pd.date_range("2020", periods=30).date, cells, missing="-200")
    np.testing.assert_array_equal(values(data)[:5], [1, np.nan, np.nan, np.nan, 0])
    assert "broken" in notes(data)


def test_a_column_without_values(written):
    with pytest.raises(RondelError, match="holds no"):
        written(pd.date_range("2020", periods=9).date, ["NA"] * 9, target="value")


@pytest.mark.parametrize("between", [";", " "])
def test_a_time_of_day_with_dots(tmp_path, between):
    times = pd.date_range("2004-03-10 18:00", periods=90, freq="h")
    rows = [f"{t:%d/%m/%Y}{between}{t:%H.%M.%S};{i},5;;\n" for i, t in enumerate(times)]
    (tmp_path / "s.csv").write_text(f"Date{between}Time;CO;;\n" + "".join(rows))
    data = series(tmp_path / "s.csv")
    assert data.preview()["start"] == "2004-03-10T18:00:00" and values(data)[-1] == 89.5
    assert len(values(data)) == 90


def test_hours_from_1_to_24(written):
    data = written([f"202101{day:02}{hour:02}" for day in (1, 2) for hour in range(1, 25)])
    assert data.preview()["start"] == "2021-01-01T01:00:00" and len(values(data)) == 48
