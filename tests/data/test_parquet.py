"""Parquet files: their zones, their index, their types, and damage."""

import json
import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import samples

from rondel import RondelError
from rondel.data.readers import read
from rondel.data.tables.load import read_table
from rondel.options import Options

CLASSIFIER = samples.STORED / "v1/classify"


@pytest.fixture(params=["UTC", "America/Los_Angeles", "Pacific/Auckland"])
def machine_zone(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("zone", ["Asia/Seoul", "Europe/Berlin", "UTC", None])
def test_times_keep_the_zone_of_the_file(tmp_path, machine_zone, zone):
    days = pd.date_range("2024-03-01", periods=40, tz=zone)  # Berlin's clocks change on the 31st
    pd.DataFrame({"y": np.arange(30.0)}, days[:30]).to_parquet(tmp_path / "a.parquet")
    data = read("forecast", tmp_path / "a.parquet", Options())
    assert (data.preview()["start"], data.preview()["frequency"]) == ("2024-03-01", "day")
    dated = data.dated(data.series[""].start + np.arange(40))
    assert list(map(str, dated)) == list(map(str, days))


def test_an_index_is_data_only_with_a_name(tmp_path):
    frame = pd.DataFrame(
        {"x": np.arange(8) / 3, "label": list("abababab")}, [9, 2, 7, 4, 5, 0, 3, 1]
    )
    path = tmp_path / "a.parquet"
    frame.to_parquet(path)
    assert read("classify", path, Options()).features == ["x"]
    as_trained = ["x", "__index_level_0__"]
    assert read("classify", path, Options(features=as_trained)).features == as_trained
    frame.rename_axis("depth").to_parquet(path)
    assert read("classify", path, Options(label="label")).features == ["depth", "x"]


def test_predictions_keep_the_index_and_the_types(cli):
    columns = {
        "text": ["warm", "dull"],
        "count": pd.array([2**60 + 1, None], "Int64"),
        "at": pd.date_range("2024-01-01", periods=2, tz="Asia/Seoul"),
    }
    frame = pd.DataFrame(columns, pd.Index([7, 3], name="key"))
    frame.to_parquet("a.parquet")
    assert cli(f"predict {CLASSIFIER} a.parquet --out b.parquet").status == 0
    pd.testing.assert_frame_equal(pd.read_parquet("b.parquet").iloc[:, :4], frame.reset_index())


def test_numbers_of_other_writers_keep_their_digits(tmp_path):
    columns = {"count": [2**60 + 1, None], "price": [Decimal("0.30"), None]}
    columns["frames"] = [[[1.5, 2.0], [3.0, 4.0]], None]
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    cells = [column.cells for column in read_table(tmp_path / "a.parquet", Options()).columns]
    assert cells == [[str(2**60 + 1), ""], ["0.3", ""], ["[[1.5, 2.0], [3.0, 4.0]]", ""]]


def test_cells_that_share_no_type_are_written_as_text(cli):
    rows = [
        {"text": "warm \ud800", "mixed": 1, "huge": 10**30, "empty": {}, "list": [1]},
        {"text": "dull", "mixed": "a", "huge": None, "empty": {}, "list": [2, 3]},
    ]
    Path("a.json").write_text(json.dumps(rows))
    assert cli(f"predict {CLASSIFIER} a.json --out b.parquet").status == 0
    assert list(pq.read_table("b.parquet").to_pydict().values())[:5] == [
        *(["warm ?", "dull"], ["1", "a"], [str(10**30), None], ["{}", "{}"], [[1], [2, 3]])
    ]
    Path("a.csv").write_text("text,n,n\nwarm room,1,2\ndull,3,4\n")
    assert cli(f"predict {CLASSIFIER} a.csv --out b.parquet").status == 0
    assert list(pd.read_parquet("b.parquet"))[:3] == ["text", "n", "n_1"]


def test_damage_is_named(tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"text": ["warm room"], "label": [1]})
    pq.write_table(table, path, compression=None, write_page_checksum=True)
    whole = path.read_bytes()
    contents = [b"", whole[:-20], whole.replace(b"warm", b"worm")]
    for account in ("{", "[]", '{"index_columns": ["gone"]}'):
        pq.write_table(table.replace_schema_metadata({"pandas": account}), path)
        contents.append(path.read_bytes())
    pq.write_table(pa.table({"at": pa.array([2**62], pa.timestamp("us", "Asia/Seoul"))}), path)
    contents.append(path.read_bytes())
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(RondelError, match="cannot be read as Parquet"):
            read_table(path, Options())
