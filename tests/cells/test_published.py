"""The catalogue, and other people's cells."""

import inspect

import pytest
import torch
import torchrecurrent
from custom_cells import assert_equals_the_loop
from torch.utils._pytree import tree_map

import rondel
from rondel.options import CATALOGUE

THEIRS = [name for name in dir(torchrecurrent) if name.endswith("Cell")]


def first_state(cell, rows):
    if hasattr(cell, "initial_state"):
        return cell.initial_state(rows)
    return torch.randn(rows, cell.hidden_size)


@pytest.mark.parametrize("name", rondel.cells.__all__)
def test_the_catalogue(name, isa):
    cell = getattr(rondel.cells, name)(7, 19)
    resets = torch.rand(12, 5) < 0.2
    x, state = 2 * torch.randn(12, 5, 7), first_state(cell, 5)
    assert_equals_the_loop(cell, x, state, lengths=[12, 0, 7, 12, 1], resets=resets)


def test_the_catalogue_needs_nothing_of_rondel_and_has_its_flags():
    assert sorted(CATALOGUE) == sorted(rondel.cells.__all__)
    for name in CATALOGUE:
        assert "rondel" not in inspect.getsource(inspect.getmodule(getattr(rondel.cells, name)))


def test_the_stabilised_slstm_is_the_plain_one():
    cell, x = rondel.cells.SLSTM(3, 4).double(), torch.randn(6, 2, 3).double()
    h = c = n = torch.zeros(2, 4).double()
    for frame in x:
        i, f, z, o = (cell.input(frame) + cell.recurrent(h)).chunk(4, -1)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
    torch.testing.assert_close(rondel.Recurrent(cell)(x)[0][-1], h)


def test_cfc_takes_a_time_for_each_row():
    frames = torch.randn(6, 4, 3), torch.rand(6, 4)
    assert_equals_the_loop(rondel.cells.CfC(3, 9), frames, torch.randn(4, 9))


def test_all_of_torchrecurrent_is_there():
    assert len(THEIRS) == 41


@pytest.mark.parametrize("name", THEIRS)
def test_torchrecurrent(name):
    # At their default step of 1, these two magnify rounding past the tolerance in torch's own loop.
    options = {"epsilon": 0.1} if "Antisymmetric" in name else {}
    cell, x = getattr(torchrecurrent, name)(11, 11, **options), torch.randn(5, 4, 11)
    result = cell(x[0])
    state = result[1] if "Decoupled" in type(cell).__base__.__name__ else result
    assert_equals_the_loop(cell, x, tree_map(torch.rand_like, state))
