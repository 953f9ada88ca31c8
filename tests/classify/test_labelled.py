"""classify, regress and tag, from the command line and from Python."""

import io
import random
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from sklearn import metrics

import rondel
from rondel.options import Options
from rondel.tasks.shared.batches import buckets
from rondel.tasks.shared.layers import recurrent, run_layer
from rondel.tasks.splitting.holdout import random_split

FILLER = ["the", "film", "was", "and", "so", "영화가", "정말", "a", "bit"]
CUES = {"좋음": "최고다", "bad": "awful", "NA": "okay"}


def reviews(count, seed, noise=0.0):
    rng, rows = random.Random(seed), []
    for i in range(count):
        label = rng.choice(list(CUES))
        words = [*rng.choices(FILLER, k=rng.randint(2, 7)), CUES[label]]
        rng.shuffle(words)
        rows.append(
            (f"{i:03}", " ".join(words), rng.choice(list(CUES)) if rng.random() < noise else label)
        )
    return pd.DataFrame(rows, columns=["id", "text", "label"])


def table(text):
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


def feed(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def agrees_with_sklearn(figures, true, predicted):
    assert figures["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert figures["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert figures["confusion"] == metrics.confusion_matrix(true, predicted).tolist()
    report = metrics.classification_report(true, predicted, output_dict=True, zero_division=0)
    for name, own in figures["per_class"].items():
        assert list(own.values()) == pytest.approx(list(report[name].values()))


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify") / "model"
    rondel.train("classify", reviews(300, 0), out=folder, epochs=4, hidden=16, lr=0.02)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"tokens": "char", "pooling": "max", "bptt": 4},
        {"tokens": "subword", "pooling": "last", "cell": "gru", "layers": 2, "skip": "concat"},
        {"tokens": "word", "pooling": "mean", "bidirectional": False, "class_weights": True},
    ],
)
def test_texts(options, tmp_path):
    rondel.train("classify", reviews(300, 0), out=tmp_path, epochs=5, hidden=16, lr=0.02, **options)
    assert rondel.load(tmp_path).evaluate(reviews(60, 1))["accuracy"] > 0.95


def test_predict_keeps_the_rows_and_gives_evals_figures(cli, sentiment):
    given = reviews(80, 1, noise=0.3)
    given.loc[3, "text"], given.loc[4, "label"] = "", "new"
    given.to_csv("a.csv", index=False)
    found, result = (
        table(cli(f"predict {sentiment} a.csv").out),
        cli(f"eval {sentiment} a.csv --json"),
    )
    assert list(found) == ["id", "text", "label", "prediction", "probability"]
    assert found[list(given)].to_numpy().tolist() == given.to_numpy().tolist()
    agrees_with_sklearn(result.json(), found["label"], found["prediction"])
    assert "never saw" in result.err and "empty texts: 1 (line 5)" in result.err
    assert result.json()["baseline"]["accuracy"] < 0.5
    assert all(
        part in cli(f"eval {sentiment} a.csv").out
        for part in ("majority", "recall", "true \\ predicted")
    )


def test_every_way_to_ask(cli, sentiment, monkeypatch):
    model = rondel.load(sentiment)
    assert model.predict("the film was awful") == "bad"
    assert model.predict(["okay", "영화가 최고다"]) == ["NA", "좋음"] and model.predict([]) == []
    frame = model.predict(pd.DataFrame({"Text": ["so awful"], "n": [1.5]}, index=[7]))
    assert frame.loc[7, ["n", "prediction"]].tolist() == [1.5, "bad"]
    Path("a.txt").write_text("so, a bit awful\nokay, and so\n")
    assert model.predict(Path("a.txt"))["prediction"].tolist() == ["bad", "NA"]
    feed(monkeypatch, "awful\n\n정말 최고다\r\n")
    assert cli(f"predict {sentiment} -").out.split("\n")[::2] == ["bad", "좋음"]
    with pytest.warns(rondel.RondelWarning, match="first 1,000 tokens"):
        assert model.predict("awful " + "so awful " * 111_111) == "bad"


