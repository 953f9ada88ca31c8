"""Running a layer forward and backward, and comparing two such runs."""

import copy
import math

import torch
from torch.nn.utils.rnn import PackedSequence

CELLS = ["RNN", "LSTM", "GRU"]


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def random_state(layer, rows):
    count = layer.num_layers * (1 + layer.bidirectional)
    h = torch.randn(count, rows, layer.proj_size or layer.hidden_size)
    return [h, torch.randn(count, rows, layer.hidden_size)] if layer.mode == "LSTM" else [h]


def doubled(layer):
    return copy.deepcopy(layer).double()


def results(layer, x, state=None, call=None):
    """Outputs, final states and every gradient of a fixed random loss, by name.

    `call(layer, x, hx)` replaces the plain call.
    """
    dtype = next(layer.parameters()).dtype
    x = x.detach().to(dtype).requires_grad_()
    state = [part.detach().to(dtype).requires_grad_() for part in state or []]
    hx = None if not state else tuple(state) if len(state) == 2 else state[0]
    y, final = call(layer, x, hx) if call else layer(x, hx)
    outputs = [y.data if isinstance(y, PackedSequence) else y, *parts(final)]
    generator = torch.Generator().manual_seed(1)
    loss = sum((out * torch.randn(out.shape, generator=generator).to(out)).sum() for out in outputs)
    leaves = {
        "x": x,
        **dict(zip(["h0", "c0"], state, strict=False)),
        **dict(layer.named_parameters()),
    }
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    found = dict(zip(["y", "h", "c"], outputs, strict=False))
    return found | {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def assert_close(got, expected, terms, dtype=torch.float32):
    """Each result is a sum of about `terms` rounded products, whose errors add up like a random
    walk: √terms units in the last place of the largest value. The factor 8 covers the several
    roundings of an activation and the tail of the distribution.
    """
    assert got.keys() == expected.keys()
    bound = 8 * torch.finfo(dtype).eps * math.sqrt(terms)
    for name, value in expected.items():
        assert got[name].shape == value.shape, name
        if value.numel():
            error = (got[name].double() - value.double()).abs().max().item()
            assert error <= bound * max(value.abs().max().item(), 1), name
