"""Runs the shell commands of each page in order, on small files with the names that it uses."""

import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_models
import pandas as pd
import pytest
import torch
import typer
from pages import PAGES, ROOT, blocks
from PIL import Image
from samples import DATA, STORED

import rondel
from rondel.cli.commands import app

IMPORTS = "tests/project/test_imports.py::"
TARGETS = "tests/targets/test_targets.py::"
NO_TORCH = IMPORTS + "test_sample_and_help_need_only_numpy_safetensors_and_typer"
ONLY_LAYERS = IMPORTS + "test_the_layers_need_only_torch_and_numpy"

# The commands that are not run here, and the make target or the test that covers each.
ELSEWHERE = {
    "pip install .": "make test-install",
    'pip install ".[vision]"': "make install",
    "pip install scikit-learn": "make install",
    "pip wheel --no-deps .": "make test-versions",
    "pip install --no-deps rondel-*.whl": "make test-versions",
    "pip install numpy safetensors": NO_TORCH,
    "pip install torch numpy llvmlite": ONLY_LAYERS,
    "pip install --no-deps .": ONLY_LAYERS,
    "python grid_search.py machines": (
        "tests/from_python/test_estimators.py::test_the_example_writes_a_model_and_its_report"
    ),
    "python audio/train.py": TARGETS + "test_the_audio_example",
    "cc -O3 -march=native -I. audio/effect.c -o effect -lm": TARGETS + "test_the_audio_example",
    "./effect dry.wav out.wav": TARGETS + "test_the_audio_example",
    "cd web": TARGETS + "test_the_web_example",
    "sh build.sh": TARGETS + "test_the_web_example",
    "python -m http.server": TARGETS + "test_the_web_example",
}
MEASURED = [
    command
    for page in PAGES
    for command in re.findall("<!-- measure: (.+) -->", page.read_text("utf-8"))
]
RONDEL = re.compile(r'(?:echo "(?P<stdin>[^"]*)" \| )?rondel (?P<arguments>.*)')
IN_A_SHELL = ("torchrun ", "python examples/", "cc ", "./main", "head ", "tail ")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def commands(page):
    """A line of usage loses its optional parts, and trains a language model."""
    lines = [command.line for block in blocks(page) for command in block.commands()]
    return [re.sub(r" \[--.*\]", "", line).replace("train TASK", "train lm") for line in lines]


def covered_by(line):
    if "python benchmarks/" in line:
        return "make measure" if line in MEASURED else None
    return " ".join(line.split()[:2]) if line.startswith("make ") else ELSEWHERE.get(line)


ALL = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md"]
RUN_HERE = [page for page in ALL if not all(map(covered_by, commands(page)))]


def test_every_command_is_run_here_or_by_a_named_test_or_target():
    lines = {line for page in ALL for line in commands(page)}
    assert set(ELSEWHERE) <= lines
    for line in lines:
        if (where := covered_by(line)) is None:
            assert RONDEL.fullmatch(line) or line.startswith(IN_A_SHELL), line
        elif where.startswith("make "):
            assert f"\n{where.removeprefix('make ')}:" in (ROOT / "Makefile").read_text(), line
        else:
            file, test = where.split("::")
            assert f"\ndef {test}(" in (ROOT / file).read_text("utf-8"), line


def test_commands_have_the_arguments_and_flags_that_they_need():
    matches = [RONDEL.fullmatch(line) for page in ALL for line in commands(page)]
    calls = [shlex.split(match["arguments"]) for match in matches if match]
    assert calls
    for name, *arguments in calls:
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content, "utf-8")


def copy(source, *names):
    for name in names:
        write(name, (DATA / source).read_text("utf-8"))


def reviews():
    return pd.read_csv(DATA / "reviews.csv")


def readme():
    reviews().to_excel("reviews.xlsx", index=False)
    reviews()[["text"]].to_csv("new.csv", index=False)
    copy("reviews.csv", "held-out.csv")
    corpora()


def corpora():
    story = (DATA / "story.txt").read_text("utf-8")
    for name in ("shakespeare.txt", "plays.txt", "other.txt", "corpus.txt", "DATA"):
        write(name, story.replace("The film said", "ROMEO:").replace("The soup said", "def said"))


def caption():
    import transformers

    copy("captions.csv", "captions.txt")
    for folder in ("photos", "new-photos"):
        Path(folder).mkdir()
        for k, name in enumerate(pd.read_csv("captions.txt")["image"].unique()):
            Image.new("RGB", (32, 32), (10 * k, 0, 255 - 10 * k)).save(f"{folder}/{name}")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    # A folder of the encoder's name is taken in place of the hub's model.
    encoder = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    encoder.save_pretrained("facebook/dinov2-small")
    write("facebook/dinov2-small/preprocessor_config.json", "{}")


def cells():
    corpora()
    copy("reviews.csv", "reviews.csv")
    write("mine.py", (STORED / "cell.py").read_text("utf-8").replace("Mixed", "MyCell"))


def classify():
    Path("nsmc").mkdir()
    table = reviews().rename(columns={"text": "document"}).rename_axis("id")
    for name in ("train_sample.txt", "ratings_test_small.txt"):
        table.to_csv(f"nsmc/{name}", sep="\t")


def deployment():
    rondel.save(torch.nn.GRU(3, 2), "model.safetensors")
    shutil.copytree(STORED / "v1/lm", "MODEL")