def test_output_formats_keep_text_as_text(cli, sentiment):
    texts = ["=1+1 awful", "{=A1}", "http://example.org okay"]
    pd.DataFrame({"=id": ["007", "1", "2"], "text": texts}).to_csv("a.csv", index=False)
    for suffix in ("xlsx", "parquet", "jsonl", "tsv"):
        assert cli(f"predict {sentiment} a.csv --out b.{suffix} --verbatim").status == 0
        assert table(cli(f"predict {sentiment} b.{suffix} --verbatim").out)["=id"].tolist() == [
            "007",
            "1",
            "2",
        ]
    cells = openpyxl.load_workbook("b.xlsx").active["B"]
    assert [(cell.value, cell.data_type) for cell in cells[1:]] == [(text, "s") for text in texts]
    assert "suffix" in cli(f"predict {sentiment} a.csv --out b.pdf").refusal()


def test_word_vectors_carry_over_to_words_that_training_lacks(tmp_path):
    rng = np.random.default_rng(0)
    vectors = {word: rng.normal(size=12) for word in [*FILLER, *CUES.values()]}
    vectors["Dreadful"] = vectors["awful"]
    lines = [f"{word} {' '.join(map(str, vector))}" for word, vector in vectors.items()]
    (tmp_path / "v.txt").write_text("\n".join(["13 12", *lines]), "utf-8")
    model = rondel.train(
        "classify", reviews(300, 0), vectors=tmp_path / "v.txt", epochs=6, hidden=16
    )
    assert model.predict(["the film was dreadful", "dreadful and so"]) == ["bad", "bad"]


def test_numeric_sequences_of_unequal_length(cli):
    rng = np.random.default_rng(0)
    rows = [
        (f"s{i}", 1000 + (1 if i % 2 else -1) * t + rng.normal(0, 0.1), rng.normal(), i % 2)
        for i in range(60)
        for t in range(rng.integers(4, 9))
    ]
    pd.DataFrame(rows, columns=["unit", "x", "noise", "label"]).to_csv("a.csv", index=False)
    cli("train classify a.csv --group unit --out m --epochs 8 --hidden 8")
    found, model = table(cli("predict m a.csv").out), rondel.load("m")
    assert found["unit"].tolist() == [f"s{i}" for i in range(60)]
    assert found["prediction"].tolist() == found["label"].tolist()
    assert model.network.members[0].head.out_features == 1
    assert model.predict([np.array([[1000 + t, 0] for t in range(6)])]) == ["1"]
    with pytest.raises(
        rondel.RondelError, match=r"expected frames of shape \[T, 2\], got \[4, 3\]"
    ):
        model.predict([np.zeros((4, 3))])


def test_regress_on_plain_rows(cli, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=400), "city": rng.choice(["a", "b"], 400)})
    frame["price"] = 1e6 + 1e3 * (frame["size"].abs() + 2 * (frame["city"] == "b"))
    frame.to_csv("a.csv", index=False)
    assert "use regress" in cli("train classify a.csv --label price --out m").refusal()
    cli("train regress a.csv --label price --out m --epochs 15 --hidden 32")
    frame[frame["city"] == "b"].to_csv("b.csv", index=False)
    figures, found = (
        cli("eval m b.csv --json").json(),
        pd.read_csv(io.StringIO(cli("predict m b.csv").out)),
    )
    pair = found["price"], found["prediction"]
    expected = [
        metrics.mean_absolute_error(*pair),
        metrics.mean_squared_error(*pair),
        metrics.r2_score(*pair),
    ]
    assert [figures[name] for name in ("mae", "mse", "r2")] == pytest.approx(expected)
    assert figures["r2"] > 0.9 and figures["baseline"]["r2"] < 0


def test_one_class(cli):
    reviews(30, 0).assign(label="same").to_csv("a.csv", index=False)
    assert "only the class 'same'" in cli("train classify a.csv --out m").refusal()


