"""Arrays and lists, labels' types, saving and copying a model, and the callback."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import samples
import torch

import rondel

pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
QUICK = {"hidden": 8, "epochs": 12, "lr": 0.03, "quiet": True}
ONCE = QUICK | {"epochs": 1}
RANDOM = np.random.default_rng(0)
Y = np.arange(60) % 2
ROWS = RANDOM.normal(size=(60, 3)) + 6 * Y[:, None]
SEQUENCES = RANDOM.normal(size=(60, 7, 2)) + 4 * Y[:, None, None]
TEXTS = [f"{['bad', 'good'][y]} film {i % 7}" for i, y in enumerate(Y)]


@pytest.mark.parametrize(
    "x",
    [
        TEXTS,
        np.array(TEXTS),
        ROWS,
        ROWS.tolist(),
        torch.tensor(SEQUENCES, requires_grad=True),
        [own[: 3 + i % 4] for i, own in enumerate(SEQUENCES)],
        [own[: 3 + i % 4, 0] for i, own in enumerate(SEQUENCES)],
    ],
)
def test_every_form_of_x_is_learnt_and_labels_stay_integers(x):
    with torch.no_grad():
        model = rondel.train("classify", (x, Y), **QUICK | {"epochs": 5})
    found = model.predict(x)
    assert found == Y.tolist() and type(found[0]) is int
    assert model.evaluate((x, Y))["accuracy"] == 1


def test_one_sequence_is_one_example_and_a_table_of_rows_is_many(tmp_path):
    model = rondel.train("classify", (SEQUENCES, Y), valid=(SEQUENCES, Y), **QUICK | {"epochs": 3})
    assert model.predict(SEQUENCES[1]) == 1 and model.predict(SEQUENCES[1:2]) == [1]
    model = rondel.train("classify", (ROWS, Y), **QUICK)
    pd.DataFrame(ROWS, columns=[*"abc"]).to_csv(tmp_path / "a.csv", index=False)
    assert list(model.predict(tmp_path / "a.csv").prediction) == list(Y)
    assert model.predict(ROWS[1]) == 1
    assert list(model.predict(ROWS[:2], probabilities=True).prediction) == [0, 1]


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(Y * 7 - 3),
        pd.Series(Y == 1),
        pd.Series(Y + 0.5),
        pd.Series(pd.Categorical.from_codes(Y, ["low", "high", "never"], ordered=True)),
        pd.Series(Y).astype("category"),
        pd.Series(Y).astype(str),
    ],
)
def test_labels_of_a_table_come_back_in_their_type(labels, tmp_path):
    table = pd.DataFrame({"text": TEXTS, "label": labels}).set_axis(range(100, 40, -1))
    rondel.train("classify", table, out=tmp_path, **QUICK | {"epochs": 1})
    rondel.train("classify", table, out=tmp_path, resume=True, epochs=2, quiet=True)
    found = rondel.load(tmp_path).predict(table)
    pd.testing.assert_series_equal(found.prediction, table.label, check_names=False)


def test_labels_of_a_file_stay_text_and_x_meets_y_by_position(tmp_path):
    pd.DataFrame({"text": TEXTS, "label": Y}).to_csv(tmp_path / "a.csv", index=False)
    model = rondel.train("classify", tmp_path / "a.csv", **QUICK | {"epochs": 1})
    assert model.predict("good") == "1"
    assert model.evaluate((pd.Series(TEXTS, range(60, 0, -1)), pd.Series(Y)))["accuracy"] == 1


def test_several_labels_and_several_numbers():
    marks = np.stack([Y, 1 - Y, Y], 1)
    assert rondel.train("classify", (ROWS, marks), **QUICK).predict(ROWS[:2]) == [[1], [0, 2]]
    lists = [{"a,b"} if y else {"c", "d"} for y in Y]
    assert rondel.train("classify", (ROWS, lists), **QUICK).predict(ROWS[:2]) == [
        ["c", "d"],
        ["a,b"],
    ]
    model = rondel.train("regress", (ROWS, 100.0 * marks), **QUICK)
    assert np.abs(np.array(model.predict(ROWS)) - 100 * marks).mean() < 15


def test_a_label_for_each_step():
    words, tags = [t.split() for t in TEXTS], [[int(y), 2, 3] for y in Y]
    model = rondel.train("tag", (words, tags), **QUICK | {"epochs": 4})
    assert model.predict("good film 3") == [1, 2, 3]
    assert model.evaluate((words, tags))["accuracy"] == 1
    high = SEQUENCES[..., 0] > 2
    model = rondel.train("tag", (SEQUENCES, high), **QUICK)
    found = model.predict(SEQUENCES[1])
    assert len(found) == 7 and type(found[0]) is bool
    assert model.evaluate((SEQUENCES, high))["accuracy"] > 0.85
    x = RANDOM.normal(size=(600, 2))
    model = rondel.train("regress", (x, x.sum(1)), per_frame=True, **QUICK)
    assert np.corrcoef(model.predict(x), x.sum(1))[0, 1] > 0.9


def test_steps_in_other_forms():
    model = rondel.train("tag", (TEXTS, ["A B C"] * 60), **ONCE)
    assert model.evaluate((TEXTS, [[*"ABC"]] * 60))["examples"] == 60
    one_channel = SEQUENCES[..., 0]
    model = rondel.train("tag", (one_channel, one_channel > 2), **ONCE)
    assert np.array(model.predict(one_channel)).shape == (60, 7)
    recording = pd.DataFrame(SEQUENCES.reshape(-1, 2), columns=["heat", "light"])
    model = rondel.train("tag", (recording, recording.heat.to_numpy() > 2), **ONCE)
    assert model.predict(recording[["light", "heat"]]).prediction.dtype == bool


def chances(model, x):
    return model.predict(x, probabilities=True).probability_1.to_numpy()


def test_a_dataframe_without_column_names_is_read_as_its_array(tmp_path):
    rondel.train("classify", (pd.DataFrame(ROWS), Y, None), out=tmp_path, **ONCE)
    model = rondel.train("classify", (ROWS, Y), out=tmp_path, resume=True, epochs=2, quiet=True)
    np.testing.assert_array_equal(chances(model, pd.DataFrame(ROWS)), chances(model, ROWS))


def test_what_marks_a_missing_number():
    def trained_on(x, **options):
        return rondel.train("classify", (x, Y), **ONCE, **options)

    gaps = np.arange(180).reshape(60, 3) % 7 == 0
    expected = trained_on(np.where(gaps, np.nan, ROWS))
    samples.assert_same_weights(trained_on(np.ma.array(ROWS, mask=gaps)), expected)
    samples.assert_same_weights(trained_on(np.where(gaps, -200, ROWS), missing=-200), expected)
    with pytest.warns(rondel.RondelWarning, match="infinite values, read as missing: 26"):
        samples.assert_same_weights(trained_on(np.where(gaps, np.inf, ROWS)), expected)


def test_integers_beside_a_missing_label_stay_integers():
    model = rondel.train("classify", (ROWS, [None, *Y[1:].tolist()]), **ONCE)
    assert type(model.predict(ROWS)[0]) is int


MIXED = [[row[0], "ab"[y]] for row, y in zip(ROWS.tolist(), Y, strict=True)]
CODES = np.c_[ROWS, Y * 5]


@pytest.mark.parametrize(
    ("x", "options", "features"),
    [
        (MIXED, {}, ["column 1", "column 2=a", "column 2=b"]),
        (np.array(MIXED, object), {}, ["column 1", "column 2=a", "column 2=b"]),
        (CODES, {"features": [2, 1]}, ["column 2", "column 1"]),
        (CODES[:, 2:], {"categorical": 2}, ["column 1", "column 2=0", "column 2=5"]),
        (pd.DataFrame({"shop": pd.Categorical(Y * 5)}), {}, ["shop=0", "shop=5"]),
        ([{"a": a, "b": b} for a, b, _ in ROWS], {}, ["a", "b"]),
        (np.rec.fromarrays(ROWS.T, names="a,b,c"), {}, ["a", "b", "c"]),
    ],
)
def test_tables_in_other_forms(x, options, features, tmp_path):
    data = x, np.stack([Y, 1 - Y, Y], 1)  # whose columns are called 0, 1 and 2
    rondel.train("classify", data, out=tmp_path, **ONCE, **options)
    model = rondel.train("classify", data, out=tmp_path, resume=True, epochs=2, quiet=True)
    assert list(model._task.known().features) == features
    assert model.evaluate(data)["examples"] == len(model.predict(pd.DataFrame(x))) == 60
    np.testing.assert_array_equal(chances(model, x), chances(model, pd.DataFrame(x)))


def test_a_series_of_examples_with_any_name_and_index():
    texts = pd.Series(TEXTS, pd.Index(range(60), name="id"))
    model = rondel.train("classify", (texts, pd.Series(Y, name="text")), **ONCE)
    np.testing.assert_array_equal(chances(model, texts), chances(model, TEXTS))
    model = rondel.train("classify", (texts.rename("review"), Y), **ONCE)
    assert len(model.predict(pd.DataFrame({"stars": Y, "review": TEXTS}))) == 60
    model = rondel.train("classify", (sequences := pd.Series(list(SEQUENCES)), Y), **ONCE)
    np.testing.assert_array_equal(chances(model, sequences), chances(model, SEQUENCES))


def test_a_series_is_forecast_with_its_dates_or_without():
    series = pd.Series(np.arange(60.0) % 12, pd.period_range("2020-01", periods=60, freq="M"))
    for given, start in (
        (series, "2025-01"),
        (series.to_timestamp(), "2025-01"),
        (series.set_axis(series.to_timestamp().index.date), "2025-01"),
        (series.values, ""),
    ):
        model = rondel.train("forecast", given, horizon=3, **QUICK | {"epochs": 1})
        found = model.predict(given)
        assert str(found.iloc[0, 0]).startswith(start)
        np.testing.assert_allclose(found.prediction, [0, 1, 2], atol=1)


@pytest.mark.parametrize("x", [["same text"] * 60, RANDOM.normal(size=(60, 1)) / 1e3 + [[0]]])
@pytest.mark.parametrize("heavy", [0, 1])
def test_weights_tip_what_the_inputs_leave_open(x, heavy):
    model = rondel.train("classify", (x, Y, np.where(heavy == Y, 9, 1)), **QUICK)
    assert model.predict(x, probabilities=True)[f"probability_{heavy}"].mean() > 0.75


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (ROWS, "a pair"),
        ((ROWS, Y[1:]), r"\[60, 59\]"),
        (([], []), r"\[0, 0\]"),
        (([np.zeros((2, 2)), np.zeros((2, 3))], [0, 1]), r"X\[1\] has the shape \[2, 3\]"),
        ((ROWS, Y, -Y), "none negative"),
        ((ROWS, Y, 0 * Y), "not all zero"),
        ((pd.DataFrame({"a": Y, "label": Y}), Y), "leave the labels out"),
        (("text", "label"), "not str"),
        ((ROWS + 1j, Y), "complex"),
        ((SEQUENCES + 1j, Y), "complex"),
        (([text.split() for text in TEXTS], Y), "lists of words"),
        ((SEQUENCES, SEQUENCES), "three axes"),
    ],
)
def test_what_cannot_be_meant_is_refused(given, message):
    with pytest.raises(rondel.RondelError, match=message):
        rondel.train("classify", given, **QUICK)


@pytest.mark.parametrize("name", [*samples.CASES, "own_lm"])
def test_saved_pickled_and_copied_models_are_the_same(name, trained, tmp_path):
    model = samples.train(name, epochs=1) if name == "own_lm" else rondel.load(trained(name))
    model.save(tmp_path / "m")
    expected = model.evaluate(samples.data_of(name))
    for other in rondel.load(tmp_path / "m"), pickle.loads(pickle.dumps(model)):
        assert other.history == model.history
        assert other.options == model.options | (
            {"cell": "cell.py:Mixed"} if name == "own_lm" else {}
        )
        found = other.evaluate(samples.data_of(name))
        assert found == expected or found["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_a_copy_is_apart_and_saving_replaces_only_when_told(tmp_path):
    model = rondel.train("classify", (ROWS, Y), out=tmp_path, **QUICK)
    twin = copy.deepcopy(model)
    twin.network.head.weight.data.neg_()
    assert model.predict(ROWS[:2]) == [0, 1] == twin.predict(ROWS[1::-1])
    with pytest.raises(rondel.RondelError, match="overwrite=True"):
        twin.save(tmp_path)
    twin.save(tmp_path, overwrite=True)
    assert rondel.load(tmp_path).predict(ROWS[:2]) == [1, 0]
    assert not (tmp_path / "resume.safetensors").exists()
    assert "2 classes" in repr(model) and "valid accuracy 1" in repr(model)


def test_a_callback_gets_each_line_and_ends_the_run(tmp_path):
    lines = []

    def callback(line):
        lines.append(line)
        return len(lines) == 3

    model = rondel.train("classify", (ROWS, Y), out=tmp_path, callback=callback, **QUICK)
    assert lines == model.history == rondel.load(tmp_path).history and len(lines) == 3
    assert len(rondel.train("classify", (ROWS, Y), out=tmp_path, resume=True, **QUICK).history) == 3


def test_an_error_in_the_callback_leaves_a_run_to_resume(tmp_path):
    with pytest.raises(ZeroDivisionError):
        rondel.train("classify", (ROWS, Y), out=tmp_path, callback=lambda line: 1 / 0, **QUICK)
    resumed = rondel.train("classify", (ROWS, Y), out=tmp_path, resume=True, **QUICK)
    samples.assert_same_weights(resumed, rondel.train("classify", (ROWS, Y), **QUICK))


def test_the_signature_names_every_option():
    assert {"hidden", "batch_size", "horizon"} <= inspect.signature(rondel.train).parameters.keys()
