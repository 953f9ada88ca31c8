"""Seeded random cells, at sizes off the vector width, on every instruction set."""

import copy
import dataclasses
import os
import random
import warnings
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compare import assert_close
from custom_cells import Step, assert_equals_the_loop, results
from torch import nn

import rondel
from rondel.backends.llvm import compiler
from rondel.backends.programs import generated

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 33, 70]
COUNT = int(os.environ.get("RONDEL_PROGRAMS", 12))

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
def test_random_programs_on_the_kernels(seed, isa, jit):
    rng = random.Random(f"{seed} {isa}" + " generated" * int(jit))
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
    dtype = torch.float64 if int(jit) and seed % 3 == 0 else torch.float32
    constants = [torch.randn(rows, n) for n in constants]
    assert_equals_the_loop(cell, frames, state, *constants, dtype=dtype, chaotic=True, **timing)


ALONG_AN_AXIS = [
    lambda a, axis: a.mean(axis, keepdim=True),
    lambda a, axis: a.logsumexp(axis, keepdim=True) / 4,
    lambda a, axis: a.softmax(axis),
    lambda a, axis: a.roll(1, axis),
    lambda a, axis: a.cumsum(axis).tanh(),
    lambda a, axis: a.narrow(axis, a.shape[axis] // 2, 1),
    lambda a, axis: (a @ a.mT).mean(3, keepdim=True).tanh(),
    lambda a, axis: (a.mT @ a[..., :1]).mT.tanh(),
    lambda a, axis: (-a * a).exp(),
]


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_broadcasts_in_tiles(seed, monkeypatch):
    """Every value has three axes, each either as long as the state's or of one."""
    rng = random.Random(f"{seed} tiles")
    monkeypatch.setenv("RONDEL_JIT", "1")
    monkeypatch.setattr(generated, "_TILE_BYTES", rng.choice([8, 64, 512]))
    monkeypatch.setattr(generated, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(compiler, "_INTERVALS", (3, 3))
    torch.manual_seed(seed)
    torch.set_num_threads(rng.choice([1, 2, 3]))
    whole = [rng.choice(sizes) for sizes in ([1, 3, 4], [2, 6, 16, 17], [1, 5, 16, 24, 33])]
    shapes = [tuple(rng.choice([1, n]) for n in whole) for _ in range(7)]
    picks = [
        (rng.choice(BINARY[:6]), rng.choice(ALONG_AN_AXIS), rng.choice([1, 2, 2, 3, 3, 3]))
        for _ in range(rng.randint(2, 5))
    ]
    places = rng.choices(range(1000), k=12)

    def step(s, frame, state, constant):
        v, order = [*frame, constant, s.a[None], s.b[None], *state], iter(places)
        for binary, function, axis in picks:
            v.append(binary(v[-1 - next(order) % 2], v[next(order) % len(v)]))
            v.append(function(v[-1], axis))
        new = (
            state[0] * v[next(order) % len(v)].sigmoid() + v[-1] * v[next(order) % len(v)]
        ).tanh()
        return (new * frame[0]).mean(picks[0][2]), (new, state[1].sin())

    steps, rows = rng.choice([(7, 1), (5, 3)])
    timing = {"lengths": [steps, 2, 4][:rows], "resets": torch.rand(steps, rows) < 0.2}
    frames = [torch.randn(steps, rows, *shape) for shape in shapes[:3]]
    state = torch.randn(rows, *whole), torch.randn(rows, *shapes[3])
    arguments = frames, state, torch.randn(rows, *shapes[4])
    cell = Step(step, a=shapes[5], b=shapes[6])
    timing["reverse"] = seed % 3 == 0
    assert_equals_the_loop(cell, *arguments, dtype=torch.float64, chaotic=True, **timing)


@dataclasses.dataclass
class Held:
    """The Python objects that a cell is passed. `chance` is 0 until it is raised."""

    python: random.Random
    numpy: np.random.Generator
    chance: float = 0.0
    count: int = 0
    array: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    recent: deque = dataclasses.field(default_factory=lambda: deque(maxlen=3))

    def counted(self):
        self.count += 1
        return self.count

    def contents(self):
        states = self.python.getstate(), self.numpy.bit_generator.state
        return states, self.count, self.array.tolist()


def delayed(a, line):
    line.append(a)
    return line.pop(0) if len(line) > 2 and line[0].shape == a.shape else a


def tallied(a, tally):
    tally["steps"] = tally.get("steps", 0) + 1
    return a * (1 + tally["steps"] % 3) / 3


def in_an_array(a, held):
    held.array[1:] += 0.01
    return a + float(held.array.sum())


def halved(a, count):
    a = a.clone()
    a[:count] *= 0.5
    return a


def in_a_new_list(a, gain):
    terms = []
    for k in range(2):
        terms.append(a * gain / (k + 2))
    return sum(terms)


# Each takes a tensor and what the cell is passed. The first five have no side effect.
PYTHON = [
    lambda a, c: a * torch.tensor([[1.0, c.dt], [c.gain, 1.0]]).mean(),
    lambda a, c: a + a.new_tensor([c.dt, 1.0]).prod(),
    lambda a, c: a * float(c.dt),
    lambda a, c: in_a_new_list(a, c.gain),
    lambda a, c: halved(a, 4),
    lambda a, c: a * c.held.python.random(),
    lambda a, c: a + float(c.held.numpy.normal()) / 4,
    lambda a, c: -a if c.held.chance and c.held.python.random() < c.held.chance else a,
    lambda a, c: a.detach() if c.held.chance and c.held.numpy.random() < c.held.chance else a,
    lambda a, c: a / c.held.counted(),
    lambda a, c: (c.held.chance and c.held.counted(), a)[1],
    lambda a, c: (c.losses.append(a.square().mean()), a)[1],
    lambda a, c: (c.held.chance and c.held.recent.append(a), a)[1],
    lambda a, c: delayed(a, c.line),
    lambda a, c: tallied(a, c.tally),
    lambda a, c: in_an_array(a, c.held),
]
Passed = namedtuple("Passed", "dt gain held losses line tally")


class WithPython(nn.Module):
    """A cell whose input and new state go through some of `PYTHON`. They are kept small, as the
    gradient of a saturated tanh magnifies rounding."""

    def __init__(self, cell, before, after):
        super().__init__()
        self.cell, self.before, self.after = cell, before, after

    def forward(self, x, state, passed):
        for function in self.before:
            x = function(x, passed)
        outputs, (first, *others) = self.cell([x / 4], tuple(part.tanh() / 4 for part in state))
        for function in self.after:
            first = function(first, passed)
        return outputs[0], (first, *others)


@pytest.mark.parametrize("seed", range(3 * COUNT))
def test_random_programs_with_python_effects(seed):
    rng = random.Random(f"{seed} effects")
    torch.manual_seed(seed)
    width, states = rng.choice(WIDTHS), rng.choices(WIDTHS, k=rng.randint(1, 2))
    functions = rng.choice([PYTHON, PYTHON[:5], PYTHON[7:9] + PYTHON[10:13:2]])
    before, after = (rng.choices(functions, k=rng.randint(0, 2)) for _ in range(2))
    cell = WithPython(random_cell(rng, [width, *states], states), before, after)
    layer, exact = rondel.Recurrent(cell), copy.deepcopy(cell).double()
    ours = Passed(0, 0, Held(random.Random(seed), np.random.default_rng(seed)), [], [], {})
    theirs = copy.deepcopy(ours)

    def loop(x, state, passed):
        outputs = []
        for frame in x:
            y, state = exact(frame, state, passed)
            outputs.append(y)
        return torch.stack(outputs), state

    def run(call, cell, passed, arguments, dtype):
        passed.losses.clear()
        passed.line[:] = [x.detach() for x in passed.line]
        found = results(
            lambda *given: (call(*given, passed), passed.losses), cell, arguments, dtype
        )
        return found | dict(enumerate([*passed.line, *passed.held.recent]))

    for chance in (0.0, rng.choice([0.0, 0.5]), rng.choice([0.0, 0.01, 0.5])):
        steps, rows = rng.choice([(1, 1), (3, 2), (6, 4), (6, 4), (5, 8)])
        arguments = torch.randn(steps, rows, width), tuple(torch.randn(rows, n) for n in states)
        changed = {"dt": torch.rand(()), "gain": rng.choice([1, 0.5, rng.random()])}
        ours, theirs = ours._replace(**changed), theirs._replace(**changed)
        ours.held.chance = theirs.held.chance = chance
        with warnings.catch_warnings(action="ignore", category=rondel.RondelWarning):
            found = run(layer, cell, ours, arguments, torch.float32)
        expected = run(loop, exact, theirs, arguments, torch.float64)
        assert found.keys() == expected.keys()
        assert_close(found, expected, steps * rows + sum(states))
        assert (ours.held.contents(), ours.tally) == (theirs.held.contents(), theirs.tally)
        if set(before + after) <= set(PYTHON[:4]):
            assert layer.explain(*arguments, ours).startswith("cpu")
