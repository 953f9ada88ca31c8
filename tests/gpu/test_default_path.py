"""What a layer does on a GPU by default. Without one, float64 on the CPU takes the same path, and
torch's operator is given cuDNN's limits."""

import copy
import random

import pytest
import torch
from compare import assert_close, doubled, random_state, results
from torch.nn.utils.rnn import pack_padded_sequence
from triton_rig import without_tf32

import rondel
from rondel.backends import cudnn, reference, selection
from rondel.nn.depth import run_truncated
from rondel.options import ResolvedOptions
from rondel.training.optimizer import Updater

GPU = torch.cuda.is_available()
DEVICE, MOST = "cuda" if GPU else "cpu", 5
pytestmark = pytest.mark.filterwarnings("ignore:RNN module weights are not part")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


class OnlyOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        assert grad is None or not torch.is_grad_enabled(), "cuDNN has no second derivative"
        return grad


@pytest.fixture
def calls(monkeypatch):
    """The steps of each call of torch's operator."""
    seen = []

    def limited(operator):
        def run(x, second, *rest):
            packed = isinstance(second, torch.Tensor) and second.dim() == 1
            seen.append(len(second if packed else x))
            assert seen[-1] <= cudnn.MOST_STEPS
            return list(map(OnlyOnce.apply, operator(x, second, *rest)))

        return run

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        monkeypatch.setattr(torch, name, limited(getattr(torch, name)))
    return seen


@pytest.fixture
def few_steps(monkeypatch):
    for module in (cudnn, cudnn.operator):
        monkeypatch.setattr(module, "MOST_STEPS", MOST)


def compare(layer, steps, call, monkeypatch, run=None):
    layer = layer.to(DEVICE, torch.float64)
    x = torch.randn(steps, 4, layer.input_size).to(DEVICE)
    state = [part.to(DEVICE) for part in random_state(layer, 4)]
    with rondel.backend("reference"):
        expected = results(layer, x, state, call)
    monkeypatch.setattr(reference, "unroll", None)
    monkeypatch.setattr(reference, "forward", None)
    assert_close(results(layer, x, state, run or call), expected, 1000, torch.float64)


@pytest.mark.parametrize("steps", [MOST, 3 * MOST + 1])
@pytest.mark.parametrize("seed", range(40))
def test_no_option_that_cudnn_can_serve_leaves_it(seed, steps, calls, few_steps, monkeypatch):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    cell, options = draw([("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {})])
    options |= {"bidirectional": draw([True, False]), "bias": draw([True, True, False])}
    options |= draw([{}, {}, {"skip": "concat"}, {"recompute": True}, {"weight_dropout": 0.3}])
    form = draw(["whole", "packed", "lengths", "resets", "both", "both"])
    lengths = torch.tensor([steps - 1, 0 if form != "packed" else 1, steps, draw([1, 2, steps])])
    resets = (torch.rand(steps, 4) < draw([0.1, 0.4])).to(DEVICE)
    given = {"lengths": lengths.to(DEVICE)} if form in ("lengths", "both") else {}
    given |= {"resets": resets} if form in ("resets", "both") else {}

    def call(layer, x, hx):
        torch.manual_seed(1)
        if form == "packed":
            return layer(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        padding = (torch.arange(steps)[:, None] >= lengths).to(DEVICE)[..., None]
        return layer(x.masked_fill(padding, torch.nan) if "lengths" in given else x, hx, **given)

    layer = getattr(rondel, cell)(3, 5, draw([1, 2]), **options)
    compare(layer, steps, call, monkeypatch)
    assert calls and layer.explain(layer.weight_ih_l0[:, None]).startswith("torch")


def test_resets_in_a_stack_take_one_call(calls, monkeypatch):
    resets = (torch.rand(30, 4) < 0.3).to(DEVICE)
    layer = rondel.GRU(3, 5, 3, bidirectional=True)
    compare(layer, 30, lambda layer, x, hx: layer(x, hx, resets=resets), monkeypatch)
    assert len(calls) == 1


def test_a_cut_gradient_keeps_cudnn(calls, monkeypatch):
    def call(layer, x, hx):
        return run_truncated(layer, x, hx, torch.tensor([9, 2, 0, 5]), 4)

    compare(rondel.LSTM(3, 5, 2, bidirectional=True), 9, call, monkeypatch)
    assert max(calls) == 4


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_traced_layer_keeps_cudnn(how, calls, monkeypatch):
    def run(layer, x, hx):
        if how == "compile":
            return torch.compile(layer, fullgraph=True, backend="aot_eager")(x, hx)
        return torch.export.export(layer, (x, hx)).module()(x, hx)

    compare(rondel.LSTM(3, 5, bidirectional=True), 6, None, monkeypatch, run)
    assert calls


@pytest.mark.parametrize("options", [{}, {"skip": "add"}, {"recompute": True}], ids=str)
def test_second_derivatives(options, calls):
    layer = rondel.LSTM(3, 3, 2, device=DEVICE, dtype=torch.float64, **options)
    x = torch.randn(4, 2, 3).to(layer.weight_ih_l0).requires_grad_()

    def penalty_gradients():
        y = layer(x @ layer.weight_hh_l1[:3], lengths=[4, 2])[0].tanh_()
        first = torch.autograd.grad(y.sum(), [x, layer.weight_hh_l1], create_graph=True)
        penalty = sum(own.square().sum() for own in first)
        return dict(enumerate(torch.autograd.grad(penalty, [x, *layer.parameters()])))

    with rondel.backend("reference"):
        expected = penalty_gradients()
    assert_close(penalty_gradients(), expected, 1000, torch.float64)
    assert calls


@pytest.mark.parametrize("options", [{}, {"skip": "add"}], ids=str)
@without_tf32()
def test_under_bfloat16_autocast_small_gradients_survive(options, monkeypatch):
    monkeypatch.setattr(selection, "kernels_take", lambda x: False)
    layer = rondel.LSTM(8, 8, 2, device=DEVICE, **options)
    x = torch.randn(20, 4, 8, device=DEVICE).bfloat16()

    def gradients(layer, x):
        found = torch.autograd.grad(layer(x)[0].sum() * 1e-9, list(layer.parameters()))
        return {k: 1e9 * own for k, own in enumerate(found)}

    with torch.autocast(DEVICE, torch.bfloat16):
        found = gradients(layer, x)
    assert_close(found, gradients(doubled(layer), x.double()), 1000)


def test_the_weight_average_leaves_the_weights_where_they_lie():
    layer = rondel.GRU(3, 4, device=DEVICE)
    start, places = copy.deepcopy(layer.state_dict()), [p.data_ptr() for p in layer.parameters()]
    updater = Updater(layer, ResolvedOptions(optimizer="sgd", lr=1.0, clip=0.0), average=True)
    layer.weight_hh_l0.data.add_(1)
    with updater.averaged():
        torch.testing.assert_close(layer.state_dict(), start)
        assert [p.data_ptr() for p in layer.parameters()] == places
    torch.testing.assert_close(layer.weight_hh_l0.data, start["weight_hh_l0"] + 1)


@needs_gpu
def test_more_steps_than_cudnn_takes():
    layer, x = rondel.GRU(2, 8, bidirectional=True), torch.randn(70_000, 2, 2)
    with torch.no_grad():
        expected = layer(x)[0]
        torch.testing.assert_close(layer.cuda()(x.cuda())[0].cpu(), expected, atol=5e-3, rtol=0)
