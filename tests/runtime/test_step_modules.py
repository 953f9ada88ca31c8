"""Modules that are written for one frame a call, as streams, headers and ONNX graphs."""

import pickle
import re

import numpy as np
import onnxruntime
import pytest
import torch
from headers import STRICT, assert_answers, command, of_one_frame, write_program
from streaming_models import SMALL
from torch import nn
from torchscript import needs_torchscript
from whole_models import Wrapped

import rondel
from rondel.runtime import Stream


def close(got, expected):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    np.testing.assert_allclose(np.ravel(got), np.ravel(expected), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_a_stream_a_header_and_a_graph_give_the_modules_answers(tmp_path, name):
    case = of_one_frame(SMALL[name], 30)()
    rondel.save(case.source, path := tmp_path / "model", **case.options)
    stream, flat = Stream.load(path), case.x.reshape(30, -1)
    early = [stream.step(x) for x in case.x[:3]]
    close([*early, *pickle.loads(pickle.dumps(stream)).run(flat[3:])], case.y)
    close(Stream.load(path, batch=2).run(np.stack([-flat, flat], 1))[:, 1], case.y)

    write_program(tmp_path, cases := {name: case._replace(source=path, example=None, options={})})
    command(tmp_path, "cc", "-std=c99", *STRICT, f"-DM_{name.upper()}_LANES=1", "main.c", "-lm")
    command(tmp_path, "./a.out")
    assert_answers(tmp_path, cases)

    rondel.to_onnx(path, graph := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(graph)
    names, shapes = zip(*((x.name, x.shape) for x in session.get_inputs()), strict=True)
    state = [np.zeros(shape, "f") for shape in shapes[1:]]
    for x, expected in zip(case.x, case.y, strict=True):
        y, *state = session.run(None, dict(zip(names, [x, *state], strict=True)))
        close(y, expected)
    rondel.save(graph, path, step=True, state={name: f"{name}_n" for name in names[1:]})
    close(Stream.load(path).run(flat), case.y)


def _overlap_add(m, x):
    spectrum = torch.fft.rfft(x * torch.hann_window(12), 20)
    return torch.fft.irfft(spectrum * spectrum.abs().sigmoid())[..., :12]


# Each takes [1, 4, 6, 12], or its first plane.
WITHIN_A_FRAME = {
    "strided": lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2),
    "circular": lambda: nn.Conv2d(4, 16, 3, padding="same", padding_mode="circular", groups=2),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, (1, 0), 2, dilation=(1, 2)),
    "transposed 1d": lambda: nn.Sequential(nn.Flatten(1, 2), nn.ConvTranspose1d(24, 3, 4, 3, 2)),
    "pools": lambda: nn.Sequential(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1, 1, count_include_pad=False)
    ),
    "adaptive": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((4, 5)), nn.AdaptiveMaxPool2d(2)),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm([6, 12])),
    "resampling": lambda: nn.Sequential(
        nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.PixelShuffle(2), nn.Upsample((5, 7))
    ),
    "fourier": lambda: Wrapped(_overlap_add),
    "stft": lambda: Wrapped(
        lambda m, x: torch.stft(x.flatten(1), 32, 16, 32, torch.ones(32), return_complex=True).abs()
    ),
    "transformer": lambda: nn.Sequential(
        nn.Flatten(0, 1), nn.TransformerEncoderLayer(12, 2, 8, batch_first=True)
    ),
    "lstm": lambda: Wrapped(
        lambda m, x: m.rnn(x[0])[0], rnn=nn.LSTM(12, 5, 2, bidirectional=True, bias=False)
    ),
    "own layer": lambda: Wrapped(
        lambda m, x: m.rnn(x[0])[0],
        rnn=rondel.LSTM(12, 5, 2, bidirectional=True, proj_size=3, layer_norm=True),
    ),
    "own cell": lambda: Wrapped(
        lambda m, x: m.rnn(x[0])[0], rnn=rondel.Stacked(rondel.cells.SLSTM, 12, 4)
    ),
    "accelerated": lambda: rondel.accelerate(
        Wrapped(lambda m, x: m.cell(m.rnn(x[0])[0][-1]), rnn=nn.GRU(12, 5), cell=nn.GRUCell(5, 3))
    ),
}


