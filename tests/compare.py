"""Running a layer forward and backward, and comparing two such runs."""

import copy
import math

import torch
from torch.nn.utils.rnn import PackedSequence

import rondel

CELLS = ["RNN", "LSTM", "GRU"]
LOOSEST = 1e-4  # of the largest value, in float32 and float64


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
    if dtype.itemsize >= 4:
        bound = min(bound, LOOSEST)
    for name, value in expected.items():
        assert got[name].shape == value.shape, name
        if value.numel():
            error = (got[name].double() - value.double()).abs().max().item()
            assert error <= bound * max(value.double().abs().max().item(), 1), name


def draw(rng, steps, rows, sizes):
    """A layer with random options, an input, a state and the call's own options."""
    torch.manual_seed(rng.getrandbits(32))
    cell, hidden, layers = rng.choice(CELLS), rng.choice(sizes), rng.choice([1, 2, 3])
    options = {name: rng.random() < 0.5 for name in ("bias", "bidirectional", "recompute")}
    options |= {name: rng.choice([0, 0.3]) for name in ("recurrent_dropout", "weight_dropout")}
    options["dropout"] = rng.choice([0, 0.3]) if layers > 1 else 0
    options["skip"] = rng.choice([None, "add", "concat"])
    options["merge"] = rng.choice(["concat", "sum", "mean"])
    options["layer_norm"] = rng.random() < 0.4
    if cell == "RNN":
        options["nonlinearity"] = rng.choice(["tanh", "relu"])
    if cell == "GRU" and not options["layer_norm"]:
        options["reset_after"] = rng.random() < 0.4
    if cell == "LSTM" and hidden > 1 and rng.random() < 0.5:
        options["proj_size"] = rng.randrange(1, hidden)
    layer = getattr(rondel, cell)(rng.choice(sizes), hidden, layers, **options)
    for name, parameter in layer.named_parameters():
        if name.startswith("norm"):
            parameter.data.uniform_(0.1, 0.6)
    x, given = torch.randn(steps, rows, layer.input_size), {}
    if rng.random() < 0.6:
        given["lengths"] = [rng.randint(0, steps) for _ in range(rows)]
        x[torch.arange(steps)[:, None] >= torch.tensor(given["lengths"])] = torch.nan
    if rng.random() < 0.5:
        given["resets"] = torch.rand(steps, rows) < 0.2
    return layer, x, random_state(layer, rows), given


def units_apart(got, exact, dtype=torch.float32):
    """The largest error of any result, in units in the last place of its largest value."""
    return (
        max(
            ((got[name] - value).abs().max() / value.abs().max().clamp(min=1)).item()
            for name, value in exact.items()
        )
        / torch.finfo(dtype).eps
    )


def within_float32(got, exact, rounded, terms):
    """Layer norms magnify rounding errors by a factor that depends on the data. The reference's
    own error in float32, `rounded` against `exact`, measures that factor."""
    assert_close(got, exact, max(terms, units_apart(rounded, exact) ** 2))
