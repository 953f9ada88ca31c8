"""Lengths, resets and truncated backpropagation through time."""

import pytest
import torch
from compare import CELLS, assert_close, parts, random_state, results

import rondel


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def backend(request):
    with rondel.backend(request.param):
        yield


def test_a_thousand_items_in_two_rows():
    found = list(rondel.windows(torch.arange(1000), 2, 10))
    assert len(found) == 50
    assert found[0].T.tolist() == [list(range(10)), list(range(500, 510))]
    assert found[1].T.tolist() == [list(range(10, 20)), list(range(510, 520))]


def test_windows_drop_the_remainder_and_may_end_short():
    found = list(rondel.windows(torch.arange(22).view(11, 2), 2, 3))
    assert [window.shape for window in found] == [(3, 2, 2), (2, 2, 2)]
    assert found[1][-1].tolist() == [[8, 9], [18, 19]]
    with pytest.raises(ValueError, match="expected 1 to 3"):
        rondel.windows([1, 2, 3], 4, 1)


@pytest.mark.parametrize("cell", CELLS)
def test_state_crosses_a_cut_and_the_gradient_does_not(cell):
    layer, x = getattr(rondel, cell)(3, 5, 2), torch.randn(8, 2, 3, requires_grad=True)
    _, state = layer(x[:4])
    second, _ = layer(x[4:], rondel.detach(state))
    torch.testing.assert_close(second, layer(x)[0][4:])
    second.sum().backward()
    assert x.grad[:4].eq(0).all() and x.grad[4:].ne(0).all()


@pytest.mark.parametrize("cell", CELLS)
def test_one_long_window_is_full_bptt(cell):
    layer, sequence = getattr(rondel, cell)(3, 5), torch.randn(24, 3)
    (window,) = rondel.windows(sequence, 2, 100)

    def uncut(layer, x, state):
        outputs = []
        for frame in x:
            y, state = layer(frame[None], state)
            outputs.append(y)
        return torch.cat(outputs), state

    assert_close(results(layer, window), results(layer, window, call=uncut), 32)


@pytest.mark.parametrize("cell", CELLS)
def test_permuting_rows_with_their_states_permutes_the_results(cell):
    layer, x, order = getattr(rondel, cell)(3, 5, 2), torch.randn(6, 9, 3), torch.randperm(9)
    state = random_state(layer, 9)

    def permuted(layer, x, hx):
        moved = tuple(part[:, order] for part in parts(hx))
        y, final = layer(x[:, order], moved if cell == "LSTM" else moved[0])
        return y[:, order.argsort()], tuple(part[:, order.argsort()] for part in parts(final))

    assert_close(results(layer, x, state, permuted), results(layer, x, state), 60)


@pytest.mark.parametrize("cell", CELLS)
def test_an_empty_row_gives_zeros_and_its_initial_state(cell):
    layer = getattr(rondel, cell)(3, 5, 2, bidirectional=True, skip="add")
    x, state = torch.randn(3, 3, 3), random_state(layer, 3)
    x[:, 1] = x[2, 2] = torch.nan
    found = results(layer, x, state, lambda layer, x, hx: layer(x, hx, lengths=[3, 0, 2]))
    assert all(value.isfinite().all() for value in found.values())
    assert found["y"][:, 1].eq(0).all() and found["y"][2, 2].eq(0).all()
    assert found["d_x"][:, 1].eq(0).all()
    assert torch.equal(found["h"][:, 1], state[0][:, 1])


def test_nan_in_the_paddings_gradient_is_ignored():
    layer, x = rondel.GRU(3, 5, 2, skip="concat"), torch.randn(3, 2, 3, requires_grad=True)
    y, _ = layer(x, lengths=torch.tensor([3, 1], dtype=torch.int32))
    y.backward(torch.ones_like(y).masked_fill(y == 0, torch.nan))
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))


@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (3, 0), (0, 0)])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_steps_or_no_rows(steps, rows, recompute):
    layer = rondel.LSTM(3, 5, bidirectional=True, recompute=recompute)
    state = random_state(layer, rows)
    found = results(layer, torch.randn(steps, rows, 3), state)
    assert found["y"].shape == (steps, rows, 10)
    assert torch.equal(found["c"], state[1])
    assert found["d_weight_hh_l0"].eq(0).all()


@pytest.mark.parametrize("cell", CELLS)
def test_a_reset_joins_two_independent_sequences(cell):
    layer = getattr(rondel, cell)(3, 5, 2, batch_first=True, bidirectional=True)
    x, resets = torch.randn(1, 7, 3, requires_grad=True), torch.arange(7)[None] == 3
    y, _ = layer(x, resets=resets)
    torch.testing.assert_close(y, torch.cat([layer(x[:, :3])[0], layer(x[:, 3:])[0]], 1))
    y[:, 3:].sum().backward()
    assert x.grad[:, :3].eq(0).all()


def test_a_reset_at_step_0_discards_only_the_forward_state():
    layer, x, hx = rondel.GRU(3, 5, bidirectional=True), torch.randn(4, 3), torch.randn(2, 5)
    y, _ = layer(x, hx, resets=[True, False, False, False])
    torch.testing.assert_close(y[:, :5], layer(x)[0][:, :5])
    torch.testing.assert_close(y[:, 5:], layer(x, hx)[0][:, 5:])


def test_detach_keeps_the_structure():
    h = torch.ones(1, requires_grad=True) * 2
    found = rondel.detach([(h, h), None])
    assert isinstance(found[0], tuple) and found[1] is None and not found[0][1].requires_grad
