"""The loop that all tasks share: clipping, the budget, saving and resuming."""

import json
import os
import random
import signal
from pathlib import Path

import pytest
import samples
import torch

import rondel
from rondel.options import Options
from rondel.store.claim import claimed
from rondel.store.files import read_arrays
from rondel.store.folder import Folder
from rondel.tasks.lm.task import LanguageNetwork
from rondel.training.loop import Loop
from rondel.training.optimizer import Updater, schedule

TRAIN = "train lm a.txt --hidden 16 --batch-size 4 --bptt 16 --dropout 0.2"


@pytest.fixture(autouse=True)
def text(cli):
    Path("a.txt").write_text("".join(random.Random(0).choices(["ab ", "cd ", "e\n"], k=400)))


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def history(folder):
    return [json.loads(line) for line in Path(folder, "history.jsonl").read_text().splitlines()]


def at_step(monkeypatch, number, action):
    step = Loop._step

    def watched(self, batch):
        if self.checkpoint.position.step == number:
            action(self)
        step(self, batch)

    monkeypatch.setattr(Loop, "_step", watched)


def test_the_gradient_is_clipped_by_its_norm():
    network = torch.nn.Linear(2, 1, bias=False)
    network.weight.data.zero_()
    network.weight.grad = torch.tensor([[30.0, 40.0]])
    norm, rate = Updater(network, Options(optimizer="sgd", lr=1.0, clip=5.0), False).step(99, 0.1)
    assert (norm, rate, network.weight.tolist()) == (50, 1, [[-3, -4]])


def test_the_average_follows_the_weights_and_stands_in_for_them():
    network = torch.nn.Linear(1, 1, bias=False)
    network.weight.data.zero_()
    updater, average = Updater(network, Options(optimizer="sgd", lr=1.0, clip=0.0), True), 0
    for step in range(30):
        network.weight.grad = -torch.ones(1, 1)
        updater.step(step, 0.1)
        average += (step + 1 - average) * 10 / (step + 10)
    with updater.averaged():
        assert network.weight.item() == pytest.approx(average) and 27 < average < 28
    assert network.weight.item() == 30


def test_the_average_is_what_is_validated_and_kept(tmp_path):
    model = samples.train("regress", out=tmp_path, epochs=1)
    assert min(model.history, key=lambda line: line["valid_loss"]) is model.history[-1]
    saved, _ = read_arrays(tmp_path / "resume.safetensors")
    kept = model.network.rnn.weight_ih_l0.detach().numpy()
    assert (kept == saved["updater/0.average"]).all()
    assert (kept != saved["weights/rnn.weight_ih_l0"]).any()


def test_the_schedule_warms_up_and_ends_near_zero():
    rates = [schedule(step, step / 1000) for step in (0, 100, 650, 999)]
    assert rates == pytest.approx([0.05, 1, 0.5, 0.01])


def test_the_state_is_carried_within_an_epoch_without_its_gradient(cli, monkeypatch):
    seen, forward = [], LanguageNetwork.forward

    def watched(self, batch, state):
        loss = forward(self, batch, state)
        if self.training:
            seen.append((state, loss.state))
        return loss

    monkeypatch.setattr(LanguageNetwork, "forward", watched)
    cli(f"{TRAIN} --out m --epochs 2")
    assert seen[0][0] is None and sum(before is None for before, _ in seen) == 2
    assert torch.equal(seen[1][0][1], seen[0][1][1]) and not seen[1][0][1].requires_grad


def test_the_best_validation_weights_are_kept(cli):
    Path("b.txt").write_text("ba dc \ne" * 20)
    cli(f"{TRAIN} --out m --epochs 5 --valid b.txt")
    losses = [line["valid_loss"] for line in history("m")]
    assert cli("eval m b.txt --json").json()["loss"] == pytest.approx(min(losses))
    assert min(losses) < losses[-1]


def test_a_run_without_a_budget_stops_when_validation_stalls(cli):
    Path("b.txt").write_text("ba dc \ne" * 20)
    assert "until validation stalled" in cli(f"{TRAIN} --out m --valid b.txt").err
    assert history("m")[-1]["progress"] < 0.5


def test_epochs_repeat_exactly_and_leave_the_callers_seed_alone(cli):
    state = torch.get_rng_state()
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        cli(f"{TRAIN} --out {name} --epochs 2 --seed {seed}")
    assert weights("a") == weights("b") != weights("c")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 0), (signal.SIGTERM, 22)])
def test_a_signal_saves_and_resuming_gives_the_unbroken_run(cli, monkeypatch, number, step):
    cli(f"{TRAIN} --out whole --epochs 3")
    at_step(monkeypatch, step, lambda loop: os.kill(os.getpid(), number))
    assert cli(f"{TRAIN} --out m --epochs 3").status == 128 + number
    assert rondel.load("m").task == "lm"
    assert f"Resuming at step {step + 1}" in cli("train lm a.txt --out m --resume").err
    assert weights("m") == weights("whole")
    again = cli(f"{TRAIN} --out m --epochs 3 --resume")
    assert again.status == 0 and "has finished" in again.err
    cli(f"{TRAIN} --out m --epochs 4 --resume")
    assert history("m")[-1]["epoch"] == 4


def test_what_may_not_change_on_resume(cli):
    cli(f"{TRAIN} --out m --epochs 1")
    before = weights("m")
    assert "--resume" in cli(f"{TRAIN} --out m").refusal()
    assert "--lr 0.5" in cli(f"{TRAIN} --out m --resume --lr 0.5").refusal()
    with claimed(Folder("m"), resume=True, overwrite=False):
        assert "another run" in cli(f"{TRAIN} --out m --overwrite").refusal()
    Path("a.txt").write_text(Path("a.txt").read_text().replace("e", "ff"))
    assert "training data and the validation data changed" in (
        cli(f"{TRAIN} --out m --resume --epochs 2").refusal()
    )
    assert weights("m") == before
    assert cli(f"{TRAIN} --out m --epochs 1 --overwrite").status == 0 and weights("m") != before


def test_nan_stops_the_run_and_keeps_the_last_good_model(cli, monkeypatch):
    at_step(monkeypatch, 20, lambda loop: loop.checkpoint.network.head.bias.data.fill_(torch.nan))
    message = cli(f"{TRAIN} --out m --epochs 3").refusal()
    assert "step 21" in message and "--lr" in message and "last good model is kept" in message
    assert cli("eval m a.txt --json").json()["loss"] < 3


def test_a_full_disk_leaves_the_last_good_model(cli, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    at_step(monkeypatch, 20, lambda loop: monkeypatch.setattr(os, "fsync", full))
    assert "No space left" in cli(f"{TRAIN} --out m --epochs 3").refusal()
    assert cli("eval m a.txt --json").json()["loss"] < 3
    assert not list(Path("m").glob("*.partial"))


def test_a_config_file_gives_flags_and_the_command_line_wins(cli):
    Path("c.toml").write_text('out = "m"\nhidden = 99\ncell = "gru"\nminutes = 9\nbatch-size = 2')
    assert cli("train lm a.txt --config c.toml --hidden 8 --epochs 1").status == 0
    options = rondel.load("m").options
    assert [options[name] for name in ("hidden", "cell", "batch_size")] == [8, "gru", 2]
    Path("c.toml").write_text("hiden = 3")
    assert "try 'hidden'" in cli("train lm a.txt --out n --config c.toml").refusal()
