"""The linear path beside a text classifier, probabilities and explanations."""

import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import samples
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

import rondel
from rondel.data.text.ngrams import ngrams_of
from rondel.tasks.classify import linear_path
from rondel.tasks.classify.explanation import heaviest_words
from rondel.tasks.classify.linear_path import LinearPath, TextNgrams, fitted_shares
from rondel.tasks.splitting.holdout import Holdout

CUES = {"joy": ["lovely", "최고"], "anger": ["awful", "짜증"], "fear": ["scary", "무섭다"]}
FILLERS = ["the", "film", "영화", "was", "정말", "we", "saw", "today", "그냥", "😀"]
QUICK = {"hidden": 8, "embedding": 8, "epochs": 2, "quiet": True}


def comments(count, seed=0):
    random, rows = np.random.default_rng(seed), []
    for label in random.choice(list(CUES), count):
        words = [cue := random.choice(CUES[label]), *random.choice(FILLERS, random.integers(2, 7))]
        rows.append((" ".join(random.permutation(words)), label, cue))
    return pd.DataFrame(rows, columns=["text", "label", "cue"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("m")
    rondel.train("classify", comments(90)[["text", "label"]], out=out, **QUICK)
    return out


def test_a_text_has_each_of_its_own_ngrams_once():
    (together,), (alone,) = ngrams_of(["ab AB", "", "가"]), ngrams_of(["가"])
    grams = {" ab ab "[i : i + n] for n in range(1, 5) for i in range(8 - n)}
    # Of " 가 ": a word, 5 runs of characters, and 9 of letters.
    assert together.counts.tolist() == [2 + len(grams), 0, 1 + 5 + 9]
    assert together.keys[-15:].tolist() == alone.keys.tolist()
    assert next(ngrams_of(["\u1100\u1161"])).keys.tolist() == alone.keys.tolist()


def test_the_fit_is_logistic_regression(monkeypatch):
    monkeypatch.setattr(linear_path, "_telling", lambda counts: torch.ones(len(counts)))
    texts, labels = list(comments(60).text), torch.randint(3, [60])
    keys = TextNgrams(texts).commonest(3).fitted
    path = LinearPath(len(keys), 3)
    path.know(keys)
    numbers = path.numbers(TextNgrams(texts))
    path.fit_idf(numbers, len(texts))
    path.fit(
        numbers, F.one_hot(labels).float(), lambda x: F.cross_entropy(x, labels, reduction="sum")
    )
    x = path._matrix(numbers) @ torch.eye(len(keys) + 1)
    # Weights do what C=2.5 does, a parameter that newer versions of scikit-learn have renamed.
    regression = LogisticRegression(tol=1e-8, max_iter=1000).fit(x, labels, sample_weight=2.5)
    expected = regression.predict_proba(x)
    np.testing.assert_allclose(path.logits(numbers).softmax(1), expected, atol=2e-3)


def test_shares_undo_overconfidence_and_leave_out_noise():
    true = 2 * torch.randn(4000, 3)
    labels = true.softmax(1).multinomial(1)[:, 0]
    paths = torch.stack([torch.randn(4000, 3), 2 * true])
    noise, share = fitted_shares(
        paths, lambda x: F.cross_entropy(x, labels, reduction="sum"), torch.tensor([0.25, 1.0])
    )
    assert noise < 0.1 and share == pytest.approx(0.5, abs=0.04)


def test_two_epochs_of_little_data_suffice_and_the_cue_explains(folder):
    new = comments(60, seed=1)
    found = rondel.load(folder).predict(new, explain=True, probabilities=True)
    assert list(found.prediction) == list(new.label)
    assert [words.split()[0] for words in found.explanation] == list(new.cue)
    every = found[[f"probability_{name}" for name in sorted(CUES)]]
    np.testing.assert_allclose(every.sum(axis=1), 1, atol=1e-5)
    assert list(every.max(axis=1)) == list(found.probability)


def keys_of(*texts):
    return set(np.concatenate([chunk.keys for chunk in ngrams_of(texts)]).tolist())


def stored_keys(model):
    return set(model.network.linear.keys[1:].tolist())


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_the_training_texts_ngrams_are_extracted_once(folder, fine_tuned, monkeypatch):
    sizes, table = [], comments(30)[["text", "label"]]
    monkeypatch.setattr(linear_path, "ngrams_of", lambda t: sizes.append(len(t)) or ngrams_of(t))
    base = folder if fine_tuned else None
    rondel.train("classify", table, valid=table[:10], start_from=base, **QUICK)
    assert sizes == [30, 10]


def test_the_linear_path_never_learns_the_validation_part():
    table = comments(60)[["text", "label"]]
    model = rondel.train("classify", table, **QUICK)
    train, _ = model._task.splitting.split(model._task.read(table), model._task.options, Holdout(0))
    alone = rondel.train("classify", (train.inputs, train.labels), valid=table, **QUICK)
    assert torch.equal(model.network.linear.weight, alone.network.linear.weight)


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_only_ngrams_of_two_distinct_texts_are_stored(folder, fine_tuned):
    table = comments(30)[["text", "label"]]
    table.loc[:4, "text"] = ["call 5550199", "Call  5550199", "call 5550199", "qq film", "qq the"]
    model = rondel.train(
        "classify", table, valid=table, start_from=folder if fine_tuned else None, **QUICK
    )
    assert not stored_keys(model) & keys_of("5550199") - keys_of(*FILLERS)
    assert keys_of("qq") <= stored_keys(model)


@pytest.mark.parametrize("totals", [[60], [60, 200], [60, 77, 1000]])
@pytest.mark.parametrize("least", [1, 2])
def test_the_idf_tells_what_was_seen_once_in_any_round_of_fine_tuning(totals, least):
    counts = torch.arange(least, 50).repeat(len(totals))
    path = LinearPath(len(counts), 1)
    path.idf[1:] = (
        1 + ((1 + torch.tensor(totals).repeat_interleave(50 - least)) / (1 + counts)).log()
    )
    assert path.seen_once(int(0.9 * totals[-1])).equal(counts == 1)


def test_fine_tuning_drops_the_rare_ngrams_of_a_released_model():
    base = rondel.load(samples.STORED / "v2/texts")
    table = pd.read_csv(samples.data_of("texts"))
    keys, counts = np.unique(next(ngrams_of(list(table.text))).keys, return_counts=True)
    once = set(keys[counts == 1].tolist())
    assert once and once <= stored_keys(base)
    model = rondel.train("classify", table, start_from=base, epochs=1, quiet=True)
    assert stored_keys(model) == stored_keys(base) - once


@pytest.mark.parametrize("texts", [["lovely film", "", "정말 짜증 " * 30, "zzz"], [""]])
def test_the_graph_has_both_paths(folder, texts, tmp_path_factory):
    model, path = rondel.load(folder), tmp_path_factory.getbasetemp() / "texts.onnx"
    if not path.exists():
        rondel.to_onnx(model, path)
    (found,) = onnxruntime.InferenceSession(path).run(None, model.onnx_inputs(texts))
    expected = model.predict(texts, probabilities=True).filter(like="probability_")
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_lines_of_stdin_give_a_table(folder, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"so awful\n\n=lovely\n")))
    found = pd.read_csv(io.StringIO(cli("predict --explain", folder, "-").out))
    assert list(found) == ["text", "prediction", "probability", "explanation"]
    assert found.explanation.fillna("").tolist() == ["awful", "", "'=lovely"]


