"""Validation on recordings is unseen: repeats, copies, and a base model's frames."""

import numpy as np
import pandas as pd
import pytest

import rondel
from rondel.data.readers import read
from rondel.options import Options
from rondel.store.bloom import BloomFilter
from rondel.store.config import Procedure
from rondel.store.scaling import Scaling
from rondel.tasks.signals.split import split_by_means
from rondel.tasks.signals.task import RegressFrames
from rondel.tasks.splitting.holdout import NOTHING_UNSEEN, Holdout
from rondel.tasks.splitting.repeats import first_occurrences
from rondel.tasks.tag.frames import TagFrames

pytestmark = pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
TASKS = {"regress": RegressFrames, "tag": TagFrames}
OPTIONS = {"regress": {"per_frame": True}, "tag": {}}
TIME = np.arange(20_000)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def multisine(period):
    frequencies, random = np.fft.rfftfreq(period), np.random.default_rng(0)
    phases = np.exp(2j * np.pi * random.random(len(frequencies)))
    signal = np.fft.irfft(((frequencies > 0.005) & (frequencies < 0.08)) * phases, period)
    return signal / signal.std()


def firsts(*recordings):
    inputs = [np.reshape(frames, (len(frames), -1)).astype(float) for frames in recordings]
    return first_occurrences(inputs, np.zeros((sum(map(len, inputs)), 1)))


