"""The estimators, as scikit-learn uses them."""

import runpy
import sys
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from joblib.externals.loky import get_reusable_executor
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import rondel
from rondel.estimators import RecurrentClassifier, RecurrentRegressor

QUICK = {"hidden": 8, "epochs": 8, "lr": 0.03, "random_state": 0}
ONCE = QUICK | {"epochs": 1}
RANDOM = np.random.default_rng(0)
Y = np.arange(60) % 2
ROWS = RANDOM.normal(size=(60, 3)) + 6 * Y[:, None]
SEQUENCES = RANDOM.normal(size=(60, 7, 2)) + 4 * Y[:, None, None]
TEXTS = [f"a {['bad', 'good'][y]} film {i % 7}" for i, y in enumerate(Y)]
MARKS = np.stack([Y, 1 - Y, Y], 1)
TABLE = pd.DataFrame(ROWS, pd.Index(range(60, 0, -1), name="row"), ["c", "b", "prediction"])
FAILING = {
    "check_sample_weight_equivalence_on_dense_data": "repeats change the batches and the split"
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [RecurrentClassifier, RecurrentRegressor])
def test_scikit_learns_checks(kind):
    estimator = kind(epochs=2, hidden=16, layers=1, lr=0.05, batch_size=16)
    results = check_estimator(estimator, expected_failed_checks=FAILING)
    assert {own["check_name"] for own in results if own["status"] == "xfail"} == FAILING.keys()
    assert sum(own["status"] == "passed" for own in results) > 45


def test_a_rows_probabilities_do_not_depend_on_the_other_rows():
    rows = np.random.default_rng(1).normal(size=(100, 3))
    fitted = RecurrentClassifier(**ONCE).fit(rows, np.arange(100) % 3)
    alone = np.concatenate([fitted.predict_proba(row[None]) for row in rows])
    np.testing.assert_array_equal(alone, fitted.predict_proba(rows))


