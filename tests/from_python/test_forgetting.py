"""Fine-tuning keeps the base model's classes, or names the data that it needs."""

import numpy as np
import pandas as pd
import pytest
import samples

import rondel
from rondel.errors import RondelError
from rondel.tasks.fine_tuning.forgetting import prior_shifts

pytestmark = pytest.mark.filterwarnings("ignore::rondel.errors.RondelWarning")

SMALL = {"hidden": 16, "epochs": 6, "batch_size": 32, "lr": 0.02, "quiet": True}
CENTRES = {"a": (0, 0), "b": (2, 0), "c": (0, 2), "rare": (6, 6), "new": (-3, -3)}


def points(seed, **counts):
    labels = [name for name, count in counts.items() for _ in range(count)]
    noise = np.random.default_rng(seed).normal(size=(len(labels), 2))
    return noise + [CENTRES[name] for name in labels], labels


def tuned(base, data, **options):
    return rondel.train(base.task, data, start_from=base, quiet=True, **{"epochs": 6} | options)


@pytest.fixture(scope="module")
def base():
    return rondel.train("classify", points(0, a=200, b=200, c=200, rare=8), **SMALL)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"new": 60}, "at least 20 of 'a', 20 of 'b', 20 of 'c', 3 of 'rare', copies"),
        ({"a": 50, "b": 50}, "at least 1 of 'c', 1 of 'rare', copies"),
        ({"a": 50, "b": 50, "c": 9, "rare": 5, "new": 5}, "at least 10 of 'c', copies"),
    ],
)
def test_data_that_lacks_old_classes_is_refused_by_their_names(base, counts, message):
    with pytest.raises(RondelError, match=message):
        tuned(base, points(1, **counts))


def test_copies_do_not_count(base):
    (x, labels), (new_x, new_labels) = points(1, a=1, b=1, c=1), points(1, new=30)
    with pytest.raises(RondelError, match="10 of 'a'"):
        tuned(base, (np.concatenate([*[x] * 40, new_x]), labels * 40 + new_labels))


@pytest.mark.parametrize(("old", "scarce", "new"), [(300, 3, 0), (300, 30, 90), (50, 50, 150)])
def test_scarce_and_rare_classes_are_kept(base, old, scarce, new):
    model = tuned(base, points(1, a=old, b=old, c=scarce, new=new), epochs=20)
    test = points(2, a=1000, b=1000, c=1000)
    assert model.evaluate(test)["accuracy"] > base.evaluate(test)["accuracy"] - 0.02
    assert model.evaluate(points(2, c=500))["accuracy"] > 0.6
    if new:
        assert model.evaluate(points(2, new=200))["accuracy"] > 0.9


def test_a_fair_sample_and_the_old_data_with_new_rows_are_taken_as_they_are():
    before = np.array([3000, 1000, 40, 0])
    for counts in ([290, 105, 5, 0], [3000, 1000, 40, 9000], [3000, 4000, 40, 0], [90, 90, 3, 0]):
        assert not prior_shifts(np.array(counts), before)[:3].any()


def test_a_tagger_names_the_tags_that_it_needs():
    def sentences(*types):
        words = [["see", *"abcdefgh" * 9, f"{kind}{n}"] for kind in types for n in range(12)]
        return words, [["O"] * 73 + [f"B-{kind}"] for kind in types for _ in range(12)]

    base = rondel.train("tag", sentences("LOC", "PER"), **SMALL | {"hidden": 4, "epochs": 1})
    with pytest.raises(RondelError, match="at least 5 of 'B-PER', copies"):
        tuned(base, sentences("LOC", "ORG"))


def marks(seed, count):
    x = np.random.default_rng(seed).normal(size=(count, 3))
    return pd.DataFrame(np.hstack([x, x > 0.5]), columns=list("xyzabc"))


@pytest.fixture(scope="module")
def two_labels():
    return rondel.train("classify", marks(0, 600), label=["a", "b"], features=list("xyz"), **SMALL)


@pytest.mark.parametrize("how", ["no column", "no example", "few examples"])
def test_of_several_labels_the_old_ones_keep_their_f1(two_labels, how):
    table, test = marks(1, 600), marks(2, 2000)
    if how == "no column":
        table = table.drop(columns="a")
    else:
        table = table.assign(a=table["a"] * (table.index < (50 if how == "few examples" else 0)))
    model = tuned(two_labels, table, label=list(table)[3:], epochs=15)
    before = two_labels.evaluate(test)["per_class"]
    after = model.evaluate(test, label=list("abc"))["per_class"]
    assert all(after[name]["f1"] > before[name]["f1"] - 0.02 for name in "ab")
    assert after["c"]["f1"] > 0.75


def test_a_new_label_needs_examples_without_it(two_labels):
    table = marks(1, 2000)
    only_c = table[table["c"] > table["a"] + table["b"]]
    with pytest.raises(RondelError, match=r"without the new label 'c'.* at least 1,"):
        tuned(two_labels, only_c, label=list("abc"))
    with pytest.raises(RondelError, match=r"without the new label 'c'.* at least \d{3},"):
        tuned(two_labels, pd.concat([only_c, table[:30]]), label=list("abc"))


def test_distilling_goes_on_after_a_crash_without_the_base_model(tmp_path):
    def crash(line):
        raise ZeroDivisionError

    table = pd.read_csv(samples.data_of("classify")).set_axis(["text", "label"], axis=1)
    table = table[["text"]].join(table["label"].str.get_dummies())
    base = rondel.train("classify", table, label=["bad", "good"], **SMALL | {"epochs": 1})
    flags = {"label": ["good", "neither"], "epochs": 2}
    whole = tuned(base, table.drop(columns="bad"), **flags)
    with pytest.raises(ZeroDivisionError):
        tuned(base, table.drop(columns="bad"), out=tmp_path, callback=crash, **flags)
    resumed = rondel.train("classify", table.drop(columns="bad"), out=tmp_path, resume=True)
    samples.assert_same_weights(resumed, whole)
