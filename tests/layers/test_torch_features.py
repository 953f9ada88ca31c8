"""What people do with torch's layers, beyond calling them."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compare import CELLS, assert_close, doubled, random_state, results
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import rondel


@pytest.fixture(params=CELLS)
def layers(request):
    ours = getattr(rondel, request.param)(3, 5, 2, bidirectional=True)
    theirs = getattr(nn, request.param)(3, 5, 2, bidirectional=True).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def agree(layers, function, x=None):
    """`function(layer, x)` returns tensors, which must be the same for both layers."""
    x = torch.randn(4, 2, 3) if x is None else x
    got = function(layers[0], x.clone().requires_grad_())
    expected = function(layers[1], x.double().requires_grad_())
    assert_close(dict(enumerate(got)), dict(enumerate(expected)), 32)


def test_gradient_penalty(layers):
    def penalty(layer, x):
        (dx,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *layer.parameters()])

    agree(layers, penalty)


def test_func_transforms(layers):
    def transforms(layer, x):
        def loss(weights, x):
            return torch.func.functional_call(layer, weights, x)[0].square().sum()

        weights = dict(layer.named_parameters())
        with forward_ad.dual_level():
            dual = layer(forward_ad.make_dual(x, torch.ones_like(x)))[0]
            tangent = forward_ad.unpack_dual(dual).tangent
        _, pushed = torch.func.jvp(lambda x: layer(x)[0], (x,), (x.sin(),))
        return [tangent, pushed, *torch.func.grad(loss)(weights, x).values()]

    agree(layers, transforms)


def test_per_sample_gradients(layers):
    layer, x, lengths = layers[0], torch.randn(3, 4, 3), torch.tensor([4, 0, 2])
    weights = dict(layer.named_parameters())

    def loss(weights, row, length):
        return torch.func.functional_call(layer, weights, row, {"lengths": length})[0].sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, lengths)
    for n in range(3):
        expected = torch.autograd.grad(loss(weights, x[n], lengths[n]), list(weights.values()))
        torch.testing.assert_close([grad[n] for grad in found.values()], list(expected))
    with pytest.raises(ValueError, match="got 5"):
        torch.func.vmap(loss, (None, 0, 0))(weights, x, lengths + 1)


def test_vectorised_jacobian(layers):
    jacobian = torch.autograd.functional.jacobian
    agree(layers, lambda layer, x: [jacobian(lambda x: layer(x)[0], x, vectorize=True)])


def test_backward_in_eval_mode_twice_and_after_an_in_place_operation(layers):
    def function(layer, x):
        y, _ = layer.eval()(x)
        loss = y.relu_().mul(2).sum()
        return [*torch.autograd.grad(loss, x, retain_graph=True), *torch.autograd.grad(loss, x)]

    agree(layers, function)


def test_changing_the_input_before_backward_gives_torchs_error(layers):
    x = torch.randn(4, 2, 3)
    y, _ = layers[0](x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_sliced_and_expanded_tensors(layers):
    state = random_state(layers[0], 1)

    def function(layer, x):
        hx = [part.to(x.dtype).expand(-1, 2, -1) for part in state]
        y, _ = layer(x[::2, :1, 1::2].expand(-1, 2, -1), tuple(hx) if len(hx) == 2 else hx[0])
        incoming = torch.arange(80.0, dtype=x.dtype).view(20, 4).T[:, None, ::2].expand_as(y) / 80
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], incoming)]

    agree(layers, function, torch.randn(8, 3, 6))


def test_frozen_weights_get_no_gradient(layers):
    for layer in layers:
        layer.weight_hh_l0.requires_grad_(False)
        layer.bias_ih_l1.requires_grad_(False)

    def function(layer, x):
        layer(x.detach())[0].sum().backward()
        return [p.grad for p in layer.parameters() if p.grad is not None]

    agree(layers, function)


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_reparametrised_weights_train(wrap):
    layer, x = wrap(rondel.LSTM(3, 5), "weight_hh_l0"), torch.randn(6, 2, 3)
    before, losses = copy.deepcopy(list(layer.parameters())), []
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    for _ in range(20):
        optimizer.zero_grad()
        loss = (layer(x)[0] - 0.5).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    assert not any(map(torch.equal, before, layer.parameters()))


def test_a_change_through_data_is_seen(layers):
    def function(layer, x):
        before, _ = layer(x)
        layer.weight_hh_l0.data.mul_(2)
        return [before, layer(x)[0]]

    agree(layers, function, torch.randn(40, 2, 3))


def test_storages_stay_resizable():
    layer = rondel.GRU(3, 5)
    layer(torch.randn(4, 2, 3))
    assert layer.weight_hh_l0.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_layers(layers, dtype):
    layer, x = layers[0].to(dtype), torch.randn(4, 2, 3).to(dtype)
    got = results(layer, x)
    assert {value.dtype for value in got.values()} == {dtype}
    assert_close(got, results(doubled(layer), x), 1, dtype)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_autocast_computes_in_float32(layers, backend):
    x = torch.randn(4, 2, 3).bfloat16().requires_grad_()
    with rondel.backend(backend), torch.autocast("cpu", torch.bfloat16):
        y, _ = layers[0](x)
    y.sum().backward()
    torch.testing.assert_close(y, layers[0](x.float())[0])
    assert x.grad.dtype == torch.bfloat16


def test_meta_device():
    layer = rondel.LSTM(3, 5, 2, proj_size=2, layer_norm=True, device="meta")
    y, (_, c) = layer(torch.empty(4, 6, 3, device="meta"), lengths=[4] * 6)
    y.sum().backward()
    assert (y.shape, c.shape, y.is_meta) == ((4, 6, 2), (2, 6, 5), True)
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.randn(4, 6, 3))[0].isfinite().all()


def test_copies_and_pickles():
    layer, x = rondel.GRU(3, 5, 2, skip="concat", layer_norm=True), torch.randn(4, 2, 3)
    layer.flatten_parameters()
    y, _ = layer(x)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert torch.equal(twin(x)[0], y)


def test_inference_mode(layers):
    with torch.inference_mode():
        agree(layers, lambda layer, x: [layer(x)[0]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks(reentrant):
    layer = rondel.GRU(3, 9, 2, dropout=0.3, recurrent_dropout=0.3, weight_dropout=0.3)
    x, found = torch.randn(4, 2, 3, requires_grad=True), []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        layer.zero_grad()
        call(x)[0].sum().backward()
        found.append([p.grad.clone() for p in layer.parameters()])
    assert all(map(torch.equal, *found))


def test_denormals_are_flushed_inside_a_call_only():
    layer, x = rondel.RNN(3, 8), torch.randn(300, 2, 3, requires_grad=True)
    layer(x)[0][-1].sum().backward()
    assert x.grad[0].eq(0).all()
    assert not ((x.grad != 0) & (x.grad.abs() < torch.finfo().tiny)).any()
    assert (torch.full([1 << 17], 1e-38) / 10).ne(0).all()  # large enough to reach every thread


def test_two_threads_call_one_layer():
    layer = rondel.LSTM(20, 60, bidirectional=True)
    inputs = [torch.randn(steps, 9, 20) for steps in range(10, 40)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: results(layer, x), inputs))
    for x, got in zip(inputs, found, strict=True):
        assert_close(got, results(layer, x), 400)


def test_a_forked_worker():
    layer, inputs = rondel.GRU(20, 60).requires_grad_(False), torch.randn(2, 30, 9, 20)
    expected = [layer(x)[0] for x in inputs]
    loader = torch.utils.data.DataLoader(
        inputs,
        batch_size=None,
        collate_fn=lambda x: layer(x)[0],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), expected)
