"""A forecast's record: its figures, its intervals and the verdict."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples

import rondel
from rondel.tasks.forecast import intervals
from rondel.tasks.forecast.scoring import outcome

INPUTS = Path(__file__).parents[1] / "inputs"
QUICK = {"horizon": 3, "hidden": 8, "embedding": 8, "epochs": 2, "quiet": True}
pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")


def test_the_figures_are_those_of_the_rows(cli):
    random, days = np.random.default_rng(0), pd.date_range("2024", periods=60)
    shops = [
        pd.DataFrame({"day": days, "shop": shop, "item": "x"}).assign(
            a=size * (5 + random.random(60)), b=random.normal(size=60)
        )
        for shop, size in (("p", 1), ("q", 1000))
    ]
    table = pd.concat(shops)
    (early := table[table["day"] < days[50]]).to_csv("train.csv", index=False)
    table[table["day"] >= days[50]].to_csv("test.csv", index=False)
    flags = "--group shop --group item --horizon 3 --season 7 --epochs 1 --hidden 4 --out m"
    assert cli(f"train forecast train.csv {flags}").status == 0
    figures = cli("eval m test.csv --json --level 95 --out rows.csv --plot rows.png").json()
    rows = pd.read_csv("rows.csv", parse_dates=["time", "origin"])
    assert " ".join(rows) == (
        "time shop item target prediction lower upper lower_95 upper_95 origin step actual"
    )
    assert len(rows) == 2 * 2 * 8 * 3 and figures["examples"] == 2 * 8
    assert ((rows["time"] - rows["origin"]).dt.days == rows["step"] - 1).all()
    values = table.melt(["day", "shop"], ["a", "b"]).set_index(["shop", "variable", "day"])["value"]

    def at(times):
        return values[pd.MultiIndex.from_arrays([rows["shop"], rows["target"], times])].to_numpy()

    assert rows["actual"].to_numpy() == pytest.approx(at(rows["time"]))
    naive = early.groupby("shop")[["a", "b"]].agg(lambda own: own.diff(7).abs().mean()).stack()
    for found, guess in [
        (figures, rows["prediction"]),
        (figures["baseline"], at(rows["time"] - pd.Timedelta(days=7))),
        (figures["last_value"], at(rows["origin"] - pd.Timedelta(days=1))),
    ]:
        by_series = (rows["actual"] - guess).abs().groupby([rows["shop"], rows["target"]]).mean()
        assert found["mae"] == pytest.approx(by_series.mean(), rel=1e-4)
        assert found["series_mase"] == pytest.approx(np.mean(by_series.values / naive), rel=1e-4)
    errors = (rows["actual"] - rows["prediction"]).abs()
    by_target = {name: own["mae"] for name, own in figures["by_target"].items()}
    assert by_target == pytest.approx(errors.groupby(rows["target"]).mean().to_dict(), rel=1e-4)
    by_step = [own["mae"] for own in figures["by_step"]]
    assert by_step == pytest.approx(errors.groupby(rows["step"]).mean().tolist(), rel=1e-4)
    inside = rows["actual"].between(rows["lower_95"], rows["upper_95"])
    assert figures["coverage_95"] == pytest.approx(inside.mean())
    assert Path("rows.png").read_bytes().startswith(b"\x89PNG")
    assert "95% interval covers" in cli("eval m test.csv --level 95").out
    assert "input" in cli("eval m test.csv --out test.csv").refusal()


def test_only_a_forecast_has_a_backtest(cli, trained):
    line = "eval --out rows.csv"
    assert (
        "only a forecast" in cli(line, trained("classify"), samples.data_of("classify")).refusal()
    )


@pytest.mark.parametrize("stored", [False, True], ids=["new", "version 1"])
def test_intervals_nest_at_any_level(cli, trained, stored):
    folder = samples.STORED / "v1/forecast" if stored else trained("forecast")
    line = "predict --level 99.5 --level 50 --level 95"
    rows = pd.read_csv(io.StringIO(cli(line, folder, samples.data_of("forecast")).out))
    names = ["_99.5", "_95", "", "_50"]
    order = [f"lower{n}" for n in names] + ["prediction"] + [f"upper{n}" for n in names[::-1]]
    assert (np.diff(rows[order], axis=1) > 0).all()
    assert (
        "at least 1" in cli("predict --level 0.95", folder, samples.data_of("forecast")).refusal()
    )


@pytest.mark.parametrize("level", [50, 80, 95, 97])
def test_calibration_finds_heavy_tails(level):
    errors = abs(np.random.default_rng(0).standard_t(3, (2, 4000, 4))) * np.sqrt([1, 2, 3, 4])
    widths = intervals.widths(errors[0])
    bound = widths * intervals.factor(intervals.tails(errors[0] / widths), level)
    assert 100 * (errors[1] <= bound).mean(0) == pytest.approx([level] * 4, abs=2.5)


def test_the_interval_fits_the_hour():
    hours = pd.date_range("2024", periods=2000, freq="6h")
    noise = np.random.default_rng(0).normal(size=2000) * np.where(hours.hour == 6, 10, 1)
    table = pd.DataFrame({"time": hours, "y": 100 + noise})
    flags = {"horizon": 4, "lookback": 48, "epochs": 6, "batch_size": 128, "lr": 0.02}
    rows = rondel.train("forecast", table[:1500], **QUICK | flags).backtest(table[1500:])
    widths = (rows["upper"] - rows["lower"]).groupby(rows["time"].dt.hour).mean()
    assert widths.tolist() == pytest.approx([2.56, 25.6, 2.56, 2.56], rel=0.3)  # the true ones


def test_a_flat_series_beside_a_large_one():
    table = pd.read_csv(INPUTS / "flat_beside_large.csv")
    rows = rondel.train("forecast", table, group="shop", **QUICK).predict(table)
    kiosk = rows[rows["group"] == "kiosk"][["lower", "prediction", "upper"]]
    assert kiosk.to_numpy() == pytest.approx(5, abs=0.3)


def test_what_was_never_negative_stays_so_unless_told():
    table = pd.read_csv(INPUTS / "falling_sales.csv")
    model = rondel.train("forecast", table, **QUICK | {"horizon": 7})
    assert model.predict(table)[["lower", "prediction"]].min().tolist() == [0, 0]
    assert model.predict(table, negative=True)["prediction"].min() < -2


def test_a_later_validation_part_is_refitted_on_with_all_the_rest(capsys):
    table = pd.DataFrame({"day": pd.date_range("2020", periods=400), "y": np.sin(np.arange(400))})
    model = rondel.train("forecast", table[:150], valid=table[300:340], **QUICK | {"quiet": False})
    assert "refitted on all 190 rows" in capsys.readouterr().err
    assert model.evaluate(table[340:350])["examples"] == 8


@pytest.mark.parametrize(("steps", "horizon"), [(20, 20), (60, 7), (400, 24)])
def test_chance_is_seldom_a_win(steps, horizon):
    """A forecast that drifts, on random walks, against the last value."""
    wins = 0
    for seed in range(200):
        walk = np.random.default_rng(seed).normal(size=steps + 1).cumsum()
        ours, theirs = np.zeros((2, steps))
        for lead in range(1, horizon + 1):
            change = walk[lead:] - walk[:-lead]
            ours[lead - 1 :] += abs(change - 0.1 * lead * np.sign(walk[-1] - walk[0]))
            theirs[lead - 1 :] += abs(change)
        wins += outcome(ours, theirs) == "beats"
    assert wins <= 4


def test_a_random_walk_is_no_win(capsys):
    walk = np.random.default_rng(0).normal(size=300).cumsum()
    table = pd.DataFrame({"day": pd.date_range("2020", periods=300), "y": walk})
    rondel.train("forecast", table, **QUICK | {"quiet": False})
    assert "is no better than the last value" in capsys.readouterr().err


def test_the_verdict_says_which_forecasts_are_in_sample():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"step": range(122), "y": 5 + random.random(122)})
    model = rondel.train("forecast", table[:70], time="step", lookback=20, **QUICK)
    assert " 100% of these forecasts start before" in model.evaluate(table[:70])["verdict"]
    assert (
        " 50% of these forecasts start before" in model.evaluate(table)["verdict"]
    )  # of 20 to 119
    for unseen in (table[70:], table.assign(y=5 + random.random(122))):
        assert "start before" not in model.evaluate(unseen)["verdict"]


def test_a_series_without_stored_rows_is_not_taken_for_training_data():
    table = pd.DataFrame({"step": range(70), "y": np.arange(70) % 5})
    model = rondel.train("forecast", table, time="step", lookback=20, **QUICK)
    tails = model._task.metadata.tails
    tails.update({name: tail._replace(rows=[]) for name, tail in tails.items()})
    assert "start before" not in model.evaluate(table)["verdict"]
