"""translate and caption."""

import io
import itertools
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import torch
from PIL import Image

import rondel
from rondel.data.readers.images import read_image
from rondel.store.vocabulary import Vocabulary
from rondel.tasks.seq2seq.decoder import STOP, WritingOptions
from rondel.tasks.seq2seq.search import search
from rondel.tasks.seq2seq.translate import TranslateNetwork

COLOURS = ["red", "green", "blue"]


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices("abcdef", k=rng.randint(1, 5))) for _ in range(count)]


@pytest.fixture(scope="module", params=[True, False], ids=["attention", "classic"])
def reverser(request):
    sources = sentences(2500, 0)
    table = pd.DataFrame({"source": sources, "target": [own[::-1] for own in sources]})
    options = {"hidden": 64, "embedding": 32, "dropout": 0, "lr": 0.01, "batch_size": 32}
    return rondel.train(
        "translate", table, attention=request.param, epochs=8, quiet=True, **options
    )


@pytest.mark.slow
def test_it_learns_to_reverse(reverser):
    sources = sentences(200, 1)
    outputs = reverser.predict(sources)
    assert np.mean([a == b[::-1] for a, b in zip(outputs, sources, strict=True)]) > 0.95


@pytest.mark.filterwarnings("ignore:sources (over twice|mostly of)")
@pytest.mark.parametrize("beam", [1, 4])
def test_an_output_does_not_depend_on_its_batch(reverser, beam):
    sources = [*sentences(20, 2), "", "a b c d e f " * 9, "unknown 낱말"]
    alone = [reverser.predict(own, beam=beam) for own in sources]
    assert reverser.predict(sources, beam=beam) == alone and alone[20] == ""


def test_beam_one_is_greedy(trained):
    """Each token is the likeliest one when the whole output so far is fed back from the start."""
    model = rondel.load(trained("translate"))
    task = model._task
    for text in ("one two", "four four three one", "two"):
        source, tokens = task.inputs([text]).pad(np.arange(1)), []
        while len(tokens) < 6 and STOP not in tokens:
            losses = {}
            for token in range(1, len(task.config.vocabularies["target"].tokens)):
                targets = torch.tensor([*tokens, token])[:, None]
                batch = source, targets, torch.tensor([len(targets)])
                losses[token] = model.network(batch, None).total.item()
            tokens.append(min(losses, key=losses.get))
        expected = task.subwords.decode([own for own in tokens if own != STOP])
        assert model.predict(text, beam=1, max_output=6) == expected


@pytest.mark.parametrize("attention", [True, False])
@torch.no_grad()
def test_a_beam_that_holds_every_output_finds_the_best(attention):
    """Three tokens, at most four of them, and a network whose weights are large and random."""
    known = Vocabulary("subword", ["", "\n", "a", "b", "c"], [1] * 5)
    options = WritingOptions(
        cell="lstm",
        hidden=6,
        embedding=6,
        layers=1,
        dropout=0.0,
        attention=attention,
        label_smoothing=0.0,
    )
    network = TranslateNetwork(options, {"source": known, "target": known}).eval()
    for parameter in network.parameters():
        parameter.normal_(std=0.8)
    sources, lengths = torch.randint(2, 5, (3, 5)), torch.tensor([3, 1, 2, 3, 2])
    outputs = [
        list(tokens) for n in range(1, 5) for tokens in itertools.product([2, 3, 4], repeat=n)
    ]

    def log_probability(row, output):
        source, targets = (
            (sources[:, [row]], lengths[[row]]),
            torch.tensor([*output, STOP])[:, None],
        )
        return -network((source, targets, torch.tensor([len(targets)])), None).total.item()

    scores = np.array([[log_probability(row, output) for output in outputs] for row in range(5)])
    steps, found = np.array([len(output) + 1 for output in outputs]), []
    for penalty in (0, 1, 3):
        found.append(
            search(network, *network.begin(sources, lengths), torch.full([5], 4), 128, penalty)
        )
        assert found[-1] == [outputs[best] for best in (scores / steps**penalty).argmax(1)]
    assert found[0] != found[-1]


def test_a_length_penalty_lengthens_outputs(cli, trained):
    def length(penalty):
        line = f"predict --beam 16 --length-penalty {penalty}"
        out = cli(line, trained("translate"), samples.data_of("translate")).out
        return pd.read_csv(io.StringIO(out))["prediction"].str.len().sum()

    assert length(0) < length(10)


def test_a_chat_in_a_pipe(cli, trained, monkeypatch):
    lines = ["one two", "", "three " * 3000]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    result = cli("predict", trained("translate"), "-")
    assert result.out.count("\n") == 3 and "--max-length" in result.err
    assert result.out.split("\n")[:2] == rondel.load(trained("translate")).predict(lines[:2])


def test_only_a_line_end_ends_a_sentence(cli):
    Path("c.en").write_text("a\tb\nc\u2028d\x85\x0c e\n\nlast\n", "utf-8")
    Path("c.ko").write_text("가\n나\n다\n끝\n", "utf-8")
    found = cli("preview translate c --source en --target ko --json").json()
    assert found["examples"] == 3 and "empty side" in str(found["notes"])
    assert "'last'" in str(found) and "'끝'" in str(found) and "'다'" not in str(found)
    Path("c.ko").write_text("가\n나\n", "utf-8")
    message = cli("preview translate c --source en --target ko").refusal()
    assert "has 4" in message and "has 2" in message


@pytest.mark.parametrize("feedback", [True, False])
def test_captions_follow_the_features(feedback):
    model = samples.train("caption", feedback=feedback, hidden=32, embedding=32, epochs=40)
    assert [own.split()[1] for own in model.predict(list(np.eye(3)))] == COLOURS
    assert model.evaluate(samples.data_of("caption"))["examples"] == 24


@pytest.fixture
def photographs(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("images").mkdir()
    for i in range(23):
        Image.new("RGB", (40 + i, 30), COLOURS[i % 3]).save(f"images/{i}.jpg")
    Path("images/22.jpg").write_bytes(b"not an image")


@pytest.mark.slow
def test_images_through_a_local_encoder(cli, photographs):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ViTModel(ViTConfig(num_hidden_layers=1, patch_size=56, **sizes)).save_pretrained("encoder")
    flags = "--images images --encoder encoder --hidden 32 --embedding 32 --epochs 40 --lr 0.02"
    result = cli(f"train caption --out m {flags}", samples.data_of("caption"))
    assert result.status == 0 and "'22.jpg'" in result.err and "'23.jpg'" in result.err
    shutil.rmtree("encoder")
    Image.new("RGB", (9, 9), "blue").save("new.png")
    assert "blue" in cli("predict m new.png").out

    child = rondel.train(
        "caption", samples.data_of("caption"), start_from="m", epochs=1, quiet=True
    )
    assert cli("train caption --from m --out n --epochs 1", samples.data_of("caption")).status == 0
    shutil.rmtree("m")
    child.save("saved")
    assert "blue" in cli("predict n new.png").out and "blue" in cli("predict saved new.png").out


def test_a_missing_extra(cli, photographs, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = cli("train caption --out m --images images", samples.data_of("caption"))
    assert "rondel[vision]" in result.refusal()


def test_greyscale_and_rotated_photographs(tmp_path):
    upright = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.rotate(90).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "turned.png", 8), upright.convert("RGB"))
