"""Entities from raw text, their scores, and the sentences that training varies."""

import io
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
from seqeval.metrics import classification_report

import rondel
from rondel import RondelError
from rondel.data.text.spans import Scheme
from rondel.data.text.splitting import Splitter
from rondel.store.vocabulary import Vocabulary
from rondel.tasks.shared.metrics import span_metrics
from rondel.tasks.tag import design
from rondel.tasks.tag.variation import Variation

COLUMNS = ["row", "start", "end", "text", "type", "probability"]
BEFORE = ["", "  ", "👩‍👩‍👧 🇰🇷 ", "cafe\u0301 ", "한글\r\n", unicodedata.normalize("NFD", "한글 ")]
QUICK = {"epochs": 8, "hidden": 16, "embedding": 16, "dropout": 0, "lr": 0.03, "quiet": True}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def conll(sentences):
    return "".join("".join(f"{w}\t{t}\n" for w, t in pairs) + "\n" for pairs in sentences)


def trained(folder, sentences):
    (folder / "a.conll").write_text(conll(sentences), "utf-8")
    rondel.train("tag", folder / "a.conll", out=folder / "m", **QUICK)
    return folder / "m"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    tagged = "we/O met/O Ann/B-PER Lee/I-PER on/O Monday/B-DAY ./O"
    sentences = [
        [pair.split("/") for pair in f"{start} {tagged}".split()]
        for start in ["", "so/O", "ah/O ,/O", *(f"{chr(0x1F600 + i)}/O" for i in range(9))] * 4
    ]
    return trained(tmp_path_factory.mktemp("words"), sentences)


@pytest.fixture(scope="module")
def characters(tmp_path_factory):
    tags = ["B-PS", "I-PS", "O", "O", "B-LC", "I-LC", "I-LC", "I-LC", "O", "O", "O", "O", "O"]
    sentences = [
        [*((c, "O") for c in start), *zip("민수는 서울 역에 갔다.", tags, strict=True)]
        for start in ["", "어제 ", "또 ", *(f"{chr(0x1F600 + i)} " for i in range(9))] * 4
    ]
    return trained(tmp_path_factory.mktemp("characters"), sentences)


def entities(table, texts):
    assert list(table.columns) == COLUMNS and table["probability"].between(0, 1).all()
    for row, start, end, text, *_ in table.itertuples(index=False):
        assert texts[row - 1][start:end] == text
    return list(zip(table["row"], table["text"], table["type"], strict=True))


@pytest.mark.parametrize("before", BEFORE)
def test_places_point_into_the_text(words, characters, before):
    text = before + "we met Ann  Lee on Monday."
    found = entities(rondel.load(words).predict(text, spans=True), [text])
    assert found[-2:] == [(1, "Ann  Lee", "PER"), (1, "Monday", "DAY")]
    for form in ("NFC", "NFD"):
        text = before + unicodedata.normalize(form, "민수는 서울 역에 갔다.")
        found = entities(rondel.load(characters).predict(["", text], spans=True), ["", text])
        assert [unicodedata.normalize("NFC", name) for _, name, _ in found[-2:]] == [
            "민수",
            "서울 역",
        ]


def test_a_file_a_column_and_stdin_agree(cli, words, monkeypatch):
    def of_stdin(text):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli(f"predict {words} - --spans")

    texts = [" we met Ann Lee on Monday.", "", 'so, we met "Ann Lee" on Monday.']
    frame, model = pd.DataFrame({"id": [7, 8, 9], "note": texts}), rondel.load(words)
    expected = model.predict(texts, spans=True)
    assert {row for row, _, _ in entities(expected, texts)} == {1, 3}
    Path("a.txt").write_bytes("\r\n".join(texts).encode())
    frame.to_csv("a.csv", index=False)
    frame.to_json("a.jsonl", orient="records", lines=True)
    outputs = [cli(f"predict {words} {name} --spans") for name in ("a.txt", "a.csv", "a.jsonl")]
    outputs.append(of_stdin("\r\n".join(texts)))
    tables = [pd.read_csv(io.StringIO(output.out)) for output in outputs]
    for table in [
        *tables,
        model.predict(frame, spans=True),
        model.predict(frame["note"], spans=True),
    ]:
        pd.testing.assert_frame_equal(table, expected, check_dtype=False, atol=1e-4)
    assert of_stdin("").out == ",".join(COLUMNS) + "\n"


def test_crlf_inside_a_cell_counts_as_two(words):
    texts = ["ah\r\n\r\nwe met Ann Lee on Monday.", "so\nah\r\nwe met Ann Lee on Monday."]
    frame = pd.DataFrame({"title": ["a\nb", "c"], "body": texts})
    frame.to_csv("a.csv", index=False, lineterminator="\r\n")
    found = entities(rondel.load(words).predict(Path("a.csv"), spans=True, text="body"), texts)
    assert {(1, "Ann Lee", "PER"), (2, "Ann Lee", "PER")} <= set(found)


def test_a_text_file_holds_sentences_without_spans_too(words):
    Path("a.txt").write_text("so, we met Ann Lee on Monday\nah, we met Ann Lee on Monday\n")
    found = rondel.load(words).predict(Path("a.txt"))["prediction"]
    assert [tags.split()[-4:] for tags in found] == [["B-PER", "I-PER", "O", "B-DAY"]] * 2


