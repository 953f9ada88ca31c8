"""Tags that mark spans, in every usual scheme and layout."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples

import rondel
from rondel import RondelError
from rondel.data.text.spans import Scheme, Span, detect
from rondel.tasks.shared.metrics import span_f1
from rondel.tasks.tag.decoding import penalties, viterbi

INPUTS = Path(__file__).parent.parent / "inputs"
SPANS = [Span(1, 2, "PER"), Span(3, 6, "LOC"), Span(6, 7, "LOC")]
SCHEMES = {
    "IOB1": "O I-PER O I-LOC I-LOC I-LOC B-LOC",
    "IOB2": "O B-PER O B-LOC I-LOC I-LOC B-LOC",
    "IOE1": "O I-PER O I-LOC I-LOC E-LOC I-LOC",
    "IOE2": "O E-PER O I-LOC I-LOC E-LOC E-LOC",
    "BIOES": "O S-PER O B-LOC I-LOC E-LOC S-LOC",
    "BILOU": "O U-PER O B-LOC I-LOC L-LOC U-LOC",
    "BMES": "O S-PER O B-LOC M-LOC E-LOC S-LOC",
    "bare I": "O B_PER O B_LOC I I B_LOC",
    "suffix": "- PER_B - LOC_B LOC_I LOC_I LOC_B",
    "lower case": "o b-PER o b-LOC i-LOC i-LOC b-LOC",
}


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_is_read_and_written(name):
    tags = SCHEMES[name].split()
    scheme = detect([tags], bare_types=True)
    assert scheme.spans(tags) == SPANS and scheme.tags(SPANS, 7) == tags
    for other in map(str.split, SCHEMES.values()):
        assert scheme.converted(tags, scheme.of_file([other])) == other


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("O I-A I-A O I-B", 2),
        ("O O A A O B O", 2),
        ("O I I O I", 2),
        ("B M E S B E", 3),
        ("B S S B B", 0),
        ("B M M B", 0),
        ("O I I O B B", 0),
        ("E I I E I", 0),
        ("NOUN VERB O ADP", 0),
    ],
)
def test_what_marks_spans(tags, spans):
    scheme = detect([tags.split()], bare_types=True)
    assert (len(scheme.spans(tags.split())) if scheme.marks_spans else 0) == spans


@pytest.mark.parametrize("name", SCHEMES)
def test_decoding_finds_the_likeliest_tags_that_are_well_formed(name):
    scheme, rng = detect([SCHEMES[name].split()], bare_types=True), np.random.default_rng(0)
    spans = [Span(*ends, kind) for ends in [(0, 1), (1, 4), (4, 5)] for kind in ("A", "B")]
    names = sorted({scheme.outside, *scheme.tags(spans[::2], 5), *scheme.tags(spans[1::2], 5)})
    allowed = [
        path
        for path in itertools.product(range(len(names)), repeat=3)
        if (tags := [names[n] for n in path]) == scheme.tags(scheme.spans(tags), 3)
        and all(kind for _, _, kind in scheme.spans(tags))
    ]
    for logs in rng.normal(size=(30, 3, len(names))):
        best = max(allowed, key=lambda path, logs=logs: logs[range(3), path].sum())
        assert tuple(viterbi(logs, penalties(names, scheme))) == best


def test_span_f1():
    true, predicted = (
        [["I-A", "I-A", "O", "B-B"], ["B-A", "B-A"]],
        [["B-A", "I-A", "O", "B-A"], ["B-A", "I-A"]],
    )
    assert span_f1(true, predicted, Scheme("IOB2")) == pytest.approx(2 / 7)


@pytest.mark.parametrize(
    "name", ["iob1.conll", "suffix_tags.conll", "comment_with_tab.tsv", "tags_not_last.iob2"]
)
def test_a_perfect_tagger_scores_1_and_writes_the_file_back(cli, name):
    path = samples.data_of("iob1") if name == "iob1.conll" else INPUTS / name
    flags = "--epochs 12 --hidden 16 --embedding 16 --dropout 0 --lr 0.03"
    assert cli(f"train tag {path} --valid {path} --out m {flags}").status == 0
    figures = cli("eval m --json", path).json()
    assert (figures["accuracy"], figures["span_f1"]) == (1, 1)
    assert len(figures["per_class"]) == (3 if name == "iob1.conll" else 4)
    assert cli("predict m", path).out == path.read_text("utf-8")


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
def test_a_model_of_version_1_meets_another_scheme_and_goes_on_with_it(tmp_path):
    model, path = rondel.load(samples.STORED / "v1/tag"), samples.data_of("tag")
    (other := tmp_path / "io.conll").write_text(
        path.read_text("utf-8").replace("B-", "I-"), "utf-8"
    )
    figures = model.evaluate(other)
    assert set(figures["per_class"]) == {"I-LOC", "I-PER", "O"}
    assert figures["accuracy"] >= model.evaluate(path)["accuracy"]
    assert not model.predict(other)["prediction"].str.startswith("B").any()

    # It learnt IOB2 from a file in IOB1, and stored no scheme.
    out = tmp_path / "m"
    rondel.train("tag", other, out=out, epochs=1, hidden=4, quiet=True)
    config = json.loads((out / "config.json").read_bytes())
    del config["facts"]["scheme"]
    config["facts"]["classes"] = ["B-LOC", "B-PER", "O"]
    (out / "config.json").write_text(json.dumps(config))
    resumed = rondel.train("tag", other, out=out, resume=True, epochs=2, quiet=True)
    assert (
        set(resumed.predict("Ana saw Oslo")) <= {"B-LOC", "B-PER", "O"}
        and resumed._task.classes.names[0] == "B-LOC"
    )


def test_frames_that_are_in_or_out_get_no_third_class():
    frame = pd.DataFrame(
        {"x": np.arange(200) % 20, "label": np.where(np.arange(200) % 20 < 9, "I", "O")}
    )
    assert rondel.train("tag", frame, epochs=1, quiet=True)._task.classes.names == ["I", "O"]


@pytest.mark.parametrize(
    ("text", "words", "tags"),
    [
        ("# sent_id = 1\na DT x O\n# # x B-A\n\n# # x O\nb NN x B-A\n", "a # # b", "O B-A O B-A"),
        ('"## s0"\t"a b"\n"a"\t"O"\n""""\t"B-A"\n\n"b"\t"O"\n', 'a " b', "O B-A O"),
        ("O\ta\nB-A\tb\n\nO\tc\n", "a b c", "O B-A O"),
        ("TOKEN\tNE\tMISC\n# id = 1\na\tB-A\t_\n\nb\tO\t_\n", "a b", "B-A O"),
        ("# newdoc\na O\n\n#tag B-rare\n# O\n\n##ing O\n", "a #tag # ##ing", "O B-rare O O"),
        ("#id\t17\na\tO\n \tO\n\n#\tO\nb\tB-A\n", "a   # b", "O O O B-A"),
        ("1\ta\tB-A\tO\n2\tb\tI-A\tB-A\n\n1\tc\tB-A\tO\n", "a b c", "B-A I-A B-A"),
        ("a NN B-NP B-A\nb NN I-NP O\n\nc NN B-NP O\n", "a b c", "B-A O O"),
        ("1\ta\tB-A\t7\t-\n2\tb\tO\t9\t-\n\n1\tc\tO\t3\t-\n", "a b c", "B-A O O"),
        (
            "# global.columns = ID FORM NER MISC\n1-2\tab\t_\t_\n1\ta\tB-A\tx\n2\tb\tO\ty\n",
            "a b",
            "B-A O",
        ),
        ("# global.columns = FORM UPOS LEMMA\na\tDET\ta\nb\tNOUN\tb\n", "a b", "DET NOUN"),
    ],
)
def test_comments_and_columns(reading, text, words, tags):
    found = reading("tag", text, "a.txt")
    assert [" ".join(map(" ".join, side)) for side in (found.inputs, found.labels)] == [words, tags]


