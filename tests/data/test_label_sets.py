"""Reading several labels a row."""

import pytest

from rondel import RondelError


def names(found):
    return ["+".join(own.names) for own in found.labels]


def notes(found):
    return "\n".join(found.reading.notes)


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (",", ['"joy, Fear,joy"', "fear", '""', '"fear,"']),
        ("|", ["joy|Fear", "fear", " ", "fear"]),
        ("space", ["joy  Fear", "fear", "", "fear"]),
        (" / ", ["joy/Fear", "fear", "", "fear"]),
        (",", ["\"['joy', 'Fear']\"", '"[""fear""]"', "[]", "['fear']"]),
        (",", ["['joy' 'Fear']", "[fear]", "[]", "['fear']"]),
    ],
)
def test_joined_cells(reading, separator, cells):
    rows = "".join(f"this is text {i},{cell}\n" for i, cell in enumerate(cells))
    found = reading("classify", "text,labels\n" + rows, label_separator=separator)
    assert names(found) == ["fear+joy", "fear", "", "fear"]
    assert ("read as none of the labels: 1 (line 4)" in notes(found)) == (cells[2] != "[]")
    assert found.preview()["first"][0]["label"] == ["fear", "joy"]


def test_a_blank_among_zeros_is_unknown(reading):
    content = "text,b,a\none two,1,no\ntwo three,0.0,\nthree four,,\nfour five,TRUE,Yes\n"
    found = reading("classify", content, label=["b", "a"])
    assert names(found) == ["b", "", "b+a"]
    assert [own.unknown for own in found.labels] == [(), ("a",), ()]
    assert "used for the others: 1 (line 3)" in notes(found)
    assert "skipped: 1 (line 4)" in notes(found)


def test_a_blank_among_ticks_is_a_zero_with_a_note(reading):
    found = reading(
        "classify", "text,a,b\none two,x,\ntwo three,,\nthree four,1,1\n", label=[*"ab"]
    )
    assert names(found) == ["a", "", "a+b"] and not any(own.unknown for own in found.labels)
    assert "blanks in 'b', read as 0 since it has no 0: 2" in notes(found)


def test_what_is_neither_yes_nor_no_is_refused(reading):
    content = "text,a,b\none two,1,0\ntwo three,0,-1\nthree four,0,1\n"
    with pytest.raises(RondelError, match=r"line 3: 'b' holds '-1'.*--missing"):
        reading("classify", content, label=[*"ab"])
    assert reading("classify", content, label=[*"ab"], missing="-1").labels[1].unknown == ("b",)
    with pytest.raises(RondelError, match="'a,b' holds ','"):
        reading("classify", 'text,"a,b",c\none two,1,0\nsix,0,1\n', label=["a,b", "c"])
    with pytest.raises(RondelError, match="is empty"):
        reading("classify", content, label="a", label_separator="")


def test_fasttext_lines_need_no_flag(reading):
    content = "__label__a one\n__label__b __label__a two, three\n__label__b four\n"
    found = reading("classify", content, "a.txt")
    assert names(found) == ["a", "a+b", "b"] and found.inputs[1] == "two, three"
    with pytest.raises(RondelError, match="line 2 has 2 labels"):
        reading("regress", content, "a.txt")


def test_a_group_has_one_set(reading):
    rows = "run,x,label\n1,0.5,a|b\n1,0.7,\n2,0.1,\n2,0.2,\n3,0.3,b\n3,0.4,{}\n"
    options = {"group": "run", "label_separator": "|"}
    assert names(reading("classify", rows.format("b"), **options)) == ["a+b", "", "b"]
    with pytest.raises(RondelError, match="changes from 'b' to 'a, b'"):
        reading("classify", rows.format("b|a"), **options)


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (["a", "b", "a,b"], "','"),
        (["a|b", "b|c", "c|a"], "'|'"),
        (["red", "big", "big red"], "space"),
        (["good", "bad", "very good", "very bad"], None),
        (["Paris, Texas", "Rome, Italy"], None),
        (["sport/golf", "sport/chess", "news"], None),
    ],
)
def test_cells_that_look_joined_get_a_note(reading, cells, advice):
    rows = "".join(f'this is text {i},"{cell}"\n' for i, cell in enumerate(cells * 3))
    found = reading("classify", "text,label\n" + rows)
    assert found.labels == cells * 3
    assert notes(found).partition("--label-separator ")[2] == (advice or "")