def test_a_released_tagger_finds_entities():
    model, text = rondel.load(samples.STORED / "v1/tag"), "we met Ann Lee in Oslo."
    spans = Scheme("IOB2").spans(model.predict(split := text.replace(".", " .")))
    expected = [(1, " ".join(split.split()[a:b]), kind) for a, b, kind in spans]
    assert expected and entities(model.predict(text, spans=True), [text]) == expected


def test_what_has_no_entities_is_refused(words):
    with pytest.raises(RondelError, match="has tagged words"):
        rondel.load(words).predict(words.parent / "a.conll", spans=True)
    with pytest.raises(RondelError, match="row 1 is a list"):
        rondel.load(words).predict([["Ann", "Lee"]], spans=True)
    Path("a.conll").write_text(conll([[("a", "DET"), ("cat", "NOUN")]] * 9))
    with pytest.raises(RondelError, match="needs tags such as B-PER, and this model has DET"):
        rondel.train("tag", "a.conll", epochs=1, hidden=4, quiet=True).predict("a", spans=True)


@pytest.mark.parametrize(
    ("training", "text", "tokens"),
    [
        ("it . it . it . it. it.", "(Monday.) it. 3.5, 1,200", "( Monday . ) it . 3.5 , 1,200"),
        ("mr. mr. u.s. u.s. :) :)", "Mr. Lee, U.S.:)", "Mr. Lee , U.S. :)"),
        ("'s 's do n't n't", "Ann’s don't", "Ann 's do n't"),
        ("ann's don't", "Bo's can't", "Bo's can't"),
        ("ann ' s don ' t", "Bo's can't", "Bo ' s can ' t"),
        ("well-known @ann #tag", "Jean-Luc @bo #x", "Jean-Luc @bo #x"),
        ("well - known @ #", "Jean-Luc @bo", "Jean - Luc @ bo"),
        ("see", "see http://a.b/c?d=1. a@b.org!", "see http://a.b/c?d=1 . a@b.org !"),
        ("see", "\ufeffनमस्ते👍🏽e\u0301!", "नमस्ते 👍🏽 e\u0301 !"),
        ("가 나", "가 나1", "가 나 1"),
    ],
)
def test_text_is_split_as_training_was(training, text, tokens):
    splitter = Splitter(Vocabulary.fit("word", Counter(training.split()), 100))
    assert [[token.text for token in own] for own in splitter.sentences(text)] == [tokens.split()]


def test_a_long_line_is_cut_after_a_sentence():
    splitter = Splitter(Vocabulary.fit("word", Counter(["word"]), 9))
    parts = list(splitter.sentences("we met Ann Lee on Monday. " * 400))
    assert [len(part) for part in parts] == [994, 994, 812]


@pytest.mark.filterwarnings("ignore:np.append:FutureWarning")  # as seqeval calls it
@pytest.mark.parametrize(("rule", "letters"), [("IOB2", "BI"), ("IOE2", "IE"), ("BIOES", "BIES")])
def test_scores_equal_seqeval(rule, letters):
    names = ["O", "O", *(f"{letter}-{kind}" for letter in letters for kind in ("A", "LOC"))]
    true, predicted = np.random.default_rng(0).choice(names, (2, 200, 6)).tolist()
    ours = span_metrics(true, predicted, Scheme(rule))
    theirs = classification_report(true, predicted, output_dict=True)
    assert ours["span_f1"] == pytest.approx(theirs["micro avg"]["f1-score"])
    assert list(ours["per_type"]) == ["A", "LOC"]
    for kind, scores in ours["per_type"].items():
        assert list(scores.values()) == pytest.approx(list(theirs[kind].values()))


def test_eval_shows_each_type(cli, words):
    assert cli(f"eval {words} {words.parent}/a.conll --json").json()["per_type"]["DAY"]["f1"] == 1
    assert "\nPER " in cli(f"eval {words} {words.parent}/a.conll").out


def test_too_many_tags_get_no_crf(words, monkeypatch):
    monkeypatch.setattr(design, "MOST_TAGS", 3)
    model = rondel.train("tag", words.parent / "a.conll", epochs=1, hidden=4, quiet=True)
    assert model.network.crf is None and rondel.load(words).network.crf is not None


def test_varied_sentences_keep_their_context_and_their_types():
    sentences = [["in", "New", "York", "now"], ["to", "Oslo"], ["by", "Ann"], ["at", "Rome", "x"]]
    labels = [["O", "B-L", "E-L", "O"], ["O", "S-L"], ["O", "S-P"], ["O", "B-L", None]]
    variation, random = (
        Variation(sentences, labels, Scheme("BIOES"), True),
        np.random.default_rng(0),
    )
    names = set()
    for _ in range(40):
        texts, tags = variation.drawn(random)
        assert (texts[3], tags[3]) == (sentences[3], labels[3]) and tags[2] == labels[2]
        assert (texts[0][0], texts[0][-1]) == ("in", "now") and len(texts[0]) == len(tags[0])
        assert tags[0] in (labels[0], ["O", "S-L", "O"])
        names.add(" ".join(texts[0][1:-1]))
    assert {"New York", "Oslo"} < names