def forecast():
    random, months = np.random.default_rng(0), np.arange(144)
    passengers = (100 + 2 * months) * (1 + np.sin(months * np.pi / 6) / 5)
    month = pd.period_range("1949-01", periods=144, freq="M")
    pd.DataFrame({"Month": month, "Passengers": passengers.round()}).to_csv(
        "airline.csv", index=False
    )
    runpy.run_path(str(ROOT / "examples/receipts.py"), run_name="__main__")
    hours = pd.DataFrame({"time": pd.date_range("2025-06-20", periods=21 * 24, freq="h")})
    hours["weather"] = random.choice(["clear", "rain"], len(hours))
    hours[-24:].to_csv("tomorrow.csv", index=False)
    hours["rentals"] = random.poisson(np.where(hours["weather"] == "rain", 20, 50))
    hours[:-24].to_csv("rentals.csv", index=False)


def inspect():
    corpora()
    shutil.copytree(STORED / "v1/lm", "MODEL")


def labels():
    table = pd.read_csv(DATA / "topics.csv")
    table["toxic"], table["threat"] = (table["label"].str.contains(w) * 1 for w in ("bad", "food"))
    table.to_csv("comments.csv", index=False)
    marked = "__label__" + table["label"].str.replace(",", " __label__")
    write("comments.txt", "".join(marked + " " + table["text"] + "\n"))


def series():
    pd.read_csv(DATA / "stores.csv").rename(columns={"city": "store"}).to_csv(
        "sales.csv", index=False
    )


class Detector(torch.nn.Module):
    """It has the inputs and outputs of Silero VAD, whose own file a tutorial exports."""

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(576, 4)

    def forward(self, input, state, sr):
        state = self.cell(input * (sr / 16000), state)
        return state[:, :1].sigmoid(), state


def streaming():
    inputs = {"input": torch.zeros(1, 576), "state": torch.zeros(1, 4), "sr": torch.tensor(16000)}
    names = list(inputs), ["output", "stateN"]
    onnx_models.export(Detector(), (*inputs.values(),), "silero_vad.onnx", *names)


def tag():
    copy("names.conll", "wnut17train.conll", "emerging.dev.conll")
    words = [("Time", "NOUN"), ("flies", "VERB"), ("fast", "ADV")]
    sentences = [[*words, (str(k), "NUM")] for k in range(30)]
    rows = ("".join(f"{word}\t{pos}\n" for word, pos in each) for each in sentences[:20])
    write("en_ewt-ud-train.upos.tsv", "\n".join(rows))
    conllu = (
        "".join(f"{k}\t{w}\t_\t{pos}" + "\t_" * 6 + "\n" for k, (w, pos) in enumerate(each, 1))
        + "\n"
        for each in sentences[20:]
    )
    write("en_ewt-ud-dev.conllu", "".join(conllu))
    shutil.copy("en_ewt-ud-dev.conllu", "text.conllu")
    reviews().rename(columns={"text": "body"}).to_csv("reviews.csv", index=False)
    sensors = (DATA / "sensors.csv").read_text("utf-8")
    write("occupancy/datatraining.txt", sensors.replace("busy", "Occupancy"))


def training():
    corpora()
    copy("reviews.csv", "new.csv")
    shutil.copytree(STORED / "v2/texts", "model")


def translate():
    pairs = pd.read_csv(DATA / "numbers.tsv", sep="\t")
    pairs.set_axis(["Q", "A"], axis=1).to_csv("ChatbotData.csv", index=False)
    for stem in ("train", "val"):
        for language, column in {"de": "source", "en": "target"}.items():
            write(f"multi30k/{stem}.{language}", "".join(pairs[column] + "\n"))


def vectors():
    copy("reviews.csv", "reviews.csv")
    # A folder of the model's name is taken in place of the hub's model.
    shutil.copytree(DATA / "table", "sentence-transformers/all-MiniLM-L6-v2")


# What makes the files that each page's reader is taken to have.
FILES = {
    "README.md": readme,
    "docs/caption.md": caption,
    "docs/cells.md": cells,
    "docs/classify.md": classify,
    "docs/data.md": lambda: copy("reviews.csv", "reviews.csv"),
    "docs/deployment.md": deployment,
    "docs/forecast.md": forecast,
    "docs/inspect.md": inspect,
    "docs/labels.md": labels,
    "docs/lm.md": corpora,
    "docs/series.md": series,
    "docs/streaming.md": streaming,
    "docs/tag.md": tag,
    "docs/training.md": training,
    "docs/translate.md": translate,
    "docs/vectors.md": vectors,
    "examples/README.md": corpora,
}


def shortened(line):
    if "rondel train " not in line:
        return line
    return re.sub(r" --(minutes|epochs) \S+", "", line) + " --epochs 1"


@pytest.mark.slow
@pytest.mark.parametrize("page", RUN_HERE, ids=name_of)
def test_a_pages_commands_run_in_order(page, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("PET_STANDALONE", "1")  # torchrun, on a free port of this machine
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    for folder in ("examples", "tests"):
        Path(folder).symlink_to(ROOT / folder)
    for block in blocks(page):
        if block.language == "c":
            write("main.c", block.text)
    if name_of(page) in FILES:
        FILES[name_of(page)]()

    for line in (shortened(line) for line in commands(page) if not covered_by(line)):
        if match := RONDEL.fullmatch(line):
            typed = io.BytesIO(f"{match['stdin'] or 'a warm film'}\n".encode())
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(typed, "utf-8"))
            status, out, err = cli(match["arguments"])
        else:
            done = subprocess.run(line, shell=True, capture_output=True, encoding="utf-8")
            status, out, err = done.returncode, done.stdout, done.stderr
        assert status == 0, f"{line}\n{err}"
        written = re.findall(r" (?:--out|--plot|--c|--onnx|-o|>) (\S+)", line)
        assert all(Path(name).exists() for name in written), line
        assert written or out or line.startswith("python examples/"), line
