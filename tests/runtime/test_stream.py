"""Streams of layers and of models, against torch on the whole sequence."""

import copy
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import samples
import torch
from compare import doubled, draw, parts, within_float32

import rondel
from rondel.runtime import Stream
from rondel.store.files import read_arrays, write_arrays


@pytest.fixture
def path(tmp_path):
    rondel.save(torch.nn.LSTM(3, 5, 2), tmp_path / "layer.safetensors")
    return tmp_path / "layer.safetensors"


def frames(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def named(y, state):
    return dict(zip("yhc", map(torch.as_tensor, [y, *parts(state)]), strict=False))


@pytest.mark.parametrize("seed", range(25))
def test_stepping_equals_the_layer(isa, seed, path):
    rng = random.Random(seed)
    steps, rows, layer = rng.randint(2, 9), rng.choice([1, 2, 7]), None
    while layer is None or layer.bidirectional:
        layer, _, state, _ = draw(rng, steps, rows, [2, 5, 16, 37])
    x, resets = torch.randn(steps, rows, layer.input_size), torch.rand(steps, rows) < 0.2
    resets[1 + steps // 2 :] = False

    def whole(own):
        dtype = next(own.parameters()).dtype
        hx = tuple(part.to(dtype) for part in state)
        with torch.no_grad(), rondel.backend("reference"):
            return named(*own.eval()(x.to(dtype), hx if len(hx) == 2 else hx[0], resets=resets))

    rondel.save(layer, path)
    stream, ys = Stream.load(path, batch=rows), []
    stream.state = [part.numpy() for part in state] if len(state) == 2 else state[0].numpy()
    for t in range(1 + steps // 2):
        stream.reset(resets[t].numpy())
        ys.append(stream.step(x[t].numpy()))
    ys.extend(stream.run(x[len(ys) :].numpy()))
    got = named(np.stack(ys), stream.state)
    within_float32(got, whole(doubled(layer)), whole(layer), steps * 100)


def test_any_array_of_numbers_is_a_frame_and_outputs_are_fresh(path):
    x = frames(4, 3)
    expected, stream = Stream.load(path).run(x), Stream.load(path)
    given = [x[0].astype(np.float64), x[1].tolist(), x[2].repeat(2)[::2], x[3].astype(">f4")]
    assert np.array_equal([stream.step(frame) for frame in given], expected)


def test_state_goes_on_in_another_process_without_torch(path):
    x, stream = frames(6, 3), Stream.load(path)
    stream.run(x[:3])
    code = (
        "import pickle, sys, rondel.runtime\n"
        "stream = rondel.runtime.Stream.load(sys.argv[1])\n"
        "stream.state, x = pickle.load(sys.stdin.buffer)\n"
        "pickle.dump(stream.run(x), sys.stdout.buffer)\n"
        "assert not {'torch', 'pandas', 'typer'} & set(sys.modules)"
    )
    sent = pickle.dumps((stream.state, x[3:]))
    python = [sys.executable, *["-S"] * sys.flags.no_site]  # the same build, under `make sanitize`
    got = subprocess.check_output([*python, "-c", code, path], input=sent)
    assert np.array_equal(pickle.loads(got), stream.run(x[3:]))


def test_two_threads_take_turns(path):
    stream, x = Stream.load(path), np.ones((200, 3), np.float32)
    with ThreadPoolExecutor(2) as pool:
        pieces = list(pool.map(stream.run, [x[:2]] * 100))
    expected = Stream.load(path).run(x).reshape(100, 2, 5)
    assert sorted(own.tolist() for own in pieces) == sorted(expected.tolist())


def test_copies_and_pickles_go_on_by_themselves(path, trained, tmp_path):
    rondel.save(rondel.Recurrent(torch.nn.GRUCell(3, 4)), whole := tmp_path / "whole")
    for source, x in [(path, frames(6, 3)), (whole, frames(6, 3)), (trained("lm"), "abcdef")]:
        stream = Stream.load(source)
        stream.run(x[:3])
        twins, sent = (
            [stream.copy(), copy.deepcopy(stream), copy.copy(stream)],
            pickle.dumps(stream),
        )
        expected, sizes = stream.run(x[3:]), (stream.input_size, stream.output_size)
        assert sizes == (1 if isinstance(x, str) else 3, expected.shape[1])
        assert all(np.array_equal(twin.run(x[3:]), expected) for twin in twins)
        del stream, twins  # so that the weights come out of the pickle
        assert np.array_equal(pickle.loads(sent).run(x[3:]), expected)


@pytest.mark.parametrize("rows", [[3, 0], 2, slice(1, None), np.arange(4) % 2 == 0, []])
def test_only_some_rows_take_a_step(path, rows):
    some, everyone, x = Stream.load(path, 4), Stream.load(path, 4), frames(4, 4, 3)
    some.step(x[0])
    everyone.step(x[0])
    before, expected = some.state, everyone.run(x[1:])[:, rows]
    got = [some.step(x[1, rows], rows=rows), *some.run(x[2:, rows], rows=rows)]
    np.testing.assert_allclose(got, expected, atol=1e-6)
    for old, new, moved in zip(before, some.state, everyone.state, strict=True):
        old[:, rows] = moved[:, rows]
        np.testing.assert_allclose(new, old, atol=1e-6)
    with pytest.raises(ValueError, match="only one frame"):
        some.step(x[0, :2], rows=[1, -3])


@pytest.mark.filterwarnings("ignore:.*missing values")
@pytest.mark.parametrize("pooling", ["last", "both"])
def test_a_classifier_gives_its_answer_so_far(tmp_path, trained, pooling):
    with pytest.raises(rondel.RondelError, match="--no-bidirectional"):
        Stream.load(trained("sequences"))
    model = samples.train("sequences", bidirectional=False, pooling=pooling, out=tmp_path / "m")
    stream, x = Stream.load(tmp_path / "m"), frames(9, 2)
    got, scaled = stream.run(x), torch.tensor(model._task.metadata.scaling.apply(x))
    expected = model.network.outputs(scaled[:, None].expand(-1, 9, -1), torch.arange(1, 10))
    np.testing.assert_allclose(got, expected.softmax(-1).detach(), atol=1e-6)
    assert [stream.labels[k] for k in got.argmax(1)] == model.predict([x[:n] for n in range(1, 10)])


@pytest.mark.filterwarnings("ignore:.*missing values")
def test_a_model_of_rows_answers_each_by_itself(trained):
    table = pd.read_csv(samples.data_of("regress"))
    got = Stream.load(trained("regress")).run(table[["area", "floor"]].to_numpy())
    expected = rondel.load(trained("regress")).predict(table)["prediction"].to_numpy()
    assert got[:, 0] == pytest.approx(expected, rel=1e-5)


def test_wrong_shapes(path):
    stream = Stream.load(path, batch=2)
    for frame in (frames(3), frames(2, 4), frames(3, 2), 1.0):
        with pytest.raises(ValueError, match=r"shape \[2, 3\], got"):
            stream.step(frame)
    with pytest.raises(ValueError, match=r"\[T, 2, 3\], got \[2, 3\]"):
        stream.run(frames(2, 3))
    for state in (frames(2, 2, 5)[:1], (frames(2, 2, 5), frames(2, 1, 5))):
        with pytest.raises(ValueError, match=r"expected shape \[2, 2, 5\] and"):
            stream.state = state
    with pytest.raises(IndexError):
        stream.reset([2])
    with pytest.raises(rondel.RondelError, match="batch: expected"):
        Stream.load(path, batch=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda w, about: about["layer"].update(cell="gru"), "damaged"),
        (lambda w, about: about["layer"].update(cell="cube"), "damaged"),
        (lambda w, about: about["layer"].update(layers=3), "damaged"),
        (lambda w, about: about["layer"].update(layers=10**12), "damaged"),
        (lambda w, about: about["layer"].update(skip="over"), "damaged"),
        (lambda w, about: about.update(format_version=99), "upgrade rondel"),
        (lambda w, about: about.clear(), "not a layer file"),
        (lambda w, about: w.pop("bias_hh_l1"), "damaged"),
        (lambda w, about: w.update(weight_ih_l1=frames(20, 4)), "damaged"),
        (lambda w, about: w.update(weight_hh_l0=frames(0, 0)), "damaged"),
        (lambda w, about: w.update(bias_ih_l0=np.zeros(20, np.int8)), "float32"),
    ],
)
def test_a_header_that_disagrees_with_its_tensors(path, damage, message):
    damage(*(stored := read_arrays(path)))
    write_arrays(path, *stored)
    with pytest.raises(rondel.RondelError, match=message):
        Stream.load(path)


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file(path, size):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(rondel.RondelError, match="damaged"):
        Stream.load(path)


def test_what_cannot_be_a_stream(path, trained):
    rondel.save(rondel.GRU(3, 5, bidirectional=True), path)
    with pytest.raises(rondel.RondelError, match="reverse direction starts at the end"):
        Stream.load(path)
    with pytest.raises(rondel.RondelError, match="classify model does not run as a stream"):
        Stream.load(trained("classify"))


def test_a_language_model_gives_evals_loss(trained):
    stream, text = Stream.load(trained("lm")), samples.data_of("lm").read_text("utf-8")
    probabilities = stream.run("\n" + text[:-1])
    loss = -np.log([p[stream.labels.index(c)] for p, c in zip(probabilities, text, strict=True)])
    figures = rondel.load(trained("lm")).evaluate(samples.data_of("lm"))
    assert loss.mean() == pytest.approx(figures["loss"], rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*missing values")
def test_a_frame_tagger_takes_raw_rows(trained):
    table, stream = pd.read_csv(samples.data_of("frames")), Stream.load(trained("frames"))
    got = np.array([stream.step(row) for row in table[["light", "noise"]].to_numpy()])
    expected = rondel.load(trained("frames")).predict(table)
    assert [stream.labels[i] for i in got.argmax(1)] == expected["prediction"].tolist()
    assert got.max(1) == pytest.approx(expected["probability"].to_numpy(), abs=1e-4)
