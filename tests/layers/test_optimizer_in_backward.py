"""An optimiser that steps inside backward changes each parameter while the pass still runs."""

import copy

import pytest
import torch
from compare import parts
from torch import nn

import rondel
from rondel.cells import PeepholeLSTM

WIDTH, BATCH, STEPS = 4, 3, 5


class Model(nn.Module):
    """It learns its inputs and its first state, and its head shares a weight with the core."""

    def __init__(self, core, state_shapes, loops):
        super().__init__()
        self.core, self.loops = core, loops
        self.inputs = nn.ParameterList(torch.randn(BATCH, WIDTH) for _ in range(STEPS))
        self.first = nn.ParameterList(torch.randn(shape) for shape in state_shapes)
        self.head = nn.Linear(WIDTH, 1, bias=False)
        self.head.weight = next(p for p in core.parameters() if p.shape[1:] == (WIDTH,))

    def forward(self):
        # One part is a parameter itself, and one with a batch of 1 a view of one.
        first = [p if p.shape[-2] == BATCH else p.expand(BATCH, -1) for p in self.first]
        state, ys = tuple(first) if len(first) > 1 else first[0], []
        if not self.loops:
            return self.head(self.core(torch.stack(list(self.inputs)), state)[0]).sin().sum()
        for x in self.inputs:
            state = self.core(x, state)
            ys.append(parts(state)[0])
        return self.head(torch.stack(ys)).sin().sum()


def stepped(parameter):
    with torch.no_grad():
        parameter -= 0.1 * parameter.grad
    parameter.grad = None


def stepped_unseen(parameter):
    """Autograd's version counter does not see a write through `data`."""
    parameter.data -= 0.1 * parameter.grad
    parameter.grad = None


def assert_trained_alike(ours, theirs, hook):
    for model in (ours, theirs):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(hook)
        for _ in range(2):
            loss = model()  # the last graph is still alive here
            loss.backward()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


HOOKS = pytest.mark.parametrize("hook", [stepped, stepped_unseen])


@HOOKS
@pytest.mark.parametrize("batch", [1, BATCH])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind, batch, hook):
    theirs = Model(kind(WIDTH, WIDTH), [(batch, WIDTH)] * (1 + (kind is nn.LSTMCell)), loops=True)
    ours = rondel.accelerate(copy.deepcopy(theirs))
    assert type(ours.core) is getattr(rondel, kind.__name__)
    assert_trained_alike(ours, theirs, hook)


@HOOKS
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_layers(kind, recompute, hook):
    shapes = [(2, BATCH, WIDTH)] * (1 + (kind is nn.LSTM))
    theirs = Model(kind(WIDTH, WIDTH, 2), shapes, loops=False)
    theirs.core.weight_hh_l1 = theirs.core.weight_hh_l0
    ours = rondel.accelerate(copy.deepcopy(theirs))
    assert type(ours.core) is getattr(rondel, kind.__name__)
    ours.core.recompute = recompute
    assert_trained_alike(ours, theirs, hook)


@HOOKS
@pytest.mark.parametrize("batch", [1, BATCH])
@pytest.mark.parametrize(("kind", "count"), [(nn.GRUCell, 1), (PeepholeLSTM, 2)])
def test_recurrent(kind, count, batch, hook):
    theirs = Model(kind(WIDTH, WIDTH), [(batch, WIDTH)] * count, loops=True)
    ours = copy.deepcopy(theirs)
    ours.core, ours.loops = rondel.Recurrent(ours.core, strict=True), False
    assert_trained_alike(ours, theirs, hook)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_hook_may_overwrite_an_input_that_backward_has_passed(kind):
    theirs, xs, grads = kind(WIDTH, WIDTH), torch.randn(2, BATCH, WIDTH), []
    for cell in (rondel.accelerate(copy.deepcopy(theirs)), theirs):
        last = xs[1].clone()
        state = cell(xs[0])
        parts(state)[0].register_hook(lambda grad, last=last: last.zero_().sum() + grad)
        parts(cell(last, state))[0].sum().backward()
        grads.append([p.grad for p in cell.parameters()])
    torch.testing.assert_close(*grads)


def test_a_computed_weight_that_changes_in_place_between_two_calls():
    theirs, x, grads = nn.GRUCell(WIDTH, WIDTH), torch.randn(BATCH, WIDTH), []
    for cell in (rondel.accelerate(copy.deepcopy(theirs)), theirs):
        weight = cell.weight_ih.clone()
        outputs = [torch.func.functional_call(cell, {"weight_ih": weight}, x)]
        outputs.append(torch.func.functional_call(cell, {"weight_ih": weight.mul_(2)}, x))
        grads.append(torch.autograd.grad(outputs[1].sum(), cell.weight_ih))
    torch.testing.assert_close(*grads)