FORMS = {
    "texts": pd.Series([*TEXTS[:-1], "good"], range(60, 0, -1)),
    "column of texts": np.array(TEXTS)[:, None],
    "sequences": SEQUENCES,
    "ragged": [own[: 3 + i % 4] for i, own in enumerate(SEQUENCES)],
    "ragged channel": [own[: 3 + i % 4, 0] for i, own in enumerate(SEQUENCES)],
    "table": TABLE,
    "words and numbers": [[row[0], "ab"[y]] for row, y in zip(ROWS, Y, strict=True)],
    "categories": pd.DataFrame({"shop": pd.Categorical(Y + np.arange(60) % 4 * 10)}),
    "ids that repeat": pd.DataFrame({"user_id": np.arange(60) % 10, "x": ROWS[:, 0]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_x_is_learnt_a_row_at_a_time(form):
    x, y = FORMS[form], np.array([10, 9])[Y]  # as texts they sort the other way
    fitted = RecurrentClassifier(**QUICK | {"epochs": 5}).fit(x, y)
    assert list(fitted.classes_) == [9, 10] and fitted.score(x, y) > 0.95
    np.testing.assert_allclose(fitted.predict_proba(x[:1]), fitted.predict_proba(x)[:1], atol=1e-5)
    assert fitted.predict_proba(x)[Y == 1, 0].mean() > 0.6


def test_columns_that_are_left_out_are_named():
    table = pd.DataFrame({"stars": ROWS[:, 0], "review": [None, *TEXTS[1:]]})
    with pytest.warns(rondel.RondelWarning, match="not used: 'stars'"):
        fitted = RecurrentRegressor(**ONCE).fit(table, Y)
    assert fitted.predict(table[1:]).shape == (59,) and fitted.model_.options["text"] == "review"
    chosen = RecurrentRegressor(features="stars", **ONCE).fit(table, Y)
    assert chosen.model_.options["features"] == ["stars"]


@pytest.mark.parametrize("labels", [["yes", "Yes"], ["", "1.0"], [True, False], [2.0, -1.0]])
def test_labels_come_back_exactly(labels):
    y = np.array(labels)[Y]
    found = RecurrentClassifier(**QUICK).fit(ROWS, y).predict(ROWS)
    np.testing.assert_array_equal(found, y, strict=True)


@pytest.mark.parametrize("names", [None, ["z", "y", "x"], ["a,b", "c", "C "]])
def test_several_labels_and_outputs(names):
    x, y = (TABLE, pd.DataFrame(MARKS, columns=names)) if names else (ROWS, MARKS)
    fitted = RecurrentClassifier(**QUICK).fit(x, y)
    np.testing.assert_array_equal(fitted.predict(x), MARKS)
    assert np.abs(fitted.predict_proba(x) - MARKS).mean() < 0.3
    assert RecurrentRegressor(**QUICK).fit(x, y * [1, 10, 100]).score(x, y * [1, 10, 100]) > 0.8


@pytest.mark.parametrize("scoring", ["roc_auc", "average_precision"])
def test_two_labels_are_not_scored_as_two_classes(scoring):
    scores = cross_val_score(
        RecurrentClassifier(**QUICK), ROWS, MARKS[:, :2], scoring=scoring, cv=2
    )
    assert scores.min() > 0.95


@pytest.mark.parametrize("kind", [RecurrentClassifier, RecurrentRegressor])
def test_arrays_have_the_limit_of_labels_that_tables_have(kind):
    with pytest.raises(rondel.RondelError, match="1,001 columns of labels, and the limit is 1,000"):
        kind(**ONCE).fit(ROWS, np.tile(Y[:, None], 1001))


def test_weights_tip_the_answer_and_can_leave_a_class_out():
    y, x = np.arange(90) % 3, RANDOM.normal(size=(90, 1))
    fitted = RecurrentClassifier(**QUICK).fit(x, y, sample_weight=np.array([0, 1, 9])[y])
    shares = fitted.predict_proba(x).mean(0)
    assert shares[0] == 0 and shares[2] > 0.7


def test_what_would_be_misread_is_refused():
    fitted = RecurrentClassifier(**ONCE).fit(ROWS, Y).fit(SEQUENCES, Y)
    for x, message in (SEQUENCES[0], r"give \[X\]"), ("good", "not one text"), (TABLE, "a table"):
        with pytest.raises(rondel.RondelError, match=message):
            fitted.predict(x)
    with pytest.raises(rondel.RondelError, match="hidden: expected at least 1"):
        RecurrentRegressor(hidden=0).fit(ROWS, Y)


def test_the_parameters_are_the_tasks_options():
    classifier, regressor = RecurrentClassifier().get_params(), RecurrentRegressor().get_params()
    assert classifier.keys() - regressor.keys() == {"class_weights"}
    assert {"hidden", "vectors"} <= regressor.keys() and not {"seed", "horizon"} & regressor.keys()
    lines = []
    fitted = RecurrentRegressor(callback=lines.append, cell="gru", **ONCE).fit(ROWS, Y)
    assert fitted.model_.options.items() >= {"cell": "gru", "seed": 0}.items()
    assert lines == fitted.model_.history


@pytest.mark.slow
def test_a_search_in_two_processes_agrees_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipeline = make_pipeline(StandardScaler(), RecurrentClassifier(**ONCE))
    shared = {"cv": 2, "scoring": "neg_log_loss", "error_score": "raise"}
    search = GridSearchCV(pipeline, {"recurrentclassifier__hidden": [4, 8]}, n_jobs=2, **shared)
    search.fit(ROWS, Y)
    get_reusable_executor().shutdown()
    alone = cross_val_score(clone(search.best_estimator_), ROWS, Y, **shared)
    assert alone.mean() == pytest.approx(search.best_score_, abs=1e-4)
    joblib.dump(search, "search.joblib")
    loaded = joblib.load("search.joblib")
    np.testing.assert_array_equal(loaded.predict_proba(ROWS), search.predict_proba(ROWS))
    assert [own.name for own in tmp_path.iterdir()] == ["search.joblib"]


@pytest.mark.slow
def test_the_example_writes_a_model_and_its_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "out"), "--epochs=3", "--jobs=1"])
    script = Path(__file__).parents[2] / "examples/grid_search.py"
    x, y = runpy.run_path(str(script), run_name="__main__")["recordings"](90)
    assert "test accuracy" in capsys.readouterr().out
    assert rondel.load(tmp_path / "out/model").evaluate((x, y))["accuracy"] > 0.8
    assert "<html" in (tmp_path / "out/report.html").read_text("utf-8")
