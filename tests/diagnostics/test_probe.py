"""Each diagnostic of a bare layer, held to a known answer."""

import numpy as np
import pytest
import torch
from compare import CELLS

import rondel
from rondel.diagnostics import Probe, find_units, text_masks


def last(output, state):
    return output[-1].sum()


def wired(layer, **values):
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.copy_(torch.as_tensor(values.get(name, 0.0)))
    return layer


def linear(radius):
    """With no input the state stays at 0, where tanh is linear."""
    turn = torch.linalg.qr(torch.randn(4, 4))[0]
    return wired(torch.nn.RNN(1, 4), weight_hh_l0=radius * turn)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True, "skip": "add", "layer_norm": True}]
)
def test_contributions_sum_to_the_gradient(cell, options):
    layer = getattr(rondel, cell)(3, 4, 2, batch_first=True, **options).double()
    x, lengths = torch.randn(3, 7, 3).double(), [7, 0, 4]

    def loss(output, state):
        return output.square().sum() + state[0].sum()

    shares = Probe(layer, x, loss, lengths=lengths).contributions()
    assert all(parameter.grad is None for parameter in layer.parameters())
    loss(*layer(x, lengths=lengths)).backward()
    assert len(shares) == 4 * (1 + layer.bidirectional)
    for name, own in shares.items():
        np.testing.assert_allclose(own.sum(0), layer.get_parameter(name).grad, atol=1e-10)


@pytest.mark.parametrize(("radius", "horizon"), [(0.5, 7), (0.9, 44), (1.1, np.inf)])
def test_a_linear_cell_decays_at_its_spectral_radius(radius, horizon):
    flow = Probe(linear(radius), torch.zeros(60, 2, 1), last).gradient_flow()
    np.testing.assert_allclose(flow.norms[0], 2 * radius ** np.arange(60), rtol=1e-4)
    assert flow.horizons.tolist() == [horizon]


def test_truncation_loses_the_tail_of_a_geometric_series():
    probe = Probe(wired(torch.nn.RNN(1, 1), weight_hh_l0=0.5), torch.zeros(24, 1, 1), last)
    for window in (1, 2, 4, 24):
        assert probe.truncation_error(window) == pytest.approx(0.5**window, abs=1e-6)


def test_gates_memory_and_dead_units():
    forget, bias = torch.tensor([0.99, 0.5]), torch.zeros(8)
    bias[2:4], weights = forget.logit(), torch.zeros(8, 1)
    weights[4] = 1  # only the first unit's candidate hears the input
    layer = wired(rondel.LSTM(1, 2), bias_ih_l0=bias, weight_ih_l0=weights)
    found = Probe(layer, x := torch.randn(30, 2, 1), lengths=[30, 9]).activity()
    np.testing.assert_allclose(found.memory[0], -1 / forget.log(), rtol=1e-4)
    assert found.dead[0].tolist() == [False, True]
    assert found.saturation["forget"][0].tolist() == [1, 0]
    expected = layer(x, lengths=[30, 9])[0].detach()
    np.testing.assert_allclose(found.values["hidden"][0], expected, atol=1e-6)


def test_a_unit_wired_to_track_quotes_ranks_first():
    text = "".join(np.random.default_rng(0).choice(["ab ", "c", "“de f” ", "“g”"], 300))
    x = torch.tensor([[[c == "“", c == "”", c == " "]] for c in text]).float()
    layer = torch.nn.RNN(3, 9)
    with torch.no_grad():
        layer.weight_ih_l0[5], layer.weight_hh_l0[5] = torch.tensor([9, -9, 0]), 4 * torch.eye(9)[5]
        layer.bias_ih_l0[5] = layer.bias_hh_l0[5] = -0.1
    ranking = find_units(Probe(layer, x).activity().values["hidden"], text_masks(text)["quotes"])
    assert ranking.unit[0] == 5 and ranking.held_out[0] > 0.99


def test_a_unit_is_scored_on_steps_that_did_not_choose_it():
    mask = np.arange(200) % 2
    lucky = np.where(np.arange(200) < 100, mask, np.arange(200) // 2 % 2)
    ranking = find_units(lucky.astype(float)[None, :, None, None], mask)
    assert ranking.chosen[0] == pytest.approx(1) and ranking.held_out[0] == pytest.approx(0)


def test_the_built_in_masks():
    text = 'if f(x[0]) == "#":  # it\'s 1\n    y = 23\n'
    masks = text_masks(text, r"= (\d+)")
    marked = {name: "".join(np.array(list(text))[own > 0]) for name, own in masks.items()}
    assert marked["quotes"] == '"#' and marked["comment"] == "# it's 1"
    assert marked["if"] == 'f(x[0]) == "#"' and marked["pattern"] == "23"
    assert masks["depth"][3:11].tolist() == [0, 1, 1, 2, 2, 1, 0, 0]
    assert masks["position"][-4:].tolist() == [8, 9, 10, 0]
