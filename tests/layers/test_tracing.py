"""torch.compile, torch.export and TorchScript."""

import io

import pytest
import torch
from compare import assert_close, random_state, results
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torchscript import needs_torchscript

import rondel


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def ragged(steps, rows):
    options = {
        "lengths": torch.randint(0, steps + 1, [rows]),
        "resets": torch.rand(steps, rows) < 0.2,
    }
    return torch.randn(steps, rows, 3), options


@pytest.mark.parametrize(
    ("compiler", "make"),
    [
        pytest.param(
            "inductor",
            lambda: rondel.LSTM(3, 5, 2, bidirectional=True, proj_size=4, skip="add"),
            marks=pytest.mark.slow,
        ),
        ("aot_eager", lambda: rondel.GRU(3, 5, layer_norm=True, recompute=True)),
        ("aot_eager", lambda: rondel.accelerate(nn.RNN(3, 5, bias=False))),
    ],
)
def test_one_graph_serves_every_length(compiler, make):
    layer, counter = make(), CompileCounterWithBackend(compiler)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for steps in (4, 6, 7, 19, 40):
        x, options = ragged(steps, 2)
        got = results(layer, x, call=lambda _, x, hx, o=options: compiled(x, hx, **o))
        assert_close(got, results(layer, x, call=lambda _, x, hx, o=options: layer(x, hx, **o)), 99)
    assert counter.frame_count == 2  # the first length, then any length
    with pytest.raises(ValueError, match="from 0 to 40, got 41"):
        compiled(x.requires_grad_(), None, lengths=torch.tensor([41, 1]), resets=options["resets"])


def test_compiled_with_dropouts_a_list_of_lengths_and_a_forced_backend():
    layer = rondel.GRU(3, 5, 2, batch_first=True, recurrent_dropout=0.3, weight_dropout=0.3)
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.randn(2, 4, 3)

    def seeded(module):
        torch.manual_seed(1)
        return results(layer, x, call=lambda _, x, hx: module(x, lengths=[4, 2]))

    with rondel.backend("reference"):
        assert_close(seeded(compiled), seeded(layer), 32)
    assert_close(seeded(compiled), seeded(layer), 32)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.10's own loader
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_time_and_batch(strict):
    layer = rondel.LSTM(3, 5, 2, bidirectional=True)
    x, options = ragged(4, 2)
    steps, rows = torch.export.Dim("steps"), torch.export.Dim("rows")
    shapes = {"input": {0: steps, 1: rows}, "lengths": {0: rows}, "resets": {0: steps, 1: rows}}
    file = io.BytesIO()
    program = torch.export.export(layer, (x,), options, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    x, options = ragged(9, 7)

    def call(module, x, hx):
        return module(x, **options)

    exported = torch.export.load(file).module()
    assert_close(results(exported, x, call=call), results(layer, x, call=call), 99)


@pytest.mark.parametrize(
    ("cell", "options", "save"),
    [
        ("GRU", {}, False),
        ("GRU", {}, True),
        ("LSTM", {"layer_norm": True, "proj_size": 2, "bidirectional": True}, True),
        ("RNN", {"recompute": True}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck's own, in torch 2.14
def test_the_operator_is_well_formed(cell, options, save):
    layer, x = getattr(rondel, cell)(3, 5, **options), torch.randn(20, 3, 3, requires_grad=True)
    inputs = [x, *random_state(layer, 3), *layer.parameters()]
    names = " ".join(layer._all_weights[0]).replace("_l0", "")
    tensors = (inputs, torch.tensor([20, 1, 0]), None, None, None)
    arguments = (*tensors, layer.cell, names, layer.recompute, torch.float32, save)
    assert set(torch.library.opcheck(torch.ops.rondel.forward, arguments).values()) == {"SUCCESS"}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = rondel.LSTM(3, 5)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning:rondel")
@needs_torchscript
def test_torchscript():
    model, x = Tagger(), torch.randn(4, 2, 3)
    longer = torch.randn(7, 3, 3)
    expected = model(longer)
    torch.testing.assert_close(torch.jit.trace(model, x)(longer), expected)
    torch.testing.assert_close(torch.jit.script(model)(longer), expected)
