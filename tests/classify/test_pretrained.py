"""--vectors with a model's token table: from folders made here, and from a mocked hub."""

import json
import random
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import rondel
from rondel.data.text.pieces import PIECES, Located, encode_pieces
from rondel.data.text.token_features import locate
from rondel.store.folder import TOKEN_TABLE
from rondel.tasks import pretrained
from rondel.tasks.pretrained import find_table

FILLER = ["the", "film", "was", "and", "so", "a", "bit"]
SEEN = {"good": ["great", "fine", "lovely"], "bad": ["awful", "poor", "dull"]}
UNSEEN = {"good": "superb", "bad": "dreadful"}
TOKENS = ["[UNK]", *FILLER, *SEEN["good"], *SEEN["bad"], *UNSEEN.values(), "##ly", "!", "영화"]
QUICK = {"epochs": 1, "hidden": 8, "quiet": True}


def vectors(seed=0):
    """Words of one sentiment lie close together."""
    table = torch.randn(len(TOKENS), 16, generator=torch.Generator().manual_seed(seed))
    for label, words in SEEN.items():
        rows = [TOKENS.index(word) for word in [*words, UNSEEN[label]]]
        table[rows] = 2 * table[rows[0]] + 0.2 * table[rows]
    return table


def model_folder(path, tensors=None):
    path.mkdir(parents=True)
    tokenizer = Tokenizer(models.WordPiece({t: n for n, t in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.enable_truncation(2)  # as published tokenisers have, for their transformers
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(path / "tokenizer.json"))
    tensors = tensors or {"embeddings.word_embeddings.weight": vectors()}
    save_file(tensors | {"position.weight": torch.ones(99, 16)}, path / "model.safetensors")
    return path


@pytest.fixture
def source(tmp_path):
    return model_folder(tmp_path / "source")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Serves `tmp_path/hub/OWNER/MODEL`, and lists the files that were asked for."""
    asked = []

    def download(name, file):
        asked.append(file)
        if not (tmp_path / "hub" / name).exists():
            raise errors.LocalEntryNotFoundError("offline")
        if not (path := tmp_path / "hub" / name / file).exists():
            raise errors.EntryNotFoundError(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: None)
    return asked


def reviews(count=200):
    rng, rows = random.Random(0), []
    for label in rng.choices(list(SEEN), k=count):
        words = [*rng.choices(FILLER, k=rng.randint(2, 5)), rng.choice(SEEN[label])]
        rows.append((" ".join(rng.sample(words, len(words))), label))
    return pd.DataFrame(rows, columns=["text", "label"])


def spelt(table, *texts):
    return ["+".join(table.tokens[n] for n in row if n) for row in encode_pieces(table, texts)]


def test_each_token_gets_the_pieces_that_lie_in_it(source):
    table = find_table(str(source))
    texts = ["😀 Poorly,\r\nso  FINE!", "", " \ud800 영화", "a" + "ly" * PIECES]
    assert spelt(table, *(locate(text, "word") for text in texts)) == [
        *("[UNK]", "poor+##ly", "[UNK]", "so", "fine", "!"),
        *("[UNK]", "영화"),
        "a" + "+##ly" * (PIECES - 1),
    ]
    characters = ["영화", "영화", "", "so", "so", "##ly", "##ly"]
    assert spelt(table, locate("영화  Soly", "char")) == characters
    assert spelt(table, Located.joining(["so", "", "a bit"], " ")) == ["so", "", "a+bit"]
    assert encode_pieces(table, []).shape == (0, PIECES)


@pytest.mark.parametrize(
    "name", ["embeddings", "embedding.weight", "transformer.wte.weight", "shared.weight"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_is_kept_to_within_a_rounding(tmp_path, name, dtype):
    given = vectors().to(dtype)
    table = find_table(str(model_folder(tmp_path / "m", {name: given})))
    centred = (given.double() - given.double().mean(0)).numpy()
    kept = table.rows * table.scales[:, None]
    assert not kept[0].any()
    error = np.abs(kept[1:] - centred / np.sqrt((centred**2).mean()))
    assert (error <= 0.501 * table.scales[1:, None]).all()


def test_an_added_token_that_the_table_lacks_has_no_vector(source, tmp_path):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens(["<image>"])
    tokenizer.save(str(source / "tokenizer.json"))
    located = Located.joining(["so", "<image>", "fine"], " ")
    assert spelt(find_table(str(source)), located) == ["so", "", "fine"]
    rondel.train("classify", reviews(), vectors=source, out=tmp_path / "m", **QUICK)
    assert rondel.load(tmp_path / "m").predict(["so <image> fine"])[0] in SEEN


def test_a_static_model_may_share_rows_and_weigh_tokens(tmp_path):
    mapping, weights = torch.arange(len(TOKENS)) % 5, torch.linspace(1, 2, len(TOKENS))
    short = {"embeddings": vectors()[:5], "mapping": mapping, "weights": weights}
    model_folder(tmp_path / "short", short)
    model_folder(
        tmp_path / "full/0_StaticEmbedding",
        {"embedding.weight": vectors()[mapping] * weights[:, None]},
    )
    assert len({find_table(str(tmp_path / name)).checksum() for name in ("short", "full")}) == 1


def test_only_the_shard_with_the_table_is_downloaded(tmp_path, hub):
    folder = model_folder(tmp_path / "hub/some/model", {"model.embed_tokens.weight": vectors()})
    (folder / "model.safetensors").rename(folder / "2.safetensors")
    shards = {"lm_head.weight": "1.safetensors", "model.embed_tokens.weight": "2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert find_table("some/model").tokens[1:] == TOKENS
    assert "2.safetensors" in hub and "1.safetensors" not in hub


@pytest.mark.parametrize("tokens", ["word", "char", "subword"])
def test_words_that_training_lacks_get_their_vectors_offline(tmp_path, hub, tokens):
    model_folder(tmp_path / "hub/some/model")
    options = QUICK | {"epochs": 5, "tokens": tokens, "vectors": "some/model"}
    rondel.train(
        "regress",
        reviews().map(lambda cell: {"good": 1, "bad": -1}.get(cell, cell)),
        out=tmp_path / "m",
        **options,
    )
    shutil.rmtree(tmp_path / "hub")
    hub.clear()
    good, bad = rondel.load(tmp_path / "m").predict([f"the film was {w}" for w in UNSEEN.values()])
    assert good > 0.5 and bad < -0.5
    assert not hub


def test_the_table_is_written_once_and_resuming_needs_no_source(cli, source):
    reviews().to_csv("a.csv", index=False)
    cli(f"train classify a.csv --out m --vectors {source} --epochs 1 --hidden 8")
    table, expected = Path("m", TOKEN_TABLE), find_table(str(source)).checksum()
    written = table.stat().st_ino, table.stat().st_mtime_ns
    shutil.rmtree(source)
    assert "Resuming at step" in cli("train classify a.csv --out m --resume --epochs 2").err
    assert (table.stat().st_ino, table.stat().st_mtime_ns) == written
    for file in ("model", "resume"):
        assert not [name for name in load_file(f"m/{file}.safetensors") if "pretrained" in name]
    assert find_table("m").checksum() == expected  # so a model can lend its table to another


def test_overwriting_replaces_or_removes_the_table_and_spares_a_stranger(source, tmp_path):
    out, other = tmp_path / "m", model_folder(tmp_path / "other", {"embeddings": vectors(1)})
    for folder in (source, other):
        rondel.train("classify", reviews(40), out=out, vectors=folder, overwrite=True, **QUICK)
        assert find_table(str(out)).checksum() == find_table(str(folder)).checksum()
    rondel.train("classify", reviews(40), out=out, overwrite=True, **QUICK)
    assert not (out / TOKEN_TABLE).exists()
    (out / TOKEN_TABLE).write_text("mine")
    with pytest.raises(rondel.RondelError, match="would be lost"):
        rondel.train("classify", reviews(40), out=out, vectors=source, overwrite=True, **QUICK)
    assert (out / TOKEN_TABLE).read_text() == "mine"


def test_a_damaged_missing_or_swapped_table_is_refused(source, tmp_path):
    rondel.train("classify", reviews(40), out=tmp_path / "m", vectors=source, **QUICK)
    whole = (path := tmp_path / "m" / TOKEN_TABLE).read_bytes()
    find_table(str(model_folder(tmp_path / "other", {"embeddings": vectors(1)}))).write(path)
    for content in (path.read_bytes(), whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), None):
        path.write_bytes(content) if content else path.unlink()
        with pytest.raises(rondel.RondelError, match="is damaged"):
            rondel.load(tmp_path / "m")


@pytest.mark.parametrize(
    "name", ["glove.txt", "glove", "nowhere/glove.vec", "source/glove", "./a/b", "a/b/c", "~/nil"]
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(cli, source, hub, name):
    reviews(40).to_csv("a.csv", index=False)
    assert "no such file" in cli(f"train classify a.csv --out m --vectors {name}").refusal()
    assert not hub and not Path("m").exists()


def test_offline_the_refusal_says_what_to_do():
    with pytest.raises(rondel.RondelError, match=r"^--vectors: some/model is no .* or copy"):
        rondel.train("classify", reviews(40), vectors="some/model", **QUICK)


def test_a_table_for_another_language_gets_a_warning(source):
    with pytest.warns(rondel.RondelWarning, match="a multilingual one"):
        rondel.train("classify", reviews().replace("a|o", "ø", regex=True), vectors=source, **QUICK)


def test_unusable_models_are_refused(source, tmp_path, monkeypatch):
    def refused(path, message):
        with pytest.raises(rondel.RondelError, match=message):
            find_table(str(path))

    wrong = {
        "known as a table": {"other": vectors()},
        "tokeniser has 19 tokens, and its table 18": {"embeddings": vectors()[1:]},
        "is no table": {"embeddings": vectors()[0]},
        "NaN": {"embeddings": vectors() / 0},
        "all alike": {"embeddings": vectors() * 0},
    }
    for number, (message, tensors) in enumerate(wrong.items()):
        refused(model_folder(tmp_path / str(number), tensors), message)
    refused(source / "model.safetensors", "name its folder")
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "_MOST_NUMBERS", 100)
        refused(source, "the limit is 100")
    (source / "tokenizer.json").write_text("{}")
    refused(source, "cannot use")
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    refused(source, "other formats are not read")
    (source / "tokenizer.json").unlink()
    refused(source, "has no tokenizer.json")


@pytest.mark.parametrize("characters", [False, True])
def test_a_tagger_finds_words_that_training_lacks(source, tmp_path, characters):
    def tagged(text):
        for word in text.split():
            kind = next((k for k in SEEN if word in (*SEEN[k], UNSEEN[k])), None)
            for i, token in enumerate(word if characters else [word]):
                yield token, f"{'I' if i else 'B'}-{kind}" if kind else "O"
            if characters:
                yield " ", "O"

    lines = ["".join(f"{t}\t{tag}\n" for t, tag in tagged(text)) for text in reviews().text]
    (tmp_path / "a.conll").write_text("\n".join(lines))
    options = QUICK | {"epochs": 3, "hidden": 16, "batch_size": 8, "lr": 0.01}
    rondel.train("tag", tmp_path / "a.conll", vectors=source, out=tmp_path / "m", **options)
    shutil.rmtree(source)
    for word in UNSEEN.values():
        tokens, tags = map(list, zip(*tagged(f"so {word} film"), strict=True))
        assert rondel.load(tmp_path / "m").predict([tokens, []]) == [tags, []]


@pytest.mark.slow
def test_the_graph_and_the_report_of_a_classifier(source, tmp_path):
    model = rondel.train("classify", reviews(), vectors=source, **QUICK | {"epochs": 8})
    texts = [f"so {word}" for word in UNSEEN.values()] + ["a bit poorly and so dull !"]
    assert model.predict(texts) == ["good", "bad", "bad"]
    rondel.to_onnx(model, tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, model.onnx_inputs(texts))
    expected = model.predict(pd.DataFrame({"text": texts}))["probability"]
    np.testing.assert_allclose(found.max(1), expected, atol=1e-5)
    model.inspect(reviews(20), out=tmp_path / "report.html")
    assert "lovely" in (tmp_path / "report.html").read_text("utf-8")
