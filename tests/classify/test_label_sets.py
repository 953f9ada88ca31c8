"""Several classes a row, for texts, sequences and plain rows."""

import io
import json
from pathlib import Path

import headers
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import samples
import torch
from sklearn import metrics

import rondel
from rondel.runtime import Stream
from rondel.tasks.classify.thresholds import fit_decision

pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
QUICK = {"hidden": 16, "dropout": 0, "lr": 0.02, "batch_size": 32, "quiet": True}
LABELS = ["up", "right", "far"]


@pytest.fixture(scope="module")
def rows():
    """A quarter of them have no label."""
    a, b = np.random.default_rng(0).normal(size=(2, 400))
    return pd.DataFrame({"a": a, "b": b, "up": a > 0, "right": b > 0, "far": a + b > 1.5})


@pytest.fixture(scope="module")
def folder(rows, tmp_path_factory):
    rondel.train(
        "classify", rows, label=LABELS, out=(out := tmp_path_factory.mktemp("m")), epochs=6, **QUICK
    )
    return out


@pytest.fixture(scope="module")
def texts():
    random, colours = np.random.default_rng(0), ["red", "green", "blue"]
    sets = [sorted(random.choice(colours, random.integers(1, 3), False)) for _ in range(200)]
    return pd.DataFrame(
        {"text": [f"it is {' and '.join(s)}" for s in sets], "labels": list(map("|".join, sets))}
    )


@pytest.fixture(scope="module")
def text_folder(texts, tmp_path_factory):
    out = tmp_path_factory.mktemp("t")
    rondel.train("classify", texts, label_separator="|", out=out, epochs=8, embedding=8, **QUICK)
    return out


def test_figures_are_those_of_scikit_learn(rows, folder, cli):
    noisy = rows.assign(up=rows.up ^ (rows.index % 9 == 0))
    noisy.to_csv("a.csv", index=False)
    figures = cli("eval --json", folder, "a.csv").json()
    found = pd.read_csv(io.StringIO(cli("predict", folder, "a.csv").out), keep_default_na=False)
    chosen = np.array([[name in own.split(",") for name in LABELS] for own in found.prediction])
    true = noisy[LABELS].to_numpy()
    for own, guess in (figures, chosen), (figures["baseline"], np.zeros_like(true)):
        if own is not figures:
            guess[:, [own["per_class"][name]["recall"] == 1 for name in LABELS]] = True
        for average in ("micro", "macro"):
            assert own[f"{average}_f1"] == pytest.approx(
                metrics.f1_score(true, guess, average=average)
            )
        assert own["accuracy"] == pytest.approx(metrics.accuracy_score(true, guess))
    scores = np.transpose(metrics.precision_recall_fscore_support(true, chosen, average=None))
    assert np.allclose([list(figures["per_class"][name].values()) for name in LABELS], scores)
    assert figures["examples"] == 400 and figures["micro_f1"] > 0.85
    assert (found.prediction[~rows[LABELS].any(axis=1)] == "").mean() > 0.8


def test_unknown_labels_are_not_scored(rows, folder):
    model = rondel.load(folder)
    whole = model.evaluate(rows)["per_class"]
    half = model.evaluate(rows[:200])["per_class"]
    blanked = model.evaluate(rows.assign(up=rows.up.astype(float).where(rows.index < 200)))
    assert blanked["per_class"] == whole | {"up": half["up"]}
    with pytest.warns(rondel.RondelWarning, match="not scored: 'far'"):
        assert list(model.evaluate(rows, label=LABELS[:2])["per_class"]) == ["right", "up"]