@pytest.mark.parametrize("name", WITHIN_A_FRAME)
def test_anything_of_a_fixed_size_goes_within_a_frame(tmp_path, name):
    model, (example, x) = WITHIN_A_FRAME[name]().eval(), torch.randn(2, 1, 4, 6, 12)
    rondel.save(model, tmp_path / "model", example=example, step=True)
    close(Stream.load(tmp_path / "model").step(x.numpy()), model(x))


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(5, 4)

    def forward(self, near, far, state, gain: float, loud: bool = False):
        h, c = self.cell(torch.cat([near, far.flatten(1)], 1), state)
        return h.sum(1) * (gain if loud else 0), h.view(2, 2).T, (h, c)


def test_several_inputs_and_outputs_and_fixed_arguments(tmp_path):
    model, near, far = Several(), torch.randn(4, 1, 3), torch.randn(4, 1, 2, 1)
    state, fixed = (torch.ones(1, 4), torch.zeros(1, 4)), {"gain": 3.0, "loud": True}
    options = {"example": (near[0], far[0]), "state": state, "fixed": fixed}
    rondel.save(model, tmp_path / "both", **options)
    rondel.save(model, tmp_path / "second", outputs=[1], **options)
    rondel.to_c(model, tmp_path / "net.h", **options)
    both, second, expected = Stream.load(tmp_path / "both"), Stream.load(tmp_path / "second"), []
    for frame in zip(near, far, strict=True):
        level, square, state = model(*frame, state, **fixed)
        close(np.concatenate(both.step(frame)), y := torch.cat([level, square.flatten()]))
        close(second.step(frame), square)
        expected.append(y)
    numbers = ", ".join(map(str, [*near[0].flatten().tolist(), *far[0].flatten().tolist()]))
    (tmp_path / "main.c").write_text(f"""\
#include <stdio.h>
#include "net.h"
int main(void) {{
  net_state state;
  float x[] = {{{numbers}}}, y[5];
  net_reset(&state);
  net_step(&state, x, x + 3, y, y + 1);
  for (int k = 0; k < 5; ++k) printf("%.8f ", y[k]);
}}""")
    command(tmp_path, "cc", *STRICT, "main.c", "-lm")
    close(list(map(float, command(tmp_path, "./a.out").split())), expected[0])


def test_a_model_over_sequences_with_several_inputs_and_outputs(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 2)

        def forward(self, audio, knob, gain):
            y, h = self.rnn(torch.cat([audio, knob], 2))
            return self.head(y) * gain, y.mean(2), h

    model, inputs = Model(), (torch.randn(1, 9, 3), torch.randn(1, 9, 1))
    rondel.save(model, tmp_path / "model", example=inputs, fixed={"gain": 2})
    expected = model(*inputs, 2)[:2]
    got = Stream.load(tmp_path / "model").run(tuple(x[0] for x in inputs))
    rondel.to_onnx(tmp_path / "model", tmp_path / "model.onnx")
    feeds = {"input0": inputs[0].numpy(), "input1": inputs[1].numpy()}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    *graphs, _ = session.run(None, feeds | {"state0": np.zeros((1, 1, 6), "f")})
    for ours, graph, theirs in zip(got, graphs, expected, strict=True):
        close(ours, theirs)
        close(graph, theirs)
        assert graph.shape == theirs.shape


class Keeping(nn.Module):
    """It makes one state in its first call, and replaces or overwrites the others."""

    def __init__(self):
        super().__init__()
        self.cell, self.h, self.context = nn.GRUCell(5, 4), torch.zeros(0), torch.ones(1, 2)
        self.register_buffer("level", torch.tensor(0.5))

    def forward(self, x, rate: int):
        if rate not in [8000, 16000]:
            raise ValueError("another rate")
        if len(self.h) == 0:
            self.h = torch.zeros(len(x), 4)
        self.level.mul_(0.9).add_(x.abs().mean(), alpha=0.1)
        self.h = self.cell(torch.cat([self.context, x], 1) / self.level, self.h)
        self.context = x[:, -2:]
        return self.h


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_state_in_attributes_and_buffers_is_carried(tmp_path, scripted):
    model, x = torch.jit.script(Keeping()) if scripted else Keeping(), torch.randn(9, 1, 3)
    rondel.save(model, tmp_path / "model", example=x[0], step=True, fixed={"rate": 16000})
    assert model.level == 0.5 and not len(model.h)
    expected = torch.cat([model(frame, 16000) for frame in x])
    close(Stream.load(tmp_path / "model").run(x[:, 0]), expected)