def entities(count, seed):
    rng, lines = random.Random(seed), ["-DOCSTART- -X- O", ""]
    for _ in range(count):
        name = [
            rng.choice("ABCDEFG") + "".join(rng.choices("aeiklmnor", k=4))
            for _ in range(rng.randint(1, 2))
        ]
        lines += [f"{word} x O" for word in rng.choices(FILLER, k=3)] + [
            f"{word} x I-PER" for word in name
        ]
        lines += ["# x O", ""]
    return "\n".join(lines)


def test_tagging_words(cli, monkeypatch):
    Path("a.conll").write_text(entities(150, 0), "utf-8")
    Path("b.conll").write_text(text := entities(30, 1), "utf-8")
    cli("train tag a.conll --out m --epochs 8 --hidden 16")
    figures, found = cli("eval m b.conll --json").json(), cli("predict m b.conll").out
    assert (
        figures["span_f1"] == 1
        and figures["baseline"]["span_f1"] < 0.1
        and figures["examples"] == 30
    )
    assert found == text and figures["accuracy"] == 1
    frame = rondel.load("m").predict(Path("b.conll"))
    agrees_with_sklearn(figures, frame["3"], frame["prediction"])
    feed(monkeypatch, "so the film Alino #\n\n")
    assert cli("predict m -").out == "O O O I-PER O\n\n"


def test_tagging_frames_remembers_the_past(cli, monkeypatch):
    x = np.random.default_rng(0).choice([-1, 1], 1500)
    frame = pd.DataFrame({"x": x + 0.5, "label": np.where(np.roll(x, 1) > 0, "after", "other")})
    frame.to_csv("a.csv", index=False)
    cli("train tag a.csv --out m --epochs 12 --bptt 16 --batch-size 4")
    figures, found = cli("eval m a.csv --json").json(), table(cli("predict m a.csv").out)
    assert figures["accuracy"] > 0.99 and figures["examples"] == 1500
    agrees_with_sklearn(figures, found["label"], found["prediction"])
    feed(monkeypatch, "\n".join(found["x"][:20]))
    assert cli("predict m -").out.split() == found["prediction"][:20].tolist()
    assert rondel.load("m")._task.metadata.scaling.means == [frame["x"][:1200].mean()]


def test_the_split_is_stratified():
    strata = ["a"] * 180 + ["b"] * 20 + ["c"]
    train, held = random_split(201, 0, strata)
    assert sorted(train + held) == list(range(201))
    assert [strata[i] for i in held] == ["a"] * 18 + ["b"] * 2


def test_buckets_hold_every_row_once_with_little_padding():
    rng = np.random.default_rng(0)
    lengths = np.append(rng.integers(1, 100, 2000), 50_000)
    found = buckets(lengths, 16, rng)
    assert sorted(np.concatenate(found)) == list(range(2001))
    assert sum(len(rows) * lengths[rows].max() for rows in found) < 1.3 * lengths.sum()


@pytest.mark.parametrize("bidirectional", [False, True])
def test_bptt_cuts_the_gradient_and_nothing_else(bidirectional):
    layer = recurrent(
        Options(cell="lstm", hidden=5, layers=2, dropout=0.0, bidirectional=bidirectional), 3
    )
    x, lengths = torch.randn(11, 3, 3, requires_grad=True), torch.tensor([11, 0, 6])
    found = run_layer(layer, x, lengths=lengths, bptt=4)
    torch.testing.assert_close(found, layer.eval()(x, lengths=lengths))
    found[0][4:8].sum().backward()
    assert x.grad[:, 0].ne(0).all(1).tolist() == [False] * 4 + [True] * 4 + [False] * 3


def test_numbers_that_are_names():
    """As a quantity, a code between two others would have a price between theirs."""
    table = pd.DataFrame({"shop": [10, 11, 12] * 40, "price": [5.0, 90.0, 7.0] * 40})
    options = {"label": "price", "categorical": "shop", "epochs": 15, "dropout": 0, "hidden": 16}
    model = rondel.train("regress", table, quiet=True, **options)
    assert model._task.metadata.scaling.features == ["shop=10", "shop=11", "shop=12"]
    assert model.predict(table[:3])["prediction"].tolist() == pytest.approx([5, 90, 7], abs=3)
    assert model.predict(table[1:2])["prediction"].item() == pytest.approx(90, abs=3)
