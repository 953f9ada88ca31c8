"""Models with a loop over time, and what `accelerate` makes of them."""

import contextlib
import copy

import torch
from compare import assert_close
from torch import nn

import rondel
from rondel.loops.loop import observer

STEPS = 60


def leaky(x, cell, h):
    ys = []
    for t in range(len(x)):
        h = 0.5 * h + 0.4 * torch.tanh(cell(h) + x[t]) * torch.sigmoid(x[t] - h)
        ys.append(h)
    return torch.stack(ys)


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x):
        h, ys = torch.zeros_like(x[0]), []
        for t in range(x.shape[0]):
            h = 0.5 * h + 0.4 * torch.tanh(self.cell(h) + x[t]) * torch.sigmoid(x[t] - h)
            ys.append(h)
        return torch.stack(ys)


def frames(batch=3, steps=STEPS):
    return torch.randn(steps, batch, 4)


def pair(model):
    """Returns an accelerated copy, and the model."""
    return rondel.accelerate(copy.deepcopy(model)), model


@contextlib.contextmanager
def fused_steps():
    """Gives a list, which gets the count of each loop that had any."""
    counts = []
    token = observer.set(lambda report: counts.extend([report.fused] * (report.fused > 0)))
    try:
        yield counts
    finally:
        observer.reset(token)


def fuses(call, *args):
    with fused_steps() as counts:
        call(*args)
    return bool(counts)


def results(model, *args, call=None):
    """Returns the output, and the gradients of the parameters and of the first argument."""
    x = args[0].clone().requires_grad_(args[0].is_floating_point())
    model.zero_grad()
    y = (model if call is None else call)(x, *args[1:])
    if y.requires_grad:
        y.backward(torch.arange(y.numel()).cos().view(y.shape).to(y))
    gradients = {name: p.grad for name, p in [("x", x), *model.named_parameters()]}
    return {"y": y} | {name: g.clone() for name, g in gradients.items() if g is not None}


def assert_same(fast, plain, *args, call=None, fused=True):
    with fused_steps() as counts:
        found = results(fast, *args, call=call)
    assert bool(counts) == fused
    assert_close(found, results(plain, *args), 10_000)