@pytest.mark.slow
def test_streams_c_and_onnx_give_the_same_probabilities(rows, folder, tmp_path):
    model, x = rondel.load(folder), np.float32(rows[["a", "b"]])
    table = model.predict(rows, probabilities=True)
    expected = table[[f"probability_{name}" for name in LABELS]].to_numpy()
    rondel.to_onnx(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (graph,) = session.run(None, {"input": x[None], "lengths": np.ones(len(x), np.int64)})
    stream = Stream.load(folder)
    assert stream.labels == LABELS
    for found in (graph, stream.run(x)):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    assert model.predict(list(x)) == [list(np.array(LABELS)[own >= thresholds]) for own in graph]
    cases = {"sets": headers.Case(folder, None, x, stream.run(x))}
    headers.write_program(tmp_path, cases)
    headers.command(tmp_path, "cc", "main.c", "-lm", "-o", "main")
    headers.command(tmp_path, "./main")
    headers.assert_answers(tmp_path, cases)


def test_sequences_that_are_read_one_way_stream(rows, tmp_path):
    steps = rows[["a", "b"]].assign(run=rows.index // 2)
    means = steps.groupby("run").transform("mean")
    steps["label"] = np.where(means.a > 0, "up ", "") + np.where(means.b > 0, "right", "")
    options = {"group": "run", "label_separator": "space", "bidirectional": False, "epochs": 12}
    model = rondel.train("classify", steps, out=tmp_path / "m", **options, **QUICK)
    assert model.evaluate(steps)["micro_f1"] > 0.85
    first = model.predict(steps, probabilities=True).filter(like="probability_").iloc[0]
    streamed = Stream.load(tmp_path / "m").run(steps[["a", "b"]].to_numpy()[:2])
    np.testing.assert_allclose(streamed[-1], first, atol=2e-5)


def test_texts_always_get_a_label_if_all_had_one(texts, text_folder, cli, monkeypatch):
    model = rondel.load(text_folder)
    assert model.predict("it is blue and red") == ["blue", "red"]
    assert model.predict(texts).prediction.tolist() == texts.labels.tolist()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"it is blue and red\n")))
    assert cli("predict", text_folder, "-").out == "blue|red\n"
    model.network.head.thresholds.fill_(2)
    assert model.predict(["it is green", "it is red"]) == [["green"], ["red"]]


@pytest.mark.slow
def test_texts_have_a_report_and_a_graph(texts, text_folder, tmp_path):
    model = rondel.load(text_folder)
    model.inspect(texts, out=tmp_path / "r.html")
    assert "label blue, red" in (tmp_path / "r.html").read_text()
    rondel.to_onnx(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (graph,) = session.run(None, model.onnx_inputs(texts.text))
    expected = model.predict(texts, probabilities=True).filter(like="probability_")
    np.testing.assert_allclose(graph, expected, atol=2e-5)


def test_a_run_resumes_with_its_thresholds(cli):
    Path("a.txt").write_text("__label__a __label__b so good\n__label__b not so good\n" * 20)
    options = QUICK | {"embedding": 4, "batch_size": 4, "out": "m"}
    first = rondel.train("classify", "a.txt", epochs=2, **options)
    samples.assert_same_weights(rondel.train("classify", "a.txt", resume=True, **options), first)
    longer = rondel.train("classify", "a.txt", resume=True, epochs=9, **options)
    assert longer.history[-1]["epoch"] == 9 and (longer.network.head.thresholds != 0.5).all()
    Path("b.txt").write_text("__label__b not so good\n")
    assert cli("eval m b.txt --json").json()["accuracy"] == 1


def test_what_cannot_be_learnt_or_scored_is_refused(cli):
    Path("a.csv").write_text("text,label\n" + "so good,a|b\n" * 30)
    assert "same labels" in cli("train classify a.csv --label-separator | --out m").refusal()
    many = "|".join(map("n{}".format, range(5001)))
    Path("b.csv").write_text(f"text,label\nso good,{many}\nso so,a\n")
    assert "5,000 labels" in cli("train classify b.csv --label-separator | --out m").refusal()
    single = samples.STORED / "v1/classify"
    assert "one label an" in cli("eval --label-separator |", single, "a.csv").refusal()


@pytest.mark.parametrize("overconfidence", [1, 2])
def test_thresholds_from_few_examples_beat_a_half_and_a_search(overconfidence):
    def draw(count):
        logits = 1.7 * torch.randn(count, 8) - torch.linspace(0.5, 5, 8)
        return logits * overconfidence, torch.bernoulli(logits.sigmoid()).to(torch.int8)

    def f1(chosen, true, dim):
        return 2 * (chosen * true).sum(dim) / (chosen.sum(dim) + true.sum(dim)).clamp(min=1)

    def score(chosen):
        return (f1(chosen, true, (0, 1)) + f1(chosen, true, 0).mean()) / 2

    (logits, true), cuts, scores = draw(20_000), torch.linspace(-6, 6, 121), []
    for few, targets in (draw(150) for _ in range(8)):
        fitted = fit_decision(few, targets, at_least_one=False)
        searched = cuts[f1(few[..., None] > cuts, targets[..., None], 0).argmax(1)]
        ours = fitted.chosen(fitted.probabilities(logits), at_least_one=False)
        scores.append([score(ours), score(logits > searched), score(logits > 0)])
    ours, *others = torch.tensor(scores).mean(0)
    assert ours > max(others)
