"""Cells as people write them fuse unchanged."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from compare import assert_close
from custom_cells import Step, assert_equals_the_loop, results
from torch import nn
from torch.nn.utils import parametrizations
from torchscript import needs_torchscript

import rondel

T, N, D, H = 6, 5, 7, 12


class Surrogate(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(ctx, v, threshold):
        ctx.save_for_backward(v, threshold)
        return (v > threshold).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        v, threshold = ctx.saved_tensors
        d = g.clone()
        d[(v - threshold).abs() > 1] = 0
        return d * Surrogate.slope, -d.sum()


class SavesItsResult(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x.tanh(), x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, g, other):
        return g * (1 - ctx.saved_tensors[0] ** 2) + other * ctx.scale, None


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w.sign()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0].abs() < 0.3)


def in_place(s, x, h):
    out = h.new_zeros(len(h), H)
    out[:, :5] = (x @ s.w)[:, :5]
    out[:, 3:] += (h @ s.u)[:, 3:].tanh_()
    out[out > 0.9] = 0.9
    return out.mul_(0.8)


def ordered_neurons(s, x, h):
    master = s.both(torch.cat([x, h], 1))[:, :4].softmax(-1).cumsum(-1)
    return master.repeat_interleave(3, 1) * h + (x @ s.w).tanh()


def no_grad_inside(s, x, h):
    with torch.no_grad():
        scale, first = h.abs().amax(1, keepdim=True) + 1, h[:, :1]
    return (x @ s.w + h @ s.u) / scale + h.data * 0.1 + first / 2


def stacked_rows(s, x, h):
    a, b = (torch.cat([x @ s.w, h]) @ s.u).chunk(2)
    return a.sigmoid() * b.tanh()


def heads_first(s, x, h):
    mixed = torch.bmm(h.view(-1, 3, 4).transpose(0, 1), s.heads).transpose(0, 1)
    return (mixed.reshape(-1, H) + x @ s.w).tanh()


def behind_autograd(s, x, h):
    scores = x @ s.w + h
    scores.data.masked_fill_(s.order < 3, -math.inf)
    return scores.softmax(1)


def attention(s, x, h):
    parts = (x @ s.w + h).view(-1, 2, 2, 3)
    return F.scaled_dot_product_attention(parts, parts, parts, is_causal=True).flatten(1).tanh()


ONE_STATE = {
    "cat": lambda s, x, h: s.both(torch.cat([x, h], 1)).tanh(),
    "cat, state first": lambda s, x, h: s.both(torch.cat([h, x], -1)).tanh(),
    "cat with ones": lambda s, x, h: s.both(
        torch.cat([x[:, 1:], h, torch.ones_like(h[:, :1])], 1)
    ).tanh(),
    "GRUCell": lambda s, x, h: s.gru(x, h),
    "two cells": lambda s, x, h: s.rnn(s.gru(x, h), h),
    "a whole GRU": lambda s, x, h: s.layer(x[None], h[None])[1][0],
    "chain": lambda s, x, h: ((h @ s.u).relu() @ s.u.T + x @ s.w).tanh() @ s.u,
    "matrix on the left": lambda s, x, h: (s.u @ h.T + s.w.T @ x.T).T.tanh(),
    "layer norm": lambda s, x, h: s.norm(x @ s.w + h @ s.u).tanh(),
    "RMS norm": lambda s, x, h: s.rms(x @ s.w + h @ s.u),
    "group norm": lambda s, x, h: s.groups(x @ s.w + h @ s.u).tanh(),
    "batch norm in eval": lambda s, x, h: s.batch(x @ s.w + h @ s.u).tanh(),
    "norm by hand": lambda s, x, h: (
        ((a := x @ s.w + h) - a.mean(1, True)) / (a.std(1, keepdim=True) + 1)
    ),
    "normalize": lambda s, x, h: F.normalize(x @ s.w + h),
    "softmax": lambda s, x, h: (x @ s.w + h @ s.u).softmax(1) + h.log_softmax(-1) * 0.1,
    "softmax by head": lambda s, x, h: (x @ s.w + h).view(-1, 3, 4).softmax(1).flatten(1),
    "max": lambda s, x, h: (
        x @ s.w + h - h.max(1, keepdim=True)[0] - h.logsumexp(1, True) / 9
    ).tanh(),
    "cumsum": ordered_neurons,
    "einsum": lambda s, x, h: (
        torch.einsum("nhi,hio->nho", h.view(-1, 3, 4), s.heads).flatten(1) + x @ s.w
    ).tanh(),
    "bmm": heads_first,
    "broadcast matmul": lambda s, x, h: (
        (h.view(-1, 3, 1, 4) @ s.heads).view(-1, H) + x @ s.w
    ).tanh(),
    "one matrix for all heads": lambda s, x, h: (
        (h.view(-1, 4) @ s.heads[0]).view(-1, H) + x @ s.w
    ).tanh(),
    "rows stacked": stacked_rows,
    "bilinear": lambda s, x, h: s.bilinear(x, h).tanh(),
    "matrix by vector": lambda s, x, h: (x @ s.w + (h @ s.v)[:, None]).tanh(),
    "no product": lambda s, x, h: s.v.sigmoid() * h + x[:, :1],
    "no input": lambda s, x, h: (h @ s.u).tanh(),
    "no state": lambda s, x, h: x @ s.w,
    "mask": lambda s, x, h: (x @ s.w + h @ (s.u * torch.ones_like(s.u).tril())).tanh(),
    "low rank": lambda s, x, h: (x @ s.w + h @ (s.w.T @ s.w)).tanh(),
    "antisymmetric": lambda s, x, h: h + 0.1 * (x @ s.w + h @ (s.u.T - s.u)).tanh(),
    "solved": lambda s, x, h: (
        x @ s.w + h @ torch.linalg.solve(4 * torch.eye(H) - s.u, s.u)
    ).tanh(),
    "joined weights": lambda s, x, h: (torch.cat([x, h], 1) @ torch.cat([s.w, s.u])).tanh(),
    "strided weight": lambda s, x, h: (x @ s.w + (h[:, :6] @ s.u[::2, ::2]).repeat(1, 2)).tanh(),
    "diagonal": lambda s, x, h: (x @ s.w + h * s.u.diagonal() + h @ s.u).tanh(),
    "parametrised": lambda s, x, h: (x @ s.w + s.normed(h)).tanh(),
    "sorted input": lambda s, x, h: (x.sort(1)[0].cumprod(1) @ s.w + h @ s.u).tanh(),
    "convolved input": lambda s, x, h: (s.conv(x[:, None])[:, 0] @ s.w + h).tanh(),
    "learned scalars": lambda s, x, h: (
        s.a * h + (1 - s.a.sigmoid()) * (x @ s.w).tanh() / math.sqrt(2)
    ),
    "literals": lambda s, x, h: h * torch.tensor(0.5) + x @ s.w * torch.tensor([1.0, 2.0] * 6),
    "permutations": lambda s, x, h: (h.roll(1, 1) + h.flip(1) + h[:, s.order] + x @ s.w).tanh(),
    "interleaved": lambda s, x, h: torch.stack([h[:, 1::2], -h[:, ::2]], -1).flatten(1) + x @ s.w,
    "padded": lambda s, x, h: F.pad(h[:, 1:], (0, 1), value=0.5) + F.pad(x, (2, 3)),
    "contiguous": lambda s, x, h: (x @ s.w + h[:, :6].contiguous().repeat(1, 2)).tanh(),
    "in place": in_place,
    "detach": lambda s, x, h: (x @ s.w + h.detach() @ s.u + h @ s.u.detach()).tanh(),
    "straight through": lambda s, x, h: (a := x @ s.w + h / 2) + ((a > 0).to(a.dtype) - a).detach(),
    "no_grad": no_grad_inside,
    "surrogate": lambda s, x, h: h / 2 + x @ s.w - Surrogate.apply(h, s.a),
    "saved result": lambda s, x, h: sum(SavesItsResult.apply(x @ s.w + h, 0.3)),
    "reversed gradient": lambda s, x, h: (x @ s.w + Reversal.apply(h) @ s.u + h).tanh(),
    "binary weights": lambda s, x, h: (x @ s.w + h @ Binarise.apply(s.u) / 9).tanh(),
    "behind autograd": behind_autograd,
    "cosine": lambda s, x, h: (x @ s.w * F.cosine_similarity(h, h @ s.u)[:, None] + h).tanh(),
    "integers": lambda s, x, h: (
        x @ s.w + h * torch.where(h > 0, 1, -1) / (1 + (h > 1).sum(1, True))
    ),
    "truncated": lambda s, x, h: x @ s.w + h / 2 - h.long() * (1 - (h > 2).int()) / 4,
    "winner takes all": lambda s, x, h: x @ s.w + h / 2 - F.one_hot(h.argmax(1), H),
    "scatter": lambda s, x, h: x @ s.w + h.scatter(1, h.max(1, True)[1], 0.0) / 2,
    "one-hot input": lambda s, x, h: h / 2 + torch.zeros_like(h).scatter(1, x.argsort(1)[:, :2], 1),
    "attention": attention,
    "spectrum": lambda s, x, h: (torch.fft.fft(x).abs() @ s.w + h).tanh(),
    "complex weights": lambda s, x, h: x @ s.w + h * (1j * s.v - 0.1).exp().conj().imag,
    "a loss on the input": lambda s, x, h: (
        h / 2 + F.cross_entropy(x, x.argmax(1), reduction="none")[:, None]
    ),
    "a buffer's value": lambda s, x, h: (x @ s.w + h * s.gain.item()).tanh(),
}


def cell_of(step):
    cell = Step(
        step,
        **{"w": (D, H), "u": (H, H), "v": (H,), "a": (), "heads": (3, 4, 4)},
        **{"both": nn.Linear(D + H, H), "gru": nn.GRUCell(D, H), "rnn": nn.RNNCell(H, H)},
        **{"norm": nn.LayerNorm(H), "rms": nn.RMSNorm(H, 1e-6), "groups": nn.GroupNorm(2, H)},
        **{"batch": nn.BatchNorm1d(H).eval(), "conv": nn.Conv1d(1, 1, 3, padding=1)},
        **{"bilinear": nn.Bilinear(D, H, H), "layer": nn.GRU(D, H), "order": torch.randperm(H)},
        normed=parametrizations.weight_norm(nn.Linear(H, H)),
    )
    cell.register_buffer("gain", torch.tensor(0.5))
    return cell


@pytest.mark.parametrize("name", ONE_STATE)
def test_one_state(name):
    cell = cell_of(ONE_STATE[name])
    layer = rondel.Recurrent(cell, strict=True)
    for rows in (N, 1):
        assert_equals_the_loop(cell, torch.randn(T, rows, D), torch.randn(rows, H), layer=layer)


def test_torchs_lstm_cell_and_its_default_state():
    cell, x = nn.LSTMCell(D, H), torch.randn(T, N, D)
    assert_equals_the_loop(cell, x, (torch.randn(N, H), torch.randn(N, H)))
    layer = nn.LSTM(D, H)
    layer.load_state_dict({f"{name}_l0": own for name, own in cell.state_dict().items()})
    torch.testing.assert_close(rondel.Recurrent(cell, strict=True)(x)[0], layer(x)[0])


def test_states_that_swap_delay_stay_and_coincide():
    def step(s, x, state):
        a, b, _, kept, _ = state
        new = (x @ s.w + a @ s.u + kept).tanh()
        return b, new, a, kept, new

    assert_equals_the_loop(cell_of(step), torch.randn(T, N, D), tuple(torch.randn(5, N, H)))


def test_a_matrix_state_and_a_number_a_row():
    def step(s, x, state):
        memory, count = state["memory"], state["count"] + 1
        q, k, v = (x @ s.w).view(-1, 3, 4).unbind(1)
        memory = (
            s.a.sigmoid() * memory
            + v[:, :, None] * k[:, None]
            + torch.bmm(k[:, :, None], q[:, None])
        )
        shown = (
            (memory @ q[..., None])[..., 0]
            + (q[:, None] @ memory)[:, 0]
            + (memory.mT @ memory.mT).sum(1) / 9
        )
        return shown / count[:, None], {"memory": memory, "count": count}

    state = {"memory": torch.randn(N, 4, 4), "count": torch.rand(N)}
    assert_equals_the_loop(cell_of(step), torch.randn(T, N, D), state)


def test_outputs_that_are_no_state():
    def step(s, x, h):
        new = (x @ s.w + h @ s.u).tanh()
        return (s.normed(new) * h, new.sort(1)[0] + x[:, :1], new > 0, x), new

    cell, x, h = cell_of(step), torch.randn(T, N, D), torch.randn(N, H)
    assert_equals_the_loop(cell, x, h, lengths=[6, 2, 0, 5, 6])
    lines = rondel.Recurrent(cell).explain(x, h)
    assert "hoisted after the loop: matmul 12×12" in lines
    assert "after the loop, in torch: sort" in lines


def test_several_inputs_of_several_kinds():
    def step(s, frame, h):
        x, gap, token, present = frame
        new = (x @ s.w + s.table(token) + F.one_hot(token, H) + h @ s.u).tanh()
        return torch.where(present[:, None], new, h * (-gap[:, None]).exp())

    cell = Step(step, w=(D, H), u=(H, H), table=nn.Embedding(9, H))
    frames = (
        torch.randn(T, N, D),
        torch.rand(T, N),
        torch.randint(9, (T, N)),
        torch.rand(T, N) < 0.7,
    )
    assert_equals_the_loop(cell, frames, torch.randn(N, H), lengths=[6, 2, 0, 5, 6])


@pytest.mark.parametrize("places", [3, 20])
def test_attention_over_constants(places):
    def step(s, x, h, memory, padding, speaker, table, scale):
        scores = (s.keys(memory) + (h @ s.u)[:, None]).tanh() @ s.v * scale
        weights = scores.masked_fill(padding, -math.inf).softmax(1)
        context = torch.bmm(weights[:, None], memory)[:, 0]
        return s.both(torch.cat([x, speaker, context, h @ table], 1)).tanh()

    cell = Step(step, u=(H, H), v=(H,), keys=nn.Linear(H, H), both=nn.Linear(D + 2 + 2 * H, H))
    padding = torch.arange(places) >= torch.randint(1, places + 1, (N, 1))
    constants = torch.randn(N, places, H), padding, torch.randn(N, 2), torch.randn(H, H) / 3, 0.7
    assert_equals_the_loop(cell, torch.randn(T, N, D), torch.randn(N, H), *constants)


def test_a_constant_as_long_as_the_rows_by_chance():
    cell = Step(lambda s, x, h, gain, own: (x + h * gain + own[:, None]).tanh())
    x, h, gain, own = torch.randn(T, 4, 4), torch.randn(4, 4), torch.rand(4), torch.rand(4)
    y = rondel.Recurrent(cell, strict=True)(x, h, gain, own)[0]
    torch.testing.assert_close(y[1], cell(x[1], cell(x[0], h, gain, own), gain, own))


def test_a_constant_with_time_in_front():
    cell = Step(lambda s, x, h, memory: ((memory * h).sum(2, True).softmax(0) * memory).sum(0) + x)
    x, h, memory = torch.randn(T, N, H), torch.randn(N, H), torch.randn(9, N, H).requires_grad_()
    final = rondel.Recurrent(cell, strict=True)(x, h, memory)[1]
    for frame in x:
        h = cell(frame, h, memory)
    grads = (torch.autograd.grad(own.sum(), memory) for own in (final, h))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_periods_are_counted_as_torch_counts_them():
    cell = Step(lambda s, t, h: torch.stack([t // 0.1, t % 0.1, t % -0.3, t.fmod(1.37)], 1) + h)
    times, h = torch.tensor([[0.5, 1, 1.5, -2, 1e5 + 0.25]]), torch.zeros(5, 4)
    assert rondel.Recurrent(cell, strict=True)(times, h)[1].equal(cell(times[0], h))


def test_an_unused_read_out_gets_no_gradient():
    cell = Step(lambda s, x, h: (h @ s.u, (x @ s.w + h).tanh()), w=(D, H), u=(H, H))
    rondel.Recurrent(cell)(torch.randn(T, N, D), torch.randn(N, H))[1].sum().backward()
    assert cell.u.grad is None and cell.w.grad.any()


@pytest.mark.parametrize("warm", [False, True])
@needs_torchscript
def test_a_scripted_cell_is_fused_or_refused_but_never_wrong(warm):
    plain, x = rondel.cells.PeepholeLSTM(D, H), torch.randn(T, 2, D)
    cell, state = torch.jit.script(plain), plain.initial_state(2)
    for _ in range(5 * warm):
        cell(x[0], state)[0].sum().backward()
    layer = rondel.Recurrent(cell, strict=not warm)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            got = results(layer, plain, (x, state))
            assert_close(got, results(rondel.Recurrent(plain), plain, (x, state)), T * H)


NOISY = {
    "dropout": lambda s, x, h: (F.dropout(x, 0.3) @ s.w + F.dropout(h, 0.4) @ s.u).tanh(),
    "zoneout": lambda s, x, h: torch.where(torch.rand_like(h) < 0.3, h, (x @ s.w + h @ s.u).tanh()),
    "noise": lambda s, x, h: (x @ s.w + h @ s.u).tanh() + s.a * torch.randn(h.shape),
    "a mask for all rows": lambda s, x, h: (x @ s.w + h * torch.empty(H).bernoulli_(0.5)).tanh(),
    "a coin for each row": lambda s, x, h: (
        x @ s.w + h * h.new_empty(len(h), 1).uniform_(1, 2)
    ).tanh(),
    "sampled spikes": lambda s, x, h: torch.bernoulli((x @ s.w + h).sigmoid()) + h / 2,
    "normal": lambda s, x, h: torch.normal(h, 0.1) / 2 + x @ s.w,
    "gumbel": lambda s, x, h: F.gumbel_softmax(x @ s.w + h, hard=True),
    "transposed": lambda s, x, h: x @ s.w + F.dropout(h.view(-1, 3, 4).mT, 0.5).flatten(1) / 4,
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", NOISY)
def test_noise_is_the_loops_own_under_the_same_seed(name, reverse):
    cell, x, first = cell_of(NOISY[name]), torch.randn(T, N, D), torch.randn(N, H)
    torch.manual_seed(3)
    h = first
    for frame in x.flip(0) if reverse else x:
        h = cell(frame, h)
    after = torch.rand(1)
    torch.manual_seed(3)
    final = rondel.Recurrent(cell, strict=True, reverse=reverse)(x, first)[1]
    assert torch.rand(1) == after
    torch.testing.assert_close(final, h)
    grads = (
        torch.autograd.grad(own.square().sum(), [cell.w, cell.u], materialize_grads=True)
        if own.requires_grad
        else ()
        for own in (final, h)
    )
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
