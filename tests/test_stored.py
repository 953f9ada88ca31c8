"""What a release wrote opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import samples
from stored.record import answers, layer_answers

import rondel

pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")


@pytest.fixture(params=sorted(samples.STORED.glob("v*")), ids=lambda path: path.name)
def home(request):
    return request.param


def expected(home, name):
    stored = json.loads((home / "expected.json").read_bytes())[name]
    return {
        key: own if isinstance(own, str) else pytest.approx(own, rel=1e-4, abs=1e-4)
        for key, own in stored.items()
    }


@pytest.mark.parametrize("name", samples.CASES)
def test_a_model_predicts_as_it_did(home, name):
    assert answers(home / name, name) == expected(home, name)


def test_a_layer_file_computes_as_it_did(home):
    assert layer_answers(home / "layer.safetensors") == expected(home, "layer")


@pytest.mark.parametrize("name", samples.CASES)
def test_a_stored_run_goes_on(home, name, tmp_path, monkeypatch):
    monkeypatch.chdir(samples.DATA)
    out = shutil.copytree(home / name, tmp_path / "m")
    task, before = samples.CASES[name][0], rondel.load(out).history
    after = rondel.train(task, samples.data_of(name), out=out, resume=True, epochs=5, quiet=True)
    assert after.history[: len(before)] == before and after.history[-1]["epoch"] == 5


def test_a_newer_version_is_refused(home, cli):
    config = shutil.copytree(home / "lm", Path("m")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"format_version": 99}))
    assert "upgrade rondel" in cli("sample m").refusal()


def test_a_link_out_of_the_folder_is_not_followed(home, cli):
    weights = shutil.copytree(home / "lm", Path("m")) / "model.safetensors"
    weights.unlink()
    weights.symlink_to(home / "lm/model.safetensors")
    assert "not a plain file inside" in cli("sample m").refusal()
