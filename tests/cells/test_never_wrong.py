"""Every change is seen at the next call, and what cannot be fused says why."""

import contextlib
import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from custom_cells import Step, assert_equals_the_loop
from torch import nn
from torchscript import needs_torchscript

import rondel
from rondel.tracing import tracer

X, H = torch.randn(5, 4, 3), torch.randn(4, 3)
SETTINGS = {"gain": 1.0}


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope * SETTINGS["gain"], None


class OtherSpike(Spike):
    @staticmethod
    def backward(ctx, g):
        return -g, None


def changeable(s, x, h):
    a = s.activation(s.linear(h) + x * s.rate) * s.mask + s.spike.apply(h, s.slope) * s.buffer
    a = a[:, s.order] if s.permuted else a
    with torch.set_grad_enabled(s.tracked and torch.is_grad_enabled()):
        b = h * 0.1
    return (a + b) / 2 if s.linear.training else a - b


CHANGES = {
    "a weight's data": lambda s: s.linear.weight.data.mul_(2),
    "a weight": lambda s: setattr(s.linear, "weight", nn.Parameter(torch.randn(3, 3).T)),
    "a frozen weight": lambda s: s.linear.weight.requires_grad_(False),
    "no bias": lambda s: setattr(s.linear, "bias", None),
    "a number": lambda s: setattr(s, "rate", 0.25),
    "a number to a tensor": lambda s: setattr(s, "rate", nn.Parameter(torch.rand(3))),
    "a tensor": lambda s: setattr(s, "mask", torch.rand(3)),
    "a buffer": lambda s: s.buffer.fill_(3),
    "a submodule": lambda s: setattr(s, "activation", nn.Sigmoid()),
    "a submodule's mode": lambda s: s.linear.eval(),
    "a parametrisation": lambda s: nn.utils.parametrize.register_parametrization(
        s.linear, "weight", nn.Tanh()
    ),
    "a surrogate's slope": lambda s: setattr(s, "slope", 3.0),
    "a surrogate": lambda s: setattr(s, "spike", OtherSpike),
    "a global in a backward": lambda s: SETTINGS.update(gain=SETTINGS["gain"] + 0.5),
    "tracking": lambda s: setattr(s, "tracked", False),
    "indices": lambda s: s.order.copy_(torch.tensor([2, 0, 1])),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_at_the_next_call(name):
    cell = Step(
        changeable,
        **{"linear": nn.Linear(3, 3), "activation": nn.Tanh(), "rate": 0.5, "mask": torch.ones(3)},
        **{
            "spike": Spike,
            "slope": 1.0,
            "tracked": True,
            "order": torch.arange(3),
            "permuted": name == "indices",
        },
    )
    cell.register_buffer("buffer", torch.ones(1))
    layer = rondel.Recurrent(cell, strict=True)
    for _ in range(2):
        assert_equals_the_loop(cell, X, H, layer=layer)
    CHANGES[name](cell)
    assert_equals_the_loop(cell, X, H, layer=layer)


def test_dropout_follows_the_mode():
    layer = rondel.Recurrent(Step(lambda s, x, h: s.drop(x) + h, drop=nn.Dropout(0.5)), strict=True)
    assert not layer(X, H)[1].allclose(X.sum(0) + H)
    torch.testing.assert_close(layer.eval()(X, H)[1], X.sum(0) + H)


@pytest.mark.parametrize("kind", [rondel.cells.SLSTM, rondel.cells.LIF])
def test_new_sizes_and_weights_need_no_new_trace(kind, monkeypatch):
    layer = rondel.Recurrent(kind(3, 5), strict=True)
    layer(X)
    monkeypatch.setattr(tracer, "_trace", None)
    for steps, rows in [(9, 4), (2, 1), (3, 5), (3, 3)]:
        layer(torch.randn(steps, rows, 3))[0].sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    monkeypatch.setattr(tracer, "record_tape", None)  # and known sizes not even a real step
    assert layer(X)[0].shape == (5, 4, 5)


def counting(s, x, h):
    s.count += 1
    return h + x * s.count


def logging(s, x, h):
    s.log.append(h)
    return h + x


def behind_autograd(s, x, h):
    new = (h + x).tanh()
    new.data.clamp_(-0.5, 0.5)
    return new


def assigning(s, x, h):
    new = h + x
    new.data = new.sign()
    return new


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.1, 0.1)


