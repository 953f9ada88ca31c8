"""ONNX files as streams and headers."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import external_data_helper, helper
from onnx_models import (
    DETECTOR_OPTIONS,
    detector,
    export,
    from_text,
    from_torch,
    run,
    stateful_keras,
)
from torch import nn
from whole_models import Wrapped

import rondel
from rondel.runtime import Stream


def stream_of(path, **options):
    rondel.save(path, saved := path.with_suffix(".safetensors"), **options)
    return Stream.load(saved)


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f")


@pytest.mark.parametrize(
    ("name", "opset"), [("dilated", 11), ("activity", 13), ("denoiser", 17), ("attention", 20)]
)
def test_models_from_torchs_exporter(tmp_path, name, opset):
    own, state = from_torch(name, path := tmp_path / "model.onnx", opset)
    x = torch.randn(20, *own.frame.shape)
    got = stream_of(path, state=state).run(x.flatten(1))
    np.testing.assert_allclose(got, own.answers(x), atol=2e-5)


def test_the_command_folds_a_branch_and_says_what_it_needs(cli):
    path, flags = detector(Path("vad.onnx")), "--state state=stateN --fix sr=16000"
    assert "--fix sr=VALUE" in cli("export vad.onnx --c vad.h --state state=stateN").refusal()
    assert "--shape input=batch,samples" in cli(f"export vad.onnx --c vad.h {flags}").refusal()
    assert "one of 'output', 'stateN'" in cli("export vad.onnx --c v.h --state state=x").refusal()
    assert "such as sr=16000" in cli("export vad.onnx --c vad.h --fix sr=fast").refusal()
    stateless = cli("export vad.onnx --c vad.h --fix sr=16000 --shape input=1,16").refusal()
    assert "name its state with --state" in stateless
    flags += " --shape input=1,16"
    assert "is an input" in cli(f"export vad.onnx --onnx vad.onnx {flags}").refusal()
    narrow = cli(f"export vad.onnx --c vad.h {flags.replace('16000', '8000')}").refusal()
    assert "lacks the operator 'Hardmax' (Hardmax node 'y')" in narrow
    assert not Path("vad.h").exists()

    done = cli(f"export vad.onnx --c vad.h --weights int8 --out vad.safetensors {flags}")
    assert done.status == 0 and "quantising changes an output" in done.err
    assert '"input", [1, 16]' in Path("vad.h").read_text()
    stream, state = Stream.load("vad.safetensors"), np.zeros((2, 1, 4), "f")
    for x in noise(20, 1, 16):
        y, state = run(path, input=x, state=state, sr=np.array(16000))
        np.testing.assert_allclose(stream.step(x), y[0], atol=1e-6)


def test_a_stateful_keras_layer_carries_its_state(tmp_path):
    x, path = noise(1, 9, 3), stateful_keras(tmp_path / "model.onnx")
    got = stream_of(path).run(x[0])
    (model := onnx.load(path)).graph.input[0].type.tensor_type.shape.dim[1].dim_value = 9
    onnx.save(model, path)
    np.testing.assert_allclose(got[-1:], run(path, x=x)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("LSTM", 4, "clip = 0.5, input_forget = 1"),
        ("LSTM", 4, 'activations = ["HardSigmoid", "Relu", "Softsign"], '
         "activation_alpha = [0.3], activation_beta = [0.4]"),
        ("GRU", 3, "linear_before_reset = 1, clip = 0.7"),
        ("GRU", 3, 'activations = ["Sigmoid", "LeakyRelu"], activation_alpha = [0.2]'),
        ("RNN", 1, 'activations = ["Relu"]'),
    ],
)  # fmt: skip
def test_the_attributes_of_recurrent_operators(tmp_path, operator, gates, attributes):
    more = ', "", "", "", P' * (operator == "LSTM")
    text = f"""(float[T, N, 3] x) => (float[T, 1, N, 5] y) {{
      y = {operator} <hidden_size = 5, {attributes}> (x, W, R, B{more})
    }}"""
    shapes = {"W": (1, 5 * gates, 3), "R": (1, 5 * gates, 5), "B": (1, 10 * gates)}
    path = from_text(tmp_path / "model.onnx", text, **shapes, **{"P": (1, 15)} if more else {})
    (expected,) = run(path, x=(x := noise(40, 1, 3)))
    np.testing.assert_allclose(stream_of(path).run(x[:, 0]), expected[:, 0, 0], atol=1e-5)
    as_a_frame = stream_of(path, example=x, step=True)
    np.testing.assert_allclose(as_a_frame.step(x), expected.ravel(), atol=1e-5)


def over_a_sequence(compute, path, open_time=True):
    parts = {"conv": nn.Conv1d(3, 3, 3, dilation=3), "rnn": nn.GRU(3, 4, batch_first=True)}
    model = Wrapped(compute, both=nn.GRU(3, 2, batch_first=True, bidirectional=True), **parts)
    axes = {"x": {0: "batch", 1: "time"}} if open_time else None
    export(model, (torch.zeros(1, 14, 3),), path, ["x"], ["y"], dynamic_axes=axes)
    return model


@pytest.mark.parametrize("open_time", [True, False])
@pytest.mark.parametrize(
    "compute",
    [
        lambda m, x: m.rnn(m.conv(F.pad(x.transpose(1, 2), (6, 0))).transpose(1, 2))[0],
        lambda m, x: m.rnn(x)[0].mean(1),
        lambda m, x: m.rnn(x)[0][:, -1],
    ],
    ids=["causal", "pooled", "last"],
)
def test_a_graph_without_a_state_runs_over_a_sequence(tmp_path, compute, open_time):
    model, x = over_a_sequence(compute, path := tmp_path / "m.onnx", open_time), noise(1, 30, 3)
    expected = model(torch.tensor(x)).detach().view(-1, 4)
    np.testing.assert_allclose(stream_of(path).run(x[0])[-len(expected) :], expected, atol=1e-5)


@pytest.mark.parametrize(
    "compute",
    [
        lambda m, x: m.both(x)[0],
        lambda m, x: m.rnn(x.flip(1))[0],
        lambda m, x: m.rnn(x)[0].softmax(1),
        lambda m, x: m.rnn(x - x.mean(1, True))[0],
        lambda m, x: m.conv(F.pad(x.transpose(1, 2), (3, 3))),
    ],
)
def test_a_graph_that_looks_ahead_is_refused(tmp_path, compute):
    over_a_sequence(compute, path := tmp_path / "model.onnx")
    with pytest.raises(rondel.RondelError, match=r"looks? ahead.* --step"):
        stream_of(path)


@pytest.fixture
def external(tmp_path):
    """Returns a function that says where the detector's weights are."""
    (folder := tmp_path / "model").mkdir()
    model = onnx.load(path := detector(folder / "vad.onnx"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)

    def moved(location):
        for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
            tensor.external_data[0].value = str(location)
        path.write_bytes(model.SerializeToString())
        return path

    return moved


def test_external_weights_are_read_and_never_replaced(tmp_path, external):
    path, whole = external("weights"), detector(tmp_path / "whole.onnx")
    apart, together = (stream_of(x, **DETECTOR_OPTIONS).run(noise(5, 16)) for x in (path, whole))
    np.testing.assert_array_equal(apart, together)
    with pytest.raises(rondel.RondelError, match="is an input"):
        rondel.to_c(path, path.with_name("weights"), **DETECTOR_OPTIONS)


def test_no_path_leads_out_of_the_folder(tmp_path, external):
    outside = (tmp_path / "model/weights").rename(tmp_path / "secret")
    (tmp_path / "model/link").symlink_to(outside)
    for location in ("../secret", outside, "link"):
        with pytest.raises(rondel.RondelError, match="outside its folder"):
            stream_of(external(location), **DETECTOR_OPTIONS)
    with pytest.raises(rondel.RondelError, match="'weights', is missing"):
        stream_of(external("weights"), **DETECTOR_OPTIONS)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("n = Constant <value_ints = [100000, 100000]> () y = Expand (x, n)", "past the limit"),
        ("n = Constant <value_ints = [0, 9000000000]> () y = Pad (x, n)", "past the limit"),
        (
            "n = Constant <value_ints = [99999, 99999]> () z = ConstantOfShape (n) y = Add (x, z)",
            "past the limit",
        ),
        ("y = com.microsoft.Gelu (x)", "lacks the operator 'com.microsoft.Gelu'"),
        ("y = Add (x, nothing)", "nothing computes 'nothing'"),
    ],
)
def test_a_strangers_graph_is_refused_quickly(tmp_path, body, cause):
    path = from_text(tmp_path / "model.onnx", f"(float[1] x) => (float y) {{ {body} }}")
    with pytest.raises(rondel.RondelError, match=cause):
        stream_of(path, step=True)


def test_functions_that_multiply_are_counted_before_they_are_inlined(tmp_path):
    path = from_text(tmp_path / "model.onnx", "(float[1] x) => (float y) { y = own.f40 (x) }")
    model = onnx.load(path)
    for k in range(1, 41):
        calls = [helper.make_node(f"f{k - 1}", [a], [b], domain="own") for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"f{k}", ["a"], ["c"], calls, []))
    onnx.save(model, path)
    with pytest.raises(rondel.RondelError, match="past the limit of 100,000 nodes"):
        stream_of(path, step=True)


def test_other_files_are_refused(tmp_path):
    path = from_text(tmp_path / "old.onnx", "(float[1] x) => (float y) { y = Abs (x) }", opset=9)
    with pytest.raises(rondel.RondelError, match="has opset 9"):
        stream_of(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(rondel.RondelError, match=re.escape(str(path))):
        stream_of(path)