@pytest.mark.parametrize("name", ["sentence_per_row.tsv", "token_lists.jsonl"])
def test_a_sentence_a_row(cli, name):
    found = cli("preview tag --json", INPUTS / name).json()
    assert (found["examples"], len(found["labels"])) == (12, 4)
    flags = "--epochs 12 --hidden 16 --embedding 16 --dropout 0 --lr 0.03"
    cli(f"train tag {INPUTS / name} --valid {INPUTS / name} --out m {flags}")
    rows = rondel.load("m").predict(INPUTS / name)
    assert len(rows) == 12 and rows["prediction"].tolist() == rows.iloc[:, 1].tolist()
    Path("a.txt").write_text("we saw Zog in Port Vexa .\nZog in Lake Oolu .\n")
    assert rondel.load("m").predict(Path("a.txt"))["prediction"][1] == "B-PER O B-LOC I-LOC O"


@pytest.mark.parametrize(
    "row",
    [
        '''"['we', ',', ""Zog's""]","['O', 'O', 'B-PER']"''',
        """"['we' ',' ""Zog's""]",['O' 'O' 'B-PER']""",
        '''"we , Zog's","O,O,B-PER"''',
    ],
)
def test_lists_in_a_csv_file(reading, row):
    found = reading("tag", "id,words,ner\n" + f"1,{row}\n2,{row}\n3,{row}\n")
    assert (found.inputs[0], found.labels[0]) == (["we", ",", "Zog's"], ["O", "O", "B-PER"])


def test_lists_that_are_ambiguous_or_uneven(reading):
    line = '{"tokens": ["a", "b"], "pos_tags": [1, 2], "ner_tags": [0, 3]}\n'
    with pytest.raises(RondelError, match="it could be 'pos_tags' or 'ner_tags'"):
        reading("tag", line * 3, "a.jsonl")
    assert reading("tag", line * 3, "a.jsonl", label="ner_tags").labels[0] == ["0", "3"]
    with pytest.raises(RondelError, match="line 4: 2 words have 1 tags"):
        reading("tag", line * 3 + line.replace("0, ", ""), "a.jsonl", label="ner_tags")


@pytest.mark.parametrize(
    ("before", "after"),
    [("{w}\t_\t-", "{w}\t{t}\t-"), ("{w}\tO\tO", "{w}\t{t}\tO"), ("{w}\t{w}", "{w}\t{w}\t{t}")],
)
def test_predicted_tags_replace_no_other_column(cli, before, after):
    def text(line):
        return (
            "".join(line.format(w=w, t=t) + "\n" for w, t in [("saw", "O"), ("Zog", "B-PER")])
            + "\n"
        )

    Path("a.conll").write_text(text("{w}\t{t}\t-") * 20)
    Path("b.conll").write_text(text(before) * 2)
    cli("train tag a.conll --out m --epochs 4 --hidden 8 --lr 0.05")
    assert cli("predict m b.conll").out == text(after) * 2