def test_several_labels_are_explained_too():
    a, b = comments(120), comments(120, seed=1)
    table = pd.DataFrame({"text": a.text + " " + b.text, "label": a.label + "," + b.label})
    model = rondel.train("classify", table, label_separator=",", **QUICK)
    (found,) = model.predict("we saw the lovely 무섭다 film", explain=True).itertuples()
    assert found.prediction == "fear,joy"
    assert set(found.explanation.split()) == {"lovely", "무섭다"}


def test_a_released_model_explains_and_one_of_numbers_refuses(cli):
    found = rondel.load(samples.STORED / "v1/classify").predict(
        samples.data_of("classify"), explain=True
    )
    assert all(set(row.explanation.split()) <= set(row.text.split()) for row in found.itertuples())
    assert found.explanation.str.len().mean() > 2
    result = cli("predict --explain", samples.STORED / "v1/sequences", samples.data_of("sequences"))
    assert "reads numbers" in result.refusal()


def test_a_long_text_is_searched_in_few_trials():
    tried = []

    def support(texts, rows):
        tried.extend(texts)
        return np.array([2.0 * ("w777" in text.split()) + ("世界" in text) for text in texts])

    long = " ".join(f"w{i}" for i in range(3000))
    assert heaviest_words([long + " 你好世界", "none"], support) == [["w777", "世界"], []]
    assert len(tried) < 200
