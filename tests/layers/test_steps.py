"""LSTMCell, GRUCell and RNNCell, against torch's in float64."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from compare import assert_close, doubled, parts
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchscript import HAS_TORCHSCRIPT

import rondel
from rondel.runtime import Stream

KINDS = [nn.LSTMCell, nn.GRUCell, nn.RNNCell, functools.partial(nn.RNNCell, nonlinearity="relu")]


def looped(cell, xs):
    state, ys = None, []
    for x in xs:
        state = cell(x, state)
        ys.append(parts(state)[0])
    return torch.stack(ys), parts(state)[-1]


def results(cell, xs, order=1):
    xs = xs.to(cell.weight_hh).detach().requires_grad_()
    y, last = looped(cell, xs)
    leaves = {"x": xs} | {n: p for n, p in cell.named_parameters() if p.requires_grad}
    loss = y.sin().sum() + last.square().sum()
    for _ in range(order):
        grads = torch.autograd.grad(loss, list(leaves.values()), create_graph=order > 1)
        loss = sum(grad.square().sum() for grad in grads)
    return {"y": y, "last": last} | dict(zip(leaves, grads, strict=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_a_loop_equals_torchs(isa, kind, seed):
    rng = random.Random(seed)
    width, hidden = rng.choice([1, 7, 16, 130]), rng.choice([1, 5, 32, 150])
    rows = rng.choice([(), (1,), (3,), (13,), (60,)])
    torch.set_num_threads(rng.randint(1, 3))
    theirs, xs = kind(width, hidden, bias=seed % 3 > 0), torch.randn(4, *rows, 2 * width)[..., ::2]
    theirs.weight_ih.requires_grad_(seed % 4 > 0)
    ours = rondel.accelerate(theirs)
    assert type(ours) is getattr(rondel, type(theirs).__name__)
    got = results(ours, xs)
    assert_close(got, results(doubled(theirs), xs), 4 * xs[..., 0].numel() + 4 * (width + hidden))
    with torch.no_grad():
        torch.testing.assert_close(looped(ours, xs)[0], got["y"])
        torch.testing.assert_close(looped(rondel.freeze(ours), xs)[0], got["y"])


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    theirs, xs = kind(3, 5), torch.randn(3, 2, 3)
    assert_close(results(rondel.accelerate(theirs), xs, 2), results(doubled(theirs), xs, 2), 400)


@pytest.mark.parametrize("kind", KINDS)
def test_training_follows_torchs(kind):
    cells, xs = [kind(3, 5)], torch.randn(4, 2, 3)
    cells.append(rondel.accelerate(copy.deepcopy(cells[0])))
    for cell in cells:
        for _ in range(3):
            loss = looped(cell, xs)[0].square().sum()
            loss.backward(retain_graph=True)
            (2 * loss).backward()
            for parameter in cell.parameters():
                parameter.data -= 0.01 * parameter.grad
    torch.testing.assert_close(*(cell.state_dict() for cell in cells))


@pytest.mark.parametrize("reentrant", [True, False])
def test_passes_that_share_weights_do_not_mix(reentrant):
    theirs, xs = nn.GRUCell(3, 5), torch.randn(30, 50, 3, requires_grad=True)

    def gradients(cell):
        first, second = looped(cell, xs)[0].sum(), looped(cell, xs[:3])[0].square().sum()
        found = torch.autograd.grad(first, xs, retain_graph=True)
        found += torch.autograd.grad(second, [cell.weight_hh])
        third = checkpoint(looped, cell, xs[:4], use_reentrant=reentrant)[0].sum()
        (first + third).backward()
        return dict(enumerate([*found, *(p.grad for p in cell.parameters())]))

    assert_close(gradients(rondel.accelerate(copy.deepcopy(theirs))), gradients(theirs), 1500)


@pytest.mark.parametrize(
    "arguments",
    [
        [torch.zeros(2, 4)],
        [torch.zeros(1, 2, 3)],
        [torch.zeros(())],
        [torch.zeros(2, 0)],
        [torch.zeros(2, 3), (torch.zeros(2, 5).double(),) * 2],
        [torch.zeros(3), (torch.zeros(1, 5),) * 2],
        [torch.zeros(2, 3).double()],
        [torch.zeros(2, 3), (torch.zeros(2, 5), torch.zeros(3, 5))],
        [torch.zeros(2, 3), (torch.zeros(2, 5),)],
    ],
)
def test_mistakes_get_torchs_errors(arguments):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as theirs:
        nn.LSTMCell(3, 5)(*arguments)
    with pytest.raises(theirs.type) as ours:
        rondel.LSTMCell(3, 5)(*arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("kind", KINDS)
def test_what_watches_a_cell_sees_torchs(kind):
    theirs, xs = kind(3, 5), torch.randn(4, 2, 3)
    ours, expected = rondel.accelerate(theirs), looped(theirs, xs)[0]
    torch.testing.assert_close(rondel.Recurrent(ours, strict=True)(xs)[0], expected)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    scripted = [torch.jit.script(ours)] if HAS_TORCHSCRIPT else []
    for cell in (compiled, *scripted, rondel.restore(ours)):
        with torch.no_grad():
            torch.testing.assert_close(looped(cell, xs)[0], expected)
    torch.testing.assert_close(
        torch.func.grad(lambda x: looped(ours, x)[0].sum())(xs),
        torch.func.grad(lambda x: looped(theirs, x)[0].sum())(xs),
    )
    torch.testing.assert_close(ours(torch._neg_view(xs[0])), theirs(-xs[0]))
    assert parts(ours(xs[0, :0]))[0].shape == (0, 5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("swap", [rondel.accelerate, lambda cell: cell])
def test_a_saved_cell_streams(tmp_path, kind, swap):
    cell, xs = kind(3, 5, bias=kind is not nn.GRUCell), torch.randn(4, 3)
    rondel.save(swap(cell), tmp_path / "cell")
    expected = looped(cell, xs)[0].detach()
    np.testing.assert_allclose(Stream.load(tmp_path / "cell").run(xs), expected, atol=1e-6)
