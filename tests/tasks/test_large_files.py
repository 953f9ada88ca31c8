"""`predict` a piece at a time gives what it gives on the whole file."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rondel.data.tables import pieces

TEXTS = ["warm room", 'a "dull"\nfilm, 영화', "", "NA", "plain 007"]


def in_pieces(cli, monkeypatch, *command):
    """The run in pieces, once it is found to agree with the run on the whole."""
    whole = cli(*command)
    monkeypatch.setattr(pieces, "_SIZE", 300)
    parts = cli(*command)
    assert whole.status == parts.status == 0, parts.err
    ours, wanted = (
        pd.read_csv(io.StringIO(own.out), dtype=str, na_filter=False, skip_blank_lines=False)
        for own in (parts, whole)
    )
    # A product's last bits depend on how many rows share it, and a probability has six decimals.
    for name in {"probability", "prediction"} & set(wanted):
        if wanted[name].str.fullmatch(r"[-\d.]*").all():
            a, b = (pd.to_numeric(own.pop(name)) for own in (ours, wanted))
            np.testing.assert_allclose(a, b, rtol=8 * np.finfo(np.float32).eps, atol=1e-6)
    pd.testing.assert_frame_equal(ours, wanted)
    return parts


@pytest.mark.parametrize(
    "saved",
    [{}, {"sep": ";", "encoding": "cp949", "lineterminator": "\r\n"}, {"encoding": "utf-16"}],
)
def test_a_table(cli, trained, monkeypatch, saved):
    pd.DataFrame({"id": range(100), "text": TEXTS * 20}).to_csv("a.csv", index=False, **saved)
    parts = in_pieces(cli, monkeypatch, "predict", trained("classify"), "a.csv")
    assert parts.out.count("warm room") == 20


def test_lines(cli, trained, monkeypatch):
    Path("a.txt").write_text("one two\n\nthree, four\n" * 60 + "\n" * 400 + "two\n")
    parts = in_pieces(cli, monkeypatch, "predict", trained("translate"), "a.txt")
    assert parts.out.count("one two") == 60


def test_lines_are_numbered_through_the_file(cli, trained, monkeypatch):
    Path("a.csv").write_text("area,floor\n" + "30,2\n" * 200 + "31,\n" + "32,1\n" * 9)
    parts = in_pieces(cli, monkeypatch, "predict", trained("regress"), "a.csv")
    assert "line 202" in parts.err


def test_a_cell_longer_than_a_piece(cli, trained, monkeypatch):
    Path("a.csv").write_text(f"id,text\n1,{'warm ' * 40_000}\n2,dull\n")
    parts = in_pieces(cli, monkeypatch, "predict", trained("classify"), "a.csv")
    assert parts.out.count("warm") == 40_000
