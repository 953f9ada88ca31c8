"""An export equals its module or is refused with the cause, and leaves the module as it was."""

import argparse
import collections
import contextlib
import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from whole_models import Wrapped, answer

import rondel
from rondel.runtime import Stream

CALLS = 0


def with_gru(compute, **parts):
    return Wrapped(compute, rnn=nn.GRU(3, 3), **parts)


def assert_streams(model, x, path, steps=50):
    rondel.save(model, path, example=x)
    longer = torch.rand(steps, 1, 3) * x.abs().max()
    expected = answer(model, longer)[:, 0]
    got = torch.from_numpy(Stream.load(path).run(longer[:, 0]))
    assert ((got - expected).abs() <= 1e-4 * expected.abs().amax(0) + 1e-30).all()


class RunningMean(nn.Module):
    def __init__(self, momentum=0.1, carries=False):
        super().__init__()
        self.rnn, self.momentum, self.carries, self.h = nn.GRU(3, 3), momentum, carries, None
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        y, h = self.rnn(x - self.mean, self.h)
        self.mean.lerp_(x.mean((0, 1)), self.momentum)
        self.h = h if self.carries else None
        return y


class OneFrame(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h = nn.GRUCell(3, 3), None

    def forward(self, x):
        self.h = self.cell(x[0], self.h)
        return self.h


class Slotted:
    __slots__ = ("previous",)

    def __init__(self):
        self.previous = 0


class CountsInItsClass(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 3)

    def forward(self, x):
        CountsInItsClass.calls += 1
        return self.rnn(x)[0] * (self.calls < 10**6)


def _in_a_list(m, x):
    m.line.append(x)
    return m.rnn(x + m.line.pop(0).mean())[0]


def _in_a_helper(m, x):
    y, m.helper.previous = m.rnn(x - m.helper.previous)[0], x[-1]
    return y


def _in_an_array(m, x):
    m.gain *= 0.99
    return m.rnn(x * float(m.gain[0]))[0]


def _in_a_closure():
    previous = torch.zeros(3)

    def compute(m, x):
        nonlocal previous
        y, previous = m.rnn(x - previous)[0], x[-1]
        return y

    return with_gru(compute)


def _in_a_global(m, x):
    global CALLS
    CALLS += 1
    return m.rnn(x if CALLS % 5000 else -x)[0]


def _warming_up(m, x):
    m.steps += 1
    return m.rnn(x + (m.steps - 10_000).clamp(0, 1))[0]


def _once_the_window_is_full(m, x):
    m.window.append(x)
    return m.rnn(x * (len(m.window) < 900))[0]


def _fading(m, x):
    y, h = m.rnn(x, m.h)
    m.h = 0.99 * h
    return y


def _first_call(m, x):
    y, m.started = m.rnn(x * (2 if m.started else 1))[0], True
    return y


# Each with what its refusal must name.
STATEFUL = {
    "buffer": (RunningMean, "in mean"),
    "slow buffer": (lambda: RunningMean(1e-6), "in mean"),
    "buffer and hidden": (lambda: RunningMean(1e-4, carries=True), "mean"),
    "attribute": (OneFrame, "in h,"),
    "list": (lambda: with_gru(_in_a_list, line=[torch.zeros(1)]), r"in line\[0\]"),
    "helper": (
        lambda: with_gru(_in_a_helper, helper=types.SimpleNamespace(previous=0)),
        "helper.previous",
    ),
    "namespace": (
        lambda: with_gru(_in_a_helper, helper=argparse.Namespace(previous=0)),
        "helper.previous",
    ),
    "slots": (lambda: with_gru(_in_a_helper, helper=Slotted()), "helper.previous"),
    "array": (lambda: with_gru(_in_an_array, gain=np.ones(1)), "in gain"),
    "closure": (_in_a_closure, "in previous"),
    "global": (lambda: with_gru(_in_a_global), "in CALLS"),
    "class": (CountsInItsClass, "CountsInItsClass.calls"),
    "counter": (lambda: with_gru(_warming_up, steps=torch.zeros(())), "in steps"),
    "window": (lambda: with_gru(_once_the_window_is_full, window=collections.deque()), "in window"),
    "changed hidden": (lambda: with_gru(_fading, h=None), "in h,"),
    "flag": (lambda: with_gru(_first_call, started=False), "in started"),
    "iterator": (
        lambda: with_gru(lambda m, x: m.rnn(x * next(m.count))[0], count=itertools.count(1)),
        "iterator count",
    ),
    "random": (
        lambda: with_gru(lambda m, x: m.rnn(x * (random.random() > 1e-6))[0]),
        "Python's random numbers",
    ),
    "generator": (
        lambda: with_gru(
            lambda m, x: m.rnn(x * bool(m.draws.random() > 1e-6))[0], draws=np.random.default_rng(0)
        ),
        "in draws",
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_between_calls_is_refused_by_name_and_left_as_it_was(tmp_path, name):
    make, cause = STATEFUL[name]
    x, models = torch.randn(1, 1, 3), []
    for _ in "12":
        torch.manual_seed(1)
        models.append(make())
    seeds = torch.get_rng_state(), random.getstate(), CALLS, CountsInItsClass.calls
    with pytest.raises(rondel.RondelError, match=f"keeps state from call to call.*{cause}"):
        rondel.save(models[0], tmp_path / "m", example=x)
    assert torch.equal(seeds[0], torch.get_rng_state()) and models[0].training
    assert seeds[1:] == (random.getstate(), CALLS, CountsInItsClass.calls)
    assert torch.equal(models[0](x), models[1](x)) and not (tmp_path / "m").exists()


def _logging(m, x):
    m.calls += 1
    m.batch_size, m.last = x.shape[1], m.rnn(x)[0]
    m.log.append(m.last)
    return m.last


def _carrying(m, x):
    past = torch.zeros(x.shape[1], 3, 2) if m.past is None else m.past
    padded = torch.cat([past, x.permute(1, 2, 0)], -1)
    y, m.h = m.rnn(m.conv(padded).permute(2, 0, 1), m.h)
    m.past = padded[..., -2:]
    return y


def test_state_that_does_not_alter_the_function_is_kept(tmp_path):
    logs = with_gru(_logging, calls=0, log=[])
    carries = with_gru(_carrying, conv=nn.Conv1d(3, 3, 3), past=None, h=None)
    for model in logs, carries:
        assert_streams(model, torch.randn(5, 2, 3), tmp_path / "m")
    assert (logs.calls, logs.log, carries.h) == (0, [], None) and not hasattr(logs, "last")
    logs.log.append(logs.rnn(torch.ones(1, 3))[0])
    with pytest.raises(rondel.RondelError, match=r"an earlier call's in log\[0\]"):
        rondel.save(logs, tmp_path / "m", example=torch.randn(5, 2, 3))


@pytest.mark.parametrize("export", [rondel.save, rondel.to_c, rondel.to_onnx])
def test_what_a_copy_shares_with_the_module_is_put_back(tmp_path, export):
    model, seen = with_gru(lambda m, x: m.rnn(x)[0], drop=nn.Dropout().eval()), []
    model.register_buffer("peak", torch.zeros(()))

    def hook(module, given, y):
        seen.append(y)
        model.peak.add_(1)

    model.register_forward_hook(hook)
    with contextlib.suppress(rondel.RondelError):
        export(model, tmp_path / "m", example=torch.randn(5, 2, 3))
    assert not seen and model.peak == 0 and model.training and not model.drop.training


def test_a_layers_parts_keep_their_modes(tmp_path):
    layer = nn.utils.parametrizations.spectral_norm(nn.GRU(3, 3), "weight_hh_l0")
    layer.parametrizations.eval()
    rondel.save(layer, tmp_path / "m")
    assert layer.training and not layer.parametrizations.training


def _small_beside_large(m, x):
    y = m.rnn(x)[0]
    return torch.cat([1e6 * y, 1e-6 * (y + y.mean(1, True))], -1)


class Summing(nn.Module):
    hidden_size = 3

    def forward(self, x, h):
        return h + x


DIFFERENT = {
    "one step": lambda m, x: m.rnn(x * (2 if len(x) == 1 else 1))[0],
    "some steps": lambda m, x: m.rnn(x * (2 if len(x) == 100 else 1))[0],
    "a range of steps": lambda m, x: m.rnn(x * (2 if 40 < len(x) < 50 else 1))[0],
    "whole blocks": lambda m, x: m.rnn(x * (2 if len(x) % m.block == 0 else 1))[0],
    "some rows": lambda m, x: m.rnn(x * (2 if x.shape[1] == 12 else 1))[0],
    "many rows": lambda m, x: m.rnn(x * (2 if x.shape[1] > 300 else 1))[0],
    "both axes": lambda m, x: m.rnn(x * (2 if len(x) > 32 and x.shape[1] > 32 else 1))[0],
    "a pair": lambda m, x: m.rnn(x * (2 if x.shape[:2] == (1, 2) else 1))[0],
    "a computed length": lambda m, x: m.rnn(x * (2 if len(x) == m.block - 7 else 1))[0],
    "a computed batch": lambda m, x: m.rnn(x * (2 if x.shape[1] > m.block * 16 else 1))[0],
    "mixed rows": lambda m, x: m.rnn(x - x.mean(1, True) / 2)[0],
    "small beside large": _small_beside_large,
    "on a large offset": lambda m, x: 1000 + m.rnn(x + x.mean(1, True))[0],
    "drift": lambda m, x: m.sums(x + 2e-3 * (x.mean(1, True) - x))[0].sin(),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_an_example_of_one_step_and_one_row_hides_nothing(tmp_path, name):
    model = with_gru(DIFFERENT[name], block=48, sums=rondel.Recurrent(Summing()))
    with pytest.raises(rondel.RondelError, match="its program gives other results"):
        rondel.save(model, tmp_path / "m", example=torch.randn(1, 1, 3))


def test_tokens_are_drawn_from_the_whole_table(tmp_path):
    model = with_gru(
        lambda m, x: m.rnn(m.table(x) + m.table(x).mean(1, True))[0], table=nn.Embedding(5, 3)
    )
    with pytest.raises(rondel.RondelError, match="other results"):
        rondel.save(model, tmp_path / "m", example=torch.zeros(4, 2).long())


class Spiking(nn.Module):
    hidden_size = 3

    def forward(self, x, v):
        v = 0.9 * v + x
        spikes = (v > 1).float()
        return spikes, v - spikes


def _chaotic():
    rnn = nn.RNN(3, 64)
    nn.init.normal_(rnn.weight_hh_l0, std=0.5)
    return Wrapped(lambda m, x: m.rnn(x)[0], rnn=rnn)


@pytest.mark.parametrize(
    "make",
    [
        _chaotic,
        lambda: with_gru(lambda m, x: m.on(m.rnn(x)[0])[0].sin(), on=rondel.Recurrent(Summing())),
        lambda: with_gru(lambda m, x: m.on(m.rnn(x)[0].abs())[0], on=rondel.Recurrent(Spiking())),
        lambda: with_gru(lambda m, x: F.gelu(m.rnn(x)[0] - torch.tensor([0.0, 1, 2]))),
        lambda: with_gru(lambda m, x: (m.rnn(x)[0] * 50).softmax(-1)),
        lambda: with_gru(lambda m, x: m.rnn(x * 1e18)[0] * 1e-18),
    ],
)
def test_magnified_rounding_is_no_cause(tmp_path, make):
    model, x = make(), torch.randn(300, 2, 3)
    assert_streams(model, x * (1e-18 if model(x).abs().max() < 1e-9 else 1), tmp_path / "m", 3)
    rondel.to_onnx(model, tmp_path / "m.onnx", example=x)


@pytest.mark.parametrize(
    "head",
    [
        lambda y: (200 * y).sigmoid(),
        lambda y: F.gelu(9 * y - 6),
        lambda y: F.gelu(y - 9),
        lambda y: y.mean(0),
        torch.sign,
    ],
)
@pytest.mark.slow
def test_saturated_outputs_are_no_cause(tmp_path, head):
    model = Wrapped(lambda m, x: head(m.inner(x)), inner=_chaotic())
    for x in torch.zeros(1, 1, 3), 100 * torch.randn(1, 1, 3):
        rondel.to_onnx(model, tmp_path / "m.onnx", example=x)
    rondel.save(model, tmp_path / "m", example=x)
    got = Stream.load(tmp_path / "m").step(x[0, 0])
    np.testing.assert_allclose(got, answer(model, x).ravel(), atol=1e-4)


def test_a_module_that_needs_float64_is_refused(tmp_path):
    model = with_gru(lambda m, x: m.rnn((x - 1e9).float())[0])
    with pytest.raises(rondel.RondelError, match="computes in float32"):
        rondel.save(model, tmp_path / "m", example=1e9 + torch.randn(5, 2, 3).double())
    ordinary = with_gru(lambda m, x: m.rnn(x)[0]).double()
    rondel.save(ordinary, tmp_path / "m", example=(x := torch.randn(5, 1, 3).double()))
    got = Stream.load(tmp_path / "m").run(x[:, 0])
    np.testing.assert_allclose(got, answer(ordinary, x)[:, 0], atol=1e-6)


def test_the_onnx_graph_is_checked_too(tmp_path, monkeypatch):
    from rondel.backends.onnx.nodes import Nodes

    add = Nodes.add
    monkeypatch.setattr(
        Nodes, "add", lambda s, op, *a, **k: add(s, op.replace("Sin", "Cos"), *a, **k)
    )
    model = with_gru(lambda m, x: m.rnn(x)[0].sin())
    with pytest.raises(rondel.RondelError, match="its ONNX graph gives other results"):
        rondel.to_onnx(model, tmp_path / "m.onnx", example=torch.randn(5, 2, 3))
