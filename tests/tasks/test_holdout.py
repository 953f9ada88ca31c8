"""Validation uses only what the model has not seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples

import rondel
from rondel.data.readers import read
from rondel.data.reading import Reading
from rondel.errors import FormatError
from rondel.options import Options
from rondel.store.bloom import BloomFilter
from rondel.store.config import Procedure
from rondel.store.folder import Folder
from rondel.tasks import stored_task
from rondel.tasks.fine_tuning.guess_learnt import guess_learnt
from rondel.tasks.lm.passages import find_passages, split_corpus
from rondel.tasks.splitting.holdout import Holdout, array_bytes, hashes_of, text_bytes

pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")

QUICK = {"hidden": 32, "batch_size": 64, "dropout": 0, "lr": 0.03, "quiet": True}


def hashes(numbers):
    return hashes_of(str(number).encode() for number in numbers)


def split(numbers, holdout=Holdout(0), strata=None):  # noqa: B008
    reading = Reading("data")
    parts = holdout.split(hashes(numbers), reading, strata)
    return *({numbers[i] for i in part} for part in parts), reading.notes


def sentences(count, seed=0, words=4):
    letters = np.random.default_rng(seed).choice(list("abcdefghijkl"), (count, words, 5))
    return [" ".join(map("".join, sentence)) for sentence in letters]


def coins(count):
    return np.random.default_rng(1).choice(["no", "yes"], count).tolist()


def best(model, metric):
    return max(line[f"valid_{metric}"] for line in model.history)


def test_copies_stay_on_one_side_and_are_counted():
    train, held, notes = split(list(range(500)) * 4)
    assert len(held) == 50 and train.isdisjoint(held)
    assert notes == ["copies of earlier examples: 1,500; validation uses none that training has"]


def test_each_stratum_gives_its_share():
    _, held, _ = split(range(201), strata=["a"] * 180 + ["b"] * 20 + ["c"])
    assert [sum(n < end for n in held) for end in (180, 200, 201)] == [18, 20, 20]


def test_the_split_follows_the_seed_and_not_the_order():
    held = split(range(1000))[1]
    assert split(range(999, -1, -1))[1] == held
    assert len(split(range(1000), Holdout(1))[1] & held) < 25
    assert len(split(range(2000))[1] & held) > 80


def test_a_common_example_is_always_trained_on():
    for number in split(range(100))[1]:
        assert number in split([*range(100), *[number] * 20])[0]


def test_a_few_inputs_with_many_copies_are_all_trained_on():
    train, held, notes = split(list(range(4)) * 50)
    assert len(train) == 4 and held and "only 4 distinct inputs" in notes[0]


def test_what_the_model_cannot_tell_apart_has_one_hash():
    assert text_bytes("Good .\t한") == text_bytes("good. \u1112\u1161\u11ab") != text_bytes("good")
    assert array_bytes(np.array([0, np.nan, 1])) == array_bytes(np.array([-0.0, -np.nan, 1 + 1e-9]))
    assert hashes_of([text_bytes("A text")]).tolist() == [
        11680606551174158106
    ]  # models store filters of it


def test_texts_that_differ_only_past_the_limit_are_copies(cli):
    texts = [f"{start} {end}" for start in sentences(50) for end in sentences(4, seed=1)]
    pd.DataFrame({"text": texts, "label": coins(200)}).to_csv("a.csv", index=False)
    said = cli("train classify a.csv --out m --max-length 4 --epochs 1 --hidden 4").err
    assert "copies of earlier examples: 150" in said


@pytest.mark.parametrize("kind", ["texts", "rows", "sequences"])
def test_random_classes_validate_near_chance(kind):
    x = np.random.default_rng(0).normal(size=(400, 3, 8))
    inputs = {"texts": sentences(400), "rows": list(x[:, 0]), "sequences": list(x)}[kind]
    data = np.array(inputs * 4).tolist() if kind == "texts" else np.array(inputs * 4)
    model = rondel.train("classify", (data, coins(400) * 4), epochs=8, pooling="last", **QUICK)
    assert model.history[-1]["train_loss"] < 0.4 and best(model, "accuracy") < 0.7


def test_random_tags_validate_near_chance():
    tags = np.reshape(coins(800), (200, 4)).tolist()
    words = list(map(str.split, sentences(200)))
    model = rondel.train("tag", (words * 4, tags * 4), epochs=6, **QUICK)
    assert model.history[-1]["train_loss"] < 0.55 and best(model, "accuracy") < 0.68


def test_random_pairs_validate_near_chance():
    table = pd.DataFrame({"source": sentences(100, words=2) * 4, "target": coins(100) * 4})
    model = rondel.train("translate", table, epochs=12, label_smoothing=0, **QUICK)
    last = model.history[-1]
    assert last["train_loss"] < 0.1 and last["valid_loss"] > 0.3


def test_an_overlap_with_the_validation_file_is_noted(cli):
    table = pd.DataFrame({"text": sentences(400), "label": coins(400)})
    for name, part in {"a": table[:200], "b": table[100:300], "c": table[300:]}.items():
        part.to_csv(f"{name}.csv", index=False)
    flags = "--epochs 1 --overwrite"
    said = cli(f"train classify a.csv --valid b.csv --out m {flags}").err
    assert "50% of it is in the training data too" in said
    said = cli(f"train classify c.csv --valid a.csv --from m --out n {flags}").err
    assert "the base model has learnt about 100% of it" in said
    assert "note" not in cli(f"train classify a.csv --valid c.csv --from m --out n {flags}").err


# Fine-tuning


def test_the_filter_misses_nothing_and_proves_nothing():
    learnt, others = BloomFilter(), hashes(range(-20_000, 0))
    for end in range(100, 5001, 100):
        learnt = learnt.added(hashes(range(end - 100, end)))
        assert learnt.matches(hashes(range(end))).all()
        assert 0.15 < learnt.matches(others).mean() < 0.85


@pytest.mark.parametrize("stored", [{"bits": "AAAA"}, {"bits": "é"}, {"examples": 5}])
def test_an_impossible_filter_is_damage(stored):
    with pytest.raises(FormatError):
        BloomFilter(**stored)


def test_a_base_models_examples_are_not_held_out():
    train, held, _ = split(range(1000))
    _, later, notes = split(range(1050), Holdout(0, BloomFilter().added(hashes(train))))
    assert later.isdisjoint(train) and len(later & held) > 50 and not notes
    everything = Holdout(7, BloomFilter().added(hashes(range(1000))))
    assert 0 < len(later := split(range(1050), everything)[1]) < 20 and min(later) >= 1000
    assert "has learnt all or nearly all of this data" in split(range(1000), everything)[2][0]


@pytest.mark.parametrize("valid", [None, (sentences(20, seed=2), coins(20))], ids=["split", "file"])
def test_fine_tuning_on_old_and_new_rows_validates_near_chance(valid):
    texts, labels = sentences(600), coins(600)
    flags = QUICK | {"tokens": "char", "epochs": 2}
    base = rondel.train("classify", (texts[:400], labels[:400]), valid=valid, **flags)
    assert base.evaluate((texts[:400], labels[:400]))["accuracy"] > 0.8
    data = texts[::-1], labels[::-1]
    tuned = rondel.train("classify", data, start_from=base, epochs=1, seed=5, quiet=True)
    assert best(tuned, "accuracy") < 0.68


RELEASED = "v1/classify v1/tag v1/translate v1/regress v1/sequences v2/texts v2/crf"


@pytest.mark.parametrize("name", RELEASED.split())
def test_a_released_models_examples_are_found(name, monkeypatch):
    monkeypatch.chdir(samples.DATA)
    folder = Folder(samples.STORED / name)
    base = stored_task(folder)
    data = base.read(samples.data_of(folder.path.name))
    train = base.splitting.split(
        data, base.options, Holdout(base.options.seed, procedure=Procedure(random_split=True))
    )[0]
    new = data.take(range(len(data) // 2))
    new.inputs[:] = map(changed, new.inputs)
    both = data.take([*range(len(data)), *range(len(new))])
    both.inputs[len(data) :] = new.inputs
    guessed = guess_learnt(base, folder.read_history(), both)
    assert np.isin(base.splitting.hashes(train), guessed).all()
    assert np.isin(base.splitting.hashes(new), guessed).mean() < 0.6


def changed(example):
    if isinstance(example, str):
        return example + " qzx"
    return [*example[:-1], "qzx"] if isinstance(example, list) else example + 1


# Language models


def corpus(lines, tokens="char"):
    Path("a.txt").write_text("".join(f"{line}\n" for line in lines))
    return read("lm", "a.txt", Options(tokens=tokens))


def lines_of(part):
    gap = " " * (part.kind == "word")
    return {line.strip() for line in gap.join(part.tokens[n] for n in part.numbers).split("\n")} - {
        ""
    }


@pytest.mark.parametrize("tokens", ["char", "word"])
@pytest.mark.parametrize("words", [1, 4])
def test_a_lines_copies_are_not_on_both_sides(cli, tokens, words):
    data = corpus(np.random.default_rng(0).permutation(sentences(300, words=words) * 4), tokens)
    train, held = map(lines_of, split_corpus(data, Holdout(0)))
    assert train.isdisjoint(held) and 25 < len(held) < 35 and len(train | held) == 300
    assert "copies of earlier lines or sentences: 900" in data.reading.notes[0]


def test_a_language_model_is_not_validated_on_its_base_models_text(cli):
    old = split_corpus(corpus(sentences(500)), Holdout(0))[0]
    base = BloomFilter().added(find_passages(old).hashes)
    held = split_corpus(corpus(sentences(50, seed=1) + sentences(500)), Holdout(0, base))[1]
    assert len(held) > 300 and lines_of(held).isdisjoint(lines_of(old))


@pytest.mark.parametrize("old_first", [True, False])
def test_a_released_language_models_text_is_found(cli, old_first):
    old, new = sentences(300), [line.replace("a", "b") for line in sentences(300, seed=1)]
    corpus(old)
    base = rondel.train("lm", "a.txt", epochs=1, hidden=4, quiet=True)._task
    data = corpus(old + new if old_first else new + old)
    guessed = np.isin(find_passages(data).hashes, guess_learnt(base, [], data))
    assert guessed[:: 1 if old_first else -1][:300].all() and guessed.sum() < 340


def test_a_word_of_one_line_is_not_stored(cli):
    lines = [f"{line} is a line" for line in sentences(50)] + ["call 5550123 or 5550123 now"] * 3
    corpus(lines[::-1])
    cli("train lm a.txt --out m --tokens word --epochs 1")
    assert json.loads(Path("m/vocabulary.json").read_text())["tokens"]["tokens"] == [
        *("", "\n", "a", "is", "line")
    ]
    assert cli("sample m --length 20").status == 0


# Paths


def test_a_folder_names_no_path_and_finds_its_features_beside_the_data(tmp_path):
    home = shutil.copytree(samples.DATA, tmp_path / "alice")
    shutil.copy(samples.STORED / "cell.py", home)
    cell = f"{home}/cell.py:{samples.ALL['own_lm'][2]['cell'].rpartition(':')[2]}"
    features = home / Path(samples.ALL["caption"][2]["features"]).name
    data = home / Path(samples.data_of("caption")).name
    flags = {"features": features, "cell": cell, "hidden": 8, "epochs": 1, "quiet": True}
    rondel.train("caption", data, out=home / "base", **flags)
    rondel.train("caption", data, out=tmp_path / "m", start_from=home / "base", **flags)
    rondel.train("caption", data, out=tmp_path / "m", resume=True, **flags | {"epochs": 2})
    for file in (tmp_path / "m").iterdir():
        assert b"alice" not in file.read_bytes()
    assert rondel.load(tmp_path / "m").evaluate(data)["examples"] > 0


@pytest.mark.parametrize("name", ["lm", "forecast"])
def test_a_few_training_lines_as_validation_data_are_noted(name, cli, tmp_path):
    data = samples.data_of(name)
    lines = data.read_text("utf-8").splitlines(keepends=True)
    (tmp_path / data.name).write_text("".join(lines[: 12 if name == "lm" else 40]), "utf-8")
    said = cli("", *samples.arguments(name, epochs=1, valid=data.name, out="m")).err
    assert "100% of it is in the training data" in said


def test_copies_give_no_label_away(reading):
    rows = np.random.default_rng(0).normal(size=(40, 3)).repeat(4, 0)
    text = "x,z,y\n" + "".join(f"{x},{z},{int(y > 0)}\n" for x, z, y in rows)
    assert not any("away" in note for note in reading("classify", text, label="y").reading.notes)
