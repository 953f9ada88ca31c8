"""With only torch's arguments, a layer is torch's layer."""

import inspect
import random

import pytest
import torch
from compare import CELLS, assert_close, random_state, results
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import rondel
from rondel import _core
from rondel.backends.cpu import native

SIZES = [1, 2, 3, 5, 7, 13, 15, 16, 17, 31, 33, 47, 64, 67, 130]


def pair(cell, *sizes, **options):
    ours = getattr(rondel, cell)(*sizes, **options)
    theirs = getattr(nn, cell)(*sizes, **options).double()
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def check(cell, steps, rows, width, hidden, form="padded", **options):
    ours, theirs = pair(cell, width, hidden, **options)
    first = ours.batch_first
    x = torch.randn(rows, steps, width) if first else torch.randn(steps, rows, width)
    state, lengths = random_state(ours, rows), torch.randint(1, steps + 1, [rows])

    def packed(layer, x, hx):
        return layer(pack_padded_sequence(x, lengths, first, enforce_sorted=False), hx)

    def repadded(layer, x, hx):
        y, final = packed(layer, x, hx)
        return pad_packed_sequence(y, first, total_length=steps)[0], final

    our_call, their_call = {
        "padded": (None, None),
        "packed": (packed, packed),
        "lengths": (lambda layer, x, hx: layer(x, hx, lengths=lengths), repadded),
    }[form]
    with rondel.backend("cpu"):
        got = results(ours, x, state, our_call)
        with torch.no_grad():
            hx = tuple(state) if cell == "LSTM" else state[0]
            inferred, _ = our_call(ours, x, hx) if our_call else ours(x, hx)
    expected = results(theirs, x, state, their_call)
    assert_close(got, expected, (width + hidden + rows * steps) * ours.num_layers)
    assert torch.equal(inferred.data, got["y"])


@pytest.mark.parametrize("cell", CELLS)
def test_random_shapes(cell, isa, threads):
    rng = random.Random(f"{cell} {isa} {threads}")
    for _ in range(12):
        hidden = rng.choice(SIZES)
        options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
        if cell == "RNN":
            options["nonlinearity"] = rng.choice(["tanh", "relu"])
        if cell == "LSTM" and hidden > 1 and rng.random() < 0.3:
            options["proj_size"] = rng.randrange(1, hidden)
        shape = rng.choice(SIZES[:11]), rng.choice(SIZES[:11]), rng.choice(SIZES), hidden
        form = rng.choice(["padded", "packed", "lengths"])
        check(cell, *shape, form, num_layers=rng.choice([1, 1, 2, 3]), **options)


@pytest.fixture
def plans(monkeypatch):
    """The plan of each native call, on a machine whose cores have 256 KiB of cache."""
    found, make = [], native._pass
    monkeypatch.setattr(
        native, "_pass", lambda *given: found.append(make(*given).plan()) or make(*given)
    )
    _core.assume_cache(256 << 10)
    yield found
    _core.assume_cache(0)


# With each a test of the plan for this many threads.
DIVISIONS = {
    "weights as they lie": (
        (1, 1, 300, 290, "padded"),
        lambda plan, threads: not plan["packs"] and plan["threads_in_a_step"] == threads,
    ),
    "threads share a step": (
        (40, 3, 70, 201, "lengths"),
        lambda plan, threads: plan["packs"] and plan["threads_in_a_step"] == threads,
    ),
    "one row in chunks": (
        (700, 1, 9, 100, "padded"),
        lambda plan, threads: plan["lanes"] == 1 and plan["chunks"] > 1,
    ),
    "lanes that sum gradients apart": (
        (9, 431, 11, 70, "packed"),
        lambda plan, threads: plan["lanes"] == threads and plan["gradients_apart"] == (threads > 1),
    ),
    "lanes that sum gradients together": (
        (9, 61, 130, 150, "packed"),
        lambda plan, threads: plan["lanes"] == threads and not plan["gradients_apart"],
    ),
}


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("division", DIVISIONS)
def test_each_division_of_work(cell, division, plans, isa, threads):
    shape, is_meant = DIVISIONS[division]
    check(cell, *shape)
    assert len(plans) == 3 and all(is_meant(plan, threads) for plan in plans), plans


@pytest.mark.parametrize("cell", CELLS)
def test_same_seed_gives_torchs_parameters_and_dropout(cell):
    found = []
    for package in (rondel, nn):
        torch.manual_seed(3)
        layer = getattr(package, cell)(4, 6, 3, dropout=0.4, bidirectional=True)
        found.append((layer, results(layer, torch.randn(5, 2, 4))))
    (ours, got), (theirs, expected) = found
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    assert repr(ours) == repr(theirs)
    assert [len(weights) for weights in ours.all_weights] == [4] * 6
    assert_close(got, expected, 60)


def test_positional_arguments_are_in_torchs_order():
    relu = rondel.RNN(2, 3, 2, "relu", False, True, 0.5, True)
    assert repr(relu) == repr(nn.RNN(2, 3, 2, "relu", False, True, 0.5, True))
    assert (relu.mode, relu.nonlinearity) == ("RNN_RELU", "relu")
    arguments = (2, 3, 2, False, True, 0.5, True, 2)
    assert repr(rondel.LSTM(*arguments)) == repr(nn.LSTM(*arguments))
    assert "device" in inspect.signature(rondel.GRU).parameters  # torch's skip_init needs it


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched(cell, batch_first):
    ours, theirs = pair(cell, 3, 5, 2, batch_first=batch_first, bidirectional=True)
    x, state = torch.randn(7, 3), [part[:, 0] for part in random_state(ours, 1)]
    assert_close(results(ours, x, state), results(theirs, x, state), 30)
    assert_close(results(ours, x), results(theirs, x), 30)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_float64(cell, backend):
    ours, theirs = pair(cell, 3, 5, 2, bidirectional=True, dtype=torch.float64)
    x, state = torch.randn(6, 3, 3), random_state(ours, 3)

    def packed(layer, x, hx):
        y, final = layer(pack_padded_sequence(x, [2, 6, 4], enforce_sorted=False), hx)
        assert isinstance(y, PackedSequence)
        return y, final

    for call in (None, packed):
        with rondel.backend(backend):
            got = results(ours, x, state, call)
        assert_close(got, results(theirs, x, state, call), 50, torch.float64)


@pytest.mark.parametrize("cell", CELLS)
def test_saturated_and_missing_values_behave_as_in_torch(cell, isa):
    ours, theirs = pair(cell, 1, 20)
    x = torch.tensor([0, 1e-20, 1e-4, 30, -30, 1e4, -1e4, 1e30, -1e30, torch.inf, torch.nan])
    x = x.view(1, -1, 1)
    torch.testing.assert_close(ours(x)[0], theirs(x.double())[0].float(), equal_nan=True)


@pytest.mark.parametrize("cell", CELLS)
def test_results_repeat_bit_for_bit(cell, threads):
    layer, x = getattr(rondel, cell)(40, 70, bidirectional=True), torch.randn(30, 17, 40)
    first, second = results(layer, x), results(layer, x)
    assert all(torch.equal(first[name], second[name]) for name in first)