UNFUSABLE = {
    "mean mixes sequences": lambda s, x, h: x + h - h.mean(0),
    "softmax mixes sequences": lambda s, x, h: x.softmax(0) + h,
    "sort mixes sequences": lambda s, x, h: x.sort(0)[0] + h,
    "add mixes sequences": lambda s, x, h: x + h.flip(0),
    "mm mixes sequences": lambda s, x, h: (h @ x.T @ h).tanh(),
    "max mixes sequences": lambda s, x, h: x / x.max() + h,
    "as a branch on them does": lambda s, x, h: h + x if h[0, 0] > 0 else h - x,
    "with tolist": lambda s, x, h: h + x * h.tolist()[0][0],
    "a mask as an index": lambda s, x, h: h + x * len(h[h > 0]),
    "the next state needs sort": lambda s, x, h: (h + x).sort(1)[0],
    "depends on the batch size": lambda s, x, h: h + x / len(x),
    "the batch size; use": lambda s, x, h: h + x if len(x) > 3 else h - x,
    "changes its own count": counting,
    "changes its own log": logging,
    "in place": lambda s, x, h: h + x * s.buffer.add_(1),
    "assigns to a tensor's data": assigning,
    "not linear in the gradient": lambda s, x, h: x + h * Clip.apply(s.norm.weight),
    "changes its own attributes": lambda s, x, h: (s.notes["h"].append(h), x + h)[1],
    "batch norm": lambda s, x, h: s.norm(x) + h,
    "behind autograd's back": behind_autograd,
    "from Python or NumPy": lambda s, x, h: h + x * (random.random() < 2),
    "a trial step on a batch of 2": lambda s, x, h: x + h * s.rows,
    "randint": lambda s, x, h: h + x * torch.randint_like(x, 1, 2),
    "register_hook": lambda s, x, h: (h.register_hook(torch.neg) if h.requires_grad else 0, x + h)[
        1
    ],
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_what_cannot_be_fused_runs_as_the_loop_and_says_why(reason):
    def make():
        cell = Step(UNFUSABLE[reason], count=0, log=[], notes={"h": []}, rows=X[0])
        cell.norm = nn.BatchNorm1d(3).train(reason == "batch norm")
        cell.register_buffer("buffer", torch.zeros(3))
        return cell

    cell, twin, h = make(), make(), H
    layer = rondel.Recurrent(cell)
    assert reason in layer.explain(X, H)
    with pytest.raises(rondel.RondelError, match=reason):
        rondel.Recurrent(make(), strict=True)(X, H)
    with pytest.warns(rondel.RondelWarning, match=reason) as caught:
        final = layer(X, layer(X, H)[1])[1]
    assert len(caught) == 1 and caught[0].filename == __file__
    for frame in [*X, *X]:
        h = twin(frame, h)
    torch.testing.assert_close(final, h)
    torch.testing.assert_close(cell.state_dict(), twin.state_dict())
    assert len(cell.notes["h"]) == len(twin.notes["h"])
    assert (cell.count, len(cell.log)) == (twin.count, len(twin.log))


def halve(rows):
    def step(s, x, h):
        y = h + x
        y[rows] *= 0.5
        return y

    return step


def cleared(s, x, h):
    y = h + x
    y[5:] = 0
    return y


def scripted_halving(x, h):
    y = h + x
    y[:4] *= 0.5
    return y


BY_PLACE = {
    "the first four": halve(slice(4)),
    "the last four": halve(slice(-4, None)),
    "from the fifth": halve(slice(4, None)),
    "cleared": cleared,
    "split": lambda s, x, h: torch.cat([y / (k + 1) for k, y in enumerate((h + x).split(4))]),
    "rolled": lambda s, x, h: x + h.roll(6, 0) / 2,
    "rolled flat": lambda s, x, h: x + h.roll(18) / 2,
    "indexed": lambda s, x, h: x + h[torch.arange(len(h)) % 4] / 2,
    "a triangle": lambda s, x, h: x.triu(-5) + h / 2,
    "a slice of weights": lambda s, x, h: x + h / 2 + s.w[4 : len(x)].sum(0),
    "squeezed": lambda s, x, h: h / 2 + (x[:, None] * s.w[:3]).squeeze(0).sum(1),
}


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
@pytest.mark.parametrize("name", [*BY_PLACE, pytest.param("scripted", marks=needs_torchscript)])
def test_sequences_that_are_treated_by_their_place_in_the_batch(name):
    cell = Step(BY_PLACE.get(name, lambda s, x, h: s.script(x, h)), w=(9, 3))
    cell.script = torch.jit.script(scripted_halving) if name == "scripted" else None
    layer = rondel.Recurrent(cell)
    for rows in (2, 8, 4, 1, 8, 9):
        x, first = torch.randn(5, rows, 3), torch.randn(rows, 3)
        with torch.no_grad():
            torch.testing.assert_close(
                layer(x, first)[1], functools.reduce(flipped(cell), x, first)
            )


def flipped(cell):
    return lambda h, x: cell(x, h)


LITERALS = {
    "tensor": lambda h, dt: torch.tensor([[1.0, dt], [0.0, 1.0]]),
    "as_tensor": lambda h, dt: torch.as_tensor(((1.0, dt), (-dt, 1.0))),
    "new_tensor": lambda h, dt: h.new_tensor(data=[[1.0, dt.sin()], [0.0, 1.0]]),
    "Tensor": lambda h, dt: torch.Tensor([[1.0, dt], [0.0, 1.0]]),
    "NumPy": lambda h, dt: torch.from_numpy(np.array([[1.0, dt], [0.0, 1.0]], np.float32)),
    "math": lambda h, dt: torch.eye(2) * math.exp(dt),
    "full": lambda h, dt: torch.full((2, 2), dt),
    "an index": lambda h, dt: torch.arange(8.0).view(4, 2)[[(3 * dt).long(), 0], :] / 8,
}


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("source", ["constant", "buffer", "frame"])
@pytest.mark.parametrize("name", LITERALS)
def test_a_tensor_inside_a_literal_is_each_calls_own(name, source):
    def step(s, x, h, dt):
        dt = {"constant": dt, "buffer": s.dt, "frame": x[0, 0].detach()}[source]
        return h @ LITERALS[name](h, dt) + x

    cell = Step(step, dt=torch.zeros(()))
    layer = rondel.Recurrent(cell, strict=source != "frame")
    for dt in torch.tensor([0.1, 0.1, 0.7, 0.4]):
        x, first = torch.rand(5, 4, 2), torch.randn(4, 2)
        cell.dt.copy_(dt)
        expected = functools.reduce(lambda h, x, dt=dt: cell(x, h, dt), x, first)
        torch.testing.assert_close(layer(x, first, dt)[1], expected)


@pytest.mark.filterwarnings("ignore:.*share memory")
def test_a_trace_of_an_expanded_tensor_does_not_serve_a_dense_one():
    cell = Step(lambda s, x, h, c: (x + h @ c).tanh())
    layer, expanded = rondel.Recurrent(cell), torch.rand(3).expand(3, 3)
    for c in (expanded, torch.rand(3, 3), expanded.detach().requires_grad_()):
        finals = layer(X, H, c)[1], functools.reduce(lambda h, x, c=c: cell(x, h, c), X, H)
        torch.testing.assert_close(*finals)
    torch.testing.assert_close(*(torch.autograd.grad(final.sum(), c) for final in finals))


@pytest.mark.filterwarnings("ignore::rondel.RondelWarning")
@pytest.mark.parametrize("of_the_frame", [False, True])
def test_a_factorisation_that_fails_does_so_as_in_the_loop(of_the_frame):
    def root(s, x, h, c):
        matrix = c * x[:, :1, None].exp() if of_the_frame else c
        return x + (h[:, None] @ torch.linalg.cholesky(matrix))[:, 0].tanh()

    def careful(s, x, h, c):
        try:
            return root(s, x, h, c)
        except RuntimeError:
            return x - h

    plain, catching = rondel.Recurrent(Step(root)), rondel.Recurrent(Step(careful))
    for c in (-torch.eye(3), torch.eye(3), -torch.eye(3), torch.eye(3)):
        expected = functools.reduce(lambda h, x, c=c: careful(None, x, h, c), X, H)
        torch.testing.assert_close(catching(X, H, c)[1], expected)
        with pytest.raises(torch.linalg.LinAlgError) if c[0, 0] < 0 else contextlib.nullcontext():
            assert plain(X, H, c)[1].isfinite().all()
    assert plain.explain(X, H, c).startswith("cpu")


def test_numbers_that_compare_equal_or_never_do():
    cell = Step(lambda s, x, h: torch.where(x > 1, float(s.fill), h + 1 / (x.abs() * s.zero)))
    layer = rondel.Recurrent(cell, strict=True)
    for cell.fill, cell.zero in [("nan", 0.0), ("nan", 0.0), ("nan", -0.0), ("1", np.float32(2))]:
        expected = functools.reduce(flipped(cell), X, H)
        torch.testing.assert_close(layer(X, H)[1], expected, equal_nan=True)
    literal = Step(lambda s, x, h: h + x * torch.tensor([1.0, float("nan"), 2.0]))
    final = rondel.Recurrent(literal, strict=True)(X, H)[1]
    assert final.isnan().all(0).tolist() == [False, True, False]


@pytest.mark.parametrize("with_output", [False, True])
@pytest.mark.parametrize("by_order", [False, True])
def test_a_dict_state_that_comes_back_in_another_order(with_output, by_order):
    def step(s, x, state):
        a, b = state.values() if by_order else (state["a"], state["b"])
        new = {"b": b / 2 + x, "a": (a - b).tanh()}
        return (a, new) if with_output else new

    cell, state, outputs = Step(step), {"a": H, "b": -H}, []
    with pytest.warns(match="order of its state's keys") if by_order else contextlib.nullcontext():
        y, final = rondel.Recurrent(cell)(X, state)
    for x in X:
        result = cell(x, state)
        shown, state = result if with_output else (result["b"], result)
        outputs.append(shown)
    torch.testing.assert_close((y, final), (torch.stack(outputs), state))
    assert list(final) == ["b", "a"]


def test_a_reset_restores_a_dict_state_by_its_keys():
    class Keyed(nn.Module):
        def __init__(self, *sizes):
            super().__init__()

        def initial_state(self, rows):
            return {"a": torch.zeros(rows, 3), "b": torch.ones(rows, 3)}

        def forward(self, x, state):
            return state["a"] - state["b"], state

    resets, state = torch.arange(5)[:, None].expand(5, 4) == 2, {"b": H, "a": 3 * H}
    expected = torch.stack([2 * H] * 2 + [-torch.ones(4, 3)] * 3)
    torch.testing.assert_close(rondel.Recurrent(Keyed())(X, state, resets=resets)[0], expected)
    stacked = {key: part[None] for key, part in state.items()}
    torch.testing.assert_close(rondel.Stacked(Keyed, 3, 3)(X, stacked, resets=resets)[0], expected)


def test_large_integers_come_out_whole():
    cell, stamps = Step(lambda s, t, h: (t, h + 1)), 2**40 + torch.arange(20).view(5, 4)
    with pytest.warns(match="would be rounded"):
        assert rondel.Recurrent(cell)(stamps, H)[0].equal(stamps)


def test_large_integers_that_the_state_chooses_come_out_whole():
    layer = rondel.Recurrent(Step(lambda s, t, h: (t.where(h[:, 0] > 0, 0), F.dropout(h) + 1)))
    stamps = torch.arange(20).view(5, 4)
    layer(stamps, H)
    with pytest.warns(match="integers above"), torch.random.fork_rng():
        found = layer(stamps + 2**40, H)
    with rondel.backend("reference"):
        torch.testing.assert_close(found, layer(stamps + 2**40, H), rtol=0, atol=0)


def test_the_reason_names_the_line():
    def step(s, x, h):
        a = x + h
        return a.sort(1).values

    line = step.__code__.co_firstlineno + 2
    reason = rondel.Recurrent(Step(step)).explain(X, H)
    assert f"needs sort, which the loop lacks (test_never_wrong.py, line {line})" in reason


def test_a_hook_or_a_side_effect_that_comes_later():
    def step(s, x, h):
        if s.keeps:
            s.last = h
        return h + x

    cell, seen = Step(step, keeps=False, last=None), []
    layer = rondel.Recurrent(cell)
    layer(X, H)
    with cell.register_forward_hook(lambda *_: seen.append(1)), pytest.warns(match="has a hook"):
        layer(X, H)
    assert len(seen) == len(X)
    cell.keeps = True
    with pytest.warns(match="changes its own last"):
        layer(X, H)
    torch.testing.assert_close(cell.last, H + X[:-1].sum(0))


def test_explain_says_what_is_hoisted():
    cell = Step(
        lambda s, x, h: (torch.cat([x, h], 1) @ s.w.tril()).tanh() + h @ s.u, w=(6, 3), u=(3, 3)
    )
    assert rondel.Recurrent(cell).explain(X, H).split("\n  ")[1:] == [
        "once a call, in torch: tril",
        "hoisted before the loop: matmul 3×3",
        "in the loop: matmul 3×6, 2 other operations",
    ]
