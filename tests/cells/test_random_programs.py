"""Seeded random cells, at sizes off the vector width, on every instruction set."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from own_cells import Step, assert_equals_the_loop

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 33, 70]
COUNT = int(os.environ.get("RONDEL_PROGRAMS", 25))

# Each keeps its result near 1, and has no kink that rounding could cross.
UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    F.softsign,
    lambda a: 1 - a,
    lambda a: a.detach() * a,
    lambda a: a.softmax(1),
    lambda a: a - a.mean(1, keepdim=True),
    lambda a: a / (1 + a.square().sum(1, keepdim=True)).sqrt(),
    lambda a: (1 + a * a).log(),
    lambda a: 1 / (2 + a.tanh()),
    lambda a: a.roll(1, 1),
    lambda a: a.flip(1),
]
BINARY = [
    torch.add,
    torch.sub,
    lambda a, b: a * b.tanh(),
    lambda a, b: a.lerp(b, b.sigmoid()),
    lambda a, b: (a + b).sigmoid(),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (a[:, :, None] * b[:, None, :3]).mean(2).tanh(),
    lambda a, b: (a[:, None] @ b[:, :, None])[:, 0].tanh() * a,
]


def random_cell(rng, given, states):
    """`given` are the widths of the frame, the state and the constants, in that order."""
    widths, operations, shapes = list(given), [], {}

    def add(width, operation):
        widths.append(width)
        operations.append(operation)
        return len(widths) - 1

    def parameter(*shape):
        shapes[name := f"p{len(shapes)}"] = shape
        return name

    def of_width(width):
        k = rng.choice([rng.randrange(len(widths)), len(widths) - 1])
        if widths[k] == width and rng.random() < 0.8:
            return k
        if widths[k] > width and rng.random() < 0.6:
            start = rng.randint(0, widths[k] - width)
            return add(width, lambda s, v: v[k][:, start : start + width])
        if rng.random() < 0.5:
            w = parameter(width, widths[k])
            return add(width, lambda s, v: F.linear(v[k], getattr(s, w)))
        w, scale = parameter(widths[k] + 1, width + 2), (width / widths[k]) ** 0.5
        return add(width, lambda s, v: v[k] @ getattr(s, w)[1:, 2:] * min(scale, 1))

    def grow():
        width, kind = rng.choice([*states, rng.choice(WIDTHS)]), rng.random()
        a, b = of_width(width), of_width(width)
        if kind < 0.25:
            function = rng.choice(UNARY)
            add(width, lambda s, v: function(v[a]))
        elif kind < 0.7:
            function = rng.choice(BINARY)
            add(width, lambda s, v: function(v[a], v[b]))
        elif kind < 0.85:
            function, p = rng.choice([torch.add, torch.mul]), parameter(rng.choice([1, width]))
            add(width, lambda s, v: function(v[a], getattr(s, p).tanh()))
        else:
            pieces = rng.choices(range(len(widths)), k=3)
            add(sum(widths[k] for k in pieces), lambda s, v: torch.cat([v[k] for k in pieces], 1))

    for _ in range(rng.randint(1, 10)):
        grow()
    new = [(of_width(width), rng.random() < 0.8) for width in states]
    outputs = rng.choices(range(len(widths)), k=3)

    def step(s, frame, state, *constants):
        v = [*frame, *state, *constants]
        for operation in operations:
            v.append(operation(s, v))
        return [v[k] for k in outputs], tuple(v[k].tanh() if squash else v[k] for k, squash in new)

    return Step(step, **shapes)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_programs_on_the_kernels(seed, isa):
    rng = random.Random(f"{seed} {isa}")
    torch.manual_seed(seed)
    torch.set_num_threads(rng.choice([1, 2, 3]))
    inputs, states, constants = (
        rng.choices(WIDTHS, k=rng.randint(*k)) for k in [(1, 2), (1, 3), (0, 2)]
    )
    cell = random_cell(rng, inputs + states + constants, states)
    for parameter in cell.parameters():
        parameter.requires_grad_(rng.random() < 0.85)
    steps, rows = rng.choice([(1, 1), (3, 2), (5, 7), (4, 14), (9, 1)])
    timing = {"reverse": rng.random() < 0.3}
    if rng.random() < 0.5:
        timing["lengths"] = [steps, *(rng.randint(0, steps) for _ in range(rows - 1))]
    if rng.random() < 0.4:
        timing["resets"] = torch.rand(steps, rows) < 0.3
    frames, state = (
        [torch.randn(steps, rows, n) for n in inputs],
        tuple(torch.randn(rows, n) for n in states),
    )
    assert_equals_the_loop(
        cell, frames, state, *(torch.randn(rows, n) for n in constants), **timing
    )
