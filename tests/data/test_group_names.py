"""A group's name, however it is spelt."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch

import rondel
from rondel.api.run import Run
from rondel.data.readers import read
from rondel.options import Options
from rondel.store.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")

SEOUL, SEOUL_ON_A_MAC = "서울", unicodedata.normalize("NFD", "서울")
QUICK = {"epochs": 1, "hidden": 4, "quiet": True}
FORECAST = {"group": "store", "target": ["sold"], "horizon": 2, "lookback": 6, "known": ["sale"]}


def sales(*stretches):
    """Each stretch is a store's name, its first day and its number of days."""
    rows = [
        (pd.Timestamp("2024") + pd.Timedelta(days=day), name, 50.5 + day % 7, day % 2)
        for name, first, count in stretches
        for day in range(first, first + count)
    ]
    return pd.DataFrame(rows, columns=["date", "store", "sold", "sale"])


def lengths(table, **options):
    data = read("forecast", table, Options(**{"group": "store"} | options))
    return {name: len(series.values) for name, series in data.series.items()}


def test_spellings_are_one_series():
    table = sales((SEOUL_ON_A_MAC, 0, 9), (SEOUL, 9, 5), ("north ", 0, 5), ("North", 5, 9))
    assert lengths(table) == lengths(table, time="none") == {"North": 14, SEOUL: 14}
    assert lengths(table.assign(item="a/b"), group=["store", "item"]) == {
        r"North/a\/b": 14,
        SEOUL + r"/a\/b": 14,
    }
    notes = read("forecast", table, Options(group="store")).reading.notes
    assert "groups joined with another spelling: 1 (group 'north')" in notes


def test_codes_that_run_side_by_side_stay_apart():
    table = sales(("aB1", 0, 9), ("Ab1", 0, 8), ("a", 0, 4), ("A", 4, 4))
    assert lengths(table) == {"aB1": 9, "Ab1": 8, "a": 4, "A": 4}
    wide = pd.DataFrame({"store": ["aB1", "Ab1"]} | {f"d_{n}": [n, 2 * n] for n in range(1, 9)})
    assert lengths(wide) == {"aB1": 8, "Ab1": 8}


def recordings():
    names = ["North"] * 3 + ["north"] * 2 + [SEOUL] * 2 + [SEOUL_ON_A_MAC] * 2
    table = pd.DataFrame({"store": names, "x": np.arange(9) % 4 / 3, "y": [0] * 5 + [1] * 4})
    return pd.concat([table.assign(store=table["store"] + str(n)) for n in range(4)])


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "per_frame"])
def test_spellings_are_one_sequence(task):
    options = Options(group="store", label="y", features=["x"], per_frame=task == "per_frame")
    data = read(task.replace("per_frame", "regress"), recordings(), options)
    assert list(map(len, data.inputs)) == [5, 4] * 4


def test_other_data_may_spell_a_series_otherwise():
    valid = sales(("NORTH", 30, 6))
    model = rondel.train("forecast", sales(("North", 0, 30)), valid=valid, **FORECAST, **QUICK)
    assert list(model._task.metadata.tails) == ["North"]
    expected = model.predict(sales(("North", 36, 1)), future=sales(("North", 37, 2)))
    answer = model.predict(sales(("north", 36, 1)), future=sales(("NORTH.", 37, 2)))
    pd.testing.assert_frame_equal(answer, expected)
    assert model.evaluate(sales(("north", 36, 4))) == model.evaluate(sales(("North", 36, 4)))
    new = model.predict(sales(("South", 0, 8)), future=sales(("south", 8, 2)))
    assert new["group"].tolist() == ["South"] * 2
    tuned = rondel.train("forecast", sales(("north", 36, 20)), start_from=model, **QUICK)
    assert list(tuned._task.metadata.tails) == ["North"]


@pytest.mark.parametrize("task", ["forecast", "classify"])
def test_a_model_of_version_2_keeps_spellings_apart(task, tmp_path):
    if task == "forecast":
        table, options = sales(("North", 0, 20), ("north", 20, 20)), FORECAST | {"known": None}
    else:
        table, options = recordings(), {"group": "store", "label": "y"}
    as_released = Options(**options, epochs=1, hidden=4, exact_groups=True)
    Run(task, as_released, Folder(tmp_path), quiet=True).train(
        table, None, torch.device("cpu"), resume=False, overwrite=False
    )
    config = json.loads((tmp_path / "config.json").read_bytes())
    del config["exact_groups"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    for epochs in (2, 3):  # the second time, it has been stored in the current format
        rondel.train(task, table, out=tmp_path, resume=True, epochs=epochs, quiet=True)
        assert len(rondel.load(tmp_path).predict(table)) == {"forecast": 4, "classify": 16}[task]


@pytest.mark.parametrize(
    "stretches", [[("aB1", 0, 4), ("ab1", 4, 5)], [("ab", 0, 4), ("Ab", 0, 5)]]
)
def test_codes_are_sequences_of_their_own(stretches):
    options = Options(group="store", label="sale", features=["sold"])
    assert list(map(len, read("tag", sales(*stretches), options).inputs)) == [4, 5]