@pytest.mark.parametrize(
    "excitation",
    [multisine(1501), noise(700), np.sin(np.arange(400, 2400) ** 2 / 8000)],
    ids=["multisine", "white", "sweep"],
)
@pytest.mark.parametrize("apart", [False, True])
def test_repeats_are_found_despite_noise_gain_pauses_and_other_columns(excitation, apart):
    period = len(excitation)
    places = [np.r_[np.full(pause, -1), np.arange(period)] for pause in (300, 0, 57, 0, 120)]
    places[-1] = places[-1][: -period // 3]
    recordings = []
    for seed, (place, gain) in enumerate(zip(places, (1, 0.5, 2, 2, 1), strict=True)):
        force, other = noise(2, len(place), seed=seed)
        force = gain * excitation[place] * (place >= 0) + 0.05 * force
        recordings.append(np.c_[force, other, np.ones(len(place))])
    places = np.concatenate(places)
    origins = firsts(*recordings) if apart else firsts(np.concatenate(recordings))
    assert np.mean((origins == 300 + places)[places >= 0]) > 0.97


def test_smooth_data_that_is_pasted_is_found():
    walk = noise(1000).cumsum()
    assert firsts(np.tile(walk, 4)).tolist() == list(range(1000)) * 4


@pytest.mark.parametrize(
    "inputs",
    [
        noise(20_000, 2),
        noise(20_000, 2).cumsum(0),
        multisine(20_000),
        np.sin(2 * np.pi * TIME / 100),
        np.round(10 * np.sin(2 * np.pi * TIME / 1440)),
        np.tile(noise(24), 500) + 0.1 * noise(12_000),
        np.c_[TIME, TIME % 24, TIME // 24 % 7, TIME % 500 == 0],
        np.c_[np.ones(500), np.full(500, np.nan)],
    ],
    ids=["white", "walk", "band", "sine", "rounded sine", "daily", "calendar", "constant"],
)
def test_ordinary_data_has_no_repeats(inputs):
    assert firsts(inputs).tolist() == list(range(len(inputs)))


def recordings(count, frames, seed=0):
    """Returns a table in which each frame has a label of its own."""
    index = np.arange(count * frames)
    columns = {"u": noise(len(index), seed=seed), "y": index + 10**6 * seed}
    return pd.DataFrame(columns | {"run": index // frames + 1000 * seed})


def played(table, times, noisy=0.0):
    copies = pd.concat([table.assign(run=table["run"] + 100 * k) for k in range(times)])
    return copies.assign(u=copies["u"] + noisy * noise(len(copies), seed=9))


def data_of(task, table):
    if task == "tag":  # which takes only so many classes
        data = data_of("regress", table)
        tags = [[str(int(label)) for label in labels[:, 0]] for labels in data.labels]
        tagged = read("tag", table.assign(y=table["y"] % 2), Options(label="y", group="run"))
        tagged.labels = tags
        return tagged
    return read(task, table, Options(per_frame=True, label="y", group="run"))


def labels_of(data):
    labels = np.concatenate([np.array(part, float).ravel() for part in data.labels])
    return labels[~np.isnan(labels)]


def split(task, table, base=None):
    data = data_of(task, table)
    holdout = (
        Holdout(0, BloomFilter().added(TASKS[task].splitting.hashes(base))) if base else Holdout(0)
    )
    return TASKS[task].splitting.split(data, Options(), holdout)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("count", "pasted"), [(1, True), (3, True), (3, False), (20, False)])
@pytest.mark.parametrize("noisy", [0, 0.1])
def test_every_repeat_of_a_frame_is_on_one_side(task, count, pasted, noisy):
    table = played(recordings(count, 300), 4, noisy)
    train, valid = split(task, table.assign(run=0) if pasted else table)
    learnt, held = labels_of(train), labels_of(valid)
    assert not np.isin(held, learnt).any() and len(learnt) + len(held) == len(table)
    assert 0.09 < len(held) / len(table) < 0.21
    assert f"{300 * count:,} frames occur 4 times" in train.reading.notes[-1]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("count", "frames"), [(2, 60), (20, 10)])
def test_random_labels_of_copied_recordings_validate_near_chance(task, count, frames):
    table = recordings(count, frames).assign(y=np.sign(noise(count * frames, seed=1)))
    table = played(table.assign(**{f"u{k}": noise(len(table), seed=k) for k in range(2, 40)}), 4)
    options = {"label": "y", "group": "run", "epochs": 25, "lr": 0.03, "bptt": 20, "quiet": True}
    model = rondel.train(task, table, weight_decay=0, **options, **OPTIONS[task])
    line = model.history[-1]
    assert line["train_loss"] < 0.3
    assert line["valid_accuracy"] < 0.75 if task == "tag" else line["valid_loss"] > 0.6


def more_data(count, how):
    """Returns a table, and that table with more recordings or with longer ones."""
    frames = 6000 // count
    table = recordings(count, frames)
    if how == "longer":
        return table[table["y"] % frames < 0.8 * frames], table
    added = recordings(max(count // 5, 1), frames, seed=1)
    return table, pd.concat([table, added] if how == "after" else [added, table])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("count", [1, 3, 20])
@pytest.mark.parametrize("how", ["longer", "after", "before"])
def test_a_base_models_frames_are_not_held_out(task, count, how):
    old, new = more_data(count, how)
    base = split(task, old)[0]
    held = labels_of(split(task, new, base)[1])
    assert not np.isin(held, labels_of(base)).any() and len(held) > 0.03 * len(new)


@pytest.mark.parametrize(
    ("count", "how"), [(1, "longer"), (3, "longer"), (1, "after"), (3, "after"), (20, "after")]
)
def test_nor_are_those_of_a_released_base_model(count, how):
    old, new = more_data(count, how)
    base = RegressFrames.splitting.split(
        data_of("regress", old), Options(), Holdout(0, procedure=Procedure(random_split=True))
    )[0]
    scaling = Scaling.fit(np.concatenate(base.inputs), base.features, [])
    held = labels_of(split_by_means(data_of("regress", new), Holdout(0), scaling)[1])
    assert not np.isin(held, labels_of(base)).any() and len(held) > 0.03 * len(new)


@pytest.mark.parametrize("task", TASKS)
def test_it_is_noted_if_the_base_model_has_learnt_every_frame(task):
    table = recordings(2, 500)
    assert split(task, table, data_of(task, table))[0].reading.notes[-1] == NOTHING_UNSEEN


@pytest.mark.parametrize("task", TASKS)
def test_a_validation_file_that_repeats_the_training_data_is_noted(task, cli):
    table = recordings(1, 400).assign(y=noise(400, seed=1) > 0).astype(float)[["u", "y"]]
    table.to_csv("train.csv", index=False)
    table.assign(u=2 * table["u"] + 0.1 * noise(400, seed=2)).to_csv("again.csv", index=False)
    table.assign(u=noise(400, seed=2)).to_csv("other.csv", index=False)
    command = f"train {task} train.csv --label y --epochs 1" + " --per-frame" * (task != "tag")
    again, other = (cli(f"{command} --valid {n}.csv --out {n}") for n in ("again", "other"))
    assert "100% of it is in the training data" in again.err + again.out
    assert other.status == 0 and "training data" not in other.err + other.out