def test_a_number_is_written_to_indexed_elements(tmp_path):
    class Filling(nn.Module):
        def forward(self, x):
            y = x.index_fill(1, torch.tensor([-1]), 3)
            y[:, [0, 2]] = 0.5
            return y

    x = torch.randn(9, 1, 4)
    rondel.save(Filling(), tmp_path / "model", example=x[0], step=True)
    close(Stream.load(tmp_path / "model").run(x[:, 0]), Filling()(x[:, 0]))


def _growing(m, x):
    m.cache = torch.cat([m.cache, x])
    return m.cache.mean(0)


def _counting(m, x):
    m.calls += 1
    return x / m.calls


REFUSED = {
    "programs lack sort.* line": lambda m, x: x.sort()[0],
    "reads a tensor's value.* line .* fixed=": lambda m, x: x if x.sum() > 0 else -x,
    "depends on values.* line": lambda m, x: x[x > 0],
    "draws random numbers.* line": lambda m, x: x + torch.randn(3),
    "cache grows from call to call": _growing,
    "calls changes, and is no tensor": _counting,
    "something that is no tensor": lambda m, x: torch.tensor(np.sin(x.numpy())),
    "past the limit": lambda m, x: x[..., None].expand(1, 3, 6_000_000).amax(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(tmp_path, cause):
    model = Wrapped(REFUSED[cause], cache=torch.zeros(1, 3), calls=0)
    with pytest.raises(rondel.RondelError, match=cause):
        rondel.to_c(model, tmp_path / "net.h", example=torch.randn(1, 3), step=True)
    assert not (tmp_path / "net.h").exists() and model.calls == 0 and len(model.cache) == 1


def test_a_refusal_names_the_argument_that_would_help(tmp_path):
    own, path = SMALL["attention"](), tmp_path / "net.h"
    with pytest.raises(rondel.RondelError, match=r"takes \(x, keys, values\).* state="):
        rondel.to_c(own.model, path, example=own.frame)
    with pytest.raises(rondel.RondelError, match="return the next state last"):
        rondel.to_c(nn.Bilinear(20, 3, 2), path, example=own.frame, state=torch.zeros(1, 3))
    own = SMALL["activity"]()
    with pytest.raises(rondel.RondelError, match="step=True"):
        rondel.to_c(own.model, path, example=own.frame)


def test_a_header_stays_small_and_states_its_memory_and_the_error_of_quantising(tmp_path):
    def header(layers, **options):
        blocks = (
            nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(layers)
        )
        model, x = nn.Sequential(*blocks), torch.randn(1, 32)
        error = rondel.to_c(model, tmp_path / "net.h", example=x, step=True, **options)
        return (tmp_path / "net.h").read_text(), error

    (short, exact), (long, _), (narrow, error) = header(3), header(30), header(3, weights="int8")
    assert len(re.findall(r"void net_\w+\d\(", long)) == len(re.findall(r"void net_\w+\d\(", short))
    assert re.search(r"RAM: .*", long)[0] == re.search(r"RAM: .*", short)[0]
    assert exact == 0 and 1e-4 < error < 0.05 and f"up to {error:.1e} of its largest" in narrow


def test_a_header_survives_the_macros_of_windows_and_arduino(tmp_path):
    words = (
        "small near far pascal interface IN OUT OPTIONAL ERROR INPUT OUTPUT PI HIGH LOW B0 B1 A0"
    )
    functions = "min max abs round sq bit word constrain radians degrees F"
    macros = [f"#define {x} @" for x in words.split()]
    macros += [f"#define {x}(...) @" for x in functions.split()]
    for name in ("denoiser", "attention"):
        own = SMALL[name]()
        rondel.to_c(own.model, tmp_path / f"{name}.h", weights="int8", **own.options)
        macros += [f"#define {name.upper()}_LANES 1", f'#include "{name}.h"']
    (tmp_path / "main.c").write_text("\n".join(["#include <math.h>", *macros, ""]))
    assert command(tmp_path, "cc", "-fsyntax-only", "main.c") == ""
