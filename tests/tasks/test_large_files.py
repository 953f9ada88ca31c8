"""`predict` a piece at a time gives what it gives on the whole file."""

from pathlib import Path

import pandas as pd
import pytest

from rondel.data import pieces

TEXTS = ["warm room", 'a "dull"\nfilm, 영화', "", "NA", "plain 007"]


def whole_and_in_pieces(cli, monkeypatch, *command):
    whole = cli(*command)
    monkeypatch.setattr(pieces, "_SIZE", 300)
    parts = cli(*command)
    assert whole.status == parts.status == 0, parts.err
    return whole, parts


@pytest.mark.parametrize(
    "saved",
    [{}, {"sep": ";", "encoding": "cp949", "lineterminator": "\r\n"}, {"encoding": "utf-16"}],
)
def test_a_table(cli, trained, monkeypatch, saved):
    pd.DataFrame({"id": range(100), "text": TEXTS * 20}).to_csv("a.csv", index=False, **saved)
    whole, parts = whole_and_in_pieces(cli, monkeypatch, "predict", trained("classify"), "a.csv")
    assert parts.out == whole.out and whole.out.count("warm room") == 20


def test_lines(cli, trained, monkeypatch):
    Path("a.txt").write_text("one two\n\nthree, four\n" * 60 + "\n" * 400 + "two\n")
    whole, parts = whole_and_in_pieces(cli, monkeypatch, "predict", trained("translate"), "a.txt")
    assert parts.out == whole.out and whole.out.count("one two") == 60


def test_lines_are_numbered_through_the_file(cli, trained, monkeypatch):
    Path("a.csv").write_text("area,floor\n" + "30,2\n" * 200 + "31,\n" + "32,1\n" * 9)
    whole, parts = whole_and_in_pieces(cli, monkeypatch, "predict", trained("regress"), "a.csv")
    assert parts.out == whole.out and "line 202" in parts.err


def test_a_cell_longer_than_a_piece(cli, trained, monkeypatch):
    Path("a.csv").write_text(f"id,text\n1,{'warm ' * 40_000}\n2,dull\n")
    whole, parts = whole_and_in_pieces(cli, monkeypatch, "predict", trained("classify"), "a.csv")
    assert parts.out == whole.out
